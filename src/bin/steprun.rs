#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    steprun::cli::steprun::main().into()
}
