//! The ways to start a step. Each way has the module `step` reserve the step's resources, and the
//! module `exec` run the step's tasks.
//!
//! | module | what it starts |
//! | --- | --- |
//! | `plain` | one step, which this process launches |
//! | `through_srun` | one step of a Slurm job, which `srun` launches |
//! | `sweep` | a step for each item of `--array`, `--each-line` or a grid |
//! | `detach` | any of those in the background, for `--async` |
//! | `per_rank` | one rank of an outer launcher, which this process becomes |
//! | `starter` | a manager's whole job, which this process becomes |
//! | `dry_run` | nothing: it shows the plan |
//!
//! `stages` has the steps from admission to launch that several of those share, and `slips` has the
//! notes on a command line that is probably not what its user meant.

pub mod detach;
mod dry_run;
mod per_rank;
mod plain;
mod slips;
mod stages;
pub mod starter;
pub mod sweep;
mod through_srun;

use anyhow::{Context, Result, ensure};
use steprun_discover::job::{AllocationFile, CpuSource};
use steprun_helper::call::RootHandover;
use steprun_plan::Enforceable;
use steprun_plan::message::{Notice, Refusal};

use self::detach::Side;
use self::detach::dependency::{self, RecordKeptUntilAdmission, WaitOutcome};
use self::plain::Surroundings;
use self::sweep::items::Items;
use crate::multinode::outer::{self, NodeBarrier};
use crate::slurm::copy::Start;
use crate::spec::targets::Targets;
use crate::spec::{Item, ItemSpec, StepSpec};
use crate::step::Step;
use crate::step::admit::Admission;
use crate::step::facts::{Facts, JobSources};
use crate::step::observer::Observer;
use crate::step::user::User;

/// Who started this steprun, and what they passed to it besides flags.
pub struct Invocation<'a> {
    pub start: &'a Start,
    /// The file of `--allocation`.
    pub allocation_file: Option<AllocationFile>,
    /// The user for whom a resource manager has called steprun as root.
    pub user: Option<User>,
    /// If a resource manager has run steprun as root: the config files that were read as root, and
    /// the connection to the process that has stayed root.
    pub from_root: Option<RootHandover>,
}

/// Runs what `spec` asks for, and returns the exit status.
pub fn run(spec: &StepSpec, invocation: Invocation<'_>, observer: &dyn Observer) -> Result<u8> {
    let handoff = invocation.start.handoff();
    let mut items = None;
    if spec.sweep.is_sweep() && handoff.is_none() {
        items = Some(Items::read(&spec.sweep)?);
    }
    ensure!(
        invocation.user.is_none()
            || !(spec.sweep.detach || spec.sweep.is_sweep() || spec.step.dependency.is_some()),
        Refusal::bad_flag("a manager's call is for one step, which it waits for")
    );

    // A steprun that `srun` has started gets `--async` along with the other flags, but must not
    // detach: the steprun that called `srun` has done so already.
    if spec.sweep.detach && handoff.is_none() && !spec.is_dry_run() {
        return match detach::start(spec)? {
            Side::Caller(status) => Ok(status),
            Side::Step(caller) => gather_and_run(spec, items, invocation, &caller),
        };
    }
    gather_and_run(spec, items, invocation, observer)
}

/// Reads the node and the job, waits for any `--dependency`, and runs the step.
fn gather_and_run(
    spec: &StepSpec,
    items: Option<Items>,
    invocation: Invocation<'_>,
    observer: &dyn Observer,
) -> Result<u8> {
    let start = invocation.start;
    let handoff = start.handoff();

    // The nodes of a step connect to each other first, so that a refusal on one node from here on
    // reaches the others.
    let mut barrier = None;
    if matches!(start, Start::Spread(_)) && start.sweep_from().is_none() {
        barrier = NodeBarrier::join()?;
    }
    let targets = Targets::parse(&spec.task)?;
    let facts = gather_facts(spec, &invocation)?;
    detach::prepare(spec, &facts)?;
    let step = Step::new(spec, &targets, &facts, observer);

    // A steprun that `srun` has started does not wait for `--dependency`, since the steprun that
    // called `srun` has waited already.
    if let Some(dependencies) = &spec.step.dependency
        && handoff.is_none()
    {
        match dependency::wait(step, dependencies)? {
            WaitOutcome::AlreadyMet => {}
            WaitOutcome::Cancelled(status) => return Ok(status),
            WaitOutcome::Waited(ticket) => {
                // The wait for `--dependency` may have taken days, so the node and the config are
                // read again.
                let facts = gather_facts(spec, &invocation)?;
                let (observer, predecessor) = RecordKeptUntilAdmission::new(observer, *ticket);
                let mut step = Step::new(spec, &targets, &facts, &observer);
                step.predecessor = Some(&predecessor);
                return run_mode(step, items, invocation, barrier);
            }
        }
    }
    run_mode(step, items, invocation, barrier)
}

/// Runs the step in the way that the flags ask for, such as in a sweep or with `--per-rank`.
fn run_mode(
    step: Step<'_>,
    items: Option<Items>,
    invocation: Invocation<'_>,
    barrier: Option<NodeBarrier>,
) -> Result<u8> {
    let Step { spec, facts, observer, .. } = step;
    let start = invocation.start;
    let handoff = start.handoff();
    if spec.parallel.per_rank {
        return per_rank::run(step);
    }
    if let Some(coordinators_node) = start.sweep_from() {
        return sweep::serve(step, coordinators_node);
    }
    if let Some(items) = items {
        return sweep::run(step, items);
    }
    if let Start::HandedOver(handoff, caller) = start {
        return through_srun::take_over(step, handoff, caller);
    }

    // `srun` has brought one item of a sweep to this node, with the flags of the whole sweep.
    let item;
    let mut step = step;
    if spec.sweep.is_sweep() {
        let from_variables =
            Item::from_variables(&spec.sweep).context("srun has lost the item's variables")?;
        item = ItemSpec::new(spec, from_variables);
        step = step.for_item(&item, observer);
    }
    let facts_read_again = await_late_gpus_if_needed(step);
    step.facts = facts_read_again.as_ref().unwrap_or(facts);
    plain::run(step, Surroundings { handoff, barrier, from_root: invocation.from_root })
}

fn gather_facts(spec: &StepSpec, invocation: &Invocation<'_>) -> Result<Facts> {
    let cpus = if spec.inputs.topology.is_some() {
        CpuSource::Described
    } else if spec.parallel.per_rank {
        outer::cpu_source()
    } else {
        CpuSource::Process
    };
    let sources = JobSources {
        file: invocation.allocation_file.clone(),
        user: invocation.user.clone(),
        cpus,
        defaults: invocation.start.handoff().map(|handoff| handoff.job_defaults.clone()),
    };
    let configs = invocation.from_root.as_ref().map(|from_root| &from_root.configs);
    // Under `--per-rank` only a node's first rank prints the notes on the node and the job. A
    // steprun that `srun` has started to take a step over prints none, because the steprun that
    // called `srun` has printed them.
    let prints_notices = !spec.parallel.per_rank && invocation.start.caller().is_none();
    Facts::gather(spec, sources, configs, prints_notices)
}

/// A GPU whose driver was slow to answer has been left out of the node's GPUs. If the step would
/// have to queue for the other GPUs, this reads the node again with the driver's full timeout,
/// since the slow GPU may be idle.
fn await_late_gpus_if_needed(step: Step<'_>) -> Option<Facts> {
    let Step { spec, facts, .. } = step;
    let may_wait = spec.step.immediate.is_none() && !spec.is_dry_run();
    if !facts.node.has_late_gpus || !may_wait {
        return None;
    }
    let enforceable = Enforceable::nothing("");
    if !Admission::new(step, &facts.request, &enforceable).ok()?.would_wait_for_gpus() {
        return None;
    }
    step.logger.say(&Notice::note("the other GPUs are busy, so the slow one is asked again"));
    facts.with_late_gpus_awaited(spec)
}
