//! Which free GPUs a step would rather have, before its CPUs are looked at: large before small,
//! alike before mixed, idle before barely used, and linked before unlinked.

use std::cmp::Reverse;

use super::sorted;
use crate::TakeLast;
use crate::node::NodeIndex;
use crate::planner::context::Context;
use crate::planner::shape::Shape;

/// What counts against one GPU, the weightiest first. The least is the best.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Drawbacks {
    pub failed_before: bool,
    size_class: usize,
    pub barely_used: bool,
}

impl Drawbacks {
    pub fn of(context: &Context, gpu: NodeIndex) -> Self {
        let reason = context.held.take_last.get(&gpu);
        Self {
            failed_before: reason == Some(&TakeLast::FailedBefore),
            size_class: context.size_class(gpu),
            barely_used: reason == Some(&TakeLast::BarelyUsed),
        }
    }
}

/// What counts against a set of GPUs, the weightiest first. The least is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    failed_before: usize,
    /// A program that runs on several GPUs can use no more of each than the smallest has.
    class_of_smallest: usize,
    is_mixed: bool,
    sum_of_classes: usize,
    barely_used: usize,
    /// Counted only where [`links_come_before_cpus`].
    links: Reverse<usize>,
}

impl Rank {
    /// `gpus` must ascend.
    pub fn of(context: &Context, shape: &Shape, gpus: &[NodeIndex]) -> Self {
        let each: Vec<Drawbacks> = gpus.iter().map(|&gpu| Drawbacks::of(context, gpu)).collect();
        let mut links = 0;
        if links_come_before_cpus(context, shape) {
            let peers = gpus.iter().flat_map(|&gpu| &context.node[gpu].links);
            links = peers.filter(|peer| gpus.binary_search(peer).is_ok()).count();
        }
        Self {
            failed_before: each.iter().filter(|gpu| gpu.failed_before).count(),
            class_of_smallest: each.iter().map(|gpu| gpu.size_class).max().unwrap_or(0),
            is_mixed: gpus.iter().any(|&gpu| !are_alike(context, gpu, gpus[0])),
            sum_of_classes: each.iter().map(|gpu| gpu.size_class).sum(),
            barely_used: each.iter().filter(|gpu| gpu.barely_used).count(),
            links: Reverse(links),
        }
    }
}

/// A step whose flags say how many CPUs it needs, or where, takes GPUs that have those CPUs beside
/// them. Any other step takes linked GPUs, and so does one whose GPU list decides where tasks go.
pub fn links_come_before_cpus(context: &Context, shape: &Shape) -> bool {
    let request = context.request;
    let places_cpus =
        request.names_cpus() || request.deals_cpus() || shape.tasks_per_socket.is_some();
    shape.has_gpu_list() || !(shape.asks_cpus || places_cpus)
}

/// Returns the sets to pick `count` GPUs from, of which the first is all the `candidates`.
///
/// Picking one GPU at a time finds the largest, but may miss a set that is alike, or one whose
/// members are all linked. So each group of alike GPUs is a shortlist too, as is each GPU with
/// those that it is linked to.
pub fn shortlists(
    context: &Context,
    shape: &Shape,
    candidates: &[NodeIndex],
    count: usize,
) -> Vec<Vec<NodeIndex>> {
    /// More than any real machine has, to bound the work for a made-up one.
    const MAX_SHORTLISTS: usize = 24;

    let mut shortlists = vec![candidates.to_vec()];
    if !(2..candidates.len()).contains(&count) {
        return shortlists;
    }
    let mut groups = alike_groups(context, candidates);
    if links_come_before_cpus(context, shape) {
        for &gpu in candidates {
            let mut group = sorted(&[&[gpu][..], &context.node[gpu].links].concat());
            group.retain(|member| candidates.binary_search(member).is_ok());
            groups.push(group);
        }
    }
    for group in groups {
        if group.len() >= count && shortlists.len() < MAX_SHORTLISTS && !shortlists.contains(&group)
        {
            shortlists.push(group);
        }
    }
    shortlists
}

/// Splits `gpus` into groups of one model and size, and keeps their order within each group.
fn alike_groups(context: &Context, gpus: &[NodeIndex]) -> Vec<Vec<NodeIndex>> {
    let mut groups: Vec<Vec<NodeIndex>> = Vec::new();
    for &gpu in gpus {
        match groups.iter_mut().find(|group| are_alike(context, group[0], gpu)) {
            Some(group) => group.push(gpu),
            None => groups.push(vec![gpu]),
        }
    }
    groups
}

fn are_alike(context: &Context, one: NodeIndex, other: NodeIndex) -> bool {
    let first = &context.node[one];
    let second = &context.node[other];
    first.vendor == second.vendor
        && first.kind == second.kind
        && first.model == second.model
        && context.size_class(one) == context.size_class(other)
}
