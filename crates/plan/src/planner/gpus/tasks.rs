//! Decides which of a step's GPUs each task gets.
//!
//! A GPU map or mask names each task's GPUs outright. Under the other bindings, the step's GPUs are
//! first split into a group for each task, CPUs are placed beside the groups, and ranks are then
//! handed out in the order of the CPUs.

use std::iter::once;
use std::sync::LazyLock;

use super::choice::{WantedGpu, choose};
use super::every_choice::EveryChoice;
use super::{follow, map_and_mask, sorted};
use crate::Plan;
use crate::message::{Notice, Refusal, counted};
use crate::node::{NodeIndex, named_gpus};
use crate::planner::context::{Context, Findings};
use crate::planner::cpus::{CpuPlacement, have_closest_gpus};
use crate::planner::shape::{Binding, Shape, StepGpus};
use crate::policy::Visible;
use crate::request::{GpuBind, GpuCounts, value};

/// A step's GPUs, split into the groups that its tasks are bound to.
pub type GpuGroups = Vec<Vec<NodeIndex>>;

static ONE_GPU: LazyLock<GpuCounts> = LazyLock::new(|| GpuCounts::any(1));

/// Returns the ways to split the step's GPUs into groups for a binding such as `per_task:N` or
/// `single:N`, the most promising way first. If the step has another kind of binding, or the GPUs
/// cannot be split so, the only way returned has no groups.
pub fn groupings<'a>(
    context: &'a Context,
    shape: &'a Shape,
    step_gpus: &[NodeIndex],
) -> Box<dyn Iterator<Item = GpuGroups> + 'a> {
    let (each, group_count) = match value(&shape.binding) {
        Some(Binding::PerTask(each)) => (each, shape.tasks),
        Some(Binding::Single(tasks)) => {
            (&*ONE_GPU, shape.tasks.div_ceil(*tasks).min(step_gpus.len()))
        }
        _ => (&*ONE_GPU, 0),
    };
    let group_size = each.total();
    if !(1..=step_gpus.len()).contains(&(group_size * group_count)) {
        return Box::new(once(GpuGroups::new()));
    }
    let wanted = WantedGpu::list(each, group_count, &[]);
    let first = choose(context, shape, None, step_gpus, &wanted, group_size).unwrap_or_default();
    let first = groups_in_cpu_order(context, &first, group_size);
    let others = EveryChoice::new(context, step_gpus.to_vec(), wanted, group_size)
        .map(move |gpus| groups_in_cpu_order(context, &gpus, group_size));
    Box::new(once(first.clone()).chain(others.filter(move |groups| *groups != first)))
}

/// Cuts `gpus` into groups of `size`, and sorts the groups by where their nearest CPUs are.
fn groups_in_cpu_order(context: &Context, gpus: &[NodeIndex], size: usize) -> GpuGroups {
    let mut groups: GpuGroups = gpus.chunks(size).map(sorted).collect();
    groups.sort_by_cached_key(|group| {
        (context.topology.position(context.near_cpus_of_all(group).nearest()), group[0])
    });
    groups
}

/// Sorts GPUs by where their nearest CPUs are.
fn sort_by_cpu_order(context: &Context, gpus: &mut [NodeIndex]) {
    gpus.sort_by_cached_key(|&gpu| context.topology.position(context.near_cpus(gpu).nearest()));
}

/// Returns each task's GPUs, given one way to split the step's GPUs into groups (see
/// [`groupings`]). [`pair_with_cpus`] may still reassign the GPUs once the tasks' CPUs are known.
pub fn for_tasks(
    context: &Context,
    shape: &Shape,
    step_gpus: &[NodeIndex],
    groups: GpuGroups,
    findings: &mut Findings,
) -> Result<GpuGroups, Refusal> {
    let tasks = shape.tasks;
    let binding = match &shape.binding {
        Some(binding) if !step_gpus.is_empty() => binding,
        _ => return Ok(vec![step_gpus.to_vec(); tasks]),
    };
    match &binding.value {
        Binding::List(list) => {
            map_and_mask::apply(context, &binding.with(list), tasks, step_gpus, findings)
        }
        Binding::PerTask(each) if groups.is_empty() => {
            let needed = each.total() * tasks;
            let of_type = if needed > step_gpus.len() { "" } else { ", too few of that type" };
            Err(super::check::too_few(binding, needed, tasks, &(named_gpus(step_gpus) + of_type)))
        }
        Binding::PerTask(_) => Ok(groups),
        Binding::Single(tasks_per_gpu) => {
            if tasks > tasks_per_gpu * step_gpus.len() {
                let gpus = counted(step_gpus.len(), "GPU");
                let note = format!("{binding} wraps around: {tasks} tasks share {gpus}");
                findings.add(Notice::note(note));
            }
            Ok((0..tasks).map(|rank| groups[rank / tasks_per_gpu % groups.len()].clone()).collect())
        }
        Binding::Closest => Ok(spread_evenly(context, step_gpus, tasks)),
    }
}

/// Shares the step's GPUs out evenly among its tasks, in the order of the GPUs' nearest CPUs. If
/// there are more tasks than GPUs, neighbouring tasks share a GPU.
fn spread_evenly(context: &Context, step_gpus: &[NodeIndex], tasks: usize) -> GpuGroups {
    let mut gpus = step_gpus.to_vec();
    sort_by_cpu_order(context, &mut gpus);
    let mut task_gpus = Vec::with_capacity(tasks);
    for rank in 0..tasks {
        let start = rank * gpus.len() / tasks;
        let end = (rank + 1) * gpus.len() / tasks;
        task_gpus.push(sorted(&gpus[start..end.max(start + 1)]));
    }
    task_gpus
}

/// Settles which rank has which GPUs, now that the CPUs are known. If the CPUs were placed beside
/// the GPUs, ranks are put in the order of their CPUs. If flags dictated the CPUs, each task gets
/// the GPUs nearest to its CPUs.
pub fn pair_with_cpus(
    context: &Context,
    shape: &Shape,
    step_gpus: &[NodeIndex],
    task_gpus: &mut GpuGroups,
    cpus: &mut CpuPlacement,
) {
    // Overcommitted tasks reuse the same CPUs, so their ranks stay in the order of their GPUs and
    // are not sorted by CPU.
    let may_reorder = cpus.follows_gpus && !cpus.is_overcommitted;
    if may_reorder && program_picks_its_gpu(context, shape) {
        cpus.tasks.sort_by_cached_key(|cpus| context.topology.position(cpus));
    }
    let Some(binding) = value(&shape.binding) else { return };
    if step_gpus.is_empty() {
        return;
    }
    if may_reorder && !shape.has_gpu_list() {
        let mut pairs: Vec<_> = std::iter::zip(cpus.tasks.drain(..), task_gpus.drain(..)).collect();
        pairs.sort_by_cached_key(|(cpus, _)| context.topology.position(cpus));
        (cpus.tasks, *task_gpus) = pairs.into_iter().unzip();
    }
    match binding {
        Binding::Closest => {
            if !cpus.follows_gpus || !have_closest_gpus(context, step_gpus, &cpus.tasks, task_gpus)
            {
                *task_gpus = follow::closest(context, step_gpus, &cpus.tasks);
            }
        }
        Binding::PerTask(each) if !cpus.follows_gpus => {
            *task_gpus = follow::counted(context, step_gpus, &cpus.tasks, each, 1);
        }
        Binding::Single(each) if !cpus.follows_gpus => {
            let tasks_per_gpu = shape.tasks.div_ceil(step_gpus.len()).max(*each);
            *task_gpus = follow::counted(context, step_gpus, &cpus.tasks, &ONE_GPU, tasks_per_gpu);
        }
        Binding::List(_) | Binding::PerTask(_) | Binding::Single(_) => {}
    }
}

/// For a step with no GPU binding, returns the one GPU that each task's program is expected to
/// open, judging by the task's rank, so that the task can be placed beside that GPU. Returns `None`
/// if the ranks do not tell.
pub fn opened_by_rank(
    context: &Context,
    shape: &Shape,
    step_gpus: &[NodeIndex],
) -> Option<GpuGroups> {
    let mut visible = context.allocation.in_listed_order(step_gpus);
    if program_picks_its_gpu(context, shape) {
        sort_by_cpu_order(context, &mut visible);
    }
    let mut opened = Vec::new();
    for rank in 0..shape.tasks {
        let device = device_of_unbound_task(context, shape, step_gpus.len(), rank)?;
        opened.push(vec![visible[device]]);
    }
    Some(opened)
}

/// Whether `--gpu-bind=none` leaves the choice of a GPU to the program, or to a site's wrapper
/// script. Such a script counts on cores that ascend with rank, whatever the order of the GPUs.
fn program_picks_its_gpu(context: &Context, shape: &Shape) -> bool {
    let request = context.request;
    value(&request.gpu_bind) == Some(&GpuBind::None)
        && shape.binding.is_none()
        && !request.opens_gpu_by_rank
}

/// Returns the CUDA device number that the task of this rank is expected to open, in a step with
/// `gpus` GPUs and no GPU binding. Returns `None` if that cannot be told.
fn device_of_unbound_task(
    context: &Context,
    shape: &Shape,
    gpus: usize,
    rank: usize,
) -> Option<usize> {
    if shape.binding.is_some() || gpus == 0 {
        return None;
    }
    let tasks = shape.tasks;
    let is_torch = context.request.opens_gpu_by_rank;
    if tasks == gpus || (tasks < gpus && is_torch) {
        return Some(rank);
    }
    // PyTorch ranks that outnumber the step's GPUs share them, but only if a flag asked for the
    // GPUs. A step that got its GPUs without asking may well use no GPU at all.
    if is_torch && matches!(shape.gpus, StepGpus::Asked(_)) {
        return Some(rank * gpus / tasks);
    }
    None
}

/// Under `--mpi=torch`, returns the CUDA device number of each task's one GPU, among all the GPUs
/// that the task sees. The number is the task's local rank, unless tasks share GPUs.
pub fn device_numbers(context: &Context, shape: &Shape, plan: &Plan) -> Option<Vec<usize>> {
    if !context.request.opens_gpu_by_rank || context.policy.gres.visible != Visible::Step {
        return None;
    }
    let visible = plan.gpus_in_task_order();
    let mut devices = Vec::with_capacity(plan.tasks.len());
    for (rank, task) in plan.tasks.iter().enumerate() {
        devices.push(match task.gpus[..] {
            [own] if shape.binding.is_some() => visible.iter().position(|&gpu| gpu == own)?,
            _ => device_of_unbound_task(context, shape, plan.gpus.len(), rank)?,
        });
    }
    Some(devices)
}
