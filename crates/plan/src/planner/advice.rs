//! What is said of a finished plan: `verbose` bindings, and warnings about a legal but poor one.

use super::context::{Context, Findings};
use super::shape::{Binding, Shape, StepGpus};
use super::topology::SAME_NUMA;
use crate::message::{Level, Notice, named};
use crate::node::{NodeIndex, named_gpus};
use crate::policy::CpuUnit;
use crate::request::{CpuBind, Domain, GpuBind, asked, value};
use crate::units::CpuSet;
use crate::{MemoryPolicy, Plan, Task};

pub fn give(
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
    // A launch is not told of GPUs that it merely inherits, or of threads that it chose over cores.
    let warnings = [
        (far_tasks(context, plan, follows_gpus), asks_gpus || shape.binding.is_some()),
        (idle_gpus(context, plan), asks_gpus || asked(&shape.binding).is_some()),
        (uneven_gpus(context, shape, plan), true),
        (shared_core(context, plan, eligible), wants_cores),
    ];
    for (warning, concerns_launch) in warnings {
        let level = if concerns_launch { Level::Note } else { Level::Detail };
        findings.notices.extend(warning.map(|it| Notice { level, text: format!("warning: {it}") }));
    }
}

/// Whether other GPUs might give a better plan.
pub fn is_poor(context: &Context, shape: &Shape, plan: &Plan) -> bool {
    plan.tasks.iter().any(|task| is_far(context, task)) || imbalance(context, shape, plan) > 0
}

/// Ranks plans. Each of a task's own GPUs counts, or one near GPU would excuse the others.
pub fn flaws(context: &Context, shape: &Shape, plan: &Plan) -> usize {
    let far = |task: &Task| match shape.binding {
        Some(_) => task.gpus.iter().filter(|&&gpu| is_far_from(context, task, gpu)).count(),
        None => usize::from(is_far(context, task)),
    };
    plan.tasks.iter().map(far).sum::<usize>() + imbalance(context, shape, plan)
}

fn imbalance(context: &Context, shape: &Shape, plan: &Plan) -> usize {
    let idle = closest_loads(context, shape, plan).iter().filter(|(tasks, _)| *tasks == 0).count();
    idle + usize::from(uneven_gpus(context, shape, plan).is_some())
}

fn is_far(context: &Context, task: &Task) -> bool {
    !task.gpus.is_empty() && task.gpus.iter().all(|&gpu| is_far_from(context, task, gpu))
}

fn is_far_from(context: &Context, task: &Task, gpu: NodeIndex) -> bool {
    let reach = context.reach(gpu);
    reach.is_known() && reach.distance_to(&task.cpus) > SAME_NUMA
}

/// How many tasks have each of the step's GPUs.
fn loads(context: &Context, plan: &Plan) -> Vec<(usize, NodeIndex)> {
    let mut tasks = vec![0; context.node.gpus.len()];
    plan.tasks.iter().flat_map(|task| &task.gpus).for_each(|gpu| tasks[gpu.0] += 1);
    plan.gpus.iter().map(|&gpu| (tasks[gpu.0], gpu)).collect()
}

/// The same under `closest`, the one binding that leaves them to the CPUs; or else nothing.
fn closest_loads(context: &Context, shape: &Shape, plan: &Plan) -> Vec<(usize, NodeIndex)> {
    let is_closest = matches!(value(&shape.binding), Some(Binding::Closest));
    if is_closest { loads(context, plan) } else { Vec::new() }
}

fn uneven_gpus(context: &Context, shape: &Shape, plan: &Plan) -> Option<String> {
    let loads = closest_loads(context, shape, plan);
    let (&(least, light), &(most, heavy)) = loads.iter().min().zip(loads.iter().max())?;
    let each = plan.tasks.len().div_ceil(plan.gpus.len());
    (least > 0 && most > least + 1).then(|| {
        format!(
            "GPU {heavy} is closest to {most} tasks, and GPU {light} to {least}; \
             --gpu-bind=single:{each} evens them out"
        )
    })
}

fn report_bindings(context: &Context, plan: &Plan, findings: &mut Findings) {
    let verbose = context.request.verbose;
    for (rank, task) in plan.tasks.iter().enumerate() {
        let mut report = |flag: &str, what: String| {
            findings.say(Notice::note(format!("{flag}: task {rank}: {what}")))
        };
        if verbose.cpus {
            report(
                "cpu-bind",
                format!("{}, mask 0x{}", named("CPU", task.cpus.iter()), task.cpus.to_mask()),
            );
        }
        if verbose.gpus {
            report("gpu-bind", named_gpus(&task.gpus));
        }
        if verbose.memory {
            report(
                "mem-bind",
                match &task.memory_policy {
                    None => "any NUMA node".into(),
                    Some(MemoryPolicy::Prefer(id)) => format!("prefers NUMA node {id}"),
                    Some(MemoryPolicy::Bind(ids)) => named("NUMA node", ids.iter().copied()),
                },
            );
        }
    }
}

fn far_tasks(context: &Context, plan: &Plan, follows_gpus: bool) -> Option<String> {
    let mut far = plan.tasks.iter().enumerate().filter(|(_, task)| is_far(context, task));
    let (rank, task) = far.next()?;
    let others = match far.count() {
        0 => String::new(),
        1 => ", as is one more".to_owned(),
        more => format!(", as are {more} more from theirs"),
    };
    let request = context.request;
    let better = if request.names_cpus() {
        "drop --cpu-bind, or use --gpu-bind=closest"
    } else if request.deals_cpus() {
        "drop --distribution, or use --gpu-bind=closest"
    } else if context.reach_of_all(&task.gpus).distance_to(&context.allocation.cpus) > SAME_NUMA {
        "the job has no CPU near it; --gpu-bind=closest uses nearer GPUs"
    } else if context.reach_of_all(&task.gpus).nearest().iter().any(|cpu| context.load(cpu) > 0) {
        "other steps use the CPUs near it; --gres-flags=enforce-binding keeps to those"
    } else if follows_gpus {
        "a smaller -c may leave near CPUs for all"
    } else if request.tasks_per_socket.is_some() {
        "drop --ntasks-per-socket, or use --gpu-bind=closest"
    } else {
        "drop --cpu-bind, or use --gpu-bind=closest"
    };
    let (cpus, gpus) = (named("CPU", task.cpus.iter()), named_gpus(&task.gpus));
    Some(format!("task {rank} on {cpus} is far from its {gpus}{others}; {better}"))
}

fn idle_gpus(context: &Context, plan: &Plan) -> Option<String> {
    let loads = loads(context, plan).into_iter();
    let idle: Vec<NodeIndex> = loads.filter(|&(tasks, _)| tasks == 0).map(|(_, gpu)| gpu).collect();
    let (request, gpus, tasks) = (context.request, plan.gpus.len(), plan.tasks.len());
    let is_dealt_already = request.gpus_per_task.is_some()
        || matches!(value(&request.gpu_bind), Some(GpuBind::Closest));
    let better = if gpus.is_multiple_of(tasks) {
        let alone = if request.gpu_bind.is_some() { ", with no --gpu-bind," } else { "" };
        format!("--gpus-per-task={}{alone} would use them all", gpus / tasks)
    } else if is_dealt_already {
        format!("--gres=gpu:{} would be enough", gpus - idle.len())
    } else {
        "--gpu-bind=closest would use them all".to_owned()
    };
    (!idle.is_empty()).then(|| format!("no task has {}; {better}", named_gpus(&idle)))
}

/// Two tasks in one core, while a core that the step could have has none.
fn shared_core(context: &Context, plan: &Plan, eligible: &CpuSet) -> Option<String> {
    let topology = &context.topology;
    if matches!(
        value(&context.request.cpu_bind),
        Some(CpuBind::To(Domain::Step | Domain::Socket | Domain::Ldom))
    ) {
        return None;
    }
    let mut owners = vec![None; topology.cores.len()];
    let mut shared = None;
    for (rank, task) in plan.tasks.iter().enumerate() {
        for cpu in task.cpus.iter() {
            let owner = *owners.get_mut(topology.core_of(cpu))?.get_or_insert(rank);
            if owner != rank {
                shared.get_or_insert((owner, rank));
            }
        }
    }
    let (first, second) = shared?;
    let cores = topology
        .cores
        .iter()
        .zip(&owners)
        .filter(|(core, _)| core.among(eligible).any(|cpu| context.load(cpu) == 0));
    let any_idle = cores.clone().any(|(_, owner)| owner.is_none());
    let remedy = match cores.count() {
        cores if cores < plan.tasks.len() => format!("-n{cores} gives each its own"),
        _ if context.request.tasks_per_core.is_some() => "drop --ntasks-per-core".to_owned(),
        _ => "--cpu-bind=cores gives each its own".to_owned(),
    };
    any_idle.then(|| format!("tasks {first} and {second} share a core while others idle; {remedy}"))
}
