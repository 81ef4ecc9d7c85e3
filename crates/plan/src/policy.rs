//! Defines the settings of the site's config that affect how steps are planned. `steprun.toml(5)`
//! describes each setting under its dotted name.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::message::{Notice, Refusal};
use crate::units::Bytes;

/// The settings of the site's config that affect planning. The default is that of a site with no
/// config file.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub gres: Gres,
    pub cpu: Cpu,
    pub memory: Memory,
    pub confine: Confine,
    /// For each config key that is not at its default, its dotted name and where it was set.
    pub origins: Vec<(&'static str, Origin)>,
    /// Each config key that users may not change, and the config file that locks it.
    pub locks: Vec<(&'static str, PathBuf)>,
}

/// The file, environment variable or flag that set a config key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    SiteFile(PathBuf),
    UserFile(PathBuf),
    Variable(&'static str),
    Flag(&'static str),
}

impl Policy {
    /// Returns where a config key was set, or `None` if the key is at its default.
    pub fn origin(&self, key: &str) -> Option<&Origin> {
        self.origins.iter().rev().find(|(name, _)| *name == key).map(|(_, origin)| origin)
    }

    /// Returns the config file that locks `key` against changes by users, if any file does.
    pub fn locked_by(&self, key: &str) -> Option<&PathBuf> {
        self.locks.iter().find(|(name, _)| *name == key).map(|(_, file)| file)
    }
}

/// The config keys that start with `gres.`, which are about GPUs.
#[derive(Clone, Debug, Default)]
pub struct Gres {
    pub inherit: Inherit,
    pub bad_binding: BadBinding,
    pub visible: Visible,
    pub ids: GpuIds,
    /// Whether a task that cannot open every GPU gets UUIDs and not indices in variables such as
    /// `CUDA_VISIBLE_DEVICES`, whatever `gres.ids` says. Such a task could pass an index to a
    /// container daemon, which counts all the GPUs and would pick another one. No config key sets
    /// this field.
    pub uuids_behind_filter: bool,
    pub amd_variables: AmdVariables,
    pub outside_jobs: OutsideJobs,
    pub outsiders: Outsiders,
}

/// The config keys that start with `cpu.`.
#[derive(Clone, Debug, Default)]
pub struct Cpu {
    pub unit: CpuUnit,
    /// The most hardware threads to use in each core. `None` means every thread.
    pub threads_per_core: Option<usize>,
    pub reserve_per_gpu: usize,
    /// Whether each L3 cache counts as a socket, as under Slurm's `l3cache_as_socket`.
    pub l3_as_socket: bool,
    /// Whether each NUMA node counts as a socket, as under Slurm's `numa_node_as_socket`. No config
    /// key sets this field, and `l3_as_socket` takes precedence over it.
    pub numa_as_socket: bool,
}

/// The config keys that start with `memory.`.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub per_cpu: Option<Bytes>,
    pub per_gpu: Option<Bytes>,
    pub reserve_per_gpu: Bytes,
}

/// The config keys that start with `confine.`, which say what cgroups enforce.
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

/// Which of its job's GPUs a step gets if it asks for none (`gres.inherit`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Inherit {
    #[default]
    All,
    None,
    /// A step that does not say which GPUs it wants is refused.
    Require,
}

/// What happens to a step whose GPU map or mask does not fit it (`gres.bad_binding`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BadBinding {
    #[default]
    Error,
    /// A step with a faulty GPU map or mask still runs, with the GPUs that srun would give its
    /// tasks, and each fault gets a warning.
    Warn,
}

/// Whether a task's variables show only its own GPUs, or all of its step's (`gres.visible`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Visible {
    #[default]
    Task,
    Step,
}

/// How `CUDA_VISIBLE_DEVICES` and its relatives name GPUs (`gres.ids`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum GpuIds {
    #[default]
    Index,
    Uuid,
}

/// Which of `ROCR_VISIBLE_DEVICES` and `HIP_VISIBLE_DEVICES` name a task's AMD GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AmdVariables {
    #[default]
    Both,
    Rocr,
    Hip,
}

/// Whether a step outside any job may use GPUs on a node where a resource manager hands them out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum OutsideJobs {
    #[default]
    Refuse,
    Allow,
}

/// What a step does about a GPU that a process outside steprun is using (`gres.outsiders`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outsiders {
    #[default]
    Avoid,
    Ignore,
}

/// Whether tasks get whole cores, or single hardware threads (`cpu.unit`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CpuUnit {
    #[default]
    Core,
    Thread,
}

/// Whether the device filter, which denies access to other GPUs, surrounds the whole step, each
/// task, or nothing (`confine.devices`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceScope {
    #[default]
    Step,
    Task,
    None,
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
    /// Returns the refusal of a step that asks for no GPUs under `gres.inherit = "require"`. `how`
    /// tells the user how to ask for the job's GPUs.
    pub fn must_state_gpus(how: &str) -> Self {
        let cause = "the step must say which GPUs it wants, as gres.inherit is \"require\"";
        Self::gpus_unstated(cause).remedy(format!("{how}, and --gres=none takes none"))
    }
}

impl Notice {
    /// Returns the note for a step that gets no GPU under `gres.inherit = "none"`. `how` tells the
    /// user how to ask for the job's GPUs.
    pub fn inherits_no_gpu(how: &str) -> Self {
        Self::note(format!("this step has no GPU, as gres.inherit is \"none\"; {how}"))
    }
}

/// Returns the refusal of a flag that would change a config key that `file` has locked.
pub(crate) fn locked(flag: impl Display, key: &str, file: &Path) -> Refusal {
    Refusal::locked(format!("{flag} would change {key}, which is locked by {}", file.display()))
        .remedy("drop the flag, or ask the site's admin")
}
