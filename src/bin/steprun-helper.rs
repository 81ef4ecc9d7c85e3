fn main() -> std::process::ExitCode {
    steprun_helper::daemon::main().into()
}
