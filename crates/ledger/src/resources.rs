//! Adds up, compares and describes sets of CPUs, GPUs and memory.

use steprun_plan::message::ranges;
use steprun_plan::node::Node;
use steprun_plan::units::Bytes;
use steprun_plan::{Held, NoPlan, Plan, Resources};

/// One whole GPU, in the unit in which shares of GPUs are counted.
pub const WHOLE_GPU: u64 = 1000;

/// A function that plans the step so as to avoid the resources that other steps hold and wait for.
pub type Planner<'a> = &'a dyn Fn(&Held) -> Result<Plan, NoPlan>;

/// Returns the union of the CPUs and GPUs in `claims`, with the sum of their memory. Amounts of one
/// GPU's memory add up, unless one of `claims` has the whole GPU.
pub fn total<'r>(claims: impl IntoIterator<Item = &'r Resources>) -> Resources {
    let mut total = Resources::default();
    let mut whole_gpus = Vec::new();
    for claim in claims {
        whole_gpus.extend(claim.gpus.iter().filter(|gpu| !claim.parts.contains_key(gpu)));
        for (gpu, part) in &claim.parts {
            let sum = total.parts.entry(*gpu).or_default();
            sum.0 = sum.0.saturating_add(part.0);
        }
        total.cpus |= &claim.cpus;
        total.gpus.extend(&claim.gpus);
        total.memory = Bytes(total.memory.0.saturating_add(claim.memory.0));
    }
    total.gpus.sort_unstable();
    total.gpus.dedup();
    total.parts.retain(|gpu, _| !whole_gpus.contains(gpu));
    total
}

/// Whether two steps cannot hold these two sets of resources at once: the sets have a CPU in common,
/// or a GPU whose memory they cannot share.
pub fn clash(node: &Node, one: &Resources, other: &Resources) -> bool {
    for gpu in one.gpus.iter().filter(|gpu| other.gpus.contains(gpu)) {
        let can_share = match (one.parts.get(gpu), other.parts.get(gpu), node[*gpu].memory) {
            (Some(one), Some(other), Some(size)) => one.0.saturating_add(other.0) <= size.0,
            _ => false,
        };
        if !can_share {
            return true;
        }
    }
    one.cpus.intersects(&other.cpus)
}

/// Whether the two sets of resources compete: they have a CPU or a GPU in common, or both include
/// memory.
pub fn compete(one: &Resources, other: &Resources) -> bool {
    one.cpus.intersects(&other.cpus)
        || one.gpus.iter().any(|gpu| other.gpus.contains(gpu))
        || (one.memory.0 > 0 && other.memory.0 > 0)
}

/// Describes resources in words, such as `GPUs 0-1, CPU 4, 2G of memory` or `20G on GPU 0`.
pub fn describe(resources: &Resources) -> String {
    describe_wait(resources, resources)
}

/// Describes what a step waits for, such as `1 of GPUs 0-7, CPU 4`. `wanted` has all the resources that
/// the step could use, and `needed` says how many of each kind the step will take.
pub fn describe_wait(wanted: &Resources, needed: &Resources) -> String {
    let words: Vec<String> = by_kind(wanted, needed).into_iter().map(|(words, _)| words).collect();
    words.join(", ")
}

/// Splits `wanted` into its GPUs, its CPUs and its memory. Each kind comes with its description.
pub fn by_kind(wanted: &Resources, needed: &Resources) -> Vec<(String, Resources)> {
    let mut kinds = Vec::new();
    if !wanted.gpus.is_empty() {
        let list = ranges(wanted.gpus.iter().map(|gpu| gpu.0));
        let mut words = some_of("GPU", needed.gpus.len(), wanted.gpus.len(), &list);
        if let Some(part) = needed.parts.values().max() {
            words = format!("{} on {words}", part.rounded());
        }
        kinds.push((words, Resources { gpus: wanted.gpus.clone(), ..Resources::default() }));
    }
    if !wanted.cpus.is_empty() {
        let words = some_of("CPU", needed.cpus.len(), wanted.cpus.len(), &wanted.cpus.to_string());
        kinds.push((words, Resources { cpus: wanted.cpus.clone(), ..Resources::default() }));
    }
    if wanted.memory.0 > 0 {
        let words = format!("{} of memory", wanted.memory.rounded());
        kinds.push((words, Resources { memory: wanted.memory, ..Resources::default() }));
    }
    kinds
}

/// Returns `GPU 0`, `GPUs 0-3` or `2 of GPUs 0-3`. `list` names `listed` things, of which a step takes `needed`.
fn some_of(noun: &str, needed: usize, listed: usize, list: &str) -> String {
    if listed == 1 {
        format!("{noun} {list}")
    } else if (1..listed).contains(&needed) {
        format!("{needed} of {noun}s {list}")
    } else {
        format!("{noun}s {list}")
    }
}
