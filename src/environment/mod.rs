//! The variables that each task gets on top of the user's own.
#![forbid(unsafe_code)]

use crate::allocation::Allocation;
use crate::node::Node;
use crate::node::visibility::Variable;
use crate::plan::Plan;

/// Where this node's tasks stand in a step that spans several nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct World {
    pub nodes: usize,
    pub node_rank: usize,
    /// The global rank of this node's first task.
    pub first_rank: usize,
    pub tasks: usize,
}

impl World {
    pub fn alone(tasks: usize) -> Self {
        Self { nodes: 1, node_rank: 0, first_rank: 0, tasks }
    }
}

#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub node: &'a Node,
    pub allocation: &'a Allocation,
    pub plan: &'a Plan,
    pub world: &'a World,
    pub step_id: &'a str,
}

impl Step<'_> {
    /// All that differs from the inherited environment for the task of this local rank.
    pub fn variables(&self, rank: usize) -> Vec<Variable> {
        self.plan.tasks[rank].env.clone() // not built yet
    }
}
