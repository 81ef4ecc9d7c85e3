//! Finds out which kinds of confinement the kernel can enforce on a process, and in which cgroup
//! each would be made. Nothing here changes a cgroup.
//!
//! The *caller* is the process whose step is to be confined: this process, or a client of
//! `steprun-helper`.

use std::cell::OnceCell;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};
use steprun_sys::bpf;

use crate::v2::V2Parent;
use crate::{Hierarchy, Membership, Obstacle, beside, cgroup, files, filter, obstacle, v1};

/// The kinds of confinement that the site's config has turned on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Wanted {
    pub cpus: bool,
    pub devices: bool,
    pub memory: bool,
    /// Whether the process that launches the step must stay in its own cgroup, even if moving it
    /// out would make a limit possible. A process that runs a sweep of many steps must stay, since
    /// the cgroup that it would be moved to ends with one of those steps.
    #[serde(default)]
    pub caller_stays: bool,
}

/// For each kind of confinement, the cgroup in which it would be made, or why it cannot be.
pub struct Host {
    pub cpus: Result<ParentCgroup, Obstacle>,
    pub devices: Result<ParentCgroup, Obstacle>,
    pub memory: Result<ParentCgroup, Obstacle>,
    /// The config's `confine.cgroup_parent`, if it applies. A step gets a cgroup there even if the
    /// step has no limit to enforce.
    pub named_parent: Option<Result<V2Parent, Obstacle>>,
}

/// The existing cgroup in which a step's cgroup is made, for one kind of confinement.
#[derive(Clone)]
pub enum ParentCgroup {
    V1(PathBuf),
    V2(V2Parent),
}

/// A summary of where each kind of confinement can be made on this [`Host`], which root's helper
/// process sends to its client.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub cpus: Result<OfferedParent, Obstacle>,
    pub devices: Result<OfferedParent, Obstacle>,
    pub memory: Result<OfferedParent, Obstacle>,
}

/// A [`ParentCgroup`] as it is shown to the user.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OfferedParent {
    pub cgroup_version: u8,
    pub parent: String,
}

impl Host {
    /// Finds where each `wanted` kind of confinement can be made for the process `caller`.
    ///
    /// `named` is a v2 cgroup that the config says to use in place of the caller's own.
    pub fn probe(caller: &Membership, wanted: Wanted, named: Option<&Path>) -> Self {
        // A step that is started inside another step ignores the config's parent cgroup and stays
        // in the outer step's cgroup, or it would escape the outer step's limits.
        let named_parent = match named {
            Some(path) if !is_inside_a_step(caller) => Some(V2Parent::named(caller, path)),
            _ => None,
        };
        let search = Search { caller, named_parent, own_parent: OnceCell::new() };
        let off = obstacle("this kind of confinement is turned off", "turn it on in the config");
        Self {
            cpus: if wanted.cpus { search.for_controller("cpuset") } else { off.clone() },
            devices: if wanted.devices { search.for_devices() } else { off.clone() },
            memory: if wanted.memory { search.for_controller("memory") } else { off },
            named_parent: search.named_parent,
        }
    }

    /// If no memory limit can be made beneath the cgroup of the process `caller`, looks for a way
    /// to make the limit in a sibling of that cgroup.
    ///
    /// Such a step must be killed when the cgroup of `caller` is emptied. So only a process that
    /// outlives the processes of that cgroup may use this.
    pub fn or_beside(mut self, caller: &Membership) -> Self {
        if self.memory.is_err()
            && self.named_parent.is_none()
            && let Some(parent) = beside::parent(caller)
        {
            self.memory = parent.map(ParentCgroup::V2);
        }
        self
    }

    /// Rules out each kind of confinement that the user `uid` could move a process out of.
    pub fn closed_to(self, uid: u32) -> Self {
        Self {
            cpus: self.cpus.and_then(|parent| parent.closed_to(uid)),
            devices: self.devices.and_then(|parent| parent.closed_to(uid)),
            memory: self.memory.and_then(|parent| parent.closed_to(uid)),
            named_parent: self.named_parent,
        }
    }

    pub fn offer(&self) -> Offer {
        Offer {
            cpus: self.cpus.clone().map(OfferedParent::from),
            devices: self.devices.clone().map(OfferedParent::from),
            memory: self.memory.clone().map(OfferedParent::from),
        }
    }
}

fn is_inside_a_step(caller: &Membership) -> bool {
    caller.directory(Hierarchy::V2).is_ok_and(|own| cgroup::is_in_a_step(&own))
}

/// The search for parent cgroups that [`Host::probe`] makes.
struct Search<'a> {
    caller: &'a Membership,
    named_parent: Option<Result<V2Parent, Obstacle>>,
    /// The v2 cgroup of the process that launches the step. It is examined once at most, and on a
    /// v1 host often not at all.
    own_parent: OnceCell<Result<V2Parent, Obstacle>>,
}

impl Search<'_> {
    fn v2_parent(&self) -> Result<V2Parent, Obstacle> {
        match &self.named_parent {
            Some(named) => named.clone(),
            None => self.own_parent.get_or_init(|| V2Parent::own(self.caller)).clone(),
        }
    }

    /// Finds the parent cgroup for a cpuset or a memory limit. The kernel gives a controller either
    /// to a v1 hierarchy or to v2, and never to both.
    fn for_controller(&self, name: &'static str) -> Result<ParentCgroup, Obstacle> {
        let v1 = Hierarchy::V1(name);
        if self.caller.find(v1).is_some() {
            return Ok(ParentCgroup::V1(self.caller.writable_directory(v1)?));
        }
        Ok(ParentCgroup::V2(self.v2_parent()?.offering(name)?))
    }

    /// Finds the parent cgroup for a device filter. A host can have the v1 `devices` controller and
    /// v2's BPF filters at the same time.
    fn for_devices(&self) -> Result<ParentCgroup, Obstacle> {
        if !geteuid().is_root() {
            return obstacle("only root may filter devices", "start steprun-helper");
        }
        // On both cgroup v1 and v2, filtering devices needs CAP_SYS_ADMIN in the host's user
        // namespace. `capget` answers only for this process's own namespace, so a `bpf` call is the
        // test even where v1 will be used.
        if bpf::try_call() == Err(Errno::EPERM) {
            let cause = "filtering devices takes CAP_SYS_ADMIN on the host, and the bpf call";
            return obstacle(cause, "allow both, or have the container's runtime filter them");
        }

        let v1 = Hierarchy::V1("devices");
        if self.named_parent.is_some() || self.caller.find(v1).is_none() {
            return self.for_bpf_filter();
        }

        // A v1 device filter is quicker to make than a BPF filter. It is sure to work only if the
        // parent cgroup allows devices by default, because v1 cannot carve one device out of a rule
        // such as `c 195:* rwm`.
        let directory = self.caller.writable_directory(v1)?;
        if files::read(&directory, "devices.list").is_ok_and(|list| list == v1::ALLOWS_BY_DEFAULT) {
            return Ok(ParentCgroup::V1(directory));
        }
        // Prefer a BPF filter here. If BPF cannot be used, fall back on cgroup v1, where `v1::deny`
        // refuses a step if a wildcard rule such as `c 195:* rwm` would leave a denied device open.
        self.for_bpf_filter().or(Ok(ParentCgroup::V1(directory)))
    }

    fn for_bpf_filter(&self) -> Result<ParentCgroup, Obstacle> {
        let parent = self.v2_parent()?;
        filter::probe(&parent.path)?;
        Ok(ParentCgroup::V2(parent))
    }
}

impl ParentCgroup {
    pub fn path(&self) -> &Path {
        match self {
            Self::V1(path) => path,
            Self::V2(parent) => &parent.path,
        }
    }

    /// Returns `self`, unless the user `uid` could move a process from a child of this cgroup to
    /// this cgroup or to one above it.
    fn closed_to(self, uid: u32) -> Result<Self, Obstacle> {
        let ways_in: &[&str] = match self {
            // On v1, a user who can write to the directory can make a cgroup there and move into it.
            Self::V1(_) => &["cgroup.procs", "tasks", "."],
            Self::V2(_) => &["cgroup.procs"],
        };
        let hierarchy = file_system_of(self.path());
        for cgroup in self.path().ancestors() {
            // Above the hierarchy's root, files with names such as `cgroup.procs` mean nothing to
            // the kernel.
            if file_system_of(cgroup) != hierarchy {
                break;
            }
            if ways_in.iter().any(|name| may_be_written_by(uid, &cgroup.join(name))) {
                let cause = format!("the user could move its tasks to {}", cgroup.display());
                return obstacle(cause, "call steprun from a cgroup that only root can write");
            }
        }
        Ok(self)
    }
}

impl From<ParentCgroup> for OfferedParent {
    fn from(parent: ParentCgroup) -> Self {
        let cgroup_version = match parent {
            ParentCgroup::V1(_) => 1,
            ParentCgroup::V2(_) => 2,
        };
        Self { cgroup_version, parent: parent.path().display().to_string() }
    }
}

fn file_system_of(path: &Path) -> Option<u64> {
    Some(fs::metadata(path).ok()?.dev())
}

/// Whether `uid` owns the file, or any group may write it. The user's groups are not looked up, so
/// this errs on the side of saying yes.
fn may_be_written_by(uid: u32, path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.uid() == uid || file.mode() & 0o022 != 0)
}
