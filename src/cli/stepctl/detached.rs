//! `stepctl wait` and `stepctl logs`, for steps that were started with `--async`.

use std::fs::File;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use steprun_ledger::StepView;
use steprun_plan::message::{Notice, Refusal};

use super::{JobFlags, JobSteps, LOGGER, print_json};
use crate::exit;
use crate::modes::detach::Detached;

/// In a job that was requeued ids begin again, so what is kept may be of an earlier step.
fn find(job: &JobSteps, id: &str) -> Result<Detached> {
    let step = Detached::find(job.id.as_deref(), id)?;
    let is_other = |it: &StepView| it.id == id && it.launcher.is_some();
    ensure!(
        !(step.has_ended()? && job.ledger.steps(&job.node)?.iter().any(is_other)),
        Refusal::bad_flag(format!("step {id} was not started with --async"))
            .detail(format!("{} is of an earlier step {id}", step.output().display()))
    );
    Ok(step)
}

/// Wait for steps that --async started, and exit with the highest of their statuses
#[derive(clap::Args)]
pub struct Wait {
    /// The id that steprun printed
    #[arg(value_name = "STEP", required = true)]
    steps: Vec<String>,
    #[command(flatten)]
    flags: JobFlags,
}

impl Wait {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let job = self.flags.find()?;
        let steps = self.steps.iter().map(|step| find(&job, step));
        let steps = steps.collect::<Result<Vec<_>>>()?;
        let mut statuses = Vec::new();
        for (id, step) in self.steps.iter().zip(&steps) {
            let status = step.wait()?;
            if status.is_none() {
                LOGGER.say(&Notice::warning(format!(
                    "step {id} left no status: it was killed with its session or its job, or by a reboot"
                )));
            }
            statuses.push(status.unwrap_or(exit::for_signal(libc::SIGKILL)));
        }
        if self.flags.common.json {
            let ends = self
                .steps
                .iter()
                .zip(&statuses)
                .map(|(id, status)| json!({"id": id, "status": status}));
            print_json(out, &json!({"version": 1, "steps": Vec::from_iter(ends)}))?;
        }
        Ok(statuses.into_iter().max().unwrap_or(0))
    }
}

/// Print the output of a step that --async started
#[derive(clap::Args)]
#[command(mut_arg("json", |flag| flag.hide(true).conflicts_with("step")))]
pub struct Logs {
    /// Go on printing it until the step has ended
    #[arg(short, long)]
    follow: bool,
    /// The id that steprun printed
    #[arg(value_name = "STEP")]
    step: String,
    #[command(flatten)]
    flags: JobFlags,
}

impl Logs {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let step = find(&self.flags.find()?, &self.step)?;
        let path = step.output();
        let mut output =
            File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        loop {
            let is_last = !self.follow || step.has_ended()?;
            io::copy(&mut output, out)?;
            if is_last {
                return Ok(0);
            }
            out.flush()?;
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}
