//! Writes the notices about a step's finished plan: the bindings that `verbose` prints, and
//! warnings about a plan that is valid but will perform poorly.

use super::context::{Context, Findings};
use super::shape::{Binding, Shape, StepGpus};
use super::topology::SAME_NUMA;
use crate::message::{Level, Notice, named};
use crate::node::{NodeIndex, named_gpus};
use crate::policy::CpuUnit;
use crate::request::{CpuBind, Domain, GpuBind, asked, value};
use crate::units::CpuSet;
use crate::{MemoryPolicy, Plan, Task};

/// Adds the verbose bindings and the warnings for `plan` to `findings`. `eligible` has the CPUs
/// that the tasks could have been given, and `follows_gpus` says whether each task was placed
/// beside its GPUs.
pub fn add_notices(
    context: &Context,
    shape: &Shape,
    plan: &Plan,
    eligible: &CpuSet,
    follows_gpus: bool,
    findings: &mut Findings,
) {
    report_bindings(context, plan, findings);
    let request = context.request;
    let asks_gpus = matches!(shape.gpus, StepGpus::Asked(_)) || request.opens_gpu_by_rank;
    let wants_cores = context.policy.cpu.unit == CpuUnit::Core
        && request.tasks_per_core.is_none()
        && !matches!(value(&request.cpu_bind), Some(CpuBind::To(Domain::Thread)));
    // A warning about GPUs that the step got without asking, or about tasks sharing a core when the
    // flags or the config let tasks share cores, is printed only with --verbose or --dry-run.
    let warnings = [
        (far_tasks_warning(context, plan, follows_gpus), asks_gpus || shape.binding.is_some()),
        (idle_gpus_warning(context, plan), asks_gpus || asked(&shape.binding).is_some()),
        (uneven_gpus_warning(context, shape, plan), true),
        (shared_core_warning(context, plan, eligible), wants_cores),
    ];
    for (warning, is_shown_at_launch) in warnings {
        if let Some(warning) = warning {
            let level = if is_shown_at_launch { Level::Note } else { Level::Detail };
            findings.add(Notice { level, text: format!("warning: {warning}") });
        }
    }
}

/// Whether another choice of GPUs might improve on `plan`, because a task is far from its GPUs or
/// tasks are spread unevenly over the GPUs.
pub fn is_poor(context: &Context, shape: &Shape, plan: &Plan) -> bool {
    plan.tasks.iter().any(|task| is_far(context, task)) || imbalance(context, shape, plan) > 0
}

/// Counts the flaws of a plan, so that plans can be compared. Fewer is better.
///
/// Under a GPU binding, each GPU that is far from its task counts. Counting only the tasks that are
/// far from all their GPUs would let one near GPU hide a task's far ones.
pub fn count_flaws(context: &Context, shape: &Shape, plan: &Plan) -> usize {
    let mut flaws = imbalance(context, shape, plan);
    for task in &plan.tasks {
        if shape.binding.is_some() {
            flaws += task.gpus.iter().filter(|&&gpu| is_far_from(context, task, gpu)).count();
        } else if is_far(context, task) {
            flaws += 1;
        }
    }
    flaws
}

/// Under `--gpu-bind=closest`, counts the GPUs that have no task, and adds one if the other GPUs
/// have uneven numbers of tasks.
fn imbalance(context: &Context, shape: &Shape, plan: &Plan) -> usize {
    if !is_bound_to_closest(shape) {
        return 0;
    }
    let is_uneven = uneven_gpus_warning(context, shape, plan).is_some();
    idle_gpus(context, plan).len() + usize::from(is_uneven)
}

/// Whether the step uses `--gpu-bind=closest`. That is the only binding under which the tasks' CPUs
/// decide how many tasks each GPU gets.
fn is_bound_to_closest(shape: &Shape) -> bool {
    matches!(value(&shape.binding), Some(Binding::Closest))
}

/// Whether a task has GPUs, and has no CPU in the NUMA node of any of them.
fn is_far(context: &Context, task: &Task) -> bool {
    !task.gpus.is_empty() && task.gpus.iter().all(|&gpu| is_far_from(context, task, gpu))
}

/// Whether a task has no CPU in the GPU's NUMA node. A GPU whose location is unknown is never far.
fn is_far_from(context: &Context, task: &Task, gpu: NodeIndex) -> bool {
    let near = context.near_cpus(gpu);
    near.is_known() && near.distance_to(&task.cpus) > SAME_NUMA
}

/// Returns each of the step's GPUs, preceded by the number of tasks that have that GPU.
fn tasks_on_each_gpu(context: &Context, plan: &Plan) -> Vec<(usize, NodeIndex)> {
    let mut tasks = vec![0; context.node.gpus.len()];
    for gpu in plan.tasks.iter().flat_map(|task| &task.gpus) {
        tasks[gpu.0] += 1;
    }
    plan.gpus.iter().map(|&gpu| (tasks[gpu.0], gpu)).collect()
}

/// Returns the step's GPUs that no task has.
fn idle_gpus(context: &Context, plan: &Plan) -> Vec<NodeIndex> {
    let gpus = tasks_on_each_gpu(context, plan).into_iter();
    gpus.filter(|&(tasks, _)| tasks == 0).map(|(_, gpu)| gpu).collect()
}

/// Returns a warning if `--gpu-bind=closest` gives one GPU at least two tasks more than another.
fn uneven_gpus_warning(context: &Context, shape: &Shape, plan: &Plan) -> Option<String> {
    if !is_bound_to_closest(shape) {
        return None;
    }
    let loads = tasks_on_each_gpu(context, plan);
    let &(least, lightest) = loads.iter().min()?;
    let &(most, heaviest) = loads.iter().max()?;
    // A GPU with no task at all is reported by a separate warning about idle GPUs.
    if least == 0 || most <= least + 1 {
        return None;
    }
    let each = plan.tasks.len().div_ceil(plan.gpus.len());
    Some(format!(
        "GPU {heaviest} is closest to {most} tasks, and GPU {lightest} to {least}; \
         --gpu-bind=single:{each} evens them out"
    ))
}

/// Adds a note with each task's binding, for each `--*-bind` flag that has `verbose`.
fn report_bindings(context: &Context, plan: &Plan, findings: &mut Findings) {
    let verbose = context.request.verbose;
    for (rank, task) in plan.tasks.iter().enumerate() {
        if verbose.cpus {
            let cpus = named("CPU", task.cpus.iter());
            let mask = task.cpus.to_mask();
            findings.add(Notice::note(format!("cpu-bind: task {rank}: {cpus}, mask 0x{mask}")));
        }
        if verbose.gpus {
            let gpus = named_gpus(&task.gpus);
            findings.add(Notice::note(format!("gpu-bind: task {rank}: {gpus}")));
        }
        if verbose.memory {
            let nodes = match &task.memory_policy {
                None => "any NUMA node".into(),
                Some(MemoryPolicy::Prefer(id)) => format!("prefers NUMA node {id}"),
                Some(MemoryPolicy::Bind(ids)) => named("NUMA node", ids.iter().copied()),
            };
            findings.add(Notice::note(format!("mem-bind: task {rank}: {nodes}")));
        }
    }
}

/// Returns a warning that names the first task that is far from its GPUs, if there is such a task.
fn far_tasks_warning(context: &Context, plan: &Plan, follows_gpus: bool) -> Option<String> {
    let mut far_tasks = plan.tasks.iter().enumerate().filter(|(_, task)| is_far(context, task));
    let (rank, task) = far_tasks.next()?;
    let others = match far_tasks.count() {
        0 => String::new(),
        1 => ", as is one more task".to_owned(),
        more => format!(", as are {more} more tasks"),
    };
    let cpus = named("CPU", task.cpus.iter());
    let gpus = named_gpus(&task.gpus);
    let remedy = remedy_for_far_task(context, task, follows_gpus);
    Some(format!("task {rank} on {cpus} is far from its {gpus}{others}; {remedy}"))
}

/// Returns advice that fits the reason why a task's CPUs are far from its GPUs.
fn remedy_for_far_task(context: &Context, task: &Task, follows_gpus: bool) -> String {
    let request = context.request;
    let near = context.near_cpus_of_all(&task.gpus);
    if request.names_cpus() {
        "drop --cpu-bind, or use --gpu-bind=closest".into()
    } else if request.deals_cpus() {
        "drop --distribution, or use --gpu-bind=closest".into()
    } else if near.distance_to(&context.allocation.cpus) > SAME_NUMA {
        let owner = context.owner();
        format!("{owner} has no CPU near that GPU; --gpu-bind=closest uses nearer GPUs")
    } else if near.nearest().iter().any(|cpu| context.load(cpu) > 0) {
        "other steps use the CPUs near that GPU; --gres-flags=enforce-binding keeps the task there"
            .into()
    } else if follows_gpus {
        "a smaller -c may leave near CPUs for every task".into()
    } else if request.tasks_per_socket.is_some() {
        "drop --ntasks-per-socket, or use --gpu-bind=closest".into()
    } else {
        "drop --cpu-bind, or use --gpu-bind=closest".into()
    }
}

/// Returns a warning if the step has GPUs that no task has.
fn idle_gpus_warning(context: &Context, plan: &Plan) -> Option<String> {
    let idle = idle_gpus(context, plan);
    if idle.is_empty() {
        return None;
    }
    let request = context.request;
    let gpus = plan.gpus.len();
    let tasks = plan.tasks.len();
    let is_spread_already = request.gpus_per_task.is_some()
        || matches!(value(&request.gpu_bind), Some(GpuBind::Closest));
    let remedy = if gpus.is_multiple_of(tasks) {
        let alone = if request.gpu_bind.is_some() { ", with no --gpu-bind," } else { "" };
        format!("--gpus-per-task={}{alone} would use them all", gpus / tasks)
    } else if is_spread_already {
        format!("--gres=gpu:{} would be enough", gpus - idle.len())
    } else {
        "--gpu-bind=closest would use them all".to_owned()
    };
    Some(format!("no task has {}; {remedy}", named_gpus(&idle)))
}

/// Returns a warning if two tasks share a core while a core that the step could use has no task.
fn shared_core_warning(context: &Context, plan: &Plan, eligible: &CpuSet) -> Option<String> {
    let topology = &context.topology;
    // Tasks that are bound to whole sockets, whole NUMA nodes or all the step's CPUs share cores by
    // design.
    if matches!(
        value(&context.request.cpu_bind),
        Some(CpuBind::To(Domain::Step | Domain::Socket | Domain::Ldom))
    ) {
        return None;
    }
    let mut first_task_on_core = vec![None; topology.cores.len()];
    let mut sharing_tasks = None;
    for (rank, task) in plan.tasks.iter().enumerate() {
        for cpu in task.cpus.iter() {
            let first = *first_task_on_core.get_mut(topology.core_of(cpu))?.get_or_insert(rank);
            if first != rank && sharing_tasks.is_none() {
                sharing_tasks = Some((first, rank));
            }
        }
    }
    let (first, second) = sharing_tasks?;

    let mut available_cores = 0;
    let mut has_idle_core = false;
    for (core, task) in topology.cores.iter().zip(&first_task_on_core) {
        if core.threads_in(eligible).any(|cpu| context.load(cpu) == 0) {
            available_cores += 1;
            has_idle_core |= task.is_none();
        }
    }
    if !has_idle_core {
        return None;
    }
    let remedy = if available_cores < plan.tasks.len() {
        format!("-n{available_cores} gives each its own")
    } else if context.request.tasks_per_core.is_some() {
        "drop --ntasks-per-core".to_owned()
    } else {
        "--cpu-bind=cores gives each its own".to_owned()
    };
    Some(format!("tasks {first} and {second} share a core while others idle; {remedy}"))
}
