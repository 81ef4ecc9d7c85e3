//! `stepctl cancel`.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use serde_json::json;
use steprun_ledger::StepView;
use steprun_plan::message::Refusal;

use super::signal::chosen;
use super::{JobFlags, print_json};
use crate::render::steps::owner;

/// End steps or sweeps, running or waiting, and return when they have ended
#[derive(clap::Args)]
pub struct Options {
    /// How long their tasks have between SIGTERM and SIGKILL
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    grace: u32,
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
        for step in &chosen {
            let refusal = Refusal::bad_flag(format!("step {} is {}'s", step.id, owner(step)));
            ensure!(
                geteuid().is_root() || step.uid == geteuid().as_raw(),
                refusal.remedy("only they or root can cancel it")
            );
        }
        // One that has just ended cannot be signalled. One that cannot be for another reason stays.
        for step in &chosen {
            let _ = job.ledger.cancel(step);
        }
        let is_left = |now: &StepView| {
            let is_of = |id: &String| *id == now.id || now.sweep.as_ref() == Some(id);
            chosen.iter().any(|step| step.uid == now.uid && is_of(&step.id))
        };
        let kill_at = Instant::now() + Duration::from_secs(self.grace.into());
        loop {
            let mut left = job.ledger.steps(&job.node)?;
            left.retain(is_left);
            if left.is_empty() {
                break;
            }
            for step in left.iter().filter(|_| Instant::now() >= kill_at) {
                let outcome = job.ledger.signal(step, Signal::SIGKILL);
                let is_overdue = Instant::now() > kill_at + Duration::from_secs(10);
                let cause =
                    outcome.err().map_or("it outlasts SIGKILL".into(), |it| format!("{it:#}"));
                ensure!(!is_overdue, "cannot end step {}: {cause}", step.id);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        if self.flags.common.json {
            let ids = Vec::from_iter(chosen.iter().map(|step| &step.id));
            print_json(out, &json!({"version": 1, "steps": ids}))?;
        }
        Ok(0)
    }
}
