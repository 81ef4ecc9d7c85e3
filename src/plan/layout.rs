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
    match request.threads_per_core {
        // It is checked against the node's widest core.
        Some(_) => Some(node.cpus()),
        None => (!takes_the_job_as_it_is).then(|| allocation.cpus.clone()),
    }
}
