fn main() -> std::process::ExitCode {
    steprun::starter::main().into()
}
