//! `steprun`: from the command line to a step.

mod for_root;
mod lacking;
mod on_behalf;
mod spelling;

use std::ffi::OsString;

use anyhow::{Result, ensure};
use nix::unistd::{geteuid, getpid};
use steprun_helper::call::{self, FromRoot};
use steprun_plan::message::{Level, Refusal, RefusalKind};
use steprun_sys::process;

pub use self::spelling::{command, parse};
use crate::exit::refused;
use crate::logger::Logger;
use crate::report::status::StatusStream;
use crate::{facts, step};

pub fn main() -> u8 {
    // Before all else: if a manager has called us as root for a user, what follows runs as that user.
    let (allocation, from_root) = match process::was_raised_by_exec() {
        true => (None, Ok(None)),
        false => call::take(for_root::parse_line, for_root::parse_files),
    };
    let (launcher, mut status) = (getpid(), StatusStream::default());
    let exit_status = super::conclude(Logger { program: "steprun", level: Level::Note }, || {
        run(allocation, from_root, &mut status).inspect_err(|error| status.error(error))
    });
    if getpid() == launcher {
        status.end(exit_status);
    }
    exit_status
}

fn run(
    allocation: Option<Vec<u8>>,
    from_root: Result<Option<FromRoot>>,
    status: &mut StatusStream,
) -> Result<u8> {
    ensure!(
        !process::was_raised_by_exec(),
        Refusal::cannot_start("steprun does not run setuid, setgid or with file capabilities")
            .remedy("install it with mode 755; a manager that needs privilege calls it as root")
    );
    let words: Vec<OsString> = std::env::args_os().collect();
    let mut options = spelling::options(&words)?;
    *status = StatusStream::claim(options.inputs.status_fd)?;
    spelling::ensure_one_part(&words, &options.command)?;
    let (file, user) =
        facts::read_allocation(options.inputs.allocation.as_deref(), allocation.as_deref())?;
    let from_root = from_root.map_err(refused(RefusalKind::BadConfig))?;
    ensure!(
        user.is_none() || from_root.is_some() || !geteuid().is_root(),
        Refusal::cannot_start("root cannot make the unprivileged process that reads a user's step")
            .remedy("see that it may fork, and become uid 65534")
    );
    options = match &user {
        Some(user) => on_behalf::merge(&words, &options.command, &user.args)?,
        None => spelling::with_implied(&words, options)?,
    };
    ensure!(
        user.is_none() || from_root.is_some() || options.is_dry_run(),
        Refusal::bad_job("the allocation names a user, and only root can run as another")
            .remedy("leave \"user\" out")
    );
    step::run(&mut options, file, user, from_root, status)
}
