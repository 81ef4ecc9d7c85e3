//! Lists every way to pick some GPUs out of more, for when the planner's first choice gives a poor
//! plan or none. Choices that differ only by interchangeable GPUs are listed once.

use super::choice::WantedGpu;
use super::ranking::Drawbacks;
use crate::node::NodeIndex;
use crate::planner::context::Context;
use crate::planner::topology::SAME_NUMA;

/// The most partial choices of GPUs to visit. The limit ends a search that meets only dead ends.
const MAX_VISITS: usize = 1 << 16;

/// An iterator over the ways to pick GPUs, found by a depth-first search.
pub struct EveryChoice<'a> {
    context: &'a Context<'a>,
    candidates: Vec<NodeIndex>,
    wanted: Vec<WantedGpu<'a>>,
    group_size: usize,
    /// The GPUs picked so far on the current branch of the search for a step's GPUs.
    picked: Vec<NodeIndex>,
    /// The branches of the search for a step's GPUs that have yet to be visited, the next one last.
    /// Each is a position in `picked`, and the GPU to put there.
    pending: Vec<(usize, NodeIndex)>,
    visits: usize,
}

impl<'a> EveryChoice<'a> {
    /// Lists the ways to pick one GPU from `candidates`, which must ascend, for each entry of
    /// `wanted`. Each run of `group_size` entries is for one task. All tasks must have the same
    /// requirements on their GPUs, so that the order of the tasks does not matter.
    pub fn new(
        context: &'a Context<'a>,
        candidates: Vec<NodeIndex>,
        wanted: Vec<WantedGpu<'a>>,
        group_size: usize,
    ) -> Self {
        let picked = Vec::new();
        Self { context, candidates, wanted, group_size, picked, pending: Vec::new(), visits: 0 }
    }

    /// Returns the GPUs that may extend the partial choice of a step's GPUs in `picked`.
    ///
    /// Three rules keep a choice from being listed twice. Within one task, GPUs with the same
    /// requirements are picked in ascending order of index. So are the first GPUs of successive
    /// tasks. Of consecutive GPUs that are interchangeable, only the lowest is tried.
    fn next_picks(&self) -> Vec<NodeIndex> {
        let Self { context, wanted, picked, .. } = self;
        let position = picked.len();
        let requirements = &wanted[position];
        let group_start = position - position % self.group_size;
        let (must_exceed, end) = if position == group_start {
            (position.checked_sub(self.group_size), wanted.len())
        } else {
            let same = (group_start..position).rfind(|&earlier| wanted[earlier] == *requirements);
            (same, group_start + self.group_size)
        };
        let mut free = self.candidates.clone();
        free.retain(|gpu| !picked.contains(gpu));
        if let Some(earlier) = must_exceed {
            free.retain(|&gpu| gpu > picked[earlier]);
        }

        // A GPU is worth picking next only if that GPU and the suitable GPUs with higher indices
        // are enough for the later picks that have the same requirements.
        let needed = wanted[position..end].iter().filter(|later| *later == requirements).count();
        let mut left = free.iter().filter(|&&gpu| requirements.is_met_by(context, gpu)).count();
        let mut picks = Vec::new();
        for (index, &gpu) in free.iter().enumerate() {
            if !requirements.is_met_by(context, gpu) {
                continue;
            }
            let is_repeat = index > 0 && are_interchangeable(context, free[index - 1], gpu);
            if left >= needed && !is_repeat {
                picks.push(gpu);
            }
            left -= 1;
        }
        picks
    }
}

impl Iterator for EveryChoice<'_> {
    type Item = Vec<NodeIndex>;

    fn next(&mut self) -> Option<Vec<NodeIndex>> {
        while self.visits < MAX_VISITS {
            // The search through choices of GPUs starts with no GPU picked, so its first pass adds
            // none.
            if self.visits > 0 {
                let (position, gpu) = self.pending.pop()?;
                self.picked.truncate(position);
                self.picked.push(gpu);
            }
            self.visits += 1;
            if self.picked.len() == self.wanted.len() {
                return Some(self.picked.clone());
            }
            for gpu in self.next_picks().into_iter().rev() {
                self.pending.push((self.picked.len(), gpu));
            }
        }
        None
    }
}

/// Whether swapping two GPUs cannot make a plan better or worse: they have the same type,
/// drawbacks, nearby CPUs and links to other GPUs.
fn are_interchangeable(context: &Context, one: NodeIndex, other: NodeIndex) -> bool {
    let node = context.node;
    let managers_types = &context.allocation.gpu_types;
    let numa = SAME_NUMA as usize;
    let links_of_one = node[one].links.iter().filter(|&&peer| peer != other);
    let links_of_other = node[other].links.iter().filter(|&&peer| peer != one);
    node[one].kind == node[other].kind
        && node[one].vendor == node[other].vendor
        && managers_types.get(&one) == managers_types.get(&other)
        && Drawbacks::of(context, one) == Drawbacks::of(context, other)
        && context.near_cpus(one).rings()[numa] == context.near_cpus(other).rings()[numa]
        && context.sockets_of(&[one]) == context.sockets_of(&[other])
        && context.reserved_for(&[one]) == context.reserved_for(&[other])
        && links_of_one.eq(links_of_other)
}
