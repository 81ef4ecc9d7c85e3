//! Sets the environment variables that follow from a plan: which GPUs and network cards each task
//! uses, and OpenMP's thread count and places.

use std::collections::BTreeMap;

use super::context::Context;
use crate::message::Refusal;
use crate::node::NodeIndex;
use crate::node::visibility::{self, Variable};
use crate::policy::{DeviceScope, GpuIds, Visible};
use crate::request::asked;
use crate::units::CpuSet;
use crate::{Plan, Task};

/// Sets the environment variables and the visible GPUs of every task in `plan`.
pub fn set(context: &Context, plan: &mut Plan) -> Result<(), Refusal> {
    let binds_nics = binds_nics(context)?;
    let sees_whole_step = context.policy.gres.visible == Visible::Step;
    let step_gpus = plan.gpus_in_task_order();
    // If every task sees all the step's GPUs but is bound to only some, the GPUs are listed in the
    // order of the tasks, so that a task finds its own GPU by its rank.
    let keeps_task_order =
        sees_whole_step && plan.tasks.iter().any(|task| task.gpus.len() < plan.gpus.len());
    let unfiltered = plan.unfiltered_gpus();
    // Many tasks can see the same GPUs, so each distinct list's variables are worked out once.
    let mut known: BTreeMap<&[NodeIndex], Vec<Variable>> = BTreeMap::new();
    for Task { cpus, gpus, visible_gpus, env, .. } in &mut plan.tasks {
        let visible: &[NodeIndex] = if sees_whole_step { &step_gpus } else { gpus };
        *visible_gpus = if keeps_task_order {
            visible.to_vec()
        } else {
            context.allocation.in_listed_order(visible)
        };
        if !known.contains_key(visible) {
            let openable = match plan.confinement.devices {
                DeviceScope::Task => visible,
                DeviceScope::Step => &unfiltered,
                DeviceScope::None => &context.allocation.openable_gpus,
            };
            known.insert(visible, gpu_variables(context, openable, visible_gpus)?);
        }
        env.clone_from(&known[visible]);
        if context.node.gpus.is_empty() {
            env.extend(visibility::hidden(context.node, asks_for_no_gpu(context)));
        }
        if binds_nics {
            env.extend(context.node.nic_variables(gpus, cpus));
        }
        if context.request.omp {
            env.extend(openmp_variables(context, cpus));
        }
    }
    Ok(())
}

/// Whether tasks are bound to their nearest network cards. Refuses a flag that asks for that on a
/// node with no such card.
fn binds_nics(context: &Context) -> Result<bool, Refusal> {
    let Some(binding) = &context.request.nic_bind else { return Ok(false) };
    if binding.value && binding.asked && context.node.nics.is_empty() {
        let cause = format!("{binding}, and this node has no RDMA or Slingshot card that is up");
        let remedy = "leave the flag out; `stepctl node` shows what was found";
        return Err(Refusal::no_fit(cause).remedy(remedy));
    }
    Ok(binding.value)
}

/// Returns the variables that show the `visible` GPUs to a task that can open the `openable` GPUs.
fn gpu_variables(
    context: &Context,
    openable: &[NodeIndex],
    visible: &[NodeIndex],
) -> Result<Vec<Variable>, Refusal> {
    let gres = &context.policy.gres;
    let is_filtered = openable.len() < context.node.gpus.len();
    let ids = if gres.uuids_behind_filter && is_filtered { GpuIds::Uuid } else { gres.ids };
    let mut variables = visibility::variables(context.node, openable, visible, ids)?;
    visibility::choose_amd(&mut variables, gres.amd_variables);
    Ok(variables)
}

/// Whether a flag such as `--gres=none` or `--gpus=0` asks for no GPU.
fn asks_for_no_gpu(context: &Context) -> bool {
    let request = context.request;
    let counts = [&request.gpus, &request.gpus_per_node, &request.gpus_per_task];
    counts.into_iter().filter_map(asked).any(|counts| counts.value.total() == 0)
}

/// Returns `OMP_NUM_THREADS` and `OMP_PLACES` for a task: one OpenMP thread and one place for each
/// CPU, with the hardware threads of a core next to each other.
fn openmp_variables(context: &Context, cpus: &CpuSet) -> [Variable; 2] {
    let mut cpus: Vec<usize> = cpus.iter().collect();
    cpus.sort_by_key(|&cpu| context.topology.core_of(cpu));
    let places: Vec<String> = cpus.iter().map(|cpu| format!("{{{cpu}}}")).collect();
    [("OMP_NUM_THREADS", Some(cpus.len().to_string())), ("OMP_PLACES", Some(places.join(",")))]
}
