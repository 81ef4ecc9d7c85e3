//! The exit statuses that steprun gives of its own accord, as opposed to passing on a task's status.

use std::fmt;
use std::path::PathBuf;

use nix::errno::Errno;
use steprun_plan::message::{Refusal, RefusalKind, printable};
use steprun_sys::process::End;

pub const OUT_OF_TIME: u8 = 124;
pub const REFUSED: u8 = 125;
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;

/// Returns the status that a shell gives to a process killed by `signal`.
pub fn for_signal(signal: i32) -> u8 {
    128 + signal as u8
}

pub fn for_end(end: End) -> u8 {
    match end {
        End::Exited(status) => status,
        End::Killed(signal) => for_signal(signal),
    }
}

pub fn for_error(error: &anyhow::Error) -> u8 {
    match error.downcast_ref::<NotRunnable>() {
        Some(NotRunnable::NotFound(_)) => NOT_FOUND,
        Some(NotRunnable::Rejected(..)) => CANNOT_RUN,
        None => REFUSED,
    }
}

/// Returns the kind by which `--status-fd` and the Slurm plugin report `error`.
pub fn kind_of(error: &anyhow::Error) -> RefusalKind {
    if let Some(refusal) = error.downcast_ref::<Refusal>() {
        refusal.kind
    } else if error.is::<clap::Error>() {
        RefusalKind::BadFlag
    } else {
        RefusalKind::CannotStart
    }
}

/// A task's program cannot be run. As in a shell this exits with 126 or 127, where every other
/// refusal exits with 125.
#[derive(Debug)]
pub enum NotRunnable {
    NotFound(PathBuf),
    Rejected(PathBuf, Errno),
}

impl fmt::Display for NotRunnable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::NotFound(path) | Self::Rejected(path, _)) = self;
        let name = printable(&path.to_string_lossy());
        write!(f, "cannot run {name}: ")?;
        f.write_str(match self {
            Self::NotFound(_) if name.contains('/') => "there is no such file",
            Self::NotFound(_) if name.parse::<u32>().is_ok() => {
                "it is not in PATH\nif it is the value of -I or -K, join them, as in -I30 or --immediate=30"
            }
            Self::NotFound(_) => "it is not in PATH\nfor a file in this directory, put ./ first",
            Self::Rejected(_, Errno::EACCES) => "permission denied\nsee that it is executable",
            Self::Rejected(_, Errno::EISDIR) => "it is a directory",
            Self::Rejected(_, Errno::ENOEXEC) => {
                "it is not a program\nstart a script with #!/bin/sh"
            }
            Self::Rejected(_, Errno::ENOENT) => {
                "its interpreter is missing\ncheck its #! line, and that it has Unix line endings"
            }
            Self::Rejected(_, errno) => errno.desc(),
        })
    }
}

impl std::error::Error for NotRunnable {}
