//! What the planner answers.

use serde::{Deserialize, Deserializer, Serialize};

use crate::inputs::Resources;
use crate::message::{Notice, Refusal};
use crate::node::NodeIndex;
use crate::node::visibility::Variable;
use crate::policy::DeviceScope;
use crate::units::{Bytes, CpuSet};

/// Why a step cannot start now.
#[derive(Clone, Debug, PartialEq)]
pub enum NoPlan {
    /// It would not fit even an idle job.
    Refused(Refusal),
    /// It fits once other steps end. The value is all that it could use of each kind that it is
    /// short of, and how much memory it needs if it is short of that.
    Busy(Resources),
}

/// What a launcher is to carry out. Its serialized form is only for another process of this build.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The step's CPUs (its cpuset) and GPUs, ascending.
    pub cpus: CpuSet,
    pub gpus: Vec<NodeIndex>,
    /// Other users' GPUs that a step which inherits every GPU leaves out of its variables. No device
    /// filter keeps it from them, so that the steps inside it can queue for them.
    pub left_out_gpus: Vec<NodeIndex>,
    /// The step's memory limit, enforced or not.
    pub memory: Option<Bytes>,
    pub hold: Resources,
    pub confinement: Confinement,
    /// `-c` or the job's default for it, before any rounding.
    pub cpus_per_task: Option<usize>,
    /// In the order of their local ranks.
    pub tasks: Vec<Task>,
    #[serde(skip)]
    pub notices: Vec<Notice>,
}

impl Plan {
    /// The GPUs that a device filter around the whole step leaves open, ascending.
    pub fn unfiltered_gpus(&self) -> Vec<NodeIndex> {
        let mut gpus = [&self.gpus[..], &self.left_out_gpus].concat();
        gpus.sort_unstable();
        gpus
    }

    /// The step's GPUs as the tasks first name them, and then those that no task has.
    pub fn gpus_in_task_order(&self) -> Vec<NodeIndex> {
        let mut listed = vec![false; self.gpus.iter().max().map_or(0, |gpu| gpu.0 + 1)];
        let gpus = self.tasks.iter().flat_map(|task| &task.gpus).chain(&self.gpus);
        gpus.copied().filter(|gpu| !std::mem::replace(&mut listed[gpu.0], true)).collect()
    }
}

/// What will be enforced: wanted by the policy, possible here, and with something to keep out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Confinement {
    pub cpus: bool,
    pub devices: DeviceScope,
    pub memory: Option<Bytes>,
}

/// One task's part of the plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub cpus: CpuSet,
    pub gpus: Vec<NodeIndex>,
    /// The GPUs that its variables show, in their order: its own, or with `gres.visible` the step's.
    pub visible_gpus: Vec<NodeIndex>,
    /// Under `--mpi=torch`, where its one GPU is among those that it sees.
    pub device: Option<usize>,
    /// The NUMA nodes of its CPUs.
    pub numa: Vec<usize>,
    pub memory_policy: Option<MemoryPolicy>,
    /// The visibility variables, and OpenMP's if asked for.
    #[serde(deserialize_with = "read_variables")]
    pub env: Vec<Variable>,
}

/// The names of variables are static, so those that are read are never freed.
fn read_variables<'de, D: Deserializer<'de>>(reader: D) -> Result<Vec<Variable>, D::Error> {
    let variables = Vec::<(String, Option<String>)>::deserialize(reader)?;
    Ok(variables.into_iter().map(|(name, value)| (&*name.leak(), value)).collect())
}

/// What `--mem-bind` comes to: NUMA node ids for `set_mempolicy`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MemoryPolicy {
    Bind(Vec<usize>),
    Prefer(usize),
}
