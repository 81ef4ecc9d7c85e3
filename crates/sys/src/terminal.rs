//! The `ioctl` calls on terminals. No function here allocates, so each may be called after a fork.

use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;

/// Gives up `terminal` as this process's controlling terminal. The process must not be a session
/// leader, or the whole session would lose the terminal.
pub fn detach(terminal: impl AsFd) -> nix::Result<()> {
    // SAFETY: TIOCNOTTY takes no argument.
    Errno::result(unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCNOTTY) }).map(drop)
}

/// Makes `terminal` the controlling terminal of the session that this process leads.
pub fn attach(terminal: impl AsFd) -> nix::Result<()> {
    // SAFETY: TIOCSCTTY takes an integer.
    Errno::result(unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCSCTTY, 0) })
        .map(drop)
}

/// Appends `byte` to the input of this process's controlling terminal, as if it had been typed. Since
/// Linux 6.2 a host can forbid that.
pub fn push_input(terminal: impl AsFd, byte: u8) -> nix::Result<()> {
    // SAFETY: TIOCSTI reads one byte.
    Errno::result(unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCSTI, &byte) })
        .map(drop)
}

pub fn window_size(from: impl AsFd) -> nix::Result<libc::winsize> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCGWINSZ writes one `winsize`.
    Errno::result(unsafe { libc::ioctl(from.as_fd().as_raw_fd(), libc::TIOCGWINSZ, &mut size) })?;
    Ok(size)
}

pub fn copy_window_size(from: impl AsFd, to: impl AsFd) -> nix::Result<()> {
    let size = window_size(from)?;
    // SAFETY: TIOCSWINSZ reads one `winsize`.
    Errno::result(unsafe { libc::ioctl(to.as_fd().as_raw_fd(), libc::TIOCSWINSZ, &size) }).map(drop)
}
