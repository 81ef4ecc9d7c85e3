//! `steprun`: from the command line to a step.

mod for_root;
mod lacking;
mod on_behalf;
mod spelling;
mod to_srun;

use anyhow::{Result, ensure};
use nix::unistd::{geteuid, getpid};
use steprun_helper::call::{self, FromRoot};
use steprun_plan::message::{Level, Refusal, RefusalKind};
use steprun_sys::process;

pub use self::spelling::{command, parse};
use self::to_srun::Reason;
use crate::exit::refused;
use crate::modes;
use crate::multinode::outer::SrunHandoff;
use crate::multinode::parallel::nodes::RanksOverNodes;
use crate::render::logger::Logger;
use crate::render::status::StatusStream;
use crate::slurm::copy::{self, Start};
use crate::step::facts;

pub fn main() -> u8 {
    // Before all else: if a manager has called us as root for a user, what follows runs as that user.
    let (allocation, from_root) = match process::was_raised_by_exec() {
        true => (None, Ok(None)),
        false => call::take(for_root::parse_line, for_root::parse_files),
    };
    let launcher = getpid();
    let mut status = StatusStream::default();
    let mut start = Start::ByUser;
    let exit_status = super::conclude(Logger { program: "steprun", level: Level::Note }, || {
        ensure_unprivileged()?;
        #[expect(unsafe_code)]
        if matches!(from_root, Ok(None)) {
            // SAFETY: this process has one thread, and outside a manager's call has opened nothing.
            start = unsafe { copy::begin(SrunHandoff::received()?) }?;
        }
        run(allocation, from_root, &start, &mut status).inspect_err(|error| status.error(error))
    });
    if getpid() == launcher {
        match start.caller() {
            // The caller has the status stream too, and ends it.
            Some(caller) => caller.say_status(exit_status),
            None => status.end(exit_status),
        }
    }
    exit_status
}

fn ensure_unprivileged() -> Result<()> {
    ensure!(
        !process::was_raised_by_exec(),
        Refusal::cannot_start("steprun does not run setuid, setgid or with file capabilities")
            .remedy("install it with mode 755; a manager that needs privilege calls it as root")
    );
    Ok(())
}

fn run(
    allocation: Option<Vec<u8>>,
    from_root: Result<Option<FromRoot>>,
    start: &Start,
    status: &mut StatusStream,
) -> Result<u8> {
    if matches!(start, Start::OnlyForMask) {
        return Ok(0);
    }
    let words = start.words();
    let is_users_own = matches!((start, &from_root), (Start::ByUser, Ok(None)));
    if is_users_own && let Some(reason) = Reason::of(&words) {
        return to_srun::pass(&words, reason);
    }
    let mut options = spelling::options(&words)?;
    *status = StatusStream::claim(options.inputs.status_fd)?;
    spelling::ensure_one_part(&words, &options.command)?;
    let from_root = match from_root {
        // Root has failed before it had the allocation, and this process is no longer root.
        Err(error) if allocation.is_none() => {
            let is_unreadable = error.is::<std::io::Error>();
            let kind = if is_unreadable { RefusalKind::BadJob } else { RefusalKind::CannotStart };
            return Err(refused(kind)(error));
        }
        outcome => outcome,
    };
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
    match modes::run(&mut options, file, user, from_root, start, status) {
        Err(error) if error.is::<RanksOverNodes>() => to_srun::pass(&words, Reason::RanksOverNodes),
        outcome => outcome,
    }
}
