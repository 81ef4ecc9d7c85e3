//! Terminal requests. None allocates.

use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;

/// Gives up `terminal` as the controlling terminal of this process, which leads no session.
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

/// Appends `byte` to the input of our controlling terminal. Since Linux 6.2 a host can forbid it.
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
