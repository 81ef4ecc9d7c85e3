//! The variables that follow from the plan: which GPUs and network cards a task uses, and OpenMP's.

use std::collections::BTreeMap;

use super::context::Context;
use crate::message::Refusal;
use crate::node::NodeIndex;
use crate::node::visibility::{self, Variable};
use crate::policy::{DeviceScope, GpuIds, Visible};
use crate::request::asked;
use crate::units::CpuSet;
use crate::{Plan, Task};

pub fn set(context: &Context, plan: &mut Plan) -> Result<(), Refusal> {
    let gres = &context.policy.gres;
    let for_all = (gres.visible == Visible::Step).then(|| plan.gpus_in_task_order());
    // Where tasks are bound to some of the GPUs that they all see, the binding gives the order.
    let follows_tasks =
        for_all.is_some() && plan.tasks.iter().any(|task| task.gpus.len() < plan.gpus.len());
    let binds_nics = context.request.nic_bind.as_ref().filter(|binding| binding.value);
    if let Some(binding) = binds_nics.filter(|it| it.asked && context.node.nics.is_empty()) {
        let cause = format!("{binding}, and this node has no RDMA or Slingshot card that is up");
        return Err(
            Refusal::no_fit(cause).remedy("leave it out; `stepctl node` shows what was found")
        );
    }
    let unfiltered = plan.unfiltered_gpus();
    let mut known: BTreeMap<&[NodeIndex], Vec<Variable>> = BTreeMap::new();
    for Task { cpus, gpus, visible_gpus, env, .. } in &mut plan.tasks {
        let visible = for_all.as_deref().unwrap_or(gpus);
        *visible_gpus = match follows_tasks {
            true => visible.to_vec(),
            false => context.allocation.in_listed_order(visible),
        };
        if !known.contains_key(visible) {
            let openable = match plan.confinement.devices {
                DeviceScope::Task => visible,
                DeviceScope::Step => &unfiltered,
                DeviceScope::None => &context.allocation.openable_gpus,
            };
            let is_filtered = openable.len() < context.node.gpus.len();
            let ids = if gres.uuids_behind_filter && is_filtered { GpuIds::Uuid } else { gres.ids };
            let mut variables = visibility::variables(context.node, openable, visible_gpus, ids)?;
            visibility::choose_amd(&mut variables, gres.amd_variables);
            known.insert(visible, variables);
        }
        env.clone_from(&known[visible]);
        if context.node.gpus.is_empty() {
            env.extend(visibility::hidden(context.node, asks_for_no_gpu(context)));
        }
        if binds_nics.is_some() {
            env.extend(context.node.nic_variables(gpus, cpus));
        }
        if context.request.omp {
            env.extend(openmp(context, cpus));
        }
    }
    Ok(())
}

fn asks_for_no_gpu(context: &Context) -> bool {
    let request = context.request;
    let counts = [&request.gpus, &request.gpus_per_node, &request.gpus_per_task];
    counts.into_iter().filter_map(asked).any(|counts| counts.value.total() == 0)
}

/// One thread and one place for each CPU, with a core's threads side by side.
fn openmp(context: &Context, cpus: &CpuSet) -> [Variable; 2] {
    let mut cpus: Vec<usize> = cpus.iter().collect();
    cpus.sort_by_key(|&cpu| context.topology.core_of(cpu));
    let places: Vec<String> = cpus.iter().map(|cpu| format!("{{{cpu}}}")).collect();
    [("OMP_NUM_THREADS", Some(cpus.len().to_string())), ("OMP_PLACES", Some(places.join(",")))]
}
