//! Steps that hold part of each of their GPUs' memory.

use std::collections::BTreeMap;

use super::ranking::Drawbacks;
use crate::message::Refusal;
use crate::node::{NodeIndex, named_gpus};
use crate::planner::context::Context;
use crate::units::Bytes;

/// What the step would hold of `gpu`. `None` if it asks for no part, or the size is unknown.
fn amount(context: &Context, gpu: NodeIndex) -> Option<Bytes> {
    Some(context.request.gpu_part.as_ref()?.value.of(context.node[gpu].memory?))
}

/// What it holds of each of `gpus`; nothing if it holds them whole.
pub fn amounts(context: &Context, gpus: &[NodeIndex]) -> BTreeMap<NodeIndex, Bytes> {
    gpus.iter().filter_map(|&gpu| Some((gpu, amount(context, gpu)?))).collect()
}

/// Those of `gpus` that the step's part would fit on, were they idle.
pub fn large_enough(context: &Context, gpus: Vec<NodeIndex>) -> Result<Vec<NodeIndex>, Refusal> {
    let Some(part) = context.request.gpu_part.as_ref().filter(|_| !gpus.is_empty()) else {
        return Ok(gpus);
    };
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
    let fits = |&gpu: &NodeIndex| {
        amount(context, gpu).is_some_and(|it| Some(it) <= context.node[gpu].memory)
    };
    Ok(gpus.into_iter().filter(fits).collect())
}

/// What would be left of `gpu` beside the others' parts and ours. `None` if ours does not fit.
pub fn room_left(context: &Context, gpu: NodeIndex) -> Option<u64> {
    let others = &context.held.all;
    let taken = if others.gpus.contains(&gpu) { others.parts.get(&gpu)?.0 } else { 0 };
    context.node[gpu].memory?.0.checked_sub(taken)?.checked_sub(amount(context, gpu)?.0)
}

/// Ever larger sets of `free`, to choose from in turn: the fullest first, so that whole cards stay free.
pub fn fullest_first(context: &Context, free: &[NodeIndex]) -> Vec<Vec<NodeIndex>> {
    let rank = |&gpu: &NodeIndex| {
        let drawbacks = Drawbacks::of(context, gpu);
        let is_whole = !context.held.all.gpus.contains(&gpu);
        (drawbacks.failed_before, is_whole, drawbacks.barely_used, room_left(context, gpu))
    };
    let mut ranks: Vec<_> = free.iter().map(rank).collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
        .into_iter()
        .map(|most| free.iter().copied().filter(|gpu| rank(gpu) <= most).collect())
        .collect()
}
