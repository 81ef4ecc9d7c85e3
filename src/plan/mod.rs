//! Who gets which CPUs and GPUs: a pure function of the node, the job, the policy and the request.
#![forbid(unsafe_code)]

use crate::allocation::Allocation;
use crate::config::{Config, DeviceScope};
use crate::message::{Notice, Refusal};
use crate::node::visibility::Variable;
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
}

#[derive(Clone, Debug, PartialEq)]
pub enum NoPlan {
    /// It would not fit even an idle job.
    Refused(Refusal),
    /// It fits once other steps end. The value is all that it could use of each kind that it is
    /// short of, and how much memory it needs if it is short of that.
    Busy(Resources),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// The step's CPUs (its cpuset) and GPUs, ascending.
    pub cpus: CpuSet,
    pub gpus: Vec<NodeIndex>,
    /// The step's memory limit, enforced or not.
    pub memory: Option<Bytes>,
    pub hold: Resources,
    pub confinement: Confinement,
    /// In the order of their local ranks.
    pub tasks: Vec<Task>,
    pub notices: Vec<Notice>,
}

/// What will be enforced: wanted by the policy, possible here, and with something to keep out.
#[derive(Clone, Debug, PartialEq)]
pub struct Confinement {
    pub cpus: bool,
    pub devices: DeviceScope,
    pub memory: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub cpus: CpuSet,
    pub gpus: Vec<NodeIndex>,
    /// The NUMA nodes of its CPUs.
    pub numa: Vec<usize>,
    pub memory_policy: Option<MemoryPolicy>,
    /// The visibility variables, and OpenMP's if asked for.
    pub env: Vec<Variable>,
}

/// What `--mem-bind` comes to: NUMA node ids for `set_mempolicy`.
#[derive(Clone, Debug, PartialEq)]
pub enum MemoryPolicy {
    Bind(Vec<usize>),
    Prefer(usize),
}

pub fn plan(_inputs: Inputs<'_>, _held: &Held) -> Result<Plan, NoPlan> {
    Err(NoPlan::Refused(Refusal::new("not built yet")))
}
