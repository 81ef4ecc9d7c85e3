//! The step's cgroups, beneath our own: a cpuset, a memory limit and a device filter.
#![forbid(unsafe_code)]

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::config::Confine;
use crate::node::Node;
use crate::plan::{Enforceable, Plan};
use crate::units::Bytes;

/// The cgroups that this process is in, and what it may do beneath them.
pub struct Host {
    pub enforceable: Enforceable,
}

impl Host {
    /// Changes nothing, and looks only at the parts that `policy` turns on.
    pub fn probe(_policy: &Confine) -> Self {
        Self { enforceable: Enforceable::nothing("not built yet") }
    }
}

/// The cgroups of one step. Dropping it removes them, and is harmless if a fork already has.
pub struct StepCgroups {}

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

/// What the kernel counted; `None` where it did not.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    pub cpu_time: Option<Duration>,
    pub peak_memory: Option<Bytes>,
    pub oom_kills: Option<u64>,
}

impl StepCgroups {
    /// `None` if the plan confines nothing.
    pub fn create(_host: &Host, _node: &Node, _plan: &Plan) -> Result<Option<Self>> {
        Ok(None) // not built yet
    }

    /// Into the step's own cgroups.
    pub fn step_entrance(&self) -> Result<Entrance> {
        bail!("not built yet")
    }

    /// With a filter for each task: the whole way in for the task of this local rank, shared by
    /// tasks that have the same GPUs. Otherwise the same as the step's.
    pub fn task_entrance(&self, _rank: usize) -> &Entrance {
        unimplemented!("not built yet")
    }

    /// Kills every process in them, and returns when none is left.
    pub fn kill(&self) {}

    pub fn counters(&self) -> Counters {
        Counters::default()
    }
}
