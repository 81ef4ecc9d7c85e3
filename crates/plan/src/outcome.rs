//! Defines the planner's results: a [`Plan`] of each task's CPUs and GPUs, or the reason why the
//! step cannot start now ([`NoPlan`]).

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
    /// The step cannot run, and waiting for other steps would not help.
    Refused(Refusal),
    /// The step fits once other steps end. If it is short of CPUs or GPUs, the value has all the
    /// CPUs or GPUs that it could use. If it is short of memory, the value has the amount that it
    /// needs.
    Busy(Resources),
}

/// Which CPUs, GPUs and memory a step and each of its tasks get. The serialized form is only for
/// passing a plan to another process of the same build.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The CPUs of the whole step, which become its cpuset.
    pub cpus: CpuSet,
    /// The GPUs of the whole step, in ascending order.
    pub gpus: Vec<NodeIndex>,
    /// For a step that gets every GPU without asking, the GPUs that other users have reserved.
    /// These are left out of variables such as `CUDA_VISIBLE_DEVICES`, but no device filter denies
    /// them, so that steps started by this step's tasks can queue for them.
    pub left_out_gpus: Vec<NodeIndex>,
    /// The step's memory limit, whether or not the kernel can enforce it.
    pub memory: Option<Bytes>,
    /// The CPUs, GPUs and memory that the step reserves while it runs, so that no other step can
    /// reserve them.
    pub hold: Resources,
    pub confinement: Confinement,
    /// The value of `--cpus-per-task` or the job's default for it, before rounding to whole cores.
    pub cpus_per_task: Option<usize>,
    /// The step's tasks on this node, in the order of their local ranks.
    pub tasks: Vec<Task>,
    #[serde(skip)]
    pub notices: Vec<Notice>,
}

impl Plan {
    /// Returns the GPUs that a device filter around the whole step leaves open, in ascending order.
    pub fn unfiltered_gpus(&self) -> Vec<NodeIndex> {
        let mut gpus = [&self.gpus[..], &self.left_out_gpus].concat();
        gpus.sort_unstable();
        gpus
    }

    /// Returns the step's GPUs in the order of the first task that has each, followed by the GPUs
    /// that no task has.
    pub fn gpus_in_task_order(&self) -> Vec<NodeIndex> {
        let mut is_listed = vec![false; self.gpus.iter().max().map_or(0, |gpu| gpu.0 + 1)];
        let mut ordered = Vec::with_capacity(self.gpus.len());
        for &gpu in self.tasks.iter().flat_map(|task| &task.gpus).chain(&self.gpus) {
            if !is_listed[gpu.0] {
                is_listed[gpu.0] = true;
                ordered.push(gpu);
            }
        }
        ordered
    }
}

/// Which limits the kernel will enforce on a step. A limit is enforced if the site's policy wants
/// it, the host can do it, and the node has CPUs, GPUs or memory that the step should be kept from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Confinement {
    pub cpus: bool,
    pub devices: DeviceScope,
    pub memory: Option<Bytes>,
}

/// The CPUs, GPUs, memory policy and variables of one task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub cpus: CpuSet,
    pub gpus: Vec<NodeIndex>,
    /// The GPUs that `CUDA_VISIBLE_DEVICES` and its relatives show the task, in that order. These
    /// are the task's own GPUs or, under `--gpu-visible=step`, all the step's.
    pub visible_gpus: Vec<NodeIndex>,
    /// Under `--mpi=torch`, the position of the task's own GPU in `visible_gpus`.
    pub device: Option<usize>,
    /// The ids of the NUMA nodes that the task's CPUs are in.
    pub numa: Vec<usize>,
    pub memory_policy: Option<MemoryPolicy>,
    /// The environment variables that select the task's GPUs and, if asked for, its network cards
    /// and OpenMP places.
    #[serde(deserialize_with = "read_variables")]
    pub env: Vec<Variable>,
}

/// Deserializes a task's environment variables. Their names must be `&'static str`, so the names
/// that are read are leaked.
fn read_variables<'de, D: Deserializer<'de>>(reader: D) -> Result<Vec<Variable>, D::Error> {
    let variables = Vec::<(String, Option<String>)>::deserialize(reader)?;
    Ok(variables.into_iter().map(|(name, value)| (&*name.leak(), value)).collect())
}

/// A task's NUMA memory policy under `--mem-bind`, with the node ids for `set_mempolicy`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MemoryPolicy {
    Bind(Vec<usize>),
    Prefer(usize),
}
