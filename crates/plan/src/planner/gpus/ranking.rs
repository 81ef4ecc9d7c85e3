//! Decides which free GPUs a step prefers, before its CPUs are considered: large before small,
//! alike before mixed, idle before barely used, and linked before unlinked.

use std::cmp::Reverse;

use super::sorted;
use crate::TakeLast;
use crate::node::NodeIndex;
use crate::planner::context::Context;
use crate::planner::shape::Shape;

/// What counts against choosing one GPU. Fields are compared in order, and the least value is the
/// best GPU.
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

/// What counts against choosing a set of GPUs. Fields are compared in order, and the least value is
/// the best set.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SetDrawbacks {
    failed_before: usize,
    /// The memory size class of the set's smallest GPU, where 0 is the node's largest size. The
    /// smallest GPU decides, because a program that runs on several GPUs can use no more memory on
    /// each than the smallest has.
    class_of_smallest: usize,
    is_mixed: bool,
    sum_of_classes: usize,
    barely_used: usize,
    /// The number of links between the set's GPUs, such as NVLinks. It is 0 if the step cares more
    /// about nearby CPUs than about links (see [`links_come_before_cpus`]).
    links: Reverse<usize>,
}

impl SetDrawbacks {
    /// Returns what counts against giving the step the set `gpus`, such as small or mixed GPUs. The
    /// set must be in ascending order.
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

/// Whether the step prefers GPUs that are linked to each other over GPUs that have free CPUs
/// nearby. It does, unless its flags say how many CPUs it needs or where. A step with a GPU map or
/// mask always prefers links.
pub fn links_come_before_cpus(context: &Context, shape: &Shape) -> bool {
    let request = context.request;
    let places_cpus =
        request.names_cpus() || request.deals_cpus() || shape.tasks_per_socket.is_some();
    shape.has_gpu_list() || !(shape.asks_cpus || places_cpus)
}

/// Returns the sets of GPUs from which to try picking `count` GPUs. The first set is all the
/// `candidates`.
///
/// Picking one GPU at a time finds the largest GPUs, but may miss a set whose members are alike or
/// all linked. So each group of alike GPUs is also one of the sets returned, and so is each GPU
/// together with the GPUs that it is linked to.
pub fn shortlists(
    context: &Context,
    shape: &Shape,
    candidates: &[NodeIndex],
    count: usize,
) -> Vec<Vec<NodeIndex>> {
    /// The most sets of GPUs from which the planner tries to pick a step's GPUs. No real machine
    /// needs more; the limit bounds the work for a made-up node.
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

/// Whether two GPUs have the same vendor, type, model and class of memory size.
fn are_alike(context: &Context, one: NodeIndex, other: NodeIndex) -> bool {
    let first = &context.node[one];
    let second = &context.node[other];
    first.vendor == second.vendor
        && first.kind == second.kind
        && first.model == second.model
        && context.size_class(one) == context.size_class(other)
}
