//! Lays out the steps that span nodes or run under a launcher such as `mpirun`, and lets their
//! tasks find each other.

pub mod outer;
pub mod parallel;

/// Where this node's tasks stand among those of all the step's nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct World {
    pub nodes: usize,
    pub node_rank: usize,
    /// The global rank of this node's first task. Under `--per-rank` it is the one task's global rank
    /// minus its local rank, which can wrap below 0.
    pub first_rank: usize,
    /// The number of tasks on all the nodes together.
    pub tasks: usize,
}

impl World {
    pub fn global_rank(&self, local_rank: usize) -> usize {
        self.first_rank.wrapping_add(local_rank)
    }
}
