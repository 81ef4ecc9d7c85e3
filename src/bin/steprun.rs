fn main() -> std::process::ExitCode {
    steprun::cli::steprun::main().into()
}
