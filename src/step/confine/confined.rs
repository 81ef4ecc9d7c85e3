//! A step's cgroups once they have been made, and how the step's tasks get into them.
//!
//! A *leaf* is a set of cgroups, one in each hierarchy, that a task can be put in. Leaf 0 has the
//! limits of the whole step. Each further leaf adds a device filter for some of the tasks.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result};
use nix::errno::Errno;
use steprun_cgroup::{CgroupPaths, StepCgroups, files};
use steprun_discover::cgroups::{Counters, MemoryLimitOn};
use steprun_helper::protocol::client::ask;
use steprun_helper::protocol::{Channel, Request};

use super::{HELPER_FAILED, unconfined};

/// A step's cgroups. Dropping this value removes the cgroups.
pub struct Confined {
    /// Whether the step can exceed its memory limit by swapping, on a kernel that does not count
    /// swap by cgroup.
    pub may_swap: bool,
    /// The cgroups that have the step's limits and counters.
    pub(super) step: CgroupPaths,
    /// The cgroup of the Slurm task that steprun runs as, if Slurm enforces the memory limit.
    pub(super) slurm_task: Option<CgroupPaths>,
    /// For each rank, the index in `StepCgroups::leaves` of the cgroups that its task is put in.
    /// Empty if no task has a device filter of its own.
    pub(super) leaf_of_rank: Vec<usize>,
    pub(super) way_in: WayIn,
}

/// How a step's tasks get into the step's cgroups.
pub(super) enum WayIn {
    /// The step has nothing to enforce, and no cgroups of its own.
    NoCgroups,
    /// This process made the cgroups, and each task enters them between its fork and its exec.
    TasksEnter {
        /// The open files through which a task enters its cgroups, for each set of cgroups in
        /// `StepCgroups::leaves`.
        fds: Vec<CgroupFds>,
        _cgroups: Box<StepCgroups>,
    },
    /// Root's helper process made the cgroups, and it moves only the process that asks to be moved.
    /// So the keeper, which is the tasks' parent, has itself moved into a task's cgroups before it
    /// forks that task.
    KeeperIsMoved {
        channel: Channel,
        /// The index into `StepCgroups::leaves` of the cgroups that this process, the tasks'
        /// parent, was last moved to.
        current_leaf: Cell<Option<usize>>,
    },
}

impl Confined {
    fn leaf_of(&self, rank: usize) -> usize {
        self.leaf_of_rank.get(rank).copied().unwrap_or(0)
    }

    /// Returns the files through which a task enters its cgroups. Returns `None` if the task
    /// inherits its cgroups from its parent.
    pub fn task_fds(&self, rank: usize) -> Option<&CgroupFds> {
        let WayIn::TasksEnter { fds, .. } = &self.way_in else { return None };
        let fds = &fds[self.leaf_of(rank)];
        if fds.v1.is_empty() && fds.v2.is_none() { None } else { Some(fds) }
    }

    /// Has root's helper process move this process, the parent of the tasks, into the cgroups of
    /// the task `rank`, or with `None` into the cgroups of the whole step. Does nothing if the
    /// tasks can enter their cgroups by themselves. An error is a refusal of the kind `Unconfined`.
    pub fn move_keeper(&self, rank: Option<usize>) -> Result<()> {
        let WayIn::KeeperIsMoved { channel, current_leaf } = &self.way_in else { return Ok(()) };
        let leaf = rank.map_or(0, |rank| self.leaf_of(rank));
        if current_leaf.get() == Some(leaf) {
            return Ok(());
        }
        ask(channel, &Request::Enter(leaf)).context(HELPER_FAILED).map_err(unconfined)?;
        current_leaf.set(Some(leaf));
        Ok(())
    }

    /// Removes the step's cgroups, unless this process is inside them. A cgroup cannot be removed
    /// while it has a process, so in that case the parent process or `steprun-helper` removes them later.
    pub fn leave_to_launcher(self) {
        if matches!(self.way_in, WayIn::KeeperIsMoved { .. }) {
            std::mem::forget(self);
        }
    }

    /// Reads the CPU time, peak memory and OOM kills that the kernel has counted for the step.
    pub fn counters(&self) -> Counters {
        let (cgroups, limit) = match &self.slurm_task {
            Some(task) => (task, MemoryLimitOn::Parent),
            None => (&self.step, MemoryLimitOn::SameCgroup),
        };
        Counters::read(cgroups.v2.as_deref(), cgroups.v1_memory.as_deref(), limit)
    }
}

impl Drop for Confined {
    fn drop(&mut self) {
        if let WayIn::KeeperIsMoved { channel, .. } = &self.way_in {
            channel.finish();
        }
    }
}

/// The files through which a task enters its cgroups. They are opened before the fork, so that the
/// child only has to write to them.
pub struct CgroupFds {
    /// The `tasks` file of each v1 cgroup. Writing to `tasks` moves one thread at once, whereas
    /// writing to `cgroup.procs` waits for an RCU grace period.
    v1: Vec<File>,
    /// The v2 cgroup's directory, for `CLONE_INTO_CGROUP`, and the cgroup's `cgroup.procs` file.
    pub v2: Option<(File, File)>,
}

impl CgroupFds {
    pub(super) fn open(paths: &CgroupPaths) -> Result<Self> {
        let mut v1 = Vec::new();
        for cgroup in paths.v1() {
            v1.push(files::open_for_writing(cgroup, "tasks")?);
        }
        let mut v2 = None;
        if let Some(cgroup) = &paths.v2 {
            v2 = Some((files::open(cgroup)?, files::open_for_writing(cgroup, "cgroup.procs")?));
        }
        Ok(Self { v1, v2 })
    }

    /// Moves this process into the cgroups, without allocating. `born_inside` says that
    /// `CLONE_INTO_CGROUP` has already put this process in the v2 cgroup.
    pub fn enter(&self, born_inside: bool) -> nix::Result<()> {
        for tasks in &self.v1 {
            add_this_process(tasks)?;
        }
        if !born_inside && let Some((_, procs)) = &self.v2 {
            add_this_process(procs)?;
        }
        Ok(())
    }
}

/// Writes 0, which the kernel reads as the writer's own id, to a cgroup's list of members.
fn add_this_process(mut members: &File) -> nix::Result<()> {
    members.write_all(b"0").map_err(|_| Errno::last())
}
