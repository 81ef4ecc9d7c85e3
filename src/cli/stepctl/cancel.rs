//! `stepctl cancel`: ends steps with SIGTERM, and with SIGKILL after a grace time.

use std::collections::HashSet;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use serde_json::json;
use steprun_ledger::StepView;
use steprun_plan::message::{Notice, Refusal};

use super::selection::{self, key, sweep_key};
use super::{JobFlags, JobSteps, LOGGER, print_json};
use crate::modes::sweep::request::{SweepRequest, waits_in_its_sweep};
use crate::render::logger::user_name;
use crate::render::steps::owner;

/// The pause between two readings of the ledger while cancelled steps are ending.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How long a step may outlast SIGKILL before `stepctl cancel` gives up on the step.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// End steps or sweeps, and return when they have ended
#[derive(clap::Args)]
pub struct Options {
    /// Give the steps' tasks this many seconds between SIGTERM and SIGKILL
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    grace: u32,
    /// End all the steps of this user (a name or a uid), or with STEP only the steps named
    #[arg(short, long, value_name = "USER", value_parser = selection::parse_user)]
    user: Option<u32>,
    /// A step's id, or a name, which stands for all your steps of that name
    #[arg(value_name = "STEP", required_unless_present = "user")]
    steps: Vec<String>,
    #[command(flatten)]
    flags: JobFlags,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let job = self.flags.find()?;
        let steps = job.ledger.steps(&job.node)?;
        let chosen = self.choose(&steps)?;
        cancel_and_wait(&job, &chosen, Duration::from_secs(self.grace.into()))?;
        if self.flags.common.json {
            let ids: Vec<&str> = chosen.iter().map(|step| step.id.as_str()).collect();
            print_json(out, &json!({"version": 1, "steps": ids}))?;
        } else if chosen.is_empty()
            && let Some(user) = self.user
        {
            let name = user_name(user);
            LOGGER.say(&Notice::note(format!("{name} has no running or waiting steps")));
        }
        Ok(0)
    }

    /// Returns the steps to cancel. Refuses all of them if this user may not cancel one of them.
    fn choose<'a>(&self, steps: &'a [StepView]) -> Result<Vec<&'a StepView>, Refusal> {
        let caller = geteuid();
        let user = self.user.unwrap_or(caller.as_raw());
        let chosen = if self.steps.is_empty() {
            selection::of_user(user, steps)
        } else {
            selection::named(&self.steps, user, steps)?
        };
        for step in &chosen {
            let remedy = if self.user.is_some() && step.uid != user {
                format!("--user chooses only among the steps of {}", user_name(user))
            } else if step.uid != caller.as_raw() && !caller.is_root() {
                "only they or root can cancel it".to_owned()
            } else {
                continue;
            };
            let cause = format!("step {} is {}'s", step.id, owner(step));
            return Err(Refusal::bad_flag(cause).remedy(remedy));
        }
        Ok(chosen)
    }
}

/// Cancels the `chosen` steps, and waits until they, and the items of any sweep among them, are no
/// longer listed. Sends SIGKILL to each step that is still there after `grace`.
fn cancel_and_wait(job: &JobSteps, chosen: &[&StepView], grace: Duration) -> Result<()> {
    let cancelled: HashSet<_> = chosen.iter().map(|step| key(step)).collect();
    // Signalling fails for a step that has just ended, and for a sweep's item whose supervising
    // process is just starting.
    let mut not_reached = chosen.to_vec();
    let kill_at = Instant::now() + grace;
    let mut steps = job.ledger.steps(&job.node)?;
    loop {
        for step in std::mem::take(&mut not_reached) {
            if !ask_to_end(job, step, &steps) {
                not_reached.push(step);
            }
        }
        steps = job.ledger.steps(&job.node)?;
        let remaining = steps.iter().filter(|step| {
            cancelled.contains(&key(step))
                || sweep_key(step).is_some_and(|sweep| cancelled.contains(&sweep))
        });
        let remaining: Vec<&StepView> = remaining.collect();
        if remaining.is_empty() {
            return Ok(());
        }
        if Instant::now() >= kill_at {
            for step in remaining {
                kill(job, step, &steps, kill_at + KILL_TIMEOUT)?;
            }
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Asks a step to end. Returns false if the request may not have arrived, and should be repeated.
fn ask_to_end(job: &JobSteps, step: &StepView, all_steps: &[StepView]) -> bool {
    if !waits_in_its_sweep(step, all_steps) {
        return job.ledger.cancel(step).is_ok();
    }
    let _ = SweepRequest::cancel_item(&step.id).send(&job.ledger, step);
    let is_still_waiting = all_steps.iter().any(|now| key(now) == key(step) && now.is_waiting);
    !is_still_waiting
}

/// Sends SIGKILL to a step. Fails only if the step is still there after `deadline`.
fn kill(job: &JobSteps, step: &StepView, all_steps: &[StepView], deadline: Instant) -> Result<()> {
    let outcome = if waits_in_its_sweep(step, all_steps) {
        Err(anyhow!("its sweep does not answer"))
    } else {
        job.ledger.signal(step, Signal::SIGKILL)
    };
    if Instant::now() <= deadline {
        return Ok(());
    }
    match outcome {
        Ok(()) => bail!("cannot end step {}: its processes outlast SIGKILL", step.id),
        Err(error) => bail!("cannot end step {}: {error:#}", step.id),
    }
}
