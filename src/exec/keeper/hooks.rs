//! `--task-prolog` and `--task-epilog`: a program that runs once for each task, on that task's CPUs
//! and GPUs, before or after all the tasks.

use std::fs::File;
use std::rc::Rc;

use anyhow::{Result, bail};
use steprun_plan::message::Notice;

use super::spawner::{Spawner, ensure_ran};
use crate::exec::launch::program::Program;
use crate::exec::supervise::tasks::Cause;
use crate::exec::supervise::watch::Supervisor;
use crate::exit;
use crate::spec::EndPolicy;

/// How the task prologs ended.
pub enum PrologEnd {
    /// All the task prologs succeeded. These files hold what each task's prolog wrote to its
    /// standard output.
    Succeeded(Vec<Rc<File>>),
    /// The step was ended while its task prologs ran, and exits with this status.
    CalledOff(u8),
}

/// Runs the prolog of each task, and waits for them all. Fails if any prolog fails.
pub fn run_prologs(
    spawner: &Spawner<'_>,
    program: &Program,
    supervisor: &mut Supervisor<'_>,
    of_tasks: EndPolicy,
) -> Result<PrologEnd> {
    let policy = EndPolicy {
        noun: "task prolog",
        end_on_failure: true,
        wait_after_first: None,
        ends_leftovers: false,
        ..of_tasks
    };
    let (released, outputs) = spawner.start_prologs(program)?;
    let outcome = supervisor.watch(&released, policy)?;
    ensure_ran(&released, |_| program)?;
    if let Some(signal) = supervisor.asked_to_end {
        return Ok(PrologEnd::CalledOff(exit::for_signal(signal)));
    }
    if matches!(outcome.cause, Some(Cause::OutOfTime | Cause::LauncherKilled)) {
        return Ok(PrologEnd::CalledOff(outcome.status()));
    }
    if outcome.status() != 0 {
        bail!("a task prolog failed, so no task was started");
    }
    Ok(PrologEnd::Succeeded(outputs))
}

/// Runs the epilog of each task, and waits for them all. A failure is a warning, and does not change
/// the step's exit status.
pub fn run_epilogs(
    spawner: &Spawner<'_>,
    program: &Program,
    supervisor: &mut Supervisor<'_>,
    of_tasks: EndPolicy,
) {
    // The epilogs always get at least the grace period, even if the step is out of time.
    let earliest_limit = supervisor.started.elapsed() + of_tasks.grace;
    let policy = EndPolicy {
        noun: "task epilog",
        time_limit: of_tasks.time_limit.map(|limit| limit.max(earliest_limit)),
        end_on_failure: false,
        wait_after_first: None,
        ..of_tasks
    };
    if let Err(error) = start_and_watch_epilogs(spawner, program, supervisor, policy) {
        let text = format!("the task epilog did not run: {error:#}").replace('\n', "; ");
        supervisor.messages.say(Notice::warning(text));
    }
}

fn start_and_watch_epilogs(
    spawner: &Spawner<'_>,
    program: &Program,
    supervisor: &mut Supervisor<'_>,
    policy: EndPolicy,
) -> Result<()> {
    let released = spawner.start_epilogs(program)?;
    supervisor.watch(&released, policy)?;
    ensure_ran(&released, |_| program)
}
