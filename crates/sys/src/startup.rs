//! Does for a program that starts from C's `main` what Rust's runtime does around a Rust `main`.

use std::io::{self, Write};
use std::os::fd::IntoRawFd;

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

/// Calls `main` with all three standard streams open and `SIGPIPE` ignored, and returns its status.
pub fn run_main(main: fn() -> u8) -> u8 {
    // If a standard stream were closed, the next file that the program opened would take its number,
    // and messages would be written into that file. `open` returns the lowest free number.
    for stream in [libc::STDIN_FILENO, libc::STDOUT_FILENO, libc::STDERR_FILENO] {
        // SAFETY: `F_GETFD` touches no memory, and fails on a number that is not open.
        if unsafe { libc::fcntl(stream, libc::F_GETFD) } == -1 {
            let Ok(null) = open("/dev/null", OFlag::O_RDWR, Mode::empty()) else {
                std::process::abort()
            };
            let _stays_open = null.into_raw_fd();
        }
    }
    // With `SIGPIPE` ignored, a write to a closed pipe is an error that the program can handle.
    // SAFETY: no handler is installed, so no Rust code will run in a signal's context.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };

    let status = main();
    let _ = io::stdout().flush();
    status
}
