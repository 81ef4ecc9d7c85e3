//! The step's cgroup on cgroup v2, and what its parent is able to hand down to it.
//!
//! A cgroup that holds processes cannot hand down the memory controller, and can hand down cpuset
//! only to threaded cgroups. Our own always holds us.
//!
//! Threaded cgroups have a second merit: their processes stay in the parent's `cgroup.procs`, which
//! is where Slurm looks for what to kill.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use nix::unistd::Pid;

use crate::cgroup::{self, Cgroup};
use crate::controllers::{CPUSET, EnabledControllers, MEMORY};
use crate::spec::list_within;
use crate::{CgroupSpec, Hierarchy, Membership, Obstacle, files, locate, obstacle};

/// The cgroup in which we may make the step's.
#[derive(Clone)]
pub struct Parent {
    pub path: PathBuf,
    /// The process's own cgroup, if the step is not beneath that.
    pub left_behind: Option<PathBuf>,
    /// The end of the step's name, if it is a sibling of `left_behind` and must keep to its limits.
    pub beside: Option<String>,
    occupants: Occupants,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Occupants {
    /// It has none, or it is the root, which the rule exempts.
    NoneThatCount,
    /// It is delegated, and has only these of ours, which can move into a cgroup beneath it.
    OnlyUs(Vec<Pid>),
    /// They stay. It can be the root of a threaded subtree, or is in one.
    Fixed,
    /// It has processes in ordinary cgroups beneath it too, which rules out threaded ones.
    FixedAndBeneath,
}

impl Parent {
    pub(crate) fn own(own: &Membership) -> Result<Self, Obstacle> {
        let path = own.writable_directory(Hierarchy::V2)?;
        // A user's tree, a step, a container and a systemd unit are killed with all beneath them.
        let is_delegated = fs::metadata(&path).is_ok_and(|it| it.uid() != 0)
            || cgroup::is_in_ours(&path)
            || own.is_root(Hierarchy::V2)
            || path.extension().is_some_and(|kind| kind == "scope" || kind == "service");
        Ok(Self::at(path, None, if is_delegated { &own.movable } else { &[] }))
    }

    pub(crate) fn at(path: PathBuf, left_behind: Option<PathBuf>, movable: &[Pid]) -> Self {
        Self { occupants: occupants(&path, movable), path, left_behind, beside: None }
    }

    pub(crate) fn named(own: &Membership, path: &Path) -> Result<Self, Obstacle> {
        let unusable = |why: &str| {
            let cause = format!("confine.cgroup_parent, {}, {why}", path.display());
            obstacle(cause, "name a cgroup v2 directory that is delegated to steprun")
        };
        let path = match fs::canonicalize(path) {
            Ok(path) => path,
            Err(error) => return unusable(&format!("fails: {error}")),
        };
        if !statfs(&path).is_ok_and(|system| system.filesystem_type() == CGROUP2_SUPER_MAGIC) {
            return unusable("is not a cgroup v2 directory");
        } else if locate::writable(&path).is_err() {
            return unusable("is not this user's to write");
        }
        let (movable, own) = (&own.movable, own.directory(Hierarchy::V2)?);
        // Moving a process takes the right to the nearest cgroup above both ends of the move.
        let common = own.ancestors().find(|ancestor| path.starts_with(ancestor));
        if common.is_some_and(|common| locate::writable(common) == Err(nix::Error::EACCES)) {
            return unusable("is outside the delegated tree that steprun runs in");
        }
        let left_behind = (own != path).then_some(own);
        Ok(Self::at(path, left_behind, movable))
    }

    /// Itself, if a cgroup made here can have `controller`.
    pub(crate) fn offering(self, controller: &str) -> Result<Self, Obstacle> {
        let (path, has) = (self.path.display(), files::read(&self.path, "cgroup.controllers"));
        if !has.unwrap_or_default().split(' ').any(|other| other == controller) {
            let cause = format!("{path} was not given the {controller} controller");
            let remedy = format!("delegate it, as systemd's Delegate={controller} does");
            return obstacle(cause, remedy);
        }
        match self.occupants {
            Occupants::NoneThatCount | Occupants::OnlyUs(_) => return Ok(self),
            Occupants::Fixed if controller == "cpuset" => return Ok(self),
            Occupants::Fixed | Occupants::FixedAndBeneath => {}
        }
        let cause =
            format!("{path} holds processes, so it cannot hand down the {controller} controller");
        obstacle(cause, "start steprun alone in a delegated cgroup, or set confine.cgroup_parent")
    }
}

fn occupants(cgroup: &Path, movable: &[Pid]) -> Occupants {
    match files::read(cgroup, "cgroup.type").as_deref() {
        Err(_) => return Occupants::NoneThatCount,
        Ok("domain") => {}
        Ok(_) => return Occupants::Fixed,
    }
    let is_busy_domain = |child: &PathBuf| {
        files::field(child, "cgroup.events", "populated") == Some(1)
            && files::read(child, "cgroup.type").is_ok_and(|kind| kind != "threaded")
    };
    let is_movable = |id: &str| movable.iter().any(|pid| pid.to_string() == id);
    match files::read(cgroup, "cgroup.procs").as_deref() {
        Ok("") => Occupants::NoneThatCount,
        Ok(list) if list.lines().all(is_movable) => Occupants::OnlyUs(movable.into()),
        _ if files::children(cgroup).iter().any(is_busy_domain) => Occupants::FixedAndBeneath,
        _ => Occupants::Fixed,
    }
}

pub struct V2Step {
    pub cgroup: Cgroup,
    /// Where its processes go: a child, if it hands controllers down.
    pub leaf: PathBuf,
    is_threaded: bool,
    /// After `cgroup`, so that it is dropped after it.
    _enabled: EnabledControllers,
}

impl V2Step {
    /// Applies the cpuset and memory limit of `spec`. `others_get_cpusets` says that a later step
    /// may make one in the same parent.
    pub fn create(parent: &Parent, spec: &CgroupSpec, others_get_cpusets: bool) -> Result<Self> {
        let (mut enabled, memory) = (EnabledControllers::on(&parent.path), spec.memory_bytes);
        let origin = parent.left_behind.as_deref().filter(|_| parent.beside.is_some());
        let cgroup = Cgroup::create(&parent.path, parent.beside.as_deref().unwrap_or_default())?;
        let path = &cgroup.path;
        let is_only_child = || fs::metadata(&parent.path).is_ok_and(|parent| parent.nlink() == 3);
        let (is_threaded, to_move) = match &parent.occupants {
            Occupants::NoneThatCount | Occupants::FixedAndBeneath => (false, None),
            Occupants::Fixed => (true, None),
            Occupants::OnlyUs(ours) => {
                (memory.is_none() && spec.has_cpuset() && is_only_child(), Some(ours))
            }
        };
        if is_threaded {
            files::write(path, "cgroup.type", "threaded")?;
        }
        let copies_cpuset = origin.is_some_and(|it| it.join("cpuset.cpus").exists());
        // Turned on later, it would unpin our tasks on kernels as recent as 6.1.
        let has_cpuset =
            spec.has_cpuset() || copies_cpuset || (others_get_cpusets && to_move.is_none());
        let controllers = [has_cpuset.then_some(CPUSET), memory.map(|_| MEMORY)];
        let controllers: Vec<_> = controllers.into_iter().flatten().collect();
        if !controllers.is_empty() {
            to_move.filter(|_| !is_threaded).map(|ours| enabled.step_aside(ours)).transpose()?;
            enabled.enable(&cgroup, &controllers)?;
        }
        let around = origin.unwrap_or(&parent.path);
        for (name, asked) in [("cpus", &spec.cpus), ("mems", &spec.memory_nodes)] {
            if asked.is_some() || copies_cpuset {
                let own = files::read(around, &format!("cpuset.{name}.effective"))?;
                let list = list_within(asked, own, name, around)?;
                files::write(path, &format!("cpuset.{name}"), &list)?;
            }
        }
        if let Some(limit) = memory {
            files::write(path, "memory.max", &limit.to_string())?;
            if path.join("memory.swap.max").exists() {
                files::write(path, "memory.swap.max", "0")?;
            }
        }
        let mut step = Self { leaf: path.into(), cgroup, is_threaded, _enabled: enabled };
        if !controllers.is_empty() {
            step.leaf = step.subdivide("all")?;
        }
        Ok(step)
    }

    /// A cgroup beneath the step's, for some of its tasks.
    pub fn subdivide(&self, name: &str) -> Result<PathBuf> {
        let part = files::make(&self.cgroup.path, name).context("cannot make a cgroup")?;
        if self.is_threaded {
            files::write(&part, "cgroup.type", "threaded")?;
        }
        Ok(part)
    }
}
