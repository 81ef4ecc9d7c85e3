//! Lists every way to pick some GPUs out of more, but for those that differ only by equal GPUs.

use super::choice::Want;
use super::ranking::Drawbacks;
use crate::node::NodeIndex;
use crate::planner::context::Context;
use crate::planner::topology::SAME_NUMA;

/// Ends a search that meets only dead ends.
const MAX_PICKS: usize = 1 << 16;

/// One of the ascending `candidates` for each want, depth first. Each `together` wants are one
/// lot. All lots want the same, and their order does not count.
pub fn every_choice<'a>(
    context: &'a Context,
    candidates: Vec<NodeIndex>,
    wants: Vec<Want<'a>>,
    together: usize,
) -> impl Iterator<Item = Vec<NodeIndex>> {
    let mut picked = Vec::new();
    // The picks yet to be tried: for which want, and which GPU. The search starts from none.
    let mut open = vec![None];
    let pick = move || {
        if let Some((want, gpu)) = open.pop()? {
            picked.truncate(want);
            picked.push(gpu);
        }
        if picked.len() == wants.len() {
            return Some(Some(picked.clone()));
        }
        let next = next_picks(context, &candidates, &wants, together, &picked);
        open.extend(next.into_iter().rev().map(|gpu| Some((picked.len(), gpu))));
        Some(None)
    };
    std::iter::from_fn(pick).take(MAX_PICKS).flatten()
}

/// So that no choice is listed twice, the GPUs for a lot's equal wants ascend, as do the lots'
/// first GPUs, and of equal neighbours the lowest is taken.
fn next_picks(
    context: &Context,
    candidates: &[NodeIndex],
    wants: &[Want],
    together: usize,
    picked: &[NodeIndex],
) -> Vec<NodeIndex> {
    let (place, want) = (picked.len(), &wants[picked.len()]);
    let lot = place - place % together;
    let (before, end) = match place == lot {
        true => (place.checked_sub(together), wants.len()),
        false => ((lot..place).rfind(|&earlier| wants[earlier] == *want), lot + together),
    };
    let mut free = candidates.to_vec();
    free.retain(|gpu| before.is_none_or(|before| picked[before] < *gpu) && !picked.contains(gpu));
    let mut next = Vec::new();
    let mut left = free.iter().filter(|&&gpu| want.is_met_by(context, gpu)).count();
    let needed = wants[place..end].iter().filter(|later| *later == want).count();
    for (at, &gpu) in free.iter().enumerate().filter(|(_, gpu)| want.is_met_by(context, **gpu)) {
        let repeats = at > 0 && are_equal(context, free[at - 1], gpu);
        next.extend((left >= needed && !repeats).then_some(gpu));
        left -= 1;
    }
    next
}

/// Whether neither GPU is preferred to the other, and a plan with one fits, or has a far task, just
/// when the plan with the other does.
fn are_equal(context: &Context, one: NodeIndex, other: NodeIndex) -> bool {
    let traits = |index: NodeIndex| {
        let (gpu, numa) = (&context.node[index], &context.reach(index).rings()[SAME_NUMA as usize]);
        let types = (&gpu.kind, context.allocation.gpu_types.get(&index), gpu.vendor);
        let cpus = (numa, context.sockets_of(&[index]), context.reserved_for(&[index]));
        (types, Drawbacks::of(context, index), cpus)
    };
    let links_to_third = |index: NodeIndex| {
        context.node[index].links.iter().filter(move |&&peer| peer != one && peer != other)
    };
    traits(one) == traits(other) && links_to_third(one).eq(links_to_third(other))
}
