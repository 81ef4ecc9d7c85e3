//! Descriptors that we were handed by number, and ones with a job beyond reading and writing.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

pub use crate::fork::duplicate;

/// A private copy of the inherited descriptor `number`, which tasks will not inherit unless it
/// is a standard stream.
pub fn claim(number: RawFd) -> nix::Result<File> {
    let copy = duplicate(number)?;
    if number > libc::STDERR_FILENO {
        close_on_exec(number);
    }
    Ok(copy)
}

pub fn is_writable(descriptor: impl AsFd) -> bool {
    fcntl(descriptor, FcntlArg::F_GETFL)
        .is_ok_and(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY)
}

/// Whether `number` is open, and the user's: all of our own close on exec.
pub fn is_passed_on(number: RawFd) -> bool {
    // SAFETY: reading the flag touches no memory.
    unsafe { libc::fcntl(number, libc::F_GETFD) == 0 }
}

pub fn close_on_exec(number: RawFd) {
    // SAFETY: setting the flag touches no memory, and leaves the descriptor open for its owner.
    unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) };
}

pub fn set_blocking(descriptor: impl AsFd, blocking: bool) -> nix::Result<()> {
    let mut flags = OFlag::from_bits_retain(fcntl(&descriptor, FcntlArg::F_GETFL)?);
    flags.set(OFlag::O_NONBLOCK, !blocking);
    fcntl(&descriptor, FcntlArg::F_SETFL(flags)).map(drop)
}

/// Copies up to `limit` bytes from the head of one pipe to another, and leaves them in the first.
pub fn tee(from: impl AsFd, to: impl AsFd, limit: usize) -> nix::Result<usize> {
    let (from, to) = (from.as_fd().as_raw_fd(), to.as_fd().as_raw_fd());
    // SAFETY: the call takes no pointers.
    Errno::result(unsafe { libc::tee(from, to, limit, libc::SPLICE_F_NONBLOCK) })
        .map(|count| count as usize)
}

/// How many bytes are in the pipe of which this is either end.
pub fn queued_bytes(pipe: impl AsFd) -> nix::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: FIONREAD writes one `int`.
    Errno::result(unsafe { libc::ioctl(pipe.as_fd().as_raw_fd(), libc::FIONREAD, &mut count) })?;
    Ok(count as usize)
}
