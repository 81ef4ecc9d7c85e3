//! Lays a step's tasks over its CPUs, either in an order that a flag names or near the tasks' GPUs.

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

/// The CPUs of each task of a step.
pub struct Layout {
    pub tasks: Vec<CpuSet>,
    /// Whether each task was placed beside its GPUs. If not, a flag dictated the tasks' CPUs.
    pub follows_gpus: bool,
}

/// Lays the tasks over `cpus`, giving each task as many CPUs as `share` says. Returns `None` if the
/// tasks do not fit.
///
/// Tasks get fewer CPUs if that keeps every task on the sockets of its GPUs, and one of these is
/// true: `--gres-flags=enforce-binding` requires it, `--gpu-bind=closest` would otherwise move a
/// task to another GPU, or the GPUs were chosen for their links. In the last two cases, each task
/// keeps at least half of its CPUs.
pub fn lay_out_near_gpus(
    context: &Context,
    shape: &Shape,
    share: &CpuShare,
    step_gpus: &[NodeIndex],
    task_gpus: &[Vec<NodeIndex>],
    cpus: &CpuSet,
) -> Option<Layout> {
    let layout = lay_out(context, shape, share, task_gpus, cpus)?;
    let Some(fewest_cpus) = how_far_to_shrink(context, shape, &layout, step_gpus, task_gpus) else {
        return Some(layout);
    };
    // `shares` has ever smaller numbers of CPUs for each task. If one number fits on the sockets of
    // the tasks' GPUs then so does every smaller number, so a binary search finds the largest that
    // fits.
    let shares = share::smaller(context, shape, share);
    let first_that_fits = shares.partition_point(|share| {
        lay_out_on_gpu_sockets(context, shape, share, task_gpus, cpus).is_none()
    });
    if let Some(share) = shares.get(first_that_fits)
        && let Some(smaller) = lay_out_on_gpu_sockets(context, shape, share, task_gpus, cpus)
        && smaller.tasks[0].len() >= fewest_cpus
    {
        return Some(smaller);
    }
    Some(layout)
}

/// Returns the fewest CPUs that each task may be cut down to in order to stay beside its GPUs, or
/// `None` if `layout` is good as it is.
fn how_far_to_shrink(
    context: &Context,
    shape: &Shape,
    layout: &Layout,
    step_gpus: &[NodeIndex],
    task_gpus: &[Vec<NodeIndex>],
) -> Option<usize> {
    if !layout.follows_gpus {
        return None;
    }
    let tasks = &layout.tasks;
    if shape.binding.is_some() && first_task_off_socket(context, tasks, task_gpus).is_some() {
        return Some(1);
    }
    let breaks_closest = matches!(value(&shape.binding), Some(Binding::Closest))
        && !have_closest_gpus(context, step_gpus, tasks, task_gpus);
    if breaks_closest || is_crowded_off_linked_gpus(context, shape, tasks, task_gpus) {
        return Some(tasks[0].len().div_ceil(2));
    }
    None
}

/// Lays the tasks over `cpus`, but returns `None` if a task would have a CPU off its GPUs' sockets.
fn lay_out_on_gpu_sockets(
    context: &Context,
    shape: &Shape,
    share: &CpuShare,
    task_gpus: &[Vec<NodeIndex>],
    cpus: &CpuSet,
) -> Option<Layout> {
    let layout = lay_out(context, shape, share, task_gpus, cpus)?;
    for (task_cpus, gpus) in layout.tasks.iter().zip(task_gpus) {
        let sockets = context.sockets_of(gpus);
        if !sockets.is_empty() && !task_cpus.is_subset(&sockets) {
            return None;
        }
    }
    Some(layout)
}

/// Lays the tasks over `cpus`, preferring the CPUs that other steps use least. Returns `None` if
/// the tasks do not fit.
fn lay_out(
    context: &Context,
    shape: &Shape,
    share: &CpuShare,
    task_gpus: &[Vec<NodeIndex>],
    cpus: &CpuSet,
) -> Option<Layout> {
    let disjoint_tasks = share.disjoint_tasks;
    let mut slots = slots::cut(&context.topology, cpus, share.size, disjoint_tasks)?;
    for slot in &mut slots.all {
        slot.load = slot.cpus.iter().map(|&cpu| context.load(cpu)).max().unwrap_or(0);
    }
    // If other steps use none of the CPUs, the search for the least used CPUs is skipped. That only
    // saves work, since the search would return all the CPUs.
    if slots.all.iter().any(|slot| slot.load > 0) {
        let is_dealt = dealing_of_flags(context, shape).is_some();
        let quietest = slots.least_loaded(disjoint_tasks, is_dealt);
        // Idle CPUs are preferred to CPUs near the tasks' GPUs, unless that would break
        // --gres-flags=enforce-binding.
        if let Some(layout) = fill_slots(context, shape, disjoint_tasks, task_gpus, &quietest)
            && (!layout.follows_gpus
                || first_task_off_socket(context, &layout.tasks, task_gpus).is_none())
        {
            return Some(layout);
        }
    }
    fill_slots(context, shape, disjoint_tasks, task_gpus, &slots)
}

/// Returns the order in which `--distribution` or `--cpu-bind` deals CPUs to tasks, or `None` if no
/// flag dictates an order.
fn dealing_of_flags(context: &Context, shape: &Shape) -> Option<Dealing> {
    let request = context.request;
    let socket_level = context.topology.socket_level;
    if let Some(distribution) = value(&request.distribution)
        && let Some(sockets) = distribution.sockets
    {
        let cores = distribution.cores.unwrap_or(sockets);
        return Some(Dealing { cores, ..Dealing::new(socket_level, sockets) });
    }
    // If tasks are bound to GPUs, --cpu-bind dictates no order of sockets or NUMA nodes, because
    // each task takes the socket or NUMA node of its GPUs.
    if shape.binding.is_some() {
        return None;
    }
    match value(&request.cpu_bind) {
        Some(CpuBind::To(Domain::Socket)) => Some(Dealing::new(socket_level, DealOrder::Cyclic)),
        Some(CpuBind::To(Domain::Ldom)) => Some(Dealing::new(NUMA, DealOrder::Cyclic)),
        _ => None,
    }
}

/// Gives each task its cores or threads from `slots`: in the order that flags dictate, or else near
/// the task's GPUs. Tasks beyond the first `disjoint_tasks` reuse the same CPUs.
fn fill_slots(
    context: &Context,
    shape: &Shape,
    disjoint_tasks: usize,
    task_gpus: &[Vec<NodeIndex>],
    slots: &Slots,
) -> Option<Layout> {
    // An overcommitted step ignores --ntasks-per-socket.
    let max_tasks = if disjoint_tasks == shape.tasks { shape.tasks_per_socket } else { None };
    let dealing = match dealing_of_flags(context, shape) {
        Some(dealing) => dealing,
        None => {
            let tasks = near::place(context, slots, task_gpus, disjoint_tasks, |gpus| {
                context.enforced_sockets(gpus)
            });
            if max_tasks.is_none_or(|most| keeps_socket_limit(context, &tasks, most)) {
                return Some(Layout { tasks, follows_gpus: true });
            }
            Dealing::new(context.topology.socket_level, DealOrder::Block)
        }
    };
    let dealt = Dealing { max_tasks, ..dealing }.deal(slots, disjoint_tasks)?;
    let tasks = dealt.into_iter().cycle().take(shape.tasks).collect();
    Some(Layout { tasks, follows_gpus: false })
}

/// Under `--gres-flags=enforce-binding`, returns the rank of the first task that has CPUs off its
/// GPUs' sockets, and those CPUs.
pub fn first_task_off_socket(
    context: &Context,
    tasks: &[CpuSet],
    task_gpus: &[Vec<NodeIndex>],
) -> Option<(usize, CpuSet)> {
    for (rank, (cpus, gpus)) in tasks.iter().zip(task_gpus).enumerate() {
        if let Some(sockets) = context.enforced_sockets(gpus)
            && !cpus.is_subset(&sockets)
        {
            return Some((rank, cpus - &sockets));
        }
    }
    None
}

/// Whether each task is within one socket, and no socket has more than `most` tasks.
fn keeps_socket_limit(context: &Context, tasks: &[CpuSet], most: usize) -> bool {
    context.topology.sockets().iter().all(|socket| {
        let here: Vec<&CpuSet> = tasks.iter().filter(|cpus| cpus.intersects(socket)).collect();
        here.len() <= most && here.iter().all(|cpus| cpus.is_subset(socket))
    })
}

/// Returns the refusal of a step whose tasks cannot be laid out. The job is known to have enough
/// CPUs by then, so the cause must be `--ntasks-per-socket`.
pub fn crowded_sockets(context: &Context, shape: &Shape) -> Refusal {
    let tasks = counted(shape.tasks, "task");
    let mut cause = format!("{tasks} cannot fit the sockets of {}", context.owner());
    if let Some(limit) = &context.request.tasks_per_socket {
        cause += &format!(" with {limit}");
    }
    Refusal::no_fit(cause)
        .remedy("run fewer tasks, give each fewer CPUs, or raise --ntasks-per-socket")
}

/// Whether the step asked for only some of the job's GPUs and got GPUs with direct links between
/// them (such as NVLink), but its tasks have so many CPUs each that a task on a linked GPU has no
/// CPU on that GPU's socket.
fn is_crowded_off_linked_gpus(
    context: &Context,
    shape: &Shape,
    tasks: &[CpuSet],
    task_gpus: &[Vec<NodeIndex>],
) -> bool {
    let leaves_some = shape.gpus.count() < context.allocation.gpus.len();
    if !leaves_some || shape.has_gpu_list() || matches!(shape.gpus, StepGpus::Inherited(_)) {
        return false;
    }
    let in_use: BTreeSet<NodeIndex> = task_gpus.iter().flatten().copied().collect();
    tasks.iter().zip(task_gpus).any(|(cpus, gpus)| {
        let sockets = context.sockets_of(gpus);
        let mut peers = gpus.iter().flat_map(|&gpu| &context.node[gpu].links);
        !sockets.is_empty() && !sockets.intersects(cpus) && peers.any(|peer| in_use.contains(peer))
    })
}

/// Whether each task's GPUs are as near to the task's CPUs as any of the step's GPUs is.
pub fn have_closest_gpus(
    context: &Context,
    step_gpus: &[NodeIndex],
    tasks: &[CpuSet],
    task_gpus: &[Vec<NodeIndex>],
) -> bool {
    tasks.iter().zip(task_gpus).all(|(cpus, gpus)| {
        let farthest = gpus.iter().map(|&gpu| context.near_cpus(gpu).distance_to(cpus)).max();
        let distances = step_gpus.iter().map(|&gpu| context.near_cpus(gpu).distance_to(cpus));
        farthest == Some(NEAREST) || farthest == distances.min()
    })
}
