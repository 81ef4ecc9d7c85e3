//! The site's policy: defaults, then each config file, the environment and flags.
#![forbid(unsafe_code)]

mod file;
mod keys;
mod layers;

use std::path::PathBuf;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::units::{Bytes, CpuSet};
pub use keys::KEYS;
pub use layers::PolicyFlags;

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub state_dir: Option<PathBuf>,
    pub gres: Gres,
    pub cpu: Cpu,
    pub memory: Memory,
    pub confine: Confine,
    /// Print the usage report after every step.
    pub report: bool,
    /// Replaces GPU discovery.
    pub gpus: Option<Vec<GpuEntry>>,
    /// Where each key that is not at its default was set, by its dotted name.
    pub origins: Vec<(&'static str, Origin)>,
    /// Each locked key, and the file that locks it.
    pub locks: Vec<(&'static str, PathBuf)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    SiteFile(PathBuf),
    UserFile(PathBuf),
    Variable(&'static str),
    Flag(&'static str),
}

impl Config {
    pub fn origin(&self, key: &str) -> Option<&Origin> {
        self.origins.iter().rev().find(|(name, _)| *name == key).map(|(_, origin)| origin)
    }

    pub fn locked_by(&self, key: &str) -> Option<&PathBuf> {
        self.locks.iter().find(|(name, _)| *name == key).map(|(_, file)| file)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Gres {
    pub inherit: Inherit,
    pub bad_binding: BadBinding,
    pub visible: Visible,
    pub ids: GpuIds,
    pub amd_variables: AmdVariables,
    pub outside_jobs: OutsideJobs,
}

#[derive(Clone, Debug, Default)]
pub struct Cpu {
    pub unit: CpuUnit,
    /// `None` uses every thread.
    pub threads_per_core: Option<usize>,
    pub reserve_per_gpu: usize,
    /// Whether each L3 cache counts as a socket, as under Slurm's `l3cache_as_socket`.
    pub l3_as_socket: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub per_cpu: Option<Bytes>,
    pub per_gpu: Option<Bytes>,
    pub reserve_per_gpu: Bytes,
}

#[derive(Clone, Debug)]
pub struct Confine {
    pub devices: DeviceScope,
    pub cpus: bool,
    pub memory: bool,
    pub required: bool,
    /// A delegated cgroup v2 directory to make steps in, instead of our own cgroup.
    pub cgroup_parent: Option<PathBuf>,
}

impl Default for Confine {
    fn default() -> Self {
        Self {
            devices: DeviceScope::Step,
            cpus: true,
            memory: true,
            required: false,
            cgroup_parent: None,
        }
    }
}

/// One `[[gpu]]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct GpuEntry {
    pub file: PathBuf,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub cpus: Option<CpuSet>,
    pub vendor: Option<String>,
}

macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $default:ident $(, $other:ident)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Deserialize, Serialize)]
        #[serde(rename_all = "lowercase")]
        pub enum $name { #[default] $default, $($other),* }
    };
}

choice! {
    /// What a step that asks for no GPUs gets of its job's.
    Inherit { All, None, Require }
}
choice! {
    /// What a `--gpu-bind` list that does not fit the step leads to.
    BadBinding { Error, Warn }
}
choice! {
    /// Whose GPUs a task sees.
    Visible { Task, Step }
}
choice! {
    /// How the visibility variables name GPUs.
    GpuIds { Index, Uuid }
}
choice! {
    /// Which of `ROCR_VISIBLE_DEVICES` and `HIP_VISIBLE_DEVICES` name a task's AMD GPUs.
    AmdVariables { Both, Rocr, Hip }
}
choice! {
    /// Whether a step in no job may have GPUs that a manager's node daemon hands out.
    OutsideJobs { Refuse, Allow }
}
choice! {
    /// What a task's share of CPUs is rounded up to.
    CpuUnit { Core, Thread }
}
choice! {
    /// What the device filter surrounds.
    DeviceScope { Step, Task, None }
}
