//! A program's entry, in place of Rust's. That one reads `/proc/self/maps` and sets up a handler,
//! only to name a stack overflow, and so costs a twentieth of a launch.

use std::os::fd::IntoRawFd;

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

use crate::exit;

/// Makes `$main`, which returns the exit status, the entry of a `#![no_main]` program.
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        // SAFETY: with `#![no_main]`, nothing else defines this symbol.
        #[unsafe(no_mangle)]
        extern "C" fn main() -> std::ffi::c_int {
            $crate::sys::entry::run($main)
        }
    };
}

/// Does the two things of Rust's entry that we rely on.
pub fn run(main: fn() -> u8) -> i32 {
    for stream in 0..=libc::STDERR_FILENO {
        // Otherwise the first file that we open would be taken for a standard stream.
        if !super::descriptor::is_passed_on(stream)
            && open("/dev/null", OFlag::O_RDWR, Mode::empty()).map(IntoRawFd::into_raw_fd)
                != Ok(stream)
        {
            return exit::REFUSED.into();
        }
    }
    // SAFETY: no handler is installed. A closed pipe is then an error that we see.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    main().into()
}
