//! How much of the node's layout a plan turns on. Reading it costs a file for each core.

use crate::allocation::Allocation;
use crate::config::Config;
use crate::node::Node;
use crate::request::Request;
use crate::units::CpuSet;

/// The CPUs whose cores and caches must be known; `None` if not even the sockets need be. With no
/// more, the plan is the same but for its details and each task's `numa`.
pub fn layout_needed(
    node: &Node,
    allocation: &Allocation,
    config: &Config,
    request: &Request,
) -> Option<CpuSet> {
    let takes_the_job_as_it_is = request.is_for_one_plain_task()
        && allocation.nodes <= 1
        && allocation.cpu_count.is_none()
        && config.cpu.threads_per_core.is_none()
        && config.cpu.reserve_per_gpu == 0;
    if takes_the_job_as_it_is {
        return None;
    } else if request.threads_per_core.is_some() || config.cpu.l3_as_socket {
        // The first is checked against the node's widest core, and the second numbers its caches.
        return Some(node.cpus());
    }
    // Several GPUs are put in the order of the CPUs beside them, the job's or not.
    let to_order = allocation.gpus.iter().filter(|_| allocation.gpus.len() > 1);
    Some(to_order.map(|&gpu| &node[gpu].cpus).chain([&allocation.cpus]).collect())
}
