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
use cgroups_rs::fs::cpuset::CpuSetController;
use cgroups_rs::fs::memory::MemController;
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use nix::sys::sysinfo::sysinfo;
use nix::unistd::{geteuid, getpid};

use super::cgroup::{self, Cgroup, Version};
use super::files;
use super::loan::{CPUSET, Loan, MEMORY};
use super::locate::{self, Hierarchy, OwnCgroups};
use crate::message::Refusal;
use crate::units::{Bytes, CpuSet};

/// The cgroup in which we may make the step's.
#[derive(Clone)]
pub struct Parent {
    pub path: PathBuf,
    /// Our own cgroup, when `confine.cgroup_parent` takes the step out of it.
    pub left_behind: Option<PathBuf>,
    controllers: String,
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
    pub fn own(own: &OwnCgroups) -> Result<Self, Refusal> {
        let path = own.writable_directory(Hierarchy::Unified)?;
        // A user's tree, a step, a container and a systemd unit are killed with all beneath them.
        let is_delegated = !geteuid().is_root()
            || cgroup::is_ours(&path)
            || own.path(Hierarchy::Unified) == Some(Path::new("/"))
            || path.extension().is_some_and(|kind| kind == "scope" || kind == "service");
        Ok(Self::at(path, is_delegated, None))
    }

    /// The directory that `confine.cgroup_parent` names.
    pub fn configured(own: &OwnCgroups, path: &Path) -> Result<Self, Refusal> {
        let unusable = |why: &str| {
            Refusal::new(format!("confine.cgroup_parent, {}, {why}", path.display()))
                .remedy("name a cgroup v2 directory that is delegated to steprun")
        };
        let path = fs::canonicalize(path).map_err(|error| unusable(&format!("fails: {error}")))?;
        if !statfs(&path).is_ok_and(|system| system.filesystem_type() == CGROUP2_SUPER_MAGIC) {
            return Err(unusable("is not a cgroup v2 directory"));
        }
        locate::writable(&path).map_err(|_| unusable("is not this user's to write"))?;
        let own = own.mounted_directory(Hierarchy::Unified)?;
        // Moving a process takes the right to the nearest cgroup above both ends of the move.
        let common = own.ancestors().find(|ancestor| path.starts_with(ancestor));
        if common.is_some_and(|common| locate::writable(common) == Err(nix::Error::EACCES)) {
            return Err(unusable("is outside the delegated tree that steprun runs in"));
        }
        let left_behind = (own != path).then_some(own);
        Ok(Self::at(path, true, left_behind))
    }

    fn at(path: PathBuf, is_delegated: bool, left_behind: Option<PathBuf>) -> Self {
        let controllers = files::read(&path, "cgroup.controllers").unwrap_or_default();
        Self { occupants: occupants(&path, is_delegated), path, left_behind, controllers }
    }

    fn has(&self, controller: &str) -> bool {
        self.controllers.split(' ').any(|other| other == controller)
    }

    /// The kernel accepts a cpuset that lies outside its parent's, and applies another.
    fn ensure_has(&self, cpus: &CpuSet) -> Result<(), Refusal> {
        let own = files::read(&self.path, "cpuset.cpus.effective").unwrap_or_default();
        if own.parse().is_ok_and(|own| cpus.is_subset(&own)) {
            return Ok(());
        }
        Err(Refusal::new(format!("the step has CPUs {cpus}, and confine.cgroup_parent only {own}"))
            .remedy("give that cgroup all the job's CPUs"))
    }

    /// Whether a cgroup made here can have `controller`.
    pub fn offers(&self, controller: &str) -> Result<(), Refusal> {
        let path = self.path.display();
        if !self.has(controller) {
            return Err(Refusal::new(format!("{path} was not given the {controller} controller"))
                .remedy(format!("delegate it, as systemd's Delegate={controller} does")));
        }
        match (self.occupants, controller) {
            (Occupants::NoneThatCount | Occupants::OnlyUs, _) | (Occupants::Fixed, "cpuset") => {
                Ok(())
            }
            _ => Err(Refusal::new(format!(
                "{path} holds processes, so it cannot hand down the {controller} controller"
            ))
            .remedy("start steprun alone in a delegated cgroup, or set confine.cgroup_parent")),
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

pub struct UnifiedStep {
    pub cgroup: Cgroup,
    /// It has a memory limit, on a host that has swap and does not count it.
    pub may_swap: bool,
    is_threaded: bool,
    /// After `cgroup`, so that it is dropped after it.
    _loan: Loan,
}

impl UnifiedStep {
    /// `others_get_cpusets` says that a later step may make one in the same parent.
    pub fn create(
        parent: &Parent,
        cpus: Option<&CpuSet>,
        memory: Option<Bytes>,
        others_get_cpusets: bool,
    ) -> Result<Self> {
        if let (Some(cpus), Some(_)) = (cpus, &parent.left_behind) {
            parent.ensure_has(cpus)?;
        }
        let mut loan = Loan::on(&parent.path);
        let cgroup = Cgroup::create(&parent.path, Version::V2)?;
        let is_threaded = match parent.occupants {
            Occupants::NoneThatCount | Occupants::FixedAndBeneath => false,
            Occupants::Fixed => true,
            Occupants::OnlyUs => memory.is_none() && cpus.is_some() && is_only_child(&cgroup),
        };
        if is_threaded {
            files::write(cgroup.path(), "cgroup.type", "threaded")?;
        }
        // Turned on later, it would unpin our tasks on kernels as recent as 6.1.
        let has_cpuset =
            cpus.is_some() || (others_get_cpusets && parent.occupants != Occupants::OnlyUs);
        let controllers = [has_cpuset.then_some(CPUSET), memory.map(|_| MEMORY)];
        let controllers: Vec<_> = controllers.into_iter().flatten().collect();
        if !controllers.is_empty() {
            if parent.occupants == Occupants::OnlyUs && !is_threaded {
                loan.step_aside()?;
            }
            loan.enable(&cgroup, &controllers)?;
        }

        let path = || cgroup.path().to_owned();
        if let Some(cpus) = cpus {
            CpuSetController::new(path(), path(), true).set_cpus(&cpus.to_string())?;
        }
        let mut may_swap = false;
        if let Some(limit) = memory {
            let memory = MemController::new(path(), path(), true);
            memory.set_limit(i64::try_from(limit.0).unwrap_or(i64::MAX))?;
            if path().join("memory.swap.max").exists() {
                memory.set_memswap_limit(0)?;
            } else {
                may_swap = sysinfo()?.swap_total() > 0;
            }
        }
        Ok(Self { cgroup, may_swap, is_threaded, _loan: loan })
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

fn is_only_child(cgroup: &Cgroup) -> bool {
    fs::metadata(cgroup.path().join("..")).is_ok_and(|parent| parent.nlink() == 3)
}

/// Whether we run inside another step, whose limits `confine.cgroup_parent` must not lift.
pub fn is_inside_a_step(own: &OwnCgroups) -> bool {
    own.path(Hierarchy::Unified).is_some_and(|path| path.ancestors().any(cgroup::is_ours))
}
