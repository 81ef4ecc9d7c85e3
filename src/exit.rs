//! The exit statuses that are steprun's own, not a task's.

use std::fmt;
use std::path::PathBuf;

use nix::errno::Errno;
use steprun_plan::message::{Refusal, RefusalKind, printable};
use steprun_sys::process::End;

pub const OUT_OF_TIME: u8 = 124;
pub const REFUSED: u8 = 125;
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;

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

/// Turns a stage's error into a refusal of this kind, unless it is a refusal already.
pub fn refused(kind: RefusalKind) -> impl Fn(anyhow::Error) -> anyhow::Error {
    move |error| {
        let kind = error.downcast_ref::<Refusal>().map_or(kind, |refusal| refusal.kind);
        let text = format!("{error:#}");
        let mut lines = text.lines();
        let refusal = Refusal::new(kind, lines.next().unwrap_or_default());
        let remedy = lines.next_back().map(Into::into);
        lines.fold(Refusal { remedy, ..refusal }, Refusal::detail).into()
    }
}

pub fn kind_of(error: &anyhow::Error) -> RefusalKind {
    let other =
        if error.is::<clap::Error>() { RefusalKind::BadFlag } else { RefusalKind::CannotStart };
    error.downcast_ref::<Refusal>().map_or(other, |refusal| refusal.kind)
}

/// The one failure that is not status 125.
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
