//! `steprun`'s `main`: from the command line to a `StepSpec`, and from there to the exit status.

mod for_root;
mod lacking;
mod on_behalf;
mod spelling;
mod status_fd;
mod to_srun;

use anyhow::{Result, bail, ensure};
use nix::unistd::geteuid;
use steprun_helper::call::{self, CallError, RootHandover};
use steprun_plan::message::{Level, Refusal, RefusalKind};
use steprun_sys::process;

pub use self::spelling::{command, parse};
use self::status_fd::StatusStream;
use self::to_srun::Reason;
use crate::modes::{self, Invocation};
use crate::multinode::outer::SrunHandoff;
use crate::multinode::parallel::nodes::RanksOverNodes;
use crate::render::logger::Logger;
use crate::slurm::copy::{self, Start};
use crate::step::facts;
use crate::step::observer::Observer;

/// What steprun has read and set up as root, when a resource manager has run it as root for a user.
/// For any other start, both fields are empty.
struct ManagersCall {
    /// The bytes of the `--allocation` file, if steprun read that file while it was still root.
    allocation: Option<Vec<u8>>,
    handover: Result<Option<RootHandover>, CallError>,
}

/// Runs `steprun`, and returns its exit status.
pub fn main() -> u8 {
    // This comes before everything else. If a resource manager has run steprun as root for a user,
    // a root process stays behind in `call::begin`, and the rest of this function runs as that
    // user.
    let mut managers_call = ManagersCall { allocation: None, handover: Ok(None) };
    if !process::was_raised_by_exec() {
        let (allocation, handover) = call::begin(for_root::parse_flags, for_root::parse_files);
        managers_call = ManagersCall { allocation, handover };
    }

    let mut status_stream = StatusStream::default();
    let mut start = Start::ByUser;
    let status = super::conclude(Logger { program: "steprun", level: Level::Note }, || {
        ensure_unprivileged()?;
        #[expect(unsafe_code)]
        if matches!(managers_call.handover, Ok(None)) {
            // SAFETY: this process has one thread. No resource manager has run it as root, so it
            // has opened no descriptor yet.
            start = unsafe { copy::begin(SrunHandoff::received()?) }?;
        }
        let outcome = run(managers_call, &start, &mut status_stream);
        if let Err(error) = &outcome {
            status_stream.error(error);
        }
        outcome
    });
    match start.caller() {
        // The steprun that called srun has the same `--status-fd`, and writes the last event itself.
        Some(caller) => caller.say_status(status),
        None => status_stream.end(status),
    }
    status
}

fn ensure_unprivileged() -> Result<()> {
    ensure!(
        !process::was_raised_by_exec(),
        Refusal::cannot_start("steprun does not run setuid, setgid or with file capabilities")
            .remedy("install it with mode 755; a manager that needs privilege calls it as root")
    );
    Ok(())
}

/// Parses the flags and runs the step. `status_stream` is opened as soon as `--status-fd` is known,
/// so that the calling function can report any later error on that stream.
fn run(managers_call: ManagersCall, start: &Start, status_stream: &mut StatusStream) -> Result<u8> {
    if matches!(start, Start::OnlyForMask) {
        return Ok(0);
    }
    let words = start.words();
    let is_typed_by_user = matches!((start, &managers_call.handover), (Start::ByUser, Ok(None)));
    if is_typed_by_user && let Some(reason) = Reason::of(&words) {
        return to_srun::pass(&words, reason);
    }
    let typed = spelling::parse_spec(&words)?;
    *status_stream = StatusStream::claim(typed.inputs.status_fd)?;
    spelling::ensure_one_part(&words, &typed.command)?;

    // An allocation file that steprun read while still root is parsed before any error from that
    // stage is reported, because parsing gives the fuller message. If the file could not be read as
    // root, this process must not try again as another user.
    let ManagersCall { allocation, handover } = managers_call;
    if let (None, Err(error)) = (&allocation, &handover) {
        bail!(refusal_of_root(error));
    }
    let (allocation_file, user) =
        facts::read_allocation(typed.inputs.allocation.as_deref(), allocation.as_deref())?;
    let from_root = handover.map_err(|error| refusal_of_root(&error))?;
    ensure!(
        user.is_none() || from_root.is_some() || !geteuid().is_root(),
        Refusal::cannot_start("root cannot make the unprivileged process that reads a user's step")
            .remedy("see that it may fork, and become uid 65534")
    );

    let spec = match &user {
        Some(user) => on_behalf::merge(&words, &typed.command, &user.args)?,
        None => spelling::with_implied(&words, typed)?,
    };
    ensure!(
        user.is_none() || from_root.is_some() || spec.is_dry_run(),
        Refusal::bad_job("the allocation names a user, and only root can run as another")
            .remedy("leave \"user\" out")
    );
    match modes::run(&spec, Invocation { start, allocation_file, user, from_root }, status_stream) {
        Err(error) if error.is::<RanksOverNodes>() => to_srun::pass(&words, Reason::RanksOverNodes),
        outcome => outcome,
    }
}

fn refusal_of_root(error: &CallError) -> Refusal {
    let (kind, failure) = match error {
        CallError::BadAllocation(failure) => (RefusalKind::BadJob, failure),
        CallError::BadConfig(failure) => (RefusalKind::BadConfig, failure),
        CallError::CannotStart(failure) => (RefusalKind::CannotStart, failure),
    };
    Refusal { remedy: failure.remedy.clone(), ..Refusal::new(kind, &failure.cause) }
}
