//! The settings of the site and the user, from config files, environment variables and flags.
//! `keys` lists the settings, and `layers` applies their sources in order.

mod file;
mod keys;
mod layers;
mod time;

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::time::Duration;

use steprun_discover::machine::GpuEntry;
use steprun_plan::policy::Policy;

pub use self::keys::KEYS;
pub use self::layers::PolicyFlags;
pub use self::time::{SiteTimeLimits, TimeLimit};

/// Every config key's value. The keys that the planner needs are in its [`Policy`], to which a
/// config dereferences.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub policy: Policy,
    pub state_dir: Option<PathBuf>,
    /// Whether the report of what a step had and used is printed after every step, as with
    /// `--report`.
    pub report: bool,
    /// The `[[gpu]]` entries. If this is set, the entries replace the GPUs that would be
    /// discovered.
    pub gpus: Option<Vec<GpuEntry>>,
    /// A delegated cgroup v2 directory in which steps' cgroups are made. By default they are made
    /// beneath steprun's own cgroup.
    pub cgroup_parent: Option<PathBuf>,
    pub helper: HelperSocket,
    /// Whether the Slurm plugin puts tasks on the CPUs beside their GPUs.
    pub slurm_place: bool,
    pub slurm_steps: SlurmSteps,
    pub mpi: DefaultMpi,
    pub time: SiteTimeLimits,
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

/// The path of the socket of `steprun-helper`, root's service that makes cgroups for users' steps,
/// or `None` if the config turns the use of that service off.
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

/// The MPI start-up protocol that is offered to a step with no `--mpi` flag.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DefaultMpi {
    #[default]
    Auto,
    None,
    Pmi2,
    Pmix,
}
