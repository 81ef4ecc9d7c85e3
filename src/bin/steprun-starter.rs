fn main() -> std::process::ExitCode {
    steprun::modes::starter::main().into()
}
