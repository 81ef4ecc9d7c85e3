//! One step from its inputs to its exit status: the stages, in order.
#![forbid(unsafe_code)]

mod account;
mod admission;
mod commands;
mod details;
mod dry_run;
mod enforcement;
mod facts;
mod memory_nodes;
mod mpi;
mod nodes;
mod options;
mod per_rank;
mod processes;
mod rank_keeper;
mod rehearsal;
mod srun;
mod start;
mod task_counts;
mod tasks;
mod waves;

use anyhow::Result;

use self::admission::ensure_can_launch;
use self::dry_run::show;
use self::enforcement::Enforcement;
use self::facts::Facts;
use self::mpi::Peers;
use self::nodes::Span;
use crate::allocation::{Allocation, AllocationFile};
use crate::config::Config;
use crate::environment::World;
use crate::hold::Ticket;
use crate::launch::targets::Targets;
use crate::message::{Refusal, Voice};
use crate::node::Node;
use crate::outer::{Meeting, Spread};
use crate::plan::{self, Held, Inputs, NoPlan, Plan};
use crate::report::status::StatusStream;
pub use options::{InputFlags, Options, StepFlags};

/// A step that has its plan, and holds what it needs.
struct Step<'a> {
    options: &'a Options,
    targets: Targets,
    config: &'a Config,
    node: &'a Node,
    allocation: &'a Allocation,
    plan: Plan,
    world: World,
    peers: Peers,
    status: &'a StatusStream,
    voice: Voice,
    ticket: Ticket,
}

/// Returns the exit status. A step's keeper returns from this too, as a process of its own.
pub fn run(options: &Options, file: Option<AllocationFile>, status: &StatusStream) -> Result<u8> {
    let spread = Spread::received()?;
    // From here on, a refusal reaches the step's other nodes.
    let meeting = if spread.is_some() { Meeting::join()? } else { None };
    let targets = Targets::parse(&options.task)?;
    let facts = Facts::gather(options, file, spread.as_ref())?;
    let Facts { config, node, allocation, request } = &facts;
    if options.parallel.per_rank {
        return per_rank::run(options, config, node, allocation, request.clone());
    } else if options.is_dry_run() {
        return dry_run::run(options, &facts, spread);
    }

    let enforcement = Enforcement::new(options, &facts);
    let span = Span::settle(options, enforcement.inputs(), spread)?;
    let (ticket, plan) = admission::admit(options, &facts, &enforcement, &span, &targets)?;
    status.plan(&ticket.step_id, allocation, &plan);

    let (world, voice) = (span.world(&plan), options.voice());
    let peers =
        Peers::gather(options.parallel.mpi, span.outer, span.nodes, plan.tasks.len(), meeting)?;
    peers.ensure_one_world(&world)?;
    peers.ensure_outputs_safe(options, &targets, span.nodes)?;
    let surroundings = ticket.context(&allocation.surroundings);
    let allocation = &Allocation { surroundings, ..allocation.clone() };
    let step = Step {
        options,
        targets,
        config,
        node,
        allocation,
        plan,
        world,
        peers,
        status,
        voice,
        ticket,
    };
    processes::run(step, enforcement.host.get())
}

/// The plan for a job in which no step holds anything.
fn idle_plan(inputs: Inputs<'_>) -> Result<Plan, Refusal> {
    settled(plan::plan(inputs, &Held::default()))
}

/// The outcome for a step that has nothing to wait for.
fn settled(outcome: Result<Plan, NoPlan>) -> Result<Plan, Refusal> {
    outcome.map_err(|no_plan| match no_plan {
        NoPlan::Refused(refusal) => refusal,
        NoPlan::Busy(_) => Refusal::new("the step does not fit even an idle job"),
    })
}
