//! `stepctl gpus`: shows every GPU of the machine, and marks the GPUs that this user may use.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use steprun_discover::job::{CpuSource, Job, node_daemon};
use steprun_discover::machine::activity::Activity;
use steprun_discover::machine::driver::{self, DriverFailure};
use steprun_ledger::{GpuHold, StepView};
use steprun_plan::node::NodeIndex;
use steprun_plan::policy::OutsideJobs;

use super::{JobFlags, JobSteps, print_json};
use crate::modes::sweep::label;
use crate::render::gpus::{GpuCondition, GpuView, MachineView, OutsiderView};
use crate::step::gpu_state::{GpuState, Outsider};

/// The escape sequence that clears a terminal and moves the cursor to the top left corner.
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// Show each GPU's memory and load, and who is using the GPU
#[derive(clap::Args)]
pub struct Options {
    /// Show the GPUs again every SECONDS until interrupted; --json then prints a line each time
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "2")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    watch: Option<u16>,
    #[command(flatten)]
    flags: JobFlags,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        driver::keep();
        let job = self.flags.find()?;
        let access = GpuAccess::find(&self.flags, &job)?;
        loop {
            self.print_once(out, &job, &access)?;
            let Some(seconds) = self.watch else { return Ok(0) };
            out.flush()?;
            std::thread::sleep(Duration::from_secs(seconds.into()));
        }
    }

    fn print_once(&self, out: &mut dyn Write, job: &JobSteps, access: &GpuAccess) -> Result<()> {
        let snapshot = Snapshot::take(job, access)?;
        let view = snapshot.view(job, access);
        let is_watching = self.watch.is_some();
        if self.flags.common.json && is_watching {
            writeln!(out, "{}", view.json())?;
        } else if self.flags.common.json {
            print_json(out, &view.json())?;
        } else if is_watching && io::stdout().is_terminal() {
            write!(out, "{CLEAR_SCREEN}{}", view.text())?;
        } else {
            write!(out, "{}", view.text())?;
        }
        Ok(())
    }
}

/// What the GPU driver reported about the machine's GPUs at one moment, and which steps had
/// reserved those GPUs.
pub struct Snapshot {
    /// The driver's answer for each GPU that this process can open, in ascending order of the GPUs.
    answers: Vec<Result<Activity, DriverFailure>>,
    pub steps: Vec<StepView>,
    holds: Vec<GpuHold>,
}

impl Snapshot {
    pub fn take(job: &JobSteps, access: &GpuAccess) -> Result<Self> {
        // The GPU driver can take seconds to answer. The list of steps is read from the ledger
        // after the driver has answered, so that the list is fresh.
        let answers = job.node.activity(&access.reachable);
        let mut steps = job.ledger.steps(&job.node)?;
        label::reveal(&mut steps);
        let holds = job.ledger.gpu_holds(&job.node)?;
        Ok(Self { answers, steps, holds })
    }

    /// Adds the steps of all the jobs on the node other than `job`, and the resources that those
    /// steps have reserved.
    pub fn add_other_jobs(&mut self, job: &JobSteps) -> Result<()> {
        for ledger in job.ledger.of_other_jobs()? {
            self.steps.extend(ledger.steps(&job.node)?);
            self.holds.extend(ledger.gpu_holds(&job.node)?);
        }
        Ok(())
    }

    /// Puts together, for each GPU, the driver's figures, the steps that hold the GPU, and the
    /// processes outside steprun that use it.
    pub fn view<'a>(&'a self, job: &'a JobSteps, access: &'a GpuAccess) -> MachineView<'a> {
        let mut answers = self.answers.iter().cloned();
        let mut gpus = Vec::new();
        for index in job.node.gpu_indices() {
            let answer = if access.reachable.contains(&index) { answers.next() } else { None };
            gpus.push(gpu_view(index, answer, job, access, &self.steps, &self.holds));
        }
        let waiting = self.steps.iter().filter(|step| step.is_waiting);
        let waiting_steps = waiting.filter(|step| !step.uses.gpus.is_empty()).count();
        MachineView { gpus, waiting_steps, restriction: &access.restriction }
    }
}

/// Which of the machine's GPUs this user may use, and which resource manager hands out the others.
pub struct GpuAccess {
    /// The GPUs that a step could be given if it were started from where `stepctl` runs.
    usable: Vec<NodeIndex>,
    /// Why this user may use only some of the machine's GPUs, in words.
    restriction: String,
    /// The GPUs about which the driver can be asked, in ascending order.
    reachable: Vec<NodeIndex>,
    /// The resource manager that hands out this machine's GPUs, if there is one.
    manager: Option<&'static str>,
    /// The GPUs that the resource manager has given to the job that `stepctl` runs in.
    of_own_job: Vec<NodeIndex>,
}

impl GpuAccess {
    pub fn find(flags: &JobFlags, job: &JobSteps) -> Result<Self> {
        let all_gpus: Vec<NodeIndex> = job.node.gpu_indices().collect();
        let mut access = Self {
            usable: all_gpus.clone(),
            restriction: String::new(),
            reachable: all_gpus,
            manager: None,
            of_own_job: Vec::new(),
        };
        if let Some(allocation) = &job.allocation {
            access.usable = allocation.gpus.clone();
            access.restriction = restriction(allocation);
            access.reachable.retain(|gpu| {
                allocation.gpus.contains(gpu) || allocation.openable_gpus.contains(gpu)
            });
        }
        let is_from_file = flags.allocation.allocation.is_some();
        if is_from_file || flags.common.config()?.gres.outside_jobs == OutsideJobs::Allow {
            return Ok(access);
        }
        // With `--job`, the job that `stepctl` runs in is not the job whose steps are shown.
        let own_job = match &job.allocation {
            Some(allocation) => allocation.clone(),
            None => Job::find(&job.node, None, CpuSource::Process)?,
        };
        access.manager = node_daemon::around(&own_job, &job.node);
        // A container limits which GPUs this process has, but is no resource manager: it does not
        // hand the other GPUs to jobs.
        if access.manager.is_none() && own_job.manager != Some("container") {
            access.manager = own_job.manager;
            access.of_own_job = own_job.gpus.clone();
        }
        Ok(access)
    }

    /// The resource manager that may have given `gpu` to a job other than this process's job.
    fn manager_of(&self, gpu: NodeIndex) -> Option<&'static str> {
        if self.of_own_job.contains(&gpu) { None } else { self.manager }
    }
}

/// Says why a process with this allocation may use only some of the machine's GPUs.
fn restriction(allocation: &Job) -> String {
    if let Some(variable) = allocation.narrowed_by {
        format!("{variable} is set")
    } else if let Some(step) = &allocation.parent_step {
        format!("the shell is inside step {step}")
    } else if let Some(job) = &allocation.job {
        format!("the shell is in job {job}")
    } else if allocation.gpus == allocation.openable_gpus {
        "it cannot open the other GPUs".into()
    } else {
        format!("its GPUs come from {}", allocation.sources.gpus)
    }
}

/// Gathers what is known of one GPU. `answer` is `None` if the driver was not asked about the GPU.
fn gpu_view<'a>(
    index: NodeIndex,
    answer: Option<Result<Activity, DriverFailure>>,
    job: &'a JobSteps,
    access: &GpuAccess,
    steps: &'a [StepView],
    holds: &[GpuHold],
) -> GpuView<'a> {
    let gpu = &job.node[index];
    let mut view = GpuView {
        index,
        gpu,
        is_usable_here: access.usable.contains(&index),
        activity: None,
        condition: GpuCondition::OutOfReach,
        holders: Vec::new(),
        sharers: Vec::new(),
        outsiders: Vec::new(),
        manager: access.manager_of(index),
    };
    for step in steps.iter().filter(|step| !step.is_waiting) {
        // If a step's record in the ledger cannot be read, the step may have reserved any GPU.
        if step.claim.as_ref().is_none_or(|claim| claim.gpus.contains(&index)) {
            view.holders.push(step);
        } else if step.uses.gpus.contains(&index) {
            view.sharers.push(step);
        }
    }
    let Some(answer) = answer else { return view };
    let state = match &gpu.fault {
        Some(fault) => GpuState::Faulty(fault.clone()),
        None => GpuState::of(index, &answer, holds),
    };
    view.activity = answer.ok();
    view.outsiders = state.outsiders().iter().map(outsider_view).collect();
    view.condition = match state {
        GpuState::Faulty(cause) | GpuState::Unchecked(cause) => GpuCondition::Fault(cause),
        _ if state.is_free() => GpuCondition::Free,
        _ => GpuCondition::InUse,
    };
    view
}

fn outsider_view(outsider: &Outsider) -> OutsiderView {
    OutsiderView {
        pid: outsider.pid,
        uid: outsider.uid,
        program: outsider.program.clone(),
        memory_bytes: outsider.bytes,
        text: outsider.text(),
    }
}
