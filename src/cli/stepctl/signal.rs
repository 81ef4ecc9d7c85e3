//! `stepctl signal`.

use std::io::Write;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal::{self, *};
use nix::unistd::geteuid;
use serde_json::json;
use steprun_ledger::StepView;
use steprun_plan::message::Refusal;

use super::{JobFlags, JobSteps, print_json};
use crate::exec::supervise::signals;

/// Any other would end a waiting step by accident, or do nothing.
const FOR_WAITERS: [Signal; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGTERM, SIGCONT];

/// Send a signal to a step's tasks
#[derive(clap::Args)]
pub struct Options {
    /// The signal, by name or number
    #[arg(short, long, default_value = "TERM", value_parser = parse_signal)]
    signal: Signal,
    /// A step's id, or the name of one or more of your own steps
    #[arg(value_name = "STEP", required = true)]
    steps: Vec<String>,
    #[command(flatten)]
    flags: JobFlags,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let job = self.flags.find()?;
        let steps = job.ledger.steps(&job.node)?;
        let chosen = chosen(&self.steps, &steps)?;
        let mut failure =
            Refusal::bad_flag(format!("could not send {} to every step", self.signal));
        for step in &chosen {
            if let Err(error) = self.send(&job, step) {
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

    fn send(&self, job: &JobSteps, step: &StepView) -> Result<()> {
        if matches!(self.signal, SIGSTOP | SIGTSTP) {
            return stop(job, step);
        }
        ensure!(
            !step.is_waiting || FOR_WAITERS.contains(&self.signal),
            "it is waiting and has no tasks yet; TERM cancels it"
        );
        job.ledger.signal(step, self.signal)
    }
}

/// A running step gets `SIGTSTP`, since its launcher could not pass `SIGSTOP` on to the tasks. A
/// waiting step gets `SIGSTOP`, since the kernel discards `SIGTSTP` for one that is detached.
fn stop(job: &JobSteps, step: &StepView) -> Result<()> {
    if step.is_waiting {
        job.ledger.signal(step, SIGSTOP)?;
        let now = job.ledger.steps(&job.node)?;
        let has_started = now.iter().any(|it| it.launcher == step.launcher && !it.is_waiting);
        if !has_started {
            return Ok(());
        }
        job.ledger.signal(step, SIGCONT)?;
    }
    job.ledger.signal(step, SIGTSTP)
}

/// The steps that `words` name. A sweep stands for its items, and passes signals on to them.
pub fn chosen<'a>(words: &[String], steps: &'a [StepView]) -> Result<Vec<&'a StepView>, Refusal> {
    let mut chosen = Vec::new();
    for word in words {
        chosen.extend(named(word, steps)?);
    }
    let ids = Vec::from_iter(chosen.iter().map(|step| &step.id));
    chosen.retain(|step| step.sweep.as_ref().is_none_or(|sweep| !ids.contains(&sweep)));
    // Waiters first, or ending a holder would start one of them.
    chosen.sort_by_key(|step| (!step.is_waiting, std::ptr::from_ref(*step)));
    chosen.dedup_by_key(|step| std::ptr::from_ref(*step));
    Ok(chosen)
}

fn named<'a>(word: &str, steps: &'a [StepView]) -> Result<Vec<&'a StepView>, Refusal> {
    let is_ours = |step: &StepView| step.uid == geteuid().as_raw();
    let readings: [&dyn Fn(&&StepView) -> bool; 3] =
        [&|step| step.id == word && is_ours(step), &|step| step.id == word, &|step| {
            step.name == word && is_ours(step)
        }];
    let mut matches = readings.into_iter().map(|is_meant| steps.iter().filter(is_meant).collect());
    matches.find(|found: &Vec<_>| !found.is_empty()).ok_or_else(|| {
        let is_a_signal = word.parse::<u64>().is_err() && parse_signal(word).is_ok();
        Refusal::bad_flag(format!("no step \"{word}\" is running or waiting in this job")).remedy(
            if is_a_signal {
                format!("to send that signal, write --signal={word}")
            } else {
                "`stepctl steps` lists them".into()
            },
        )
    })
}

fn parse_signal(text: &str) -> Result<Signal, String> {
    signals::parse(text).ok_or("write a signal's name or number, such as USR1 or 10".into())
}
