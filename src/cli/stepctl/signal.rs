//! `stepctl signal`: sends a signal to the tasks of steps, by way of each step's steprun process.

use std::io::Write;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal::{self, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT};
use nix::sys::signal::Signal::{SIGSTOP, SIGTERM, SIGTSTP};
use nix::unistd::geteuid;
use serde_json::json;
use steprun_ledger::StepView;
use steprun_plan::message::Refusal;

use super::{JobFlags, JobSteps, print_json, selection};
use crate::modes::sweep::request::{SweepRequest, waits_in_its_sweep};
use crate::spec;
use crate::step::lookup;

/// The signals that may be sent to a waiting step, besides SIGSTOP and SIGTSTP. A waiting step has
/// no tasks, so any other signal would do nothing, or end the step's steprun process by accident.
const FOR_WAITING_STEPS: [Signal; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGTERM, SIGCONT];

/// Send a signal to a step's tasks
#[derive(clap::Args)]
pub struct Options {
    /// The signal to send, by name or number
    #[arg(short, long, default_value = "TERM", value_parser = parse_signal)]
    signal: Signal,
    /// A step's id, or a name, which stands for all your steps of that name
    #[arg(value_name = "STEP", required = true)]
    steps: Vec<String>,
    #[command(flatten)]
    flags: JobFlags,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let job = self.flags.find()?;
        let steps = job.ledger.steps(&job.node)?;
        let chosen = self.choose(&steps)?;
        let mut failure =
            Refusal::bad_flag(format!("could not send {} to every step", self.signal));
        for step in &chosen {
            if let Err(error) = self.send(&job, step, &steps) {
                failure = failure.detail(format!("step {}: {error:#}", step.id));
            }
        }
        ensure!(failure.details.is_empty(), failure);
        if self.flags.common.json {
            let ids: Vec<&str> = chosen.iter().map(|step| step.id.as_str()).collect();
            print_json(out, &json!({"version": 1, "signal": self.signal.as_str(), "steps": ids}))?;
        }
        Ok(0)
    }

    /// Returns the steps to signal. The mistake `stepctl signal USR1 3`, with no `-s`, is refused
    /// with a message that shows the right form.
    fn choose<'a>(&self, steps: &'a [StepView]) -> Result<Vec<&'a StepView>, Refusal> {
        let user = geteuid().as_raw();
        for word in &self.steps {
            let is_signal_name = word.parse::<u64>().is_err() && parse_signal(word).is_ok();
            if is_signal_name && lookup::all(word, user, steps).is_empty() {
                let remedy = format!("to send that signal, write --signal={word}");
                return Err(lookup::not_running(word).remedy(remedy));
            }
        }
        selection::named(&self.steps, user, steps)
    }

    fn send(&self, job: &JobSteps, step: &StepView, all_steps: &[StepView]) -> Result<()> {
        if waits_in_its_sweep(step, all_steps) {
            ensure!(
                [SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGTERM].contains(&self.signal),
                "it is the next item of a sweep, and has no tasks yet; TERM cancels it"
            );
            return SweepRequest::cancel_item(&step.id).send(&job.ledger, step);
        }
        if matches!(self.signal, SIGSTOP | SIGTSTP) {
            return stop(job, step);
        }
        ensure!(
            !step.is_waiting || FOR_WAITING_STEPS.contains(&self.signal),
            "it is waiting and has no tasks yet; TERM cancels it"
        );
        job.ledger.signal(step, self.signal)
    }
}

/// Stops a step. A running step gets SIGTSTP, because its steprun process could not pass SIGSTOP on
/// to the tasks. A waiting step gets SIGSTOP, because the kernel discards SIGTSTP for a process in
/// an orphaned process group, as the steprun of an `--async` step is.
fn stop(job: &JobSteps, step: &StepView) -> Result<()> {
    if step.is_waiting {
        job.ledger.signal(step, SIGSTOP)?;
        let steps = job.ledger.steps(&job.node)?;
        let has_started = steps.iter().any(|now| now.launcher == step.launcher && !now.is_waiting);
        if !has_started {
            return Ok(());
        }
        // The step began to run just before SIGSTOP arrived, so its tasks must be stopped too.
        job.ledger.signal(step, SIGCONT)?;
    }
    job.ledger.signal(step, SIGTSTP)
}

fn parse_signal(text: &str) -> Result<Signal, &'static str> {
    spec::parse_signal(text).ok_or("write a signal's name or number, such as USR1 or 10")
}
