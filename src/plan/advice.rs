//! What is said of a finished plan: `verbose` bindings, and warnings about a legal but poor one.

use super::context::{Context, Findings};
use super::topology::SAME_NUMA;
use super::words::{named, named_gpus};
use super::{MemoryPolicy, Plan, Task};
use crate::message::Notice;
use crate::node::NodeIndex;
use crate::request::{CpuBind, Domain, GpuBind, value};
use crate::units::CpuSet;

pub fn give(
    context: &Context,
    plan: &Plan,
    eligible: &CpuSet,
    follows_gpus: bool,
    findings: &mut Findings,
) {
    report_bindings(context, plan, findings);
    let warnings = [
        far_tasks(context, plan, follows_gpus),
        idle_gpus(context, plan),
        shared_core(context, plan, eligible),
    ];
    // For those who look first: a launch that does as it was told is not nagged.
    for warning in warnings.into_iter().flatten() {
        findings.say(Notice::detail(format!("warning: {warning}")));
    }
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
    let is_far = |task: &Task| {
        let mut reaches = task.gpus.iter().map(|&gpu| context.reach(gpu));
        !task.gpus.is_empty()
            && reaches.all(|reach| reach.is_known() && reach.distance_to(&task.cpus) > SAME_NUMA)
    };
    let mut far = plan.tasks.iter().enumerate().filter(|(_, task)| is_far(task));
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
    let mut used = vec![false; context.node.gpus.len()];
    plan.tasks.iter().flat_map(|task| &task.gpus).for_each(|gpu| used[gpu.0] = true);
    let idle: Vec<NodeIndex> = plan.gpus.iter().copied().filter(|gpu| !used[gpu.0]).collect();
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
        .filter(|(core, _)| core.among(eligible).next().is_some());
    let any_idle = cores.clone().any(|(_, owner)| owner.is_none());
    let remedy = match cores.count() {
        cores if cores < plan.tasks.len() => format!("-n{cores} gives each its own"),
        _ if context.request.tasks_per_core.is_some() => "drop --ntasks-per-core".to_owned(),
        _ => "--cpu-bind=cores gives each its own".to_owned(),
    };
    any_idle.then(|| format!("tasks {first} and {second} share a core while others idle; {remedy}"))
}
