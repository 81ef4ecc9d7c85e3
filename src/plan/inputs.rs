//! What the planner is given.

use crate::allocation::Allocation;
use crate::config::Config;
use crate::node::{Node, NodeIndex};
use crate::request::Request;
use crate::units::{Bytes, CpuSet};

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub node: &'a Node,
    pub allocation: &'a Allocation,
    pub config: &'a Config,
    pub request: &'a Request,
    pub enforceable: &'a Enforceable,
}

/// For each part of the confinement, `Ok` if the kernel will enforce it, or else why not.
#[derive(Clone, Debug, PartialEq)]
pub struct Enforceable {
    pub cpus: Result<(), String>,
    pub devices: Result<(), String>,
    pub memory: Result<(), String>,
}

impl Enforceable {
    /// The reason for a described node. It is true of every plan there, so none mentions it.
    pub const NO_HOST: &str = "the node is only described";

    pub fn nothing(reason: &str) -> Self {
        let no = || Err(reason.to_owned());
        Self { cpus: no(), devices: no(), memory: no() }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resources {
    pub cpus: CpuSet,
    /// Ascending.
    pub gpus: Vec<NodeIndex>,
    pub memory: Bytes,
}

impl Resources {
    pub fn is_empty(&self) -> bool {
        self.cpus.is_empty() && self.gpus.is_empty() && self.memory.0 == 0
    }
}

/// What other steps have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Held {
    /// What they hold.
    pub all: Resources,
    /// The part of `all` that is other users'.
    pub by_other_users: Resources,
    /// What earlier steps wait for. A step that holds may take none of it.
    pub awaited: Resources,
    /// For each running step on the node, of any job, all the CPUs that its tasks are pinned to.
    pub pinned: Vec<CpuSet>,
}
