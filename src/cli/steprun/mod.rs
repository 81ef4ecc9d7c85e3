//! `steprun`: from the command line to a step.

mod implied;
mod lacking;
mod on_behalf;
mod spelling;

use std::ffi::OsString;

use anyhow::{Result, ensure};
use nix::unistd::getpid;

use crate::allocation::AllocationFile;
use crate::message::{Level, Refusal, Voice};
use crate::report::status::StatusStream;
use crate::step;
use crate::sys::privilege;
pub use spelling::{command, parse};

pub fn main() -> u8 {
    let (launcher, mut status) = (getpid(), StatusStream::default());
    let exit_status = super::conclude(Voice { program: "steprun", level: Level::Note }, || {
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
        Refusal::new("steprun does not run setuid, setgid or with file capabilities")
            .remedy("install it with mode 755; a manager that needs privilege calls it as root")
    );
    let words: Vec<OsString> = std::env::args_os().collect();
    let mut options = spelling::options(&words)?;
    *status = StatusStream::claim(options.inputs.status_fd)?;
    let file = options.inputs.allocation.as_deref().map(AllocationFile::read).transpose()?;
    if let Some(user) = file.as_ref().and_then(|file| file.user.as_ref()) {
        options = on_behalf::merge(&words, &options.command, &user.args)?;
    } else {
        options = implied::add(&words, options)?;
    }
    step::run(&options, file, status)
}
