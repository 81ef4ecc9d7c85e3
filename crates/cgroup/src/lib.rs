//! A checked [`CgroupSpec`] becomes a step's cgroups: a cpuset, a memory limit and a device filter.
//!
//! [`Host::probe`] finds what a process's own cgroups allow, and [`StepCgroups::create`] makes them.

mod beside;
mod cgroup;
mod controllers;
pub mod files;
pub mod filter;
mod host;
mod locate;
mod lock;
mod slurm;
mod spec;
mod step;
#[cfg(test)]
mod tests;
mod v1;
mod v2;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::beside::Orphan;
pub use self::host::{Host, Offer, Place, Wanted};
pub use self::locate::{Hierarchy, Membership};
pub use self::slurm::SlurmStep;
pub use self::spec::{CgroupSpec, Denied, DeviceNumber, IdSet};
pub use self::step::{CgroupPaths, StepCgroups};

/// Why a part of the confinement cannot be had.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Obstacle {
    pub cause: String,
    pub remedy: String,
}

/// Fails with an [`Obstacle`].
pub fn obstacle<T>(cause: impl Into<String>, remedy: impl Into<String>) -> Result<T, Obstacle> {
    Err(Obstacle { cause: cause.into(), remedy: remedy.into() })
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.cause, self.remedy)
    }
}

impl std::error::Error for Obstacle {}
