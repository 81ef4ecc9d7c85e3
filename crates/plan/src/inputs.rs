//! Defines the inputs from which a step's CPUs and GPUs are planned: what its job has, what other
//! steps have reserved, and what the kernel can enforce. The node, the site's policy and the step's
//! request have their own modules.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::node::{Node, NodeIndex};
use crate::policy::Policy;
use crate::request::Request;
use crate::units::{Bytes, CpuSet};

/// Everything that a step is planned from, except the resources that other steps hold.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub node: &'a Node,
    pub allocation: &'a Allocation,
    pub policy: &'a Policy,
    pub request: &'a Request,
    pub enforceable: &'a Enforceable,
}

/// Which limits the kernel can enforce on this host. Each field is `Ok`, or says why not.
#[derive(Clone, Debug, PartialEq)]
pub struct Enforceable {
    pub cpus: Result<(), String>,
    pub devices: Result<(), String>,
    /// Whether each task can have a device filter of its own. Slurm can give a whole step a device
    /// filter, but cannot give one to each task.
    pub task_devices: Result<(), String>,
    pub memory: Result<(), String>,
}

impl Enforceable {
    /// The reason why the kernel can enforce no limit on a step when the node is only described by
    /// a file. The reason applies to every plan for such a node, so no message to the user mentions
    /// it.
    pub const NO_HOST: &str = "the node is only described";

    /// A host on which the kernel can enforce every limit.
    pub const EVERYTHING: Self =
        Self { cpus: Ok(()), devices: Ok(()), task_devices: Ok(()), memory: Ok(()) };

    /// Returns a host on which the kernel can enforce no limit, for the given reason.
    pub fn nothing(reason: &str) -> Self {
        let impossible = Err(reason.to_owned());
        Self {
            cpus: impossible.clone(),
            devices: impossible.clone(),
            task_devices: impossible.clone(),
            memory: impossible,
        }
    }
}

/// CPUs, GPUs and memory that a step holds, which keeps other steps off them, or that it waits for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub cpus: CpuSet,
    /// The GPUs, in ascending order.
    pub gpus: Vec<NodeIndex>,
    /// For each of `gpus` that is shared with other steps, how much of that GPU's memory the step
    /// reserves.
    pub parts: BTreeMap<NodeIndex, Bytes>,
    pub memory: Bytes,
}

impl Resources {
    pub fn is_empty(&self) -> bool {
        self.cpus.is_empty() && self.gpus.is_empty() && self.memory.0 == 0
    }
}

/// What the other steps on the node hold, wait for and run on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Held {
    /// All the CPUs, GPUs and memory that other steps have reserved.
    pub all: Resources,
    /// The CPUs, GPUs and memory that other users' steps have reserved. They are included in `all`.
    pub by_other_users: Resources,
    /// The CPUs, GPUs and memory that steps earlier in the queue are waiting for. A later step may
    /// not reserve any of them.
    pub awaited: Resources,
    /// For each running step on the node, of any job, all the CPUs that its tasks are pinned to.
    pub pinned: Vec<CpuSet>,
    /// Free GPUs that the step should take only if no other GPU will do, each with the reason. This
    /// preference never makes a step wait or be refused.
    pub take_last: BTreeMap<NodeIndex, TakeLast>,
}

/// Why a step should avoid a GPU that is free. The variants are listed from the weaker reason to
/// the stronger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TakeLast {
    /// Some program has a little of the GPU's memory, too little for the GPU to count as busy. An
    /// idle GPU is preferred, unless it is smaller or differs from the step's other GPUs.
    BarelyUsed,
    /// An earlier attempt to run the step's command failed on the GPU. Any other GPU is preferred.
    FailedBefore,
}

/// The CPUs, GPUs and memory that a job has on the node, which its steps share.
#[derive(Clone, Debug, Default)]
pub struct Allocation {
    /// The job's id. `None` if there is no resource manager, so that steps share the whole machine.
    pub job: Option<String>,
    /// The name of the resource manager that gave the job, such as `slurm`. With no manager, a step
    /// is kept off the CPUs and GPUs that other users' steps hold.
    pub manager: Option<&'static str>,
    /// The CPUs that the job's steps may run on.
    pub cpus: CpuSet,
    /// How many of the job's `cpus` the job may use at once, if the resource manager gives a number
    /// of CPUs and not a set of them.
    pub cpu_count: Option<usize>,
    /// The job's GPUs, in ascending order.
    pub gpus: Vec<NodeIndex>,
    /// Whether an allocation file, a resource manager or an environment variable listed the job's
    /// GPUs. If not, the job's GPUs are simply all those that can be opened.
    pub names_gpus: bool,
    /// The resource manager's own type for each GPU, where that is known, such as `a100l` in
    /// Slurm's `gres.conf`. A flag may name this type in place of steprun's name for the GPU's
    /// type.
    pub gpu_types: BTreeMap<NodeIndex, String>,
    /// The job's GPUs in the order of an inherited variable such as `CUDA_VISIBLE_DEVICES`. The
    /// list is empty if there is no such variable.
    pub gpu_order: Vec<NodeIndex>,
    /// Every GPU that the job's tasks can open, whether or not it is the job's. The indices in
    /// `CUDA_VISIBLE_DEVICES` and its relatives count these GPUs.
    pub openable_gpus: Vec<NodeIndex>,
    /// The job's memory on the node. `None` means all of the node's memory.
    pub memory: Option<Bytes>,
    /// If steprun was started by a task of another step, the id of that step. The allocation is
    /// then what that task has.
    pub parent_step: Option<String>,
}

impl Allocation {
    /// Returns an allocation of the whole node, with no resource manager.
    pub fn whole(node: &Node) -> Self {
        let gpus: Vec<NodeIndex> = node.gpu_indices().collect();
        Self { cpus: node.cpus(), openable_gpus: gpus.clone(), gpus, ..Self::default() }
    }

    /// Returns what messages should call this allocation, as in "the job has 2 GPUs". With no
    /// resource manager there is no job, so messages speak of the machine.
    pub fn owner(&self, node: &Node) -> &'static str {
        if self.parent_step.is_some() {
            return "the parent task";
        }
        let usable_gpus = node.gpus.iter().filter(|gpu| gpu.fault.is_none()).count();
        let is_whole_machine = self.gpus.len() >= usable_gpus && self.cpus == node.cpus();
        match self.manager {
            Some("container") => "the container",
            Some(_) => "the job",
            None if is_whole_machine => "the machine",
            None => "this shell's part of the machine",
        }
    }

    /// Returns `gpus` in the order of an inherited variable such as `CUDA_VISIBLE_DEVICES` (see
    /// [`Self::gpu_order`]), or unchanged if there is no such variable.
    pub fn in_listed_order(&self, gpus: &[NodeIndex]) -> Vec<NodeIndex> {
        let mut gpus = gpus.to_vec();
        gpus.sort_by_cached_key(|gpu| self.gpu_order.iter().position(|listed| listed == gpu));
        gpus
    }
}

/// A default that the job gives for a flag, such as `SLURM_NTASKS` for `--ntasks`, not yet parsed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InheritedFlag {
    /// The flag's long name without dashes, such as `cpus-per-task`. Here `ntasks` means the number
    /// of tasks on this node only.
    pub flag: &'static str,
    pub value: String,
    /// The environment variable or file key that gave the job's default for the flag, for messages.
    pub source: String,
}
