//! Finds GPUs for a step that reserves only some of each GPU's memory, and so can share its GPUs
//! with other steps that also reserve only some.

use std::collections::{BTreeMap, BTreeSet};

use super::ranking::Drawbacks;
use crate::message::Refusal;
use crate::node::{NodeIndex, named_gpus};
use crate::planner::context::Context;
use crate::units::Bytes;

/// Returns how much of `gpu`'s memory the step would reserve. Returns `None` if the step asks for
/// whole GPUs, or if the GPU's size is unknown.
fn amount(context: &Context, gpu: NodeIndex) -> Option<Bytes> {
    Some(context.request.gpu_part.as_ref()?.value.of(context.node[gpu].memory?))
}

/// Returns how much memory the step reserves on each of `gpus`. The map is empty if the step
/// reserves whole GPUs.
pub fn amounts(context: &Context, gpus: &[NodeIndex]) -> BTreeMap<NodeIndex, Bytes> {
    gpus.iter().filter_map(|&gpu| Some((gpu, amount(context, gpu)?))).collect()
}

/// Returns the `gpus` that have as much memory as the step asks for on each GPU. Refuses the step
/// if no GPU is large enough, or if no GPU's size is known.
pub fn large_enough(
    context: &Context,
    mut gpus: Vec<NodeIndex>,
) -> Result<Vec<NodeIndex>, Refusal> {
    let Some(part) = &context.request.gpu_part else { return Ok(gpus) };
    if gpus.is_empty() {
        return Ok(gpus);
    }
    let Some(largest) = gpus.iter().filter_map(|&gpu| context.node[gpu].memory).max() else {
        let cause = format!("{part} needs the size of {}, which is unknown", named_gpus(&gpus));
        return Err(
            Refusal::bad_node(cause).remedy("give `memory` in [[gpu]], or in the node file")
        );
    };
    if part.value.of(largest) > largest {
        let cause = format!("{part} does not fit the largest GPU, which has {}", largest.rounded());
        return Err(Refusal::no_fit(cause).remedy("ask for less, or for whole GPUs with --gres"));
    }
    gpus.retain(|&gpu| context.node[gpu].memory.is_some_and(|size| part.value.of(size) <= size));
    Ok(gpus)
}

/// Returns how many bytes of `gpu`'s memory would be left after the amounts that other steps have
/// reserved and the amount that this step asks for. Returns `None` if this step's amount does not
/// fit.
pub fn room_left(context: &Context, gpu: NodeIndex) -> Option<u64> {
    let others = &context.held.all;
    let taken = if others.gpus.contains(&gpu) { others.parts.get(&gpu)?.0 } else { 0 };
    context.node[gpu].memory?.0.checked_sub(taken)?.checked_sub(amount(context, gpu)?.0)
}

/// Returns ever larger subsets of the `free` GPUs, for the caller to choose from in turn. The first
/// subset has only the fullest GPUs, so that steps that need only some of a GPU's memory are packed
/// together and whole GPUs stay free.
pub fn fullest_first(context: &Context, free: &[NodeIndex]) -> Vec<Vec<NodeIndex>> {
    let limits: BTreeSet<_> = free.iter().map(|&gpu| packing_order(context, gpu)).collect();
    let mut subsets = Vec::new();
    for limit in limits {
        let mut subset = free.to_vec();
        subset.retain(|&gpu| packing_order(context, gpu) <= limit);
        subsets.push(subset);
    }
    subsets
}

/// Returns a key that sorts GPUs by how well they suit a step that reserves only some of a GPU's
/// memory, the best first.
fn packing_order(context: &Context, gpu: NodeIndex) -> (bool, bool, bool, Option<u64>) {
    let drawbacks = Drawbacks::of(context, gpu);
    let is_unheld = !context.held.all.gpus.contains(&gpu);
    (drawbacks.failed_before, is_unheld, drawbacks.barely_used, room_left(context, gpu))
}
