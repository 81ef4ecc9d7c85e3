//! `stepctl gpus`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use steprun_ledger::StepView;

use super::{JobFlags, JobSteps};
use crate::outsiders;
use crate::report::gpus::{self, GpuView};

/// Show each GPU's memory, load, holders and outsiders
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    flags: JobFlags,
    /// Show it again this often, until interrupted; JSON then comes as one line each time
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "2")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    watch: Option<u16>,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let job = self.flags.find()?;
        loop {
            let steps = job.ledger.steps(&job.node)?;
            let views = views(&job, &steps);
            let wants_gpus = |step: &&StepView| step.is_waiting && !step.uses.gpus.is_empty();
            let waiting = steps.iter().filter(wants_gpus).count();
            match (self.flags.common.json, self.watch) {
                (true, None) => super::print_json(out, &gpus::json(&views, waiting))?,
                (true, Some(_)) => writeln!(out, "{}", gpus::json(&views, waiting))?,
                (false, Some(_)) if io::stdout().is_terminal() => {
                    write!(out, "\x1b[H\x1b[J{}", gpus::text(&views, waiting))?
                }
                (false, _) => write!(out, "{}", gpus::text(&views, waiting))?,
            }
            let Some(seconds) = self.watch else { return Ok(0) };
            out.flush()?;
            std::thread::sleep(Duration::from_secs(seconds.into()));
        }
    }
}

fn views<'a>(job: &'a JobSteps, steps: &'a [StepView]) -> Vec<GpuView<'a>> {
    let view = |(&index, activity): (_, Result<_, String>)| {
        let running = || steps.iter().filter(|step| !step.is_waiting);
        let holds =
            |step: &&StepView| step.claim.as_ref().is_none_or(|it| it.gpus.contains(&index));
        let shares = |step: &&StepView| !holds(step) && step.uses.gpus.contains(&index);
        GpuView {
            index,
            gpu: &job.node[index],
            holders: running().filter(holds).collect(),
            sharers: running().filter(shares).collect(),
            outsiders: activity.as_ref().map(outsiders::among).unwrap_or_default(),
            activity,
        }
    };
    job.gpus.iter().zip(job.node.activity(&job.gpus)).map(view).collect()
}
