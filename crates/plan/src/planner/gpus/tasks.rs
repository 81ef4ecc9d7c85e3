//! Each task's GPUs.
//!
//! A list fixes them. Under the other bindings the GPUs are first split into one lot for each
//! task, the CPUs are placed beside the lots, and ranks are then given in the order of the CPUs.

use std::iter::once;
use std::sync::LazyLock;

use super::choice::{Want, choose};
use super::every_choice::every_choice;
use super::{follow, map_and_mask, sorted};
use crate::Plan;
use crate::message::{Notice, Refusal, counted};
use crate::node::{NodeIndex, named_gpus};
use crate::planner::context::{Context, Findings};
use crate::planner::cpus::{Placement, are_closest};
use crate::planner::shape::{Binding, Shape, StepGpus};
use crate::policy::Visible;
use crate::request::{GpuBind, GpuCounts, value};

pub type Lots = Vec<Vec<NodeIndex>>;

static ONE_GPU: LazyLock<GpuCounts> = LazyLock::new(|| GpuCounts::any(1));

/// The ways to cut `step` into the lots that a binding counts, the likeliest first, each in the
/// order of its lots' CPUs. If it counts none, or they cannot be cut, there is one way, with none.
pub fn splits<'a>(
    context: &'a Context,
    shape: &'a Shape,
    step: &[NodeIndex],
) -> Box<dyn Iterator<Item = Lots> + 'a> {
    let (each, count) = match value(&shape.binding) {
        Some(Binding::PerTask(each)) => (each, shape.tasks),
        Some(Binding::Single(each)) => (&*ONE_GPU, shape.tasks.div_ceil(*each).min(step.len())),
        _ => (&*ONE_GPU, 0),
    };
    if !(1..=step.len()).contains(&(each.total() * count)) {
        return Box::new(once(Lots::new()));
    }
    let in_order = move |gpus: Vec<NodeIndex>| {
        let mut lots: Lots = gpus.chunks(each.total()).map(sorted).collect();
        lots.sort_by_cached_key(|lot| {
            (context.topology.position(context.reach_of_all(lot).nearest()), lot[0])
        });
        lots
    };
    let wants = Want::each_of(each, count, &[]);
    let first = choose(context, shape, None, step, &wants, each.total());
    let first = first.map(in_order).unwrap_or_default();
    let others = every_choice(context, step.to_vec(), wants, each.total()).map(in_order);
    Box::new(once(first.clone()).chain(others.filter(move |lots| *lots != first)))
}

/// Each task's GPUs, given one of the `splits`.
pub fn for_tasks(
    context: &Context,
    shape: &Shape,
    step: &[NodeIndex],
    lots: Lots,
    findings: &mut Findings,
) -> Result<Lots, Refusal> {
    let tasks = shape.tasks;
    let Some(binding) = shape.binding.as_ref().filter(|_| !step.is_empty()) else {
        return Ok(vec![step.to_vec(); tasks]);
    };
    match &binding.value {
        Binding::List(list) => {
            map_and_mask::apply(context, &binding.with(list), tasks, step, findings)
        }
        Binding::PerTask(each) if lots.is_empty() => {
            let needed = each.total() * tasks;
            let of_type = if needed > step.len() { "" } else { ", too few of that type" };
            Err(super::check::too_few(binding, needed, tasks, &(named_gpus(step) + of_type)))
        }
        Binding::PerTask(_) => Ok(lots),
        Binding::Single(each) => {
            if tasks > each * step.len() {
                let gpus = counted(step.len(), "GPU");
                findings.say(Notice::note(format!(
                    "{binding} wraps around: {tasks} tasks share {gpus}"
                )));
            }
            Ok((0..tasks).map(|task| lots[task / each % lots.len()].clone()).collect())
        }
        Binding::Closest => {
            let mut gpus = step.to_vec();
            gpus.sort_by_cached_key(|&gpu| context.topology.position(context.reach(gpu).nearest()));
            let start = |task: usize| task * gpus.len() / tasks;
            let lot = |task| sorted(&gpus[start(task)..start(task + 1).max(start(task) + 1)]);
            Ok((0..tasks).map(lot).collect())
        }
    }
}

/// Settles which rank has which lot, now that the CPUs are known.
pub fn pair_with_cpus(
    context: &Context,
    shape: &Shape,
    step: &[NodeIndex],
    lots: &mut Lots,
    cpus: &mut Placement,
) {
    if program_picks_its_gpu(context, shape) && cpus.follows_gpus && !cpus.is_overcommitted {
        cpus.tasks.sort_by_cached_key(|cpus| context.topology.position(cpus));
    }
    let Some(binding) = value(&shape.binding).filter(|_| !step.is_empty()) else { return };
    // Tasks that share CPUs take them in rounds, and keep the order of their lots.
    if cpus.follows_gpus && !cpus.is_overcommitted && !matches!(binding, Binding::List(_)) {
        let mut pairs: Vec<_> = std::iter::zip(cpus.tasks.drain(..), lots.drain(..)).collect();
        pairs.sort_by_cached_key(|(cpus, _)| context.topology.position(cpus));
        (cpus.tasks, *lots) = pairs.into_iter().unzip();
    }
    match binding {
        Binding::List(_) => {}
        Binding::Closest if cpus.follows_gpus && are_closest(context, step, &cpus.tasks, lots) => {}
        Binding::Closest => *lots = follow::closest(context, step, &cpus.tasks),
        _ if cpus.follows_gpus => {}
        Binding::PerTask(each) => *lots = follow::counted(context, step, &cpus.tasks, each, 1),
        Binding::Single(each) => {
            let sharers = shape.tasks.div_ceil(step.len()).max(*each);
            *lots = follow::counted(context, step, &cpus.tasks, &GpuCounts::any(1), sharers);
        }
    }
}

/// With no binding, the GPU that each task is taken to open, and is placed beside.
pub fn opened_by_rank(context: &Context, shape: &Shape, step: &[NodeIndex]) -> Option<Lots> {
    let mut seen = context.allocation.in_listed_order(step);
    if program_picks_its_gpu(context, shape) {
        seen.sort_by_cached_key(|&gpu| context.topology.position(context.reach(gpu).nearest()));
    }
    (0..shape.tasks).map(|rank| Some(vec![seen[device_of(context, shape, step, rank)?]])).collect()
}

/// `--gpu-bind=none` leaves the choice of a GPU to the program, or to a site's script around it.
/// Such a script counts on cores that ascend with rank, whatever the order of the GPUs.
fn program_picks_its_gpu(context: &Context, shape: &Shape) -> bool {
    let request = context.request;
    value(&request.gpu_bind) == Some(&GpuBind::None)
        && shape.binding.is_none()
        && !request.opens_gpu_by_rank
}

fn device_of(context: &Context, shape: &Shape, step: &[NodeIndex], rank: usize) -> Option<usize> {
    let (tasks, gpus, is_torch) = (shape.tasks, step.len(), context.request.opens_gpu_by_rank);
    match shape.gpus {
        _ if shape.binding.is_some() || gpus == 0 => None,
        _ if tasks == gpus || (tasks < gpus && is_torch) => Some(rank),
        // Ranks that only inherit too few GPUs may well use none.
        StepGpus::Asked(_) if is_torch => Some(rank * gpus / tasks),
        _ => None,
    }
}

/// Where each task's one GPU is among those that it sees. That is its local rank, unless tasks
/// share GPUs.
pub fn devices(context: &Context, shape: &Shape, plan: &Plan) -> Option<Vec<usize>> {
    if !context.request.opens_gpu_by_rank || context.policy.gres.visible != Visible::Step {
        return None;
    }
    let seen = plan.gpus_in_task_order();
    let device = |rank: usize| match plan.tasks[rank].gpus[..] {
        [own] if shape.binding.is_some() => seen.iter().position(|&gpu| gpu == own),
        _ => device_of(context, shape, &plan.gpus, rank),
    };
    (0..shape.tasks).map(device).collect()
}
