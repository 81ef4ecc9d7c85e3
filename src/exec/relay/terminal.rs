//! Pseudo-terminals for tasks, and the raw mode that `--pty` needs of the user's own.

use std::cell::Cell;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, stdin};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{
    LocalFlags, SetArg, SpecialCharacterIndices, Termios, cfmakeraw, tcgetattr, tcsetattr,
};
use nix::unistd::{getpgrp, tcgetpgrp};
use steprun_sys::terminal::{copy_window_size, push_input};

pub struct Pty {
    pub ours: File,
    pub theirs: File,
}

impl Pty {
    /// One that passes bytes unchanged: it is only there so that a program does not buffer.
    pub fn transparent() -> io::Result<Self> {
        let pty = Self::open()?;
        tcsetattr(&pty.theirs, SetArg::TCSANOW, &raw(tcgetattr(&pty.theirs)?))?;
        Ok(pty)
    }

    /// One with the size and the usual mode of the user's terminal.
    pub fn like(terminal: &RawMode) -> io::Result<Self> {
        let pty = Self::open()?;
        tcsetattr(&pty.theirs, SetArg::TCSANOW, &terminal.usual)?;
        copy_window_size(stdin(), &pty.ours)?;
        Ok(pty)
    }

    fn open() -> io::Result<Self> {
        let ours = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
        grantpt(&ours)?;
        unlockpt(&ours)?;
        let mut options = OpenOptions::new();
        let theirs =
            options.read(true).write(true).custom_flags(libc::O_NOCTTY).open(ptsname_r(&ours)?)?;
        Ok(Self { ours: OwnedFd::from(ours).into(), theirs })
    }
}

/// The terminal on standard input. Dropping this puts its mode back.
pub struct RawMode {
    usual: Termios,
    is_entered: Cell<bool>,
}

impl RawMode {
    /// Remembers the mode, and changes nothing yet.
    pub fn prepare() -> nix::Result<Self> {
        Ok(Self { usual: tcgetattr(stdin())?, is_entered: Cell::new(false) })
    }

    /// Does nothing while the terminal is another job's.
    pub fn enter(&self) {
        if !tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != getpgrp()) {
            let _ = tcsetattr(stdin(), SetArg::TCSANOW, &raw(self.usual.clone()));
            self.is_entered.set(true);
        }
    }

    pub fn leave(&self) {
        if self.is_entered.take() {
            let _ = tcsetattr(stdin(), SetArg::TCSANOW, &self.usual);
        }
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Puts lines that we have read back at the head of `terminal`'s input, for the shell.
pub fn unread(mut terminal: &File, mut typed: Vec<u8>) -> io::Result<()> {
    if tcgetpgrp(terminal)? != getpgrp() {
        return Err(io::ErrorKind::ResourceBusy.into());
    }
    let usual = tcgetattr(terminal)?;
    let mut silent = usual.clone();
    silent.local_flags.remove(LocalFlags::ECHO | LocalFlags::ECHONL);
    // Input can only be appended, so a half-typed line must come out first.
    let mut unbuffered = silent.clone();
    unbuffered.local_flags.remove(LocalFlags::ICANON);
    unbuffered.control_chars[SpecialCharacterIndices::VMIN as usize] = 0;
    unbuffered.control_chars[SpecialCharacterIndices::VTIME as usize] = 0;
    tcsetattr(terminal, SetArg::TCSANOW, &unbuffered)?;
    let _ = terminal.read_to_end(&mut typed);
    let pushed = tcsetattr(terminal, SetArg::TCSANOW, &silent)
        .and_then(|()| typed.iter().try_for_each(|&byte| push_input(terminal, byte)));
    tcsetattr(terminal, SetArg::TCSANOW, &usual)?;
    Ok(pushed?)
}

fn raw(mut mode: Termios) -> Termios {
    cfmakeraw(&mut mode);
    mode
}
