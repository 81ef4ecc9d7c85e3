//! The step's cgroups, beneath our own: a cpuset, a memory limit and a device filter.
#![forbid(unsafe_code)]

mod attach;
mod cgroup;
mod counters;
mod files;
pub mod filter;
mod host;
mod legacy;
mod loan;
mod locate;
mod slurm_cleaner;
mod step;
mod unified;

use std::fs::File;
use std::os::fd::OwnedFd;

pub use counters::Counters;
pub use host::{Home, Host};
#[cfg(fuzzing)]
pub use locate::{Hierarchy, OwnCgroups};
pub use step::StepCgroups;

/// The way into a cgroup, opened before the fork so that a child only has to write.
#[derive(Default)]
pub struct Entrance {
    /// Cgroup v1 `tasks` files. A process with one thread enters by writing `0` to each.
    pub legacy: Vec<File>,
    pub unified: Option<UnifiedEntrance>,
}

pub struct UnifiedEntrance {
    /// For `CLONE_INTO_CGROUP`.
    pub directory: OwnedFd,
    /// `cgroup.procs`, to write `0` to where that is not to be had.
    pub procs: File,
}
