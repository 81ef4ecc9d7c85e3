//! One step, from its facts to its exit status: the stages of the architecture page, in order.

use anyhow::Result;
use steprun_helper::call::RootHandover;
use steprun_ledger::{HoldRequest, Ticket};
use steprun_plan::{Enforceable, Plan};

use super::{dry_run, through_srun};
use crate::exec::{AdmittedStep, launcher, preflight};
use crate::multinode::outer::{NodeBarrier, SrunHandoff};
use crate::multinode::parallel::Peers;
use crate::multinode::parallel::nodes::NodeLayout;
use crate::slurm;
use crate::slurm::spread::ExactSize;
use crate::spec::Mpi;
use crate::step::Step;
use crate::step::admit::{Admission, hold_request, notices};
use crate::step::confine::Confiner;

/// What connects a step to the process that started it. A step that a user typed has none of these.
#[derive(Default)]
pub struct Surroundings<'a> {
    /// What the steprun that called `srun` has told this node of the step.
    pub handoff: Option<&'a SrunHandoff>,
    /// The connection by which the step's nodes start together or not at all.
    pub barrier: Option<NodeBarrier>,
    /// In a manager's call, the connection to the process that has stayed root.
    pub from_root: Option<RootHandover>,
}

/// Decides which nodes the step has and whether `srun` starts it, and runs it.
pub fn run(step: Step<'_>, surroundings: Surroundings<'_>) -> Result<u8> {
    let Surroundings { handoff, barrier, from_root } = surroundings;
    let facts = step.facts;
    if !facts.node.live {
        let layout = NodeLayout::settle(step, None)?;
        return dry_run::show(step, &layout.request, &Enforceable::nothing(Enforceable::NO_HOST));
    }
    let mut layout = NodeLayout::settle(step, handoff)?;
    let (channel, waiting) = from_root.map(|root| (root.channel, root.waiting)).unzip();
    let mut confiner = Confiner::find(&facts.config, &facts.node, channel)?;

    if let Some(spread) = &layout.spread {
        let size = ExactSize::of(facts, spread);
        if !spread.may_stay || size.is_some() {
            return through_srun::spread(step, confiner, &layout, spread, size);
        }
        layout = NodeLayout::this_node(facts);
    }
    step.logger.say_all(&confiner.warning);
    let stands_alone = layout.outer.is_none() && step.item.is_none();
    if stands_alone && slurm::starts_steps(step.spec, facts) {
        return through_srun::start_here(step, confiner, &layout);
    }
    if let Some(handoff) = handoff {
        confiner.by_slurm = handoff.limits.in_force_for(&facts.allocation);
    }
    if step.spec.is_dry_run() {
        return dry_run::show(step, &layout.request, &confiner.enforceable());
    }

    let (ticket, plan) = admit(step, &confiner, &layout, &hold_request(step))?;
    let admitted = meet_other_nodes(step, &layout, ticket, plan, barrier)?;
    // Closing this descriptor tells root that the wait is over, and starts root's clock for `--time`.
    drop(waiting);
    launcher::run(admitted, &confiner)
}

/// Runs a step on this node, whatever other nodes its job has, and not through `srun`.
pub fn run_on_this_node(step: Step<'_>) -> Result<u8> {
    let layout = NodeLayout::this_node(step.facts);
    let confiner = Confiner::find(&step.facts.config, &step.facts.node, None)?;
    step.logger.say_all(&confiner.warning);
    if step.spec.is_dry_run() {
        return dry_run::show(step, &layout.request, &confiner.enforceable());
    }
    admit_and_launch(step, &confiner, &layout)
}

/// Runs a step that has no other node to meet.
pub fn admit_and_launch(step: Step<'_>, confiner: &Confiner, layout: &NodeLayout) -> Result<u8> {
    let (ticket, plan) = admit(step, confiner, layout, &hold_request(step))?;
    launcher::run(meet_other_nodes(step, layout, ticket, plan, None)?, confiner)
}

/// Waits for the step's turn, takes its hold, and prints what there is to say about its plan.
pub fn admit(
    step: Step<'_>,
    confiner: &Confiner,
    layout: &NodeLayout,
    request: &HoldRequest,
) -> Result<(Ticket, Plan)> {
    step.spec.ensure_can_launch()?;
    let enforceable = confiner.enforceable();
    let admission = Admission::new(step, &layout.request, &enforceable)?;

    // A mistake such as a missing program must show before the user stops watching. For a detached
    // step and for a sweep's first item that is now; for any other step, it is before a wait.
    let checks_at_once = match step.item {
        Some(item) => item.item.is_first,
        None => step.spec.sweep.detach,
    };
    if checks_at_once {
        preflight::check(step, layout, admission.idle_plan())?;
    }
    let (ticket, plan) = admission.admit(request, &|| {
        // The helper serves only so many connections of one user, and a wait may be long.
        confiner.disconnect();
        preflight::check(step, layout, admission.idle_plan())
    })?;
    notices::announce(step, &layout.request, &plan, layout.sharing(&plan))?;
    Ok((ticket, plan))
}

/// Waits until the step has been admitted on all its nodes, and settles how its tasks find each other.
pub fn meet_other_nodes<'a>(
    step: Step<'a>,
    layout: &NodeLayout,
    ticket: Ticket,
    plan: Plan,
    barrier: Option<NodeBarrier>,
) -> Result<AdmittedStep<'a>> {
    let world = layout.world(&plan);
    let mut mpi = step.spec.parallel.mpi.or(step.facts.config.mpi);
    // An item of one task is a program of its own, even if its sweep runs inside a task of an MPI step.
    if step.item.is_some() && world.tasks == 1 && mpi == Mpi::Auto {
        mpi = Mpi::None;
    }
    let peers = Peers::gather(mpi, layout.outer, layout.nodes, plan.tasks.len(), barrier)?;
    peers.ensure_one_world(&world)?;
    peers.ensure_outputs_safe(step.spec, step.targets, layout.nodes)?;
    let tasks_by_node = layout.tasks_by_node(&plan);
    Ok(AdmittedStep { step, plan, world, tasks_by_node, peers, ticket })
}
