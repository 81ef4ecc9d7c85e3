//! Makes a step's cgroup on cgroup v2, and works out which controllers its parent can give it.
//!
//! The difficulty is the kernel's rule of "no internal processes". A cgroup that holds processes
//! cannot give its children the memory controller, and can give the cpuset controller only to
//! *threaded* children. The cgroup of the *caller*, the process that launches the step, always
//! holds at least the caller. So the step's cgroup is threaded where that is enough, and otherwise
//! the caller is moved out of the way.
//!
//! Threaded cgroups have a second merit: their processes stay in the parent's `cgroup.procs`, which
//! is where Slurm looks for the processes to kill.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use nix::unistd::Pid;

use crate::cgroup::{self, Cgroup};
use crate::controllers::{CPUSET, EnabledControllers, MEMORY};
use crate::spec::list_within;
use crate::{CgroupSpec, Hierarchy, Membership, Obstacle, files, locate, obstacle};

/// The existing v2 cgroup in which a step's cgroup is to be made.
#[derive(Clone)]
pub struct V2Parent {
    pub path: PathBuf,
    /// The launching process's own cgroup, if that is not the parent of the step's cgroup. The
    /// step's processes will leave it.
    pub left_behind: Option<PathBuf>,
    /// The ending for the name of the step's cgroup, if that is to be a sibling of `left_behind`.
    /// The module `beside` has the rules for a step with a sibling cgroup.
    pub sibling_suffix: Option<String>,
    occupants: Occupants,
}

/// The processes that a parent cgroup holds, which decide what kind of children it can have.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Occupants {
    /// The parent cgroup has no process, or is the root cgroup, which may have both processes and
    /// controllers. Its children can have any controller.
    NoneThatCount,
    /// The parent cgroup has only steprun's own processes, which can be moved into a child. Its
    /// children can then have any controller.
    Movable(Vec<Pid>),
    /// The parent cgroup has processes that must stay, or is part of a threaded subtree. Its
    /// children must be threaded to have a cpuset, and cannot have a memory limit.
    Fixed,
    /// The parent cgroup has processes that must stay, and also has processes in an ordinary child.
    /// The kernel then refuses threaded children, so a new child can have no controller.
    FixedAndBeneath,
}

impl V2Parent {
    /// Returns the cgroup that the process `caller` is in, as the parent for a step's cgroup.
    pub(crate) fn own(caller: &Membership) -> Result<Self, Obstacle> {
        let path = caller.writable_directory(Hierarchy::V2)?;

        // The launching process may be moved into a child cgroup only if whoever manages its cgroup
        // will still find it there. That holds for a user's delegated tree, a step of steprun's, a
        // container and a systemd unit, each of which is killed together with all the cgroups
        // beneath it.
        let may_move_caller = files::owner(&path).is_some_and(|owner| owner != 0)
            || cgroup::is_in_a_step(&path)
            || caller.is_root(Hierarchy::V2)
            || path.extension().is_some_and(|kind| kind == "scope" || kind == "service");
        let movable: &[Pid] = if may_move_caller { &caller.movable } else { &[] };
        Ok(Self::at(path, None, movable))
    }

    /// Returns the cgroup that the config's `confine.cgroup_parent` names, as the parent for a
    /// step's cgroup.
    pub(crate) fn named(caller: &Membership, named: &Path) -> Result<Self, Obstacle> {
        let path = match fs::canonicalize(named) {
            Ok(path) => path,
            Err(error) => return unusable(named, &format!("fails: {error}")),
        };
        if !statfs(&path).is_ok_and(|system| system.filesystem_type() == CGROUP2_SUPER_MAGIC) {
            return unusable(named, "is not a cgroup v2 directory");
        }
        if locate::writable(&path).is_err() {
            return unusable(named, "is not this user's to write");
        }

        // To move a process, the kernel demands the right to write to the nearest cgroup that is
        // above both the old cgroup and the new.
        let own = caller.directory(Hierarchy::V2)?;
        if let Some(common) = own.ancestors().find(|ancestor| path.starts_with(ancestor))
            && locate::writable(common) == Err(Errno::EACCES)
        {
            return unusable(named, "is outside the delegated tree that steprun runs in");
        }

        let left_behind = if own == path { None } else { Some(own) };
        Ok(Self::at(path, left_behind, &caller.movable))
    }

    /// Returns the cgroup `path` as the parent for a step's cgroup. The processes `movable` may be
    /// moved out of it.
    pub(crate) fn at(path: PathBuf, left_behind: Option<PathBuf>, movable: &[Pid]) -> Self {
        Self { occupants: occupants(&path, movable), path, left_behind, sibling_suffix: None }
    }

    /// Returns `self` if a cgroup that is made in this parent can have `controller`.
    pub(crate) fn offering(self, controller: &str) -> Result<Self, Obstacle> {
        let path = self.path.display();
        let available = files::read(&self.path, "cgroup.controllers").unwrap_or_default();
        if !available.split(' ').any(|other| other == controller) {
            let cause = format!("{path} was not given the {controller} controller");
            let remedy = format!("delegate it, as systemd's Delegate={controller} does");
            return obstacle(cause, remedy);
        }
        let can_hand_down = match self.occupants {
            Occupants::NoneThatCount | Occupants::Movable(_) => true,
            Occupants::Fixed => controller == "cpuset",
            Occupants::FixedAndBeneath => false,
        };
        if can_hand_down {
            return Ok(self);
        }
        let cause =
            format!("{path} holds processes, so it cannot hand down the {controller} controller");
        obstacle(cause, "start steprun alone in a delegated cgroup, or set confine.cgroup_parent")
    }

    /// Whether the parent cgroup has exactly one child. A directory has two links, and one for each
    /// child.
    fn has_one_child(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|directory| directory.nlink() == 3)
    }
}

/// Fails with the reason why the config's `confine.cgroup_parent` cannot be used.
fn unusable(named: &Path, reason: &str) -> Result<V2Parent, Obstacle> {
    let cause = format!("confine.cgroup_parent, {}, {reason}", named.display());
    obstacle(cause, "name a cgroup v2 directory that is delegated to steprun")
}

fn occupants(cgroup: &Path, movable: &[Pid]) -> Occupants {
    match files::read(cgroup, "cgroup.type").as_deref() {
        // Only the root cgroup has no `cgroup.type`.
        Err(_) => return Occupants::NoneThatCount,
        Ok("domain") => {}
        // Any other value of `cgroup.type` than `domain` means that the cgroup is in a threaded
        // subtree.
        Ok(_) => return Occupants::Fixed,
    }
    if let Ok(processes) = files::read(cgroup, "cgroup.procs") {
        if processes.is_empty() {
            return Occupants::NoneThatCount;
        }
        if processes.lines().all(|id| movable.iter().any(|pid| pid.to_string() == id)) {
            return Occupants::Movable(movable.into());
        }
    }
    if files::children(cgroup).iter().any(|child| is_populated_domain(child)) {
        return Occupants::FixedAndBeneath;
    }
    Occupants::Fixed
}

/// Whether `cgroup` is an ordinary cgroup, not a threaded one, with a process in it or beneath it.
fn is_populated_domain(cgroup: &Path) -> bool {
    files::field(cgroup, "cgroup.events", "populated") == Some(1)
        && files::read(cgroup, "cgroup.type").is_ok_and(|kind| kind != "threaded")
}

/// A step's v2 cgroup. Dropping this value removes the cgroup, and undoes the changes to its parent.
pub struct V2Step {
    pub cgroup: Cgroup,
    /// The cgroup that the step's processes go in. It is a child of `cgroup` if `cgroup` gives
    /// controllers to its children, and otherwise `cgroup` itself.
    pub leaf: PathBuf,
    is_threaded: bool,
    /// Fields are dropped in order, so the controllers are turned off after `cgroup` is removed.
    _enabled: EnabledControllers,
}

impl V2Step {
    /// Makes a cgroup in `parent` with the cpuset and the memory limit of `spec`.
    ///
    /// `cpusets_are_on_v2` says that a later step in the same parent may have a cpuset, even if
    /// this step has none.
    pub fn create(parent: &V2Parent, spec: &CgroupSpec, cpusets_are_on_v2: bool) -> Result<Self> {
        // The cgroup is made before any controller is looked at, as the module `controllers`
        // requires. After an error, locals are dropped in reverse, so the cgroup is removed first.
        let mut enabled = EnabledControllers::of(&parent.path);
        let suffix = parent.sibling_suffix.as_deref().unwrap_or_default();
        let cgroup = Cgroup::create(&parent.path, suffix)?;

        // Choose between a threaded and an ordinary cgroup. Where both would do, a threaded cgroup
        // spares moving the launching process, which takes milliseconds. It is chosen then only if
        // the parent has no other child, since the parent's ordinary children would become
        // unusable.
        let is_threaded = match parent.occupants {
            Occupants::NoneThatCount | Occupants::FixedAndBeneath => false,
            Occupants::Fixed => true,
            Occupants::Movable(_) => {
                spec.memory_bytes.is_none() && spec.has_cpuset() && parent.has_one_child()
            }
        };
        if is_threaded {
            files::write(&cgroup.path, "cgroup.type", "threaded")?;
        }

        // A step's cgroup that is a sibling of the launching process's cgroup does not inherit that
        // cgroup's cpuset, but must stay within it. Any other step's cgroup must stay within its
        // parent's cpuset.
        let sibling = match &parent.sibling_suffix {
            Some(_) => parent.left_behind.as_deref(),
            None => None,
        };
        let copies_cpuset = sibling.is_some_and(|sibling| sibling.join("cpuset.cpus").exists());
        let bounding_cgroup = sibling.unwrap_or(&parent.path);

        // Choose the controllers. If a later step turned the cpuset controller on in this parent
        // cgroup, kernels as recent as 6.1 would reset the affinity of this step's tasks. So it is
        // turned on now, except in a parent that has only the launching process, where no other
        // step is expected.
        let has_only_caller = matches!(parent.occupants, Occupants::Movable(_));
        let mut controllers = Vec::new();
        if spec.has_cpuset() || copies_cpuset || (cpusets_are_on_v2 && !has_only_caller) {
            controllers.push(CPUSET);
        }
        if spec.memory_bytes.is_some() {
            controllers.push(MEMORY);
        }

        // Turn the controllers on. Unless the step's cgroup is threaded, its parent cgroup must
        // first be emptied of processes.
        if !controllers.is_empty() {
            if !is_threaded && let Occupants::Movable(processes) = &parent.occupants {
                enabled.empty_parent(processes)?;
            }
            enabled.enable(&cgroup, &controllers)?;
        }

        // Write the cpuset. A list that is left empty means all the CPUs, or all the memory nodes,
        // of the parent cgroup.
        for (kind, asked) in [("cpus", &spec.cpus), ("mems", &spec.memory_nodes)] {
            if asked.is_some() || copies_cpuset {
                let available = files::read(bounding_cgroup, &format!("cpuset.{kind}.effective"))?;
                let list = list_within(asked, available, kind, bounding_cgroup)?;
                files::write(&cgroup.path, &format!("cpuset.{kind}"), &list)?;
            }
        }

        // Write the memory limit. The step must not get round the limit by swapping.
        if let Some(limit) = spec.memory_bytes {
            files::write(&cgroup.path, "memory.max", &limit.to_string())?;
            if cgroup.path.join("memory.swap.max").exists() {
                files::write(&cgroup.path, "memory.swap.max", "0")?;
            }
        }

        // A cgroup that gives controllers to its children needs a child to hold the processes.
        let mut step = Self { leaf: cgroup.path.clone(), cgroup, is_threaded, _enabled: enabled };
        if !controllers.is_empty() {
            step.leaf = step.make_child("all")?;
        }
        Ok(step)
    }

    /// Makes a cgroup beneath the step's, for some or all of the step's tasks.
    pub fn make_child(&self, name: &str) -> Result<PathBuf> {
        let child = files::make(&self.cgroup.path, name).context("cannot make a cgroup")?;
        // A new child of a threaded cgroup takes no process until it is made threaded too.
        if self.is_threaded {
            files::write(&child, "cgroup.type", "threaded")?;
        }
        Ok(child)
    }
}
