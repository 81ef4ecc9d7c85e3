//! A step's record: a small JSON file that says what the step holds or waits for.
//!
//! The step keeps the file locked for as long as the step lives. To change what it holds or waits
//! for, a step writes a new record under a new name. This module defines the file's format.

mod opened;
mod own;

use std::ops::{Not, Range};

use serde::{Deserialize, Serialize};
use steprun_plan::Resources;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::units::{Bytes, CpuSet};

pub use self::opened::OpenedRecord;
pub use self::own::{OwnRecord, WriteOptions};
use crate::mark::Mark;
use crate::resources::WHOLE_GPU;

pub const VERSION: u32 = 1;

/// The size limit of a step's record in the ledger, which has room to list the largest node's CPUs
/// and GPUs twice.
const MAX_BYTES: u64 = 256 << 10;

/// The byte of a step's record in the ledger that its writer locks with an OFD lock, which all the
/// writer's forks share.
const LIFE_BYTE: Range<u64> = 0..1;
/// The byte of a step's record in the ledger that is locked by the one process to which `stepctl`
/// sends the step's signals.
const SIGNAL_RECEIVER_BYTE: Range<u64> = 1..2;
/// The byte of a step's record in the ledger that is locked through a descriptor which the step's
/// tasks inherit. This lock finds tasks that have lost the number in `RLIMIT_LOCKS` which
/// identifies their step: `su` resets resource limits, but keeps descriptors open.
const TASKS_BYTE: Range<u64> = 2..3;

/// The mode of a step's record in the ledger, while the file is still being written.
const DRAFT_MODE: u32 = 0o600;
/// The mode of a step's complete record in the ledger, which every user can read.
const MODE: u32 = 0o644;

/// A request from `stepctl update --top` to move a waiting step forward in the queue.
///
/// The request is stored as an execute bit in the mode of the step's record, because only the record's
/// owner and root can change the mode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Promotion {
    AheadOfOwnSteps,
    AheadOfAllSteps,
}

impl Promotion {
    fn mode_bit(self) -> u32 {
        match self {
            Self::AheadOfOwnSteps => 0o100,
            Self::AheadOfAllSteps => 0o001,
        }
    }

    fn from_mode(mode: u32) -> Option<Self> {
        let strongest_first = [Self::AheadOfAllSteps, Self::AheadOfOwnSteps];
        strongest_first.into_iter().find(|promotion| mode & promotion.mode_bit() != 0)
    }
}

/// The contents of the file in the ledger that says what one step holds or waits for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    /// The name of this record's file in the ledger. A hard link to the file has another name, and
    /// so is not taken for a second step.
    pub file: String,
    /// The step's name: the value of `-J`, or else the name of the command.
    pub name: String,
    pub uid: u32,
    /// When the step began to wait or to run, in seconds since 1970.
    pub since: u64,
    pub tasks: usize,
    /// What a running step holds. For a waiting step, all the resources that the step could use, of
    /// each kind that the step is short of.
    pub claim: Claim,
    /// What a running step runs on, held or not. For a waiting step, what the step would hold in an
    /// idle job.
    pub uses: Claim,
    /// The CPUs that the step's tasks are pinned to. Empty if the tasks may use all the job's CPUs.
    #[serde(default)]
    pub pinned: CpuSet,
    /// The number in `RLIMIT_LOCKS` that identifies the step's processes. Only a step that holds
    /// resources has one.
    pub mark: Option<Mark>,
    /// The inode number of the PID namespace in which the step's processes run.
    pub pid_namespace: Option<u64>,
    /// The numbers that identify the resource-holding steps that this step runs inside, outermost
    /// first.
    #[serde(default)]
    pub ancestors: Vec<Mark>,
    #[serde(rename = "joint")]
    pub shared_launch: Option<SharedLaunch>,
    /// The step's `--time`, in seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_limit: Option<u64>,
    /// The id of the sweep that the step is an item of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sweep: Option<String>,
    /// Text that tells the step from the other items of its sweep, such as `item 7`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// The `--dependency` that the step is still waiting for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dependency: Option<String>,
    /// How many of a sweep's items have ended. Only the record of the sweep itself has these
    /// counts, and not those of its items.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<SweepProgress>,
    /// What the queue needs to know about a waiting step. The field is missing in the record of an
    /// older release of steprun, which queues strictly in order of arrival.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<QueueState>,
}

/// How many of a sweep's items have ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SweepProgress {
    pub items: usize,
    /// How many of a sweep's items have succeeded, including the items counted in `done_before`.
    pub done: usize,
    /// How many of a sweep's items had already succeeded when the sweep was started with
    /// `--resume`.
    pub done_before: usize,
    pub failed: usize,
    /// How many of a sweep's items may run at once, if `--array=%N` or `stepctl update --limit` has
    /// set a limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<usize>,
}

/// What a waiting step tells the other steps in the queue.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueState {
    /// Whether root has moved the step ahead of all users' steps with `stepctl update --top`.
    pub is_urgent: bool,
    /// The GPUs that the step could use but that programs outside steprun occupy, named by
    /// `Node::gpu_identity`.
    pub occupied_gpus: Vec<String>,
    /// Whether programs outside steprun would keep the step from starting even if every other step ended.
    pub is_behind_outsider: bool,
}

/// What the steprun processes of one launch have in common, when each process writes a record for
/// the same resources. That is so for the ranks of `--per-rank`, and for a step that is handed over
/// to `srun`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SharedLaunch {
    /// The name that identifies a launch of several steprun processes that share the same
    /// resources, such as the ranks of `--per-rank`.
    pub launch: String,
    /// What other steps held and waited for when the first of several steprun processes that share
    /// one step's resources made its plan: the fields `all`, `by_other_users` and `awaited` of its
    /// `Held`. The later processes plan with the same values, and so get the same plan.
    pub planned_with: [Claim; 3],
    /// The CPUs that other steps' tasks were pinned to when the first of several steprun processes
    /// that share one step's resources made its plan.
    pub planned_pins: Vec<CpuSet>,
    /// The GPUs that counted as free although a little of their memory was in use, named by
    /// `Node::gpu_identity`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub barely_used: Vec<String>,
    /// Whether the GPU driver reported an unusable GPU to the first of several steprun processes
    /// that share one step's resources.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_faulty_gpus: bool,
}

/// [`Resources`] as a record stores them. GPUs are named by identity, because a GPU's index may differ
/// between processes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub cpus: CpuSet,
    pub gpus: Vec<DeviceClaim>,
    pub memory: Bytes,
}

/// A whole GPU or an amount of a GPU's memory. The GPU is named by `Node::gpu_identity`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum DeviceClaim {
    Whole(String),
    Part {
        device: String,
        memory: Bytes,
        /// `memory` as a share of the GPU's memory, in units of [`WHOLE_GPU`]. `None` if the size
        /// of the GPU is unknown, and in the record of an older release of steprun.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        share: Option<u64>,
    },
}

impl DeviceClaim {
    pub fn device(&self) -> &str {
        let (Self::Whole(device) | Self::Part { device, .. }) = self;
        device
    }
}

/// Returns `Node::gpu_identity` for each of the node's GPUs, in the order of the GPUs' indices.
pub fn gpu_identities(node: &Node) -> Vec<String> {
    node.gpu_indices().map(|gpu| node.gpu_identity(gpu)).collect()
}

/// Returns the indices of the GPUs whose identity is in `devices`. `identities` lists the node's GPUs.
pub fn gpu_indices(devices: &[String], identities: &[String]) -> Vec<NodeIndex> {
    let indices = (0..identities.len()).filter(|&index| devices.contains(&identities[index]));
    indices.map(NodeIndex).collect()
}

impl Claim {
    pub fn of(node: &Node, resources: &Resources) -> Self {
        let mut gpus = Vec::new();
        for gpu in &resources.gpus {
            let device = node.gpu_identity(*gpu);
            gpus.push(match resources.parts.get(gpu) {
                Some(&memory) => {
                    let size = node[*gpu].memory.unwrap_or_default();
                    let share = memory.0.saturating_mul(WHOLE_GPU).checked_div(size.0);
                    DeviceClaim::Part { device, memory, share }
                }
                None => DeviceClaim::Whole(device),
            });
        }
        Self { cpus: resources.cpus.clone(), gpus, memory: resources.memory }
    }

    /// Returns these resources with each GPU given by its index on the node. `identities` lists the
    /// identity of each of the node's GPUs, and a GPU that is not in the list is left out.
    pub fn resolve(&self, identities: &[String]) -> Resources {
        let mut resources =
            Resources { cpus: self.cpus.clone(), memory: self.memory, ..Resources::default() };
        for (index, identity) in identities.iter().enumerate() {
            let Some(claim) = self.gpus.iter().find(|claim| claim.device() == identity) else {
                continue;
            };
            resources.gpus.push(NodeIndex(index));
            if let DeviceClaim::Part { memory, .. } = claim {
                resources.parts.insert(NodeIndex(index), *memory);
            }
        }
        resources
    }
}

impl Record {
    /// Parses a step's record in the ledger. Returns `None` if the record is garbled, half written
    /// or of another format version.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let record: Self = serde_json::from_slice(bytes).ok()?;
        if record.version == VERSION { Some(record) } else { None }
    }
}
