//! The `steprun` program. It starts from C's `main`, because the set-up before a Rust `main` parses
//! `/proc/self/maps` in order to report stack overflows, which takes 3% of a whole launch.
// With any C library but glibc, `std::env::args` is empty unless the program has a Rust `main`.
#![cfg_attr(target_env = "gnu", no_main)]

#[cfg(target_env = "gnu")]
#[expect(unsafe_code)]
// SAFETY: `no_main` leaves the symbol `main` undefined, so this is its only definition.
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    steprun_sys::startup::run_main(steprun::cli::steprun::main).into()
}

#[cfg(not(target_env = "gnu"))]
fn main() -> std::process::ExitCode {
    steprun::cli::steprun::main().into()
}
