//! Assertions that hold for every plan. The property tests and the fuzzer share them; steprun
//! itself does not call them.

use crate::node::{Node, NodeIndex};
use crate::{Allocation, Held, Plan, Resources};

/// Adds the whole GPUs, the CPUs and the memory that one step has reserved, `hold`, to the `sum` of
/// what other steps have reserved.
pub fn add_hold(sum: &mut Resources, hold: &Resources) {
    sum.cpus |= &hold.cpus;
    sum.gpus.extend(&hold.gpus);
    sum.gpus.sort_unstable();
    sum.memory.0 += hold.memory.0;
}

/// Panics if `plan` uses anything outside the job's allocation, or holds anything that other steps
/// hold or wait for.
pub fn assert_within_bounds(node: &Node, job: &Allocation, plan: &Plan, held: &Held) {
    let hold = &plan.hold;
    assert!(plan.cpus.is_subset(&job.cpus) && is_sorted_subset(&plan.gpus, &job.gpus));
    assert!(hold.cpus.is_subset(&job.cpus) && is_sorted_subset(&hold.gpus, &plan.gpus));
    assert!(hold.cpus.is_empty() || plan.cpus.is_subset(&hold.cpus));
    assert!(plan.cpus.len() <= job.cpu_count.unwrap_or(usize::MAX));
    for others in [&held.all, &held.awaited] {
        assert!(!hold.cpus.intersects(&others.cpus));
        assert!(hold.gpus.iter().all(|gpu| !others.gpus.contains(gpu)));
    }
    if hold.memory.0 > 0
        && let Some(memory) = job.memory.or(node.memory)
    {
        assert!(hold.memory.0 <= memory.0 - held.all.memory.0);
    }
    if job.manager.is_none() {
        assert!(!plan.cpus.intersects(&held.by_other_users.cpus));
        assert!(plan.gpus.iter().all(|gpu| !held.by_other_users.gpus.contains(gpu)));
    }
    for task in &plan.tasks {
        assert!(!task.cpus.is_empty() && task.cpus.is_subset(&plan.cpus));
        assert!(is_sorted_subset(&task.gpus, &plan.gpus));
        assert_eq!(task.gpus.is_empty(), plan.gpus.is_empty());
    }
}

/// Whether the GPUs in `some` ascend with no repeats, and are all in `all`.
pub fn is_sorted_subset(some: &[NodeIndex], all: &[NodeIndex]) -> bool {
    some.is_sorted_by(|one, next| one < next) && some.iter().all(|gpu| all.contains(gpu))
}
