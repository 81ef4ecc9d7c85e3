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

use anyhow::Result;
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use nix::sys::sysinfo::sysinfo;
use nix::unistd::{geteuid, getpid};

use crate::cgroup::{self, Cgroup, Version};
use crate::controllers::{CPUSET, EnabledControllers, MEMORY};
use crate::{CgroupSpec, Hierarchy, IdSet, Membership, Obstacle, files, locate, obstacle};

/// The cgroup in which we may make the step's.
#[derive(Clone)]
pub struct Parent {
    pub path: PathBuf,
    /// The process's own cgroup, if the step is not beneath that.
    pub left_behind: Option<PathBuf>,
    occupants: Occupants,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Occupants {
    /// It has none, or it is the root, which the rule exempts.
    NoneThatCount,
    /// It is delegated to us alone, so we can step aside into a cgroup beneath it.
    OnlyUs,
    /// They stay. It can be the root of a threaded subtree, or is in one.
    Fixed,
    /// It has processes in ordinary cgroups beneath it too, which rules out threaded ones.
    FixedAndBeneath,
}

impl Parent {
    pub(crate) fn own(own: &Membership) -> Result<Self, Obstacle> {
        let path = own.writable_directory(Hierarchy::V2)?;
        // A user's tree, a step, a container and a systemd unit are killed with all beneath them.
        let is_delegated = !geteuid().is_root()
            || cgroup::is_in_ours(&path)
            || own.find(Hierarchy::V2).is_some_and(|(_, path)| path == Path::new("/"))
            || path.extension().is_some_and(|kind| kind == "scope" || kind == "service");
        Ok(Self { occupants: occupants(&path, is_delegated), path, left_behind: None })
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
        let own = own.directory(Hierarchy::V2)?;
        // Moving a process takes the right to the nearest cgroup above both ends of the move.
        let common = own.ancestors().find(|ancestor| path.starts_with(ancestor));
        if common.is_some_and(|common| locate::writable(common) == Err(nix::Error::EACCES)) {
            return unusable("is outside the delegated tree that steprun runs in");
        }
        let left_behind = (own != path).then_some(own);
        Ok(Self { occupants: occupants(&path, true), path, left_behind })
    }

    /// Itself, if a cgroup made here can have `controller`.
    pub(crate) fn offering(self, controller: &str) -> Result<Self, Obstacle> {
        let (path, has) = (self.path.display(), files::read(&self.path, "cgroup.controllers"));
        if !has.unwrap_or_default().split(' ').any(|other| other == controller) {
            let cause = format!("{path} was not given the {controller} controller");
            return obstacle(
                cause,
                format!("delegate it, as systemd's Delegate={controller} does"),
            );
        }
        match (self.occupants, controller) {
            (Occupants::NoneThatCount | Occupants::OnlyUs, _) | (Occupants::Fixed, "cpuset") => {
                Ok(self)
            }
            _ => obstacle(
                format!(
                    "{path} holds processes, so it cannot hand down the {controller} controller"
                ),
                "start steprun alone in a delegated cgroup, or set confine.cgroup_parent",
            ),
        }
    }
}

fn occupants(cgroup: &Path, is_delegated: bool) -> Occupants {
    match files::read(cgroup, "cgroup.type").as_deref() {
        Err(_) => return Occupants::NoneThatCount,
        Ok("domain") => {}
        Ok(_) => return Occupants::Fixed,
    }
    let is_busy_domain = |child: &PathBuf| {
        files::field(child, "cgroup.events", "populated") == Some(1)
            && files::read(child, "cgroup.type").is_ok_and(|kind| kind != "threaded")
    };
    match files::read(cgroup, "cgroup.procs").as_deref() {
        Ok("") => Occupants::NoneThatCount,
        Ok(list) if is_delegated && list == getpid().to_string() => Occupants::OnlyUs,
        _ if files::children(cgroup).iter().any(is_busy_domain) => Occupants::FixedAndBeneath,
        _ => Occupants::Fixed,
    }
}

pub struct V2Step {
    pub cgroup: Cgroup,
    /// It has a memory limit, on a host that has swap and does not count it.
    pub may_swap: bool,
    is_threaded: bool,
    /// After `cgroup`, so that it is dropped after it.
    _enabled: EnabledControllers,
}

impl V2Step {
    /// Applies the cpuset and memory limit of `spec`. `others_get_cpusets` says that a later step
    /// may make one in the same parent.
    pub fn create(parent: &Parent, spec: &CgroupSpec, others_get_cpusets: bool) -> Result<Self> {
        let (mut enabled, memory) = (EnabledControllers::on(&parent.path), spec.memory_bytes);
        let cgroup = Cgroup::create(&parent.path, Version::V2)?;
        let path = cgroup.path();
        let is_only_child = || fs::metadata(&parent.path).is_ok_and(|parent| parent.nlink() == 3);
        let is_threaded = match parent.occupants {
            Occupants::NoneThatCount | Occupants::FixedAndBeneath => false,
            Occupants::Fixed => true,
            Occupants::OnlyUs => memory.is_none() && spec.has_cpuset() && is_only_child(),
        };
        if is_threaded {
            files::write(path, "cgroup.type", "threaded")?;
        }
        // Turned on later, it would unpin our tasks on kernels as recent as 6.1.
        let has_cpuset =
            spec.has_cpuset() || (others_get_cpusets && parent.occupants != Occupants::OnlyUs);
        let controllers = [has_cpuset.then_some(CPUSET), memory.map(|_| MEMORY)];
        let controllers: Vec<_> = controllers.into_iter().flatten().collect();
        if !controllers.is_empty() {
            if parent.occupants == Occupants::OnlyUs && !is_threaded {
                enabled.step_aside()?;
            }
            enabled.enable(&cgroup, &controllers)?;
        }
        for (name, asked) in [("cpus", &spec.cpus), ("mems", &spec.memory_nodes)] {
            if asked.is_some() {
                let own = files::read(&parent.path, &format!("cpuset.{name}.effective"))?;
                let list = IdSet::within(asked, own, name, &parent.path)?;
                files::write(path, &format!("cpuset.{name}"), &list)?;
            }
        }
        let mut may_swap = false;
        if let Some(limit) = memory {
            files::write(path, "memory.max", &limit.to_string())?;
            match path.join("memory.swap.max").exists() {
                true => files::write(path, "memory.swap.max", "0")?,
                false => may_swap = sysinfo()?.swap_total() > 0,
            }
        }
        Ok(Self { cgroup, may_swap, is_threaded, _enabled: enabled })
    }

    /// A cgroup beneath the step's, for some of its tasks.
    pub fn subdivide(&self, name: &str) -> Result<PathBuf> {
        let part = self.cgroup.subdivide(name)?;
        if self.is_threaded {
            files::write(&part, "cgroup.type", "threaded")?;
        }
        Ok(part)
    }
}
