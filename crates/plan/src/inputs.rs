//! What the planner is given.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::node::{Node, NodeIndex};
use crate::policy::Policy;
use crate::request::Request;
use crate::units::{Bytes, CpuSet};

/// All that a step is planned from, but for what other steps hold.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub node: &'a Node,
    pub allocation: &'a Allocation,
    pub policy: &'a Policy,
    pub request: &'a Request,
    pub enforceable: &'a Enforceable,
}

/// For each part of the confinement, `Ok` if the kernel will enforce it, or else why not.
#[derive(Clone, Debug, PartialEq)]
pub struct Enforceable {
    pub cpus: Result<(), String>,
    pub devices: Result<(), String>,
    /// A device filter around each task. Slurm can give the step's filter, and not these.
    pub task_devices: Result<(), String>,
    pub memory: Result<(), String>,
}

impl Enforceable {
    /// The reason for a described node. It is true of every plan there, so none mentions it.
    pub const NO_HOST: &str = "the node is only described";

    /// Every part can be.
    pub const EVERYTHING: Self =
        Self { cpus: Ok(()), devices: Ok(()), task_devices: Ok(()), memory: Ok(()) };

    /// No part can be, for this reason.
    pub fn nothing(reason: &str) -> Self {
        let no = || Err(reason.to_owned());
        Self { cpus: no(), devices: no(), task_devices: no(), memory: no() }
    }
}

/// What a step holds or waits for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub cpus: CpuSet,
    /// Ascending.
    pub gpus: Vec<NodeIndex>,
    /// Those of `gpus` of whose memory it has only so much.
    pub parts: BTreeMap<NodeIndex, Bytes>,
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
    /// Free GPUs that the step should take only if no other will do, each with the reason. A step
    /// never waits, and is never refused, on this account.
    pub take_last: BTreeMap<NodeIndex, TakeLast>,
}

/// Why a step would rather not have a GPU that is free. The later variant is the stronger reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TakeLast {
    /// Some program has a little of the GPU's memory, too little to count as use. An idle GPU goes
    /// first, unless it is smaller or would make the step's GPUs unalike.
    BarelyUsed,
    /// An earlier try of the same work failed on the GPU. Any other GPU goes first.
    FailedBefore,
}

/// What a job has on the node.
#[derive(Clone, Debug, Default)]
pub struct Allocation {
    /// `None` when there is no manager, and the whole node is the job.
    pub job: Option<String>,
    /// The name of whoever gave the job. With none, other users' holds are kept from the step.
    pub manager: Option<&'static str>,
    /// The CPUs that its steps may run on.
    pub cpus: CpuSet,
    /// Where the manager gives a count and no set: how many of `cpus` the job may use at once.
    pub cpu_count: Option<usize>,
    /// Ascending.
    pub gpus: Vec<NodeIndex>,
    /// A file, a manager or a variable names the GPUs, which are not just all that can be opened.
    pub names_gpus: bool,
    /// The manager's own type for each GPU, where that is known, such as `a100l` in Slurm's
    /// `gres.conf`. A request may name it in place of the GPU's type in the node.
    pub gpu_types: BTreeMap<NodeIndex, String>,
    /// The order in which an inherited visibility variable lists them, if one does.
    pub gpu_order: Vec<NodeIndex>,
    /// Every GPU that its tasks can open, the job's or not. Visibility indices count in it.
    pub openable_gpus: Vec<NodeIndex>,
    /// `None` is the node's.
    pub memory: Option<Bytes>,
    /// The id of the step whose task has this allocation, if any.
    pub parent_step: Option<String>,
}

impl Allocation {
    /// All of the node, with no manager.
    pub fn whole(node: &Node) -> Self {
        let gpus: Vec<NodeIndex> = node.gpu_indices().collect();
        Self { cpus: node.cpus(), openable_gpus: gpus.clone(), gpus, ..Self::default() }
    }

    /// `gpus` in [`Self::gpu_order`]. Without one, they stay as they are.
    pub fn in_listed_order(&self, gpus: &[NodeIndex]) -> Vec<NodeIndex> {
        let mut gpus = gpus.to_vec();
        gpus.sort_by_cached_key(|gpu| self.gpu_order.iter().position(|listed| listed == gpu));
        gpus
    }
}

/// A default that the job gives for a flag, still in the flag's own words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InheritedFlag {
    /// The long flag, without dashes: `cpus-per-task`. `ntasks` counts this node's only.
    pub flag: &'static str,
    pub value: String,
    /// The variable or key that it came from, for messages.
    pub source: String,
}
