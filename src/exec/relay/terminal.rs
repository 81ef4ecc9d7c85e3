//! Pseudo-terminals for tasks, and the raw mode that `--pty` puts the user's terminal in.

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

/// The two sides of a pseudo-terminal.
pub struct Pty {
    pub master: File,
    pub slave: File,
}

impl Pty {
    /// Opens a pseudo-terminal that passes bytes unchanged. `--unbuffered` uses it only because C's
    /// stdio buffers less when it writes to a terminal.
    pub fn transparent() -> io::Result<Self> {
        let pty = Self::open()?;
        tcsetattr(&pty.slave, SetArg::TCSANOW, &raw(tcgetattr(&pty.slave)?))?;
        Ok(pty)
    }

    /// Opens a pseudo-terminal with the size and the original mode of the user's terminal.
    pub fn like(terminal: &RawMode) -> io::Result<Self> {
        let pty = Self::open()?;
        tcsetattr(&pty.slave, SetArg::TCSANOW, &terminal.original)?;
        copy_window_size(stdin(), &pty.master)?;
        Ok(pty)
    }

    fn open() -> io::Result<Self> {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
        grantpt(&master)?;
        unlockpt(&master)?;
        let mut options = OpenOptions::new();
        let slave = options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NOCTTY)
            .open(ptsname_r(&master)?)?;
        Ok(Self { master: OwnedFd::from(master).into(), slave })
    }
}

/// Switches the terminal on standard input to raw mode and back. Dropping this value restores the
/// original mode.
pub struct RawMode {
    original: Termios,
    is_entered: Cell<bool>,
}

impl RawMode {
    /// Remembers the terminal's mode, and changes nothing yet.
    pub fn prepare() -> nix::Result<Self> {
        Ok(Self { original: tcgetattr(stdin())?, is_entered: Cell::new(false) })
    }

    /// Puts the terminal in raw mode, unless steprun is a background job.
    pub fn enter(&self) {
        if !tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != getpgrp()) {
            let _ = tcsetattr(stdin(), SetArg::TCSANOW, &raw(self.original.clone()));
            self.is_entered.set(true);
        }
    }

    /// Restores the terminal's original mode, if [`Self::enter`] has changed it.
    pub fn leave(&self) {
        if self.is_entered.take() {
            let _ = tcsetattr(stdin(), SetArg::TCSANOW, &self.original);
        }
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Puts `typed` back at the head of the terminal's input with `TIOCSTI`, so that the shell reads
/// it.
pub fn unread(mut terminal: &File, mut typed: Vec<u8>) -> io::Result<()> {
    if tcgetpgrp(terminal)? != getpgrp() {
        return Err(io::ErrorKind::ResourceBusy.into());
    }
    let original = tcgetattr(terminal)?;
    let mut silent = original.clone();
    silent.local_flags.remove(LocalFlags::ECHO | LocalFlags::ECHONL);
    // `TIOCSTI` only appends. So first read any half-typed line out, and push it back after
    // `typed`.
    let mut unbuffered = silent.clone();
    unbuffered.local_flags.remove(LocalFlags::ICANON);
    unbuffered.control_chars[SpecialCharacterIndices::VMIN as usize] = 0;
    unbuffered.control_chars[SpecialCharacterIndices::VTIME as usize] = 0;
    tcsetattr(terminal, SetArg::TCSANOW, &unbuffered)?;
    let _ = terminal.read_to_end(&mut typed);
    let pushed = tcsetattr(terminal, SetArg::TCSANOW, &silent)
        .and_then(|()| typed.iter().try_for_each(|&byte| push_input(terminal, byte)));
    tcsetattr(terminal, SetArg::TCSANOW, &original)?;
    Ok(pushed?)
}

fn raw(mut mode: Termios) -> Termios {
    cfmakeraw(&mut mode);
    mode
}
