//! Translates a plan into the [`CgroupSpec`] that enforces it.

use steprun_cgroup::{CgroupSpec, Denied};
use steprun_plan::Plan;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::policy::DeviceScope;

/// Returns the devices to deny to a process that may use only the GPUs `allowed`. A device that an
/// allowed GPU shares with another GPU, as MIG instances share their card, is not denied.
pub fn denied(node: &Node, allowed: &[NodeIndex]) -> Denied {
    let all: Vec<NodeIndex> = node.gpu_indices().collect();
    &devices_of(node, &all) - &devices_of(node, allowed)
}

fn devices_of(node: &Node, gpus: &[NodeIndex]) -> Denied {
    gpus.iter().flat_map(|&gpu| &node[gpu].devices).map(|device| device.numbers()).collect()
}

/// Returns the spec of the step's cgroups, and for each rank the number of its task's device
/// filter, counted from 1. The list of numbers is empty unless the plan filters devices for each
/// task.
pub fn of_plan(node: &Node, plan: &Plan) -> (CgroupSpec, Vec<usize>) {
    let wanted = &plan.confinement;
    let mut spec = CgroupSpec::default();
    if wanted.cpus {
        spec.cpus = Some(plan.cpus.iter().map(|cpu| cpu as u32).collect());
    }
    if let Some(limit) = wanted.memory {
        spec.memory_bytes = Some(limit.0);
    }
    if wanted.devices != DeviceScope::None {
        spec.denied = denied(node, &plan.unfiltered_gpus());
    }

    let mut filter_of_rank = Vec::new();
    if wanted.devices == DeviceScope::Task {
        for task in &plan.tasks {
            // Tasks that have the same GPUs share a device filter, and so a cgroup.
            let filter = denied(node, &task.gpus);
            match spec.task_filters.iter().position(|other| *other == filter) {
                Some(index) => filter_of_rank.push(index + 1),
                None => {
                    spec.task_filters.push(filter);
                    filter_of_rank.push(spec.task_filters.len());
                }
            }
        }
    }
    (spec, filter_of_rank)
}

#[cfg(test)]
mod tests {
    use steprun_plan::node::{Device, Gpu};

    use super::*;

    fn gpu(numbers: &[(u32, u32)]) -> Gpu {
        let devices =
            numbers.iter().map(|&(major, minor)| Device { file: "".into(), major, minor });
        Gpu { devices: devices.collect(), ..Gpu::default() }
    }

    #[test]
    fn a_device_shared_with_an_own_gpu_is_not_denied() {
        let gpus = vec![gpu(&[(195, 0), (236, 12)]), gpu(&[(195, 0), (236, 21)]), gpu(&[(195, 1)])];
        let node = &Node { gpus, ..Node::default() };
        assert_eq!(denied(node, &[NodeIndex(0)]), [(195, 1), (236, 21)].into());
        assert_eq!(denied(node, &[]), [(195, 0), (195, 1), (236, 12), (236, 21)].into());
    }
}
