//! What the job was given on this node, and by whom.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::message::Notice;
use crate::node::{Node, NodeIndex};
use crate::units::{Bytes, CpuSet};

#[derive(Clone, Debug, Default)]
pub struct Allocation {
    /// `None` when there is no manager, and the whole node is the job.
    pub job: Option<String>,
    /// Who gave the job: `slurm`, `pbs`, ..., or `file`.
    pub manager: Option<&'static str>,
    pub cpus: CpuSet,
    /// Where the manager gives a count and no set: how many of `cpus` the job may use at once.
    pub cpu_count: Option<usize>,
    /// Ascending.
    pub gpus: Vec<NodeIndex>,
    /// Every GPU that this process can open, the job's or not. Visibility indices count in it.
    pub openable_gpus: Vec<NodeIndex>,
    pub memory: Option<Bytes>,
    /// Defaults for flags.
    pub inherited: Vec<InheritedFlag>,
    /// How many nodes the job has; 0 and 1 both mean this one alone.
    pub nodes: usize,
    /// The id of the step whose task we are, if any.
    pub parent_step: Option<String>,
    /// Whom to run as, when a manager calls steprun as root.
    pub user: Option<User>,
    pub notices: Vec<Notice>,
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

#[derive(Clone, Debug, Default)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// `None` looks the supplementary groups up.
    pub groups: Option<Vec<u32>>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<PathBuf>,
    pub umask: Option<u32>,
    /// Soft and hard limits, by names such as `nofile`. `u64::MAX` is unlimited.
    pub limits: BTreeMap<String, (u64, u64)>,
}

/// How much of the real machine bears on the allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Truth {
    /// The environment, and this process's affinity and device access.
    Process,
    /// The same, but the cpuset in place of an affinity that an outer launcher set.
    Cpuset,
    /// Nothing: the node is a description.
    Described,
}

/// A parsed `--allocation` file. It is read before the node, because `user` decides what the
/// process may trust.
#[derive(Clone, Debug, Default)]
pub struct AllocationFile {
    pub user: Option<User>,
}

impl AllocationFile {
    pub fn read(_path: &Path) -> Result<Self> {
        bail!("not built yet")
    }
}

impl Allocation {
    pub fn find(_node: &Node, _file: Option<AllocationFile>, _truth: Truth) -> Result<Self> {
        bail!("not built yet")
    }
}
