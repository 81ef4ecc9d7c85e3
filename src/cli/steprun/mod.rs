//! `steprun`: from the command line to a step.

mod lacking;
mod on_behalf;
mod spelling;

use std::ffi::OsString;

use anyhow::{Result, ensure};
use nix::unistd::getpid;
use steprun_plan::message::{Level, Refusal};
use steprun_sys::privilege;

pub use self::spelling::{command, parse};
use crate::logger::Logger;
use crate::report::status::StatusStream;
use crate::{facts, step};

pub fn main() -> u8 {
    let (launcher, mut status) = (getpid(), StatusStream::default());
    let exit_status = super::conclude(Logger { program: "steprun", level: Level::Note }, || {
        run(&mut status).inspect_err(|error| status.error(error))
    });
    if getpid() == launcher {
        status.end(exit_status);
    }
    exit_status
}

fn run(status: &mut StatusStream) -> Result<u8> {
    ensure!(
        !privilege::was_raised_by_exec(),
        Refusal::bad_flag("steprun does not run setuid, setgid or with file capabilities")
            .remedy("install it with mode 755; a manager that needs privilege calls it as root")
    );
    let words: Vec<OsString> = std::env::args_os().collect();
    let mut options = spelling::options(&words)?;
    *status = StatusStream::claim(options.inputs.status_fd)?;
    let (file, user) = facts::read_allocation(options.inputs.allocation.as_deref())?;
    options = match &user {
        Some(user) => on_behalf::merge(&words, &options.command, &user.args)?,
        None => spelling::with_implied(&words, options)?,
    };
    step::run(&options, file, user, status)
}
