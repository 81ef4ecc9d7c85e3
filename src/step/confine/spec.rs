//! A plan's confinement as a [`CgroupSpec`].

use steprun_cgroup::{CgroupSpec, Denied};
use steprun_plan::Plan;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::policy::DeviceScope;

/// The devices of the node's other GPUs, except those that one of `own` needs too.
pub fn denied(node: &Node, own: &[NodeIndex]) -> Denied {
    let numbers = |gpu: NodeIndex| node[gpu].devices.iter().map(|device| device.numbers());
    let needed: Denied = own.iter().copied().flat_map(numbers).collect();
    node.gpu_indices().flat_map(numbers).filter(|number| !needed.contains(number)).collect()
}

/// Also gives each task's filter, counted from 1, if they have any.
pub fn spec(node: &Node, plan: &Plan) -> (CgroupSpec, Vec<usize>) {
    let wanted = &plan.confinement;
    let mut spec = CgroupSpec {
        cpus: wanted.cpus.then(|| plan.cpus.iter().map(|cpu| cpu as u32).collect()),
        memory_bytes: wanted.memory.map(|limit| limit.0),
        ..CgroupSpec::default()
    };
    if wanted.devices != DeviceScope::None {
        spec.denied = denied(node, &plan.unfiltered_gpus());
    }
    let mut filter_of_rank = Vec::new();
    for task in plan.tasks.iter().filter(|_| wanted.devices == DeviceScope::Task) {
        let (filters, denied) = (&mut spec.task_filters, denied(node, &task.gpus));
        let known = filters.iter().position(|other| *other == denied);
        filter_of_rank.push(1 + known.unwrap_or(filters.len()));
        filters.extend(known.is_none().then_some(denied));
    }
    (spec, filter_of_rank)
}

#[cfg(test)]
mod tests {
    use steprun_plan::node::{Device, Gpu};

    use super::*;

    #[test]
    fn a_device_shared_with_an_own_gpu_is_not_denied() {
        let gpu = |numbers: &[(u32, u32)]| {
            let device = |&(major, minor)| Device { file: "".into(), major, minor };
            Gpu { devices: numbers.iter().map(device).collect(), ..Gpu::default() }
        };
        let gpus = vec![gpu(&[(195, 0), (236, 12)]), gpu(&[(195, 0), (236, 21)]), gpu(&[(195, 1)])];
        let node = &Node { gpus, ..Node::default() };
        assert_eq!(denied(node, &[NodeIndex(0)]), [(195, 1), (236, 21)].into());
        assert_eq!(denied(node, &[]), [(195, 0), (195, 1), (236, 12), (236, 21)].into());
    }
}
