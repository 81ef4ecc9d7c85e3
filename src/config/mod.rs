//! The site's policy: defaults, then each config file, the environment and flags.

mod file;
mod keys;
mod layers;

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::time::Duration;

use steprun_discover::machine::GpuEntry;
use steprun_plan::policy::Policy;

pub use self::keys::KEYS;
pub use self::layers::PolicyFlags;

/// The planner's [`Policy`], whose fields it lends, and the other keys.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub policy: Policy,
    pub state_dir: Option<PathBuf>,
    /// Print the usage report after every step.
    pub report: bool,
    /// Replaces GPU discovery.
    pub gpus: Option<Vec<GpuEntry>>,
    /// A delegated cgroup v2 directory to make steps in, instead of our own cgroup.
    pub cgroup_parent: Option<PathBuf>,
    pub helper: HelperSocket,
    /// Whether the Slurm plugin puts tasks on the CPUs beside their GPUs.
    pub slurm_place: bool,
    pub slurm_steps: SlurmSteps,
    pub mpi: DefaultMpi,
    pub container_timeout: ContainerTimeout,
}

/// Whether `srun` also starts the steps of a Slurm job that run on this node alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SlurmSteps(pub bool);

impl Default for SlurmSteps {
    fn default() -> Self {
        Self(true)
    }
}

/// `None` if the helper is not to be used.
#[derive(Clone, Debug, PartialEq)]
pub struct HelperSocket(pub Option<PathBuf>);

impl Default for HelperSocket {
    fn default() -> Self {
        Self(Some("/run/steprun-helper.sock".into()))
    }
}

/// How long Docker or podman has to answer one of steprun's own commands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ContainerTimeout(pub Duration);

impl Default for ContainerTimeout {
    fn default() -> Self {
        Self(Duration::from_secs(30))
    }
}

impl Deref for Config {
    type Target = Policy;

    fn deref(&self) -> &Policy {
        &self.policy
    }
}

impl DerefMut for Config {
    fn deref_mut(&mut self) -> &mut Policy {
        &mut self.policy
    }
}

/// What a step with no `--mpi` is offered.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DefaultMpi {
    #[default]
    Auto,
    None,
    Pmi2,
    Pmix,
}
