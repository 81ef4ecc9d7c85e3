//! The site's policy. `steprun.toml(5)` describes each setting under its dotted name.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::message::{Notice, Refusal};
use crate::units::Bytes;

/// The default is that of a site with no config.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub gres: Gres,
    pub cpu: Cpu,
    pub memory: Memory,
    pub confine: Confine,
    /// Where each key that is not at its default was set, by its dotted name.
    pub origins: Vec<(&'static str, Origin)>,
    /// Each locked key, and the file that locks it.
    pub locks: Vec<(&'static str, PathBuf)>,
}

/// What set a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    SiteFile(PathBuf),
    UserFile(PathBuf),
    Variable(&'static str),
    Flag(&'static str),
}

impl Policy {
    /// `None` if `key` is at its default.
    pub fn origin(&self, key: &str) -> Option<&Origin> {
        self.origins.iter().rev().find(|(name, _)| *name == key).map(|(_, origin)| origin)
    }

    /// The file that keeps a request from changing `key`.
    pub fn locked_by(&self, key: &str) -> Option<&PathBuf> {
        self.locks.iter().find(|(name, _)| *name == key).map(|(_, file)| file)
    }
}

/// The `gres.` keys.
#[derive(Clone, Debug, Default)]
pub struct Gres {
    pub inherit: Inherit,
    pub bad_binding: BadBinding,
    pub visible: Visible,
    pub ids: GpuIds,
    /// Not a key. A task that cannot open every GPU gets UUIDs, whatever `ids` says, because it can
    /// hand its list to a program that counts them all, such as a container daemon.
    pub uuids_behind_filter: bool,
    pub amd_variables: AmdVariables,
    pub outside_jobs: OutsideJobs,
    pub outsiders: Outsiders,
}

/// The `cpu.` keys.
#[derive(Clone, Debug, Default)]
pub struct Cpu {
    pub unit: CpuUnit,
    /// `None` uses every thread.
    pub threads_per_core: Option<usize>,
    pub reserve_per_gpu: usize,
    /// Whether each L3 cache counts as a socket, as under Slurm's `l3cache_as_socket`.
    pub l3_as_socket: bool,
    /// Whether each NUMA node counts as a socket, as under Slurm's `numa_node_as_socket`. No config
    /// key sets it, and `l3_as_socket` comes first.
    pub numa_as_socket: bool,
}

/// The `memory.` keys.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub per_cpu: Option<Bytes>,
    pub per_gpu: Option<Bytes>,
    pub reserve_per_gpu: Bytes,
}

/// The `confine.` keys.
#[derive(Clone, Debug)]
pub struct Confine {
    pub devices: DeviceScope,
    pub cpus: bool,
    pub memory: bool,
    pub required: bool,
}

impl Default for Confine {
    fn default() -> Self {
        Self { devices: DeviceScope::Step, cpus: true, memory: true, required: false }
    }
}

macro_rules! choices {
    ($(#[$doc:meta] $name:ident { $default:ident $(, $other:ident)* })*) => {$(
        #[$doc]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
        #[serde(rename_all = "lowercase")]
        pub enum $name {
            /// The default.
            #[default]
            $default,
            $(#[doc = concat!("`", stringify!($other), "`, in lower case.")] $other),*
        }
    )*};
}

choices! {
    /// What a step that asks for no GPUs gets of its job's.
    Inherit { All, None, Require }
    /// What a `--gpu-bind` list that does not fit the step leads to.
    BadBinding { Error, Warn }
    /// Whose GPUs a task sees.
    Visible { Task, Step }
    /// How the visibility variables name GPUs.
    GpuIds { Index, Uuid }
    /// Which of `ROCR_VISIBLE_DEVICES` and `HIP_VISIBLE_DEVICES` name a task's AMD GPUs.
    AmdVariables { Both, Rocr, Hip }
    /// Whether a step in no job may have GPUs that a manager's node daemon hands out.
    OutsideJobs { Refuse, Allow }
    /// What a step does about a GPU that a process outside steprun computes on.
    Outsiders { Avoid, Ignore }
    /// What a task's share of CPUs is rounded up to.
    CpuUnit { Core, Thread }
    /// What the device filter surrounds.
    DeviceScope { Step, Task, None }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SiteFile(path) | Self::UserFile(path) => path.display().fmt(f),
            Self::Variable(name) | Self::Flag(name) => f.write_str(name),
        }
    }
}

impl Refusal {
    /// Under [`Inherit::Require`]. `how` says how to ask for the job's GPUs.
    pub fn must_state_gpus(how: &str) -> Self {
        let cause = "the step must say which GPUs it wants, as gres.inherit is \"require\"";
        Self::gpus_unstated(cause).remedy(format!("{how}, and --gres=none takes none"))
    }
}

impl Notice {
    /// Under [`Inherit::None`]. `how` says how to ask for the job's GPUs.
    pub fn inherits_no_gpu(how: &str) -> Self {
        Self::note(format!("this step has no GPU, as gres.inherit is \"none\"; {how}"))
    }
}

pub(crate) fn locked(flag: impl Display, key: &str, file: &Path) -> Refusal {
    Refusal::locked(format!("{flag} would change {key}, which is locked by {}", file.display()))
        .remedy("drop the flag, or ask the site's admin")
}
