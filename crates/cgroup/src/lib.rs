//! Makes and removes a step's cgroups: a cpuset, a memory limit and a device filter, on cgroup v1,
//! on cgroup v2, or on a host that has both.
//!
//! 1. A [`Membership`] says which cgroups the process that launches the step is in.
//! 2. [`Host::probe`] finds the cgroup in which each kind of confinement can be made, or the
//!    [`Obstacle`] that rules it out.
//! 3. [`StepCgroups::create`] makes the cgroups that a [`CgroupSpec`] describes. Dropping the
//!    [`StepCgroups`] removes them.
//!
//! This code runs as root on behalf of users, who may own cgroups near the step's and can change
//! those at any time. It therefore goes by a cgroup's name only if root owns the cgroup, and never
//! waits long for a lock.

mod beside;
mod cgroup;
mod controllers;
pub mod files;
pub mod filter;
mod host;
mod locate;
mod lock;
mod orphan;
mod slurm;
mod spec;
mod step;
#[cfg(test)]
mod tests;
mod v1;
mod v2;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::host::{Host, Offer, OfferedParent, Wanted};
pub use self::locate::{Hierarchy, Membership};
pub use self::orphan::Orphan;
pub use self::slurm::SlurmStep;
pub use self::spec::{CgroupSpec, Denied, DeviceNumber, IdSet};
pub use self::step::{CgroupPaths, StepCgroups};

/// Something in the host's set-up that keeps steprun from doing what was asked, and how to mend it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Obstacle {
    pub cause: String,
    pub remedy: String,
}

/// Returns an [`Obstacle`] as an error.
pub fn obstacle<T>(cause: impl Into<String>, remedy: impl Into<String>) -> Result<T, Obstacle> {
    Err(Obstacle { cause: cause.into(), remedy: remedy.into() })
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.cause, self.remedy)
    }
}

impl std::error::Error for Obstacle {}
