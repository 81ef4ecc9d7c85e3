//! Which way the tasks are laid over the CPUs: dealt in an order that a flag names, or near their GPUs.

use std::collections::BTreeSet;

use super::deal::Dealing;
use super::near;
use super::share::{self, CpuShare};
use super::slots::{self, Slots};
use crate::message::{Refusal, counted};
use crate::node::NodeIndex;
use crate::planner::context::Context;
use crate::planner::shape::{Binding, Shape, StepGpus};
use crate::planner::topology::{NEAREST, NUMA};
use crate::request::{CpuBind, DealOrder, Domain, value};
use crate::units::CpuSet;

/// The CPUs of each task, and whether they follow its GPUs.
pub type Layout = (Vec<CpuSet>, bool);

/// `None` if the tasks do not fit in `cpus`.
pub fn lay_out(
    context: &Context,
    shape: &Shape,
    share: &CpuShare,
    task_gpus: &[Vec<NodeIndex>],
    cpus: &CpuSet,
) -> Option<Layout> {
    let mut slots = slots::cut(&context.topology, cpus, share.size, share.seats)?;
    for slot in &mut slots.all {
        slot.load = slot.cpus.iter().map(|&cpu| context.load(cpu)).max().unwrap_or(0);
    }
    let among = |slots: &Slots| arrange(context, shape, share.seats, task_gpus, slots);
    let is_loaded = slots.all.iter().any(|slot| slot.load > 0);
    let is_dealt = dealing_order(context, shape).is_some();
    let quietest = is_loaded.then(|| among(&slots.least_loaded(share.seats, is_dealt))).flatten();
    let is_allowed = |(tasks, follows_gpus): &Layout| {
        !follows_gpus || off_socket(context, tasks, task_gpus).is_none()
    };
    quietest.filter(is_allowed).or_else(|| among(&slots))
}

/// The level of the domains that flags deal CPUs over, and the orders over domains and cores.
fn dealing_order(
    context: &Context,
    shape: &Shape,
) -> Option<(usize, DealOrder, Option<DealOrder>)> {
    let (request, socket) = (context.request, context.topology.socket_level);
    if let Some(order) = value(&request.distribution)
        && let Some(sockets) = order.sockets
    {
        return Some((socket, sockets, order.cores));
    }
    match value(&request.cpu_bind).filter(|_| shape.binding.is_none()) {
        Some(CpuBind::To(Domain::Socket)) => Some((socket, DealOrder::Cyclic, None)),
        Some(CpuBind::To(Domain::Ldom)) => Some((NUMA, DealOrder::Cyclic, None)),
        _ => None,
    }
}

fn arrange(
    context: &Context,
    shape: &Shape,
    seats: usize,
    task_gpus: &[Vec<NodeIndex>],
    slots: &Slots,
) -> Option<Layout> {
    let most = shape.tasks_per_socket.filter(|_| seats == shape.tasks);
    let dealt = |level, domains, cores: Option<DealOrder>| {
        let dealing = Dealing { level, domains, cores: cores.unwrap_or(domains), most };
        Some((dealing.deal(slots, seats)?.into_iter().cycle().take(shape.tasks).collect(), false))
    };
    if let Some((level, domains, cores)) = dealing_order(context, shape) {
        return dealt(level, domains, cores);
    }
    let tasks =
        near::place(context, slots, task_gpus, seats, |gpus| context.enforced_sockets(gpus));
    match most {
        Some(most) if !keeps_to_sockets(context, &tasks, most) => {
            dealt(context.topology.socket_level, DealOrder::Block, None)
        }
        _ => Some((tasks, true)),
    }
}

/// The first task that breaks `enforce-binding`, and its CPUs that do.
pub fn off_socket(
    context: &Context,
    tasks: &[CpuSet],
    task_gpus: &[Vec<NodeIndex>],
) -> Option<(usize, CpuSet)> {
    tasks.iter().zip(task_gpus).enumerate().find_map(|(rank, (cpus, gpus))| {
        let off = cpus - &context.enforced_sockets(gpus)?;
        (!off.is_empty()).then_some((rank, off))
    })
}

/// Whether each task is on one socket, and no socket has more than `most`.
fn keeps_to_sockets(context: &Context, tasks: &[CpuSet], most: usize) -> bool {
    context.topology.sockets().iter().all(|socket| {
        let here: Vec<&CpuSet> = tasks.iter().filter(|cpus| cpus.intersects(socket)).collect();
        here.len() <= most && here.iter().all(|cpus| cpus.is_subset(socket))
    })
}

/// The share fits the job's CPUs, so only a limit on each socket can leave no layout.
pub fn crowded_sockets(context: &Context, shape: &Shape) -> Refusal {
    let limit = context.request.tasks_per_socket.as_ref().map(|limit| format!(" with {limit}"));
    let tasks = counted(shape.tasks, "task");
    Refusal::no_fit(format!(
        "{tasks} cannot fit {}'s sockets{}",
        context.owner(),
        limit.unwrap_or_default()
    ))
    .remedy("run fewer tasks, give each fewer CPUs, or raise --ntasks-per-socket")
}

/// `lay_out`, with the largest share that meets `enforce-binding`, that leaves `closest` no task to
/// move to another GPU, or that fits beside GPUs which were chosen for their links.
/// For the last two, the share is at most halved.
pub fn lay_out_beside(
    context: &Context,
    shape: &Shape,
    share: &CpuShare,
    step_gpus: &[NodeIndex],
    lots: &[Vec<NodeIndex>],
    cpus: &CpuSet,
) -> Option<Layout> {
    let (tasks, follows_gpus) = lay_out(context, shape, share, lots, cpus)?;
    let least = match value(&shape.binding).filter(|_| follows_gpus) {
        Some(_) if off_socket(context, &tasks, lots).is_some() => 1,
        Some(Binding::Closest) if !are_closest(context, step_gpus, &tasks, lots) => {
            tasks[0].len().div_ceil(2)
        }
        _ if follows_gpus && is_crowded_off_linked_gpus(context, shape, &tasks, lots) => {
            tasks[0].len().div_ceil(2)
        }
        _ => return Some((tasks, follows_gpus)),
    };

    let on_sockets = |share: &CpuShare| {
        let is_on = |(cpus, lot): (&CpuSet, &Vec<NodeIndex>)| {
            let sockets = context.sockets_of(lot);
            sockets.is_empty() || cpus.is_subset(&sockets)
        };
        lay_out(context, shape, share, lots, cpus)
            .filter(|(tasks, _)| tasks.iter().zip(lots).all(is_on))
    };
    let shares = share::smaller(context, shape, share);
    let largest = shares.get(shares.partition_point(|share| on_sockets(share).is_none()));
    let smaller = largest.and_then(on_sockets).filter(|(tasks, _)| tasks[0].len() >= least);
    smaller.or(Some((tasks, follows_gpus)))
}

/// Whether the step has picked linked GPUs out of more, and the tasks' shares of the job's CPUs are
/// so large that one of those tasks has no CPU on the socket of its GPUs.
fn is_crowded_off_linked_gpus(
    context: &Context,
    shape: &Shape,
    tasks: &[CpuSet],
    lots: &[Vec<NodeIndex>],
) -> bool {
    let leaves_some = shape.gpus.count() < context.allocation.gpus.len();
    if !leaves_some || shape.has_gpu_list() || matches!(shape.gpus, StepGpus::Inherited(_)) {
        return false;
    }
    let in_use: BTreeSet<NodeIndex> = lots.iter().flatten().copied().collect();
    tasks.iter().zip(lots).any(|(cpus, lot)| {
        let sockets = context.sockets_of(lot);
        let mut peers = lot.iter().flat_map(|&gpu| &context.node[gpu].links);
        !sockets.is_empty() && !sockets.intersects(cpus) && peers.any(|peer| in_use.contains(peer))
    })
}

/// Whether no task has a GPU that is farther from it than another of the step's.
pub fn are_closest(
    context: &Context,
    step: &[NodeIndex],
    tasks: &[CpuSet],
    lots: &[Vec<NodeIndex>],
) -> bool {
    tasks.iter().zip(lots).all(|(cpus, lot)| {
        let distance = |gpu: &NodeIndex| context.reach(*gpu).distance_to(cpus);
        let worst = lot.iter().map(distance).max();
        worst == Some(NEAREST) || worst == step.iter().map(distance).min()
    })
}
