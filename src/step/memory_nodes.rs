//! `--mem-bind` against the NUMA nodes that the kernel lets us take memory from.

use std::collections::BTreeSet;

use crate::message::{Notice, Refusal, ranges};
use crate::plan::{MemoryPolicy, Plan};
use crate::request::{MemNodes, Request};
use crate::sys::memory_policy;

/// Nodes that the user named must all be usable. Of those beside a task's CPUs, some will do.
pub fn check(request: &Request, plan: &Plan) -> Result<Option<Notice>, Refusal> {
    let Some(binding) = &request.mem_bind else { return Ok(None) };
    // If we may not ask, a task may not bind either, and says so.
    let Ok(allowed) = memory_policy::allowed() else { return Ok(None) };
    let (mut lost, mut must_refuse) = (BTreeSet::new(), false);
    for policy in plan.tasks.iter().filter_map(|task| task.memory_policy.as_ref()) {
        let nodes = match policy {
            MemoryPolicy::Bind(nodes) => nodes,
            MemoryPolicy::Prefer(node) => std::slice::from_ref(node),
        };
        lost.extend(nodes.iter().filter(|node| !allowed.contains(node)));
        must_refuse |= !nodes.iter().any(|node| allowed.contains(node));
    }
    if lost.is_empty() {
        return Ok(None);
    }
    let cause = format!(
        "{binding}: the job can take no memory from NUMA node {}, only from {}",
        ranges(lost),
        ranges(allowed)
    );
    if must_refuse || matches!(binding.value.nodes, MemNodes::List(_)) {
        return Err(Refusal::new(cause).remedy("name only those, or drop --mem-bind"));
    }
    Ok(Some(Notice::warning(cause)))
}
