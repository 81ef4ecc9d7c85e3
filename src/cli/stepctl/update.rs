//! `stepctl update`: changes a step that has already been submitted.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;
use serde_json::json;
use steprun_ledger::StepView;
use steprun_plan::message::{Notice, Refusal};

use super::{JobFlags, JobSteps, LOGGER, print_json};
use crate::modes::sweep::request::SweepRequest;
use crate::render::steps::owner;
use crate::step::lookup;

/// How long `stepctl update --limit` waits for a sweep to accept a new limit on its running items,
/// and the pause before it asks the sweep again.
const LIMIT_TIMEOUT: Duration = Duration::from_secs(60);
const LIMIT_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Move a step forward in the queue, or limit a sweep's running items
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct Options {
    /// Let the step start before your other waiting steps; for root, before all users' steps
    #[arg(long, group = "change")]
    top: bool,
    /// Let at most N items of the sweep run at once; with 0, the running items finish, and no more
    /// start until the limit is raised
    #[arg(long, value_name = "N", group = "change")]
    limit: Option<u32>,
    /// A step's id, or the name of one of your steps
    #[arg(value_name = "STEP")]
    step: String,
    #[command(flatten)]
    flags: JobFlags,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let job = self.flags.find()?;
        let steps = job.ledger.steps(&job.node)?;
        let caller = geteuid();
        let step = lookup::one(&self.step, caller.as_raw(), &steps)?
            .ok_or_else(|| lookup::not_running(&self.step))?;
        ensure!(
            step.uid == caller.as_raw() || caller.is_root(),
            Refusal::bad_flag(format!("step {} is {}'s", step.id, owner(step)))
                .remedy("only they or root can change it")
        );
        if let Some(limit) = self.limit {
            set_limit(&job, step, limit)?;
        }
        let mut position = None;
        if self.top {
            position = move_to_top(&job, step, &steps)?;
        }
        if self.flags.common.json {
            print_json(out, &json!({"version": 1, "step": step.id, "position": position}))?;
        } else if let Some(position) = position {
            LOGGER
                .say(&Notice::note(format!("step {} is number {position} in the queue", step.id)));
        }
        Ok(0)
    }
}

/// Has a sweep change how many items it runs at once, and waits until the sweep's record in the
/// ledger shows the new limit.
fn set_limit(job: &JobSteps, sweep: &StepView, limit: u32) -> Result<()> {
    let id = &sweep.id;
    if sweep.progress.is_none() {
        let remedy = match (&sweep.sweep, &sweep.dependency) {
            (Some(its_sweep), _) => format!("it is an item of sweep {its_sweep}; name that sweep"),
            (None, Some(_)) => "a sweep takes a limit once its --dependency has ended".into(),
            (None, None) if job.id.is_some() => {
                "in a Slurm job, run this on the node where the sweep was started".into()
            }
            (None, None) => "name a step that has --array, --param or --each-line".into(),
        };
        let cause = format!("--limit is for a sweep, and step {id} is not a sweep that runs here");
        return Err(Refusal::bad_flag(cause).remedy(remedy).into());
    }
    let give_up_at = Instant::now() + LIMIT_TIMEOUT;
    loop {
        let sent = SweepRequest::SetLimit(limit).send(&job.ledger, sweep);
        sent.with_context(|| format!("cannot change sweep {id}"))?;
        std::thread::sleep(LIMIT_RETRY_INTERVAL);
        let steps = job.ledger.steps(&job.node)?;
        let Some(now) = steps.iter().find(|step| step.id == *id && step.uid == sweep.uid) else {
            return Ok(());
        };
        if now.progress.as_ref().is_some_and(|progress| progress.limit == Some(limit as usize)) {
            return Ok(());
        }
        ensure!(
            Instant::now() < give_up_at,
            Refusal::busy(format!("sweep {id} has not taken up the new limit"))
                .remedy("if it is stopped, continue it with `stepctl signal -s CONT`")
        );
    }
}

/// Moves a waiting step, or the item of a sweep that is waiting now, to the front of the queue. Returns the
/// new position in the queue, or `None` if the step has started meanwhile.
fn move_to_top(job: &JobSteps, step: &StepView, steps: &[StepView]) -> Result<Option<usize>> {
    let Some(queued) = queued_part_of(step, steps) else {
        let (state, remedy) = match (&step.dependency, step.state) {
            (Some(_), _) => ("is waiting for its --dependency", "move it once it is in the queue"),
            (None, "stopped") => ("is stopped", "continue it with `stepctl signal -s CONT`"),
            (None, _) if step.progress.is_some() => (
                "is a sweep, and none of its items is in the queue now",
                "a sweep queues an item only while it has items left and is under its --limit",
            ),
            (None, _) => ("is not waiting", "`stepctl steps` shows which steps wait"),
        };
        return Err(Refusal::bad_flag(format!("step {} {state}", step.id)).remedy(remedy).into());
    };
    job.ledger.move_to_top(queued).with_context(|| format!("cannot move step {}", step.id))?;
    let steps_now = job.ledger.steps(&job.node)?;
    Ok(queued_part_of(step, &steps_now).and_then(|moved| moved.position))
}

/// Finds `step` among `steps` if the step is in the queue. For a sweep, finds its item that is in the queue.
fn queued_part_of<'a>(step: &StepView, steps: &'a [StepView]) -> Option<&'a StepView> {
    steps.iter().find(|other| {
        let is_step_or_item = other.id == step.id || other.sweep.as_ref() == Some(&step.id);
        is_step_or_item && other.uid == step.uid && other.position.is_some()
    })
}
