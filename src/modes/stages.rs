//! The stages that the ways to start a step have in common, from reserving the step's resources to
//! launching its tasks.

use anyhow::Result;
use steprun_ledger::{HoldRequest, Ticket};
use steprun_plan::Plan;

use crate::exec::{AdmittedStep, launcher, preflight};
use crate::multinode::outer::NodeBarrier;
use crate::multinode::parallel::Peers;
use crate::multinode::parallel::nodes::NodeLayout;
use crate::spec::Mpi;
use crate::step::Step;
use crate::step::admit::{Admission, hold_request, notices};
use crate::step::confine::Confiner;

/// Waits for a step's resources and launches it, for a step that need not start together with other
/// nodes.
pub fn admit_and_launch(step: Step<'_>, confiner: &Confiner, layout: &NodeLayout) -> Result<u8> {
    let (ticket, plan) = admit(step, confiner, layout, &hold_request(step))?;
    launcher::run(meet_other_nodes(step, layout, ticket, plan, None)?, confiner)
}

/// Waits for the step's turn, reserves its GPUs, CPUs and memory, and prints any notes on its
/// placement.
pub fn admit(
    step: Step<'_>,
    confiner: &Confiner,
    layout: &NodeLayout,
    request: &HoldRequest,
) -> Result<(Ticket, Plan)> {
    step.spec.ensure_can_launch()?;
    let enforceable = confiner.enforceable();
    let admission = Admission::new(step, &layout.request, &enforceable)?;

    // A mistake such as a missing program must show before the user stops watching. So a detached
    // step is checked now, and any other step before it waits in the queue.
    if step.spec.sweep.detach {
        preflight::check(step, layout, admission.idle_plan())?;
    }
    let (ticket, plan) = admission.admit(request, &|| {
        // This closes the connection to `steprun-helper`, which limits each user's connections, and
        // the wait for resources may be long.
        confiner.disconnect();
        preflight::check(step, layout, admission.idle_plan())
    })?;
    notices::announce(step, &layout.request, &plan, layout.sharing(&plan))?;
    Ok((ticket, plan))
}

/// Waits until the step has got its resources on all its nodes, and settles how its tasks find each
/// other.
pub fn meet_other_nodes<'a>(
    step: Step<'a>,
    layout: &NodeLayout,
    ticket: Ticket,
    plan: Plan,
    barrier: Option<NodeBarrier>,
) -> Result<AdmittedStep<'a>> {
    let world = layout.world(&plan);
    let mut mpi = step.spec.parallel.mpi.or(step.facts.config.mpi);
    // A sweep's item that has one task is a program of its own and no MPI rank, even if the sweep
    // runs inside a task of an MPI step.
    if step.item.is_some() && world.tasks == 1 && mpi == Mpi::Auto {
        mpi = Mpi::None;
    }
    let peers = Peers::gather(mpi, layout.outer, layout.nodes, plan.tasks.len(), barrier)?;
    peers.ensure_one_world(&world)?;
    peers.ensure_outputs_safe(step.spec, step.targets, layout.nodes)?;
    let tasks_by_node = layout.tasks_by_node(&plan);
    Ok(AdmittedStep { step, plan, world, tasks_by_node, peers, ticket })
}
