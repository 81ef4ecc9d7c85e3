fn main() -> std::process::ExitCode {
    steprun::cli::stepctl::main().into()
}
