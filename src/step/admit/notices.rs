//! Makes the last checks of a step's plan, and tells the user about the plan.

use std::collections::BTreeSet;

use steprun_plan::message::{Notice, Refusal, ranges};
use steprun_plan::policy::Visible;
use steprun_plan::request::{MemNodes, Request};
use steprun_plan::{MemoryPolicy, Plan};
use steprun_sys::placement;

use crate::render;
use crate::spec::Mpi;
use crate::step::Step;

/// Prints the warnings about a plan that is about to be carried out, then `extra`, and with
/// `--verbose` the plan itself. Fails if the kernel would not allow the plan's `--mem-bind`.
pub fn announce(
    step: Step<'_>,
    request: &Request,
    plan: &Plan,
    extra: Option<Notice>,
) -> Result<(), Refusal> {
    let memory_warning = check_memory_nodes(request, plan)?;
    let is_verbose = step.spec.step.verbose > 0;
    // The sweep's first item has printed the same warnings already.
    if step.is_later_item() && !is_verbose {
        return Ok(());
    }
    step.logger.say_all(&memory_warning);
    step.logger.say_all(&plan.notices);
    step.logger.say_all(&extra);
    step.logger.say_all(&local_rank_warning(step, plan));
    if is_verbose {
        for line in render::plan::table(plan).lines() {
            step.logger.say(&Notice::detail(line));
        }
    }
    Ok(())
}

/// Compares `--mem-bind` with the NUMA nodes from which this process may take memory.
///
/// NUMA nodes that the user listed must all be allowed. Of the nodes that steprun chose for a task,
/// it is enough that one is allowed, and the result is then a warning.
pub fn check_memory_nodes(request: &Request, plan: &Plan) -> Result<Option<Notice>, Refusal> {
    let Some(binding) = &request.mem_bind else { return Ok(None) };
    // Where a seccomp filter forbids asking for the allowed NUMA nodes, it also forbids
    // `--mem-bind`, and the task reports that failure itself.
    let Ok(allowed) = placement::allowed_memory_nodes() else { return Ok(None) };
    let mut forbidden = BTreeSet::new();
    let mut a_task_has_no_node = false;
    for policy in plan.tasks.iter().filter_map(|task| task.memory_policy.as_ref()) {
        let nodes = match policy {
            MemoryPolicy::Bind(nodes) => nodes,
            MemoryPolicy::Prefer(node) => std::slice::from_ref(node),
        };
        forbidden.extend(nodes.iter().filter(|node| !allowed.contains(node)));
        a_task_has_no_node |= !nodes.iter().any(|node| allowed.contains(node));
    }
    if forbidden.is_empty() {
        return Ok(None);
    }
    let cause = format!(
        "{binding}: this process can take no memory from NUMA node {}, only from {}",
        ranges(forbidden),
        ranges(allowed)
    );
    if a_task_has_no_node || matches!(binding.value.nodes, MemNodes::List(_)) {
        return Err(Refusal::bad_cpu_binding(cause).remedy("name only those, or drop --mem-bind"));
    }
    Ok(Some(Notice::warning(cause)))
}

/// A PyTorch program opens the device numbered `LOCAL_RANK`. Returns a warning if, for some task,
/// that device is not one of the task's own GPUs.
pub fn local_rank_warning(step: Step<'_>, plan: &Plan) -> Option<Notice> {
    if step.spec.parallel.mpi != Mpi::Torch || step.facts.config.gres.visible != Visible::Step {
        return None;
    }
    let visible = plan.gpus_in_task_order();
    for (rank, task) in plan.tasks.iter().enumerate() {
        // A task whose `device` is set needs no warning: steprun sets its `LOCAL_RANK` to the
        // number of one of its own GPUs.
        if task.gpus.is_empty() || task.device.is_some() {
            continue;
        }
        let text = match visible.get(rank) {
            Some(gpu) if task.gpus.contains(gpu) => continue,
            Some(gpu) => format!(
                "for local rank {rank}, device LOCAL_RANK is GPU {gpu}, which is not that task's; \
                 give each task one GPU, or add --gpu-visible=task and open devices from 0"
            ),
            None => format!(
                "for local rank {rank}, there is no device LOCAL_RANK; \
                 share the GPUs with --ntasks-per-gpu, or take none with --gres=none"
            ),
        };
        return Some(Notice::warning(text));
    }
    None
}
