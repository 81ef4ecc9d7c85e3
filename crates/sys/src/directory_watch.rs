//! Has the kernel signal this process when a file is removed from a directory, by Linux's
//! `dnotify`.
//!
//! inotify would do the same, but each user may have only 128 inotify instances, and closing an
//! instance blocks for milliseconds.

use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;

/// The `fcntl` command that chooses the signal for a descriptor's events, from `<fcntl.h>`.
const F_SETSIG: i32 = 10;
/// The `dnotify` event for a file that is unlinked or renamed into another directory.
const DN_DELETE: u32 = 0x8;
/// The `dnotify` flag that keeps the watch in place after its first event.
const DN_MULTISHOT: u32 = 0x8000_0000;

/// Has the kernel send `SIGCHLD` to the calling process each time that a file is removed from
/// `directory`, until the process closes that descriptor. A stray `SIGCHLD` harms no process.
pub fn send_sigchld_on_removal(directory: impl AsFd) -> nix::Result<()> {
    let descriptor = directory.as_fd().as_raw_fd();
    // SAFETY: F_SETSIG takes an integer and no pointer.
    Errno::result(unsafe { libc::fcntl(descriptor, F_SETSIG, libc::SIGCHLD) })?;
    let events = libc::c_ulong::from(DN_DELETE | DN_MULTISHOT);
    // SAFETY: F_NOTIFY takes an integer and no pointer.
    Errno::result(unsafe { libc::fcntl(descriptor, libc::F_NOTIFY, events) })?;
    Ok(())
}
