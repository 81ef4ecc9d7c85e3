//! `stepctl gpus`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use steprun_discover::job::{CpuSource, node_daemon};
use steprun_discover::machine::activity::Activity;
use steprun_discover::machine::driver::{self, Failure};
use steprun_ledger::{GpuHold, StepView};
use steprun_plan::node::NodeIndex;
use steprun_plan::policy::OutsideJobs;

use super::{JobFlags, JobSteps};
use crate::render::gpus::{self, GpuView};
use crate::step::gpu_state::GpuState;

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
        driver::keep();
        let job = self.flags.find()?;
        let managed = ManagedGpus::find(&self.flags, &job)?;
        loop {
            // The driver is the slow one, so the ledger is read after it.
            let snapshot = job.node.activity(&job.gpus);
            let steps = job.ledger.steps(&job.node)?;
            let views = views(&job, snapshot, &job.ledger.gpu_holds(&job.node)?, &steps, &managed);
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

/// The GPUs that a resource manager hands out, apart from those of the caller's own job.
struct ManagedGpus {
    manager: Option<&'static str>,
    own: Vec<NodeIndex>,
}

impl ManagedGpus {
    fn find(flags: &JobFlags, job: &JobSteps) -> Result<Self> {
        // A file says which GPUs are the caller's, and standard input can be read only once.
        let is_from_file = flags.allocation.allocation.is_some();
        if is_from_file || flags.common.config()?.gres.outside_jobs == OutsideJobs::Allow {
            return Ok(Self { manager: None, own: Vec::new() });
        }
        let (allocation, _) = flags.allocation.allocation(&job.node, CpuSource::Process)?;
        Ok(match node_daemon::around(&allocation, &job.node) {
            Some(daemon) => Self { manager: Some(daemon), own: Vec::new() },
            None => Self { manager: allocation.manager, own: allocation.gpus.clone() },
        })
    }

    fn manager_of(&self, gpu: NodeIndex) -> Option<&'static str> {
        if self.own.contains(&gpu) { None } else { self.manager }
    }
}

fn views<'a>(
    job: &'a JobSteps,
    snapshot: Vec<Result<Activity, Failure>>,
    gpu_holds: &[GpuHold],
    steps: &'a [StepView],
    managed: &ManagedGpus,
) -> Vec<GpuView<'a>> {
    let view = |(&index, activity): (&NodeIndex, Result<Activity, Failure>)| {
        let running = || steps.iter().filter(|step| !step.is_waiting);
        let holds =
            |step: &&StepView| step.claim.as_ref().is_none_or(|it| it.gpus.contains(&index));
        let shares = |step: &&StepView| !holds(step) && step.uses.gpus.contains(&index);
        GpuView {
            index,
            gpu: &job.node[index],
            holders: running().filter(holds).collect(),
            sharers: running().filter(shares).collect(),
            state: match &job.node[index].fault {
                Some(fault) => GpuState::Faulty(fault.clone()),
                None => GpuState::of(index, &activity, gpu_holds),
            },
            activity: activity.ok(),
            manager: managed.manager_of(index),
        }
    };
    job.gpus.iter().zip(snapshot).map(view).collect()
}
