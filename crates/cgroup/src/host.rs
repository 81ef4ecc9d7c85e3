//! What the kernel will enforce for a process, found without changing anything.

use std::cell::LazyCell;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};
use steprun_sys::bpf;

use crate::v2::Parent;
use crate::{Hierarchy, Membership, Obstacle, beside, cgroup, files, filter, obstacle, v1};

/// The cgroup in which one part of the confinement is made.
#[derive(Clone)]
pub enum ParentCgroup {
    V1(PathBuf),
    V2(Parent),
}

impl ParentCgroup {
    pub fn path(&self) -> &Path {
        let (Self::V1(path) | Self::V2(Parent { path, .. })) = self;
        path
    }

    fn closed_to(self, uid: u32) -> Result<Self, Obstacle> {
        let is_open = |file: PathBuf| {
            fs::metadata(file).is_ok_and(|file| file.uid() == uid || file.mode() & 0o022 != 0)
        };
        let files: &[&str] = match self {
            // On v1, whoever can make a cgroup can move into it.
            Self::V1(_) => &["cgroup.procs", "tasks", "."],
            Self::V2(_) => &["cgroup.procs"],
        };
        // Above the hierarchy's root, anyone may have made files of these names.
        let device = |path: &Path| fs::metadata(path).map(|directory| directory.dev()).ok();
        let mut cgroups =
            self.path().ancestors().take_while(|it| device(it) == device(self.path()));
        let Some(open) = cgroups.find(|it| files.iter().any(|name| is_open(it.join(name)))) else {
            return Ok(self);
        };
        let cause = format!("the user could move its tasks to {}", open.display());
        obstacle(cause, "call steprun from a cgroup that only root can write")
    }
}

/// The parts to look for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Wanted {
    pub cpus: bool,
    pub devices: bool,
    pub memory: bool,
}

/// What a [`Host`] says to another process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub cpus: Result<Place, Obstacle>,
    pub devices: Result<Place, Obstacle>,
    pub memory: Result<Place, Obstacle>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub cgroup_version: u8,
    pub parent: String,
}

/// Where each part of a process's confinement can be made.
pub struct Host {
    pub cpus: Result<ParentCgroup, Obstacle>,
    pub devices: Result<ParentCgroup, Obstacle>,
    pub memory: Result<ParentCgroup, Obstacle>,
    /// Where a step goes on v2 even if it has nothing to be kept from.
    pub named_parent: Option<Result<Parent, Obstacle>>,
}

impl Host {
    /// `named` is a v2 cgroup to use in place of the process's own, unless that is a step's.
    pub fn probe(own: &Membership, wanted: Wanted, named: Option<&Path>) -> Self {
        let is_nested = || own.directory(Hierarchy::V2).is_ok_and(|it| cgroup::is_in_ours(&it));
        let named_parent = named.filter(|_| !is_nested()).map(|path| Parent::named(own, path));
        let parent = LazyCell::new(|| named_parent.clone().unwrap_or_else(|| Parent::own(own)));
        let controller = |name| match own.find(Hierarchy::V1(name)) {
            Some(_) => own.writable_directory(Hierarchy::V1(name)).map(ParentCgroup::V1),
            None => (*parent).clone()?.offering(name).map(ParentCgroup::V2),
        };
        let devices = || device_parent(own, named_parent.is_some(), || (*parent).clone());
        let off = || obstacle("it is turned off", "turn it on");
        Self {
            cpus: if wanted.cpus { controller("cpuset") } else { off() },
            devices: if wanted.devices { devices() } else { off() },
            memory: if wanted.memory { controller("memory") } else { off() },
            named_parent: named_parent.clone(),
        }
    }

    /// Also a memory limit beside the process's cgroup, for a maker that will outlast that one.
    pub fn or_beside(mut self, own: &Membership) -> Self {
        if self.memory.is_err()
            && self.named_parent.is_none()
            && let Some(parent) = beside::parent(own)
        {
            self.memory = parent.map(ParentCgroup::V2);
        }
        self
    }

    pub fn offer(&self) -> Offer {
        let place = |it: ParentCgroup| Place {
            cgroup_version: if matches!(it, ParentCgroup::V1(_)) { 1 } else { 2 },
            parent: it.path().display().to_string(),
        };
        let parts = [&self.cpus, &self.devices, &self.memory];
        let [cpus, devices, memory] = parts.map(|part| part.clone().map(place));
        Offer { cpus, devices, memory }
    }

    /// Only the parts that this user could not move a process out of.
    pub fn closed_to(self, uid: u32) -> Self {
        let parts = [self.cpus, self.devices, self.memory];
        let [cpus, devices, memory] = parts.map(|parent| parent?.closed_to(uid));
        Self { cpus, devices, memory, ..self }
    }
}

/// A hybrid host has both kinds of filter. That of v1 is the cheaper, but it is sure only beneath
/// a list of denied devices.
fn device_parent(
    own: &Membership,
    prefers_v2: bool,
    parent: impl FnOnce() -> Result<Parent, Obstacle>,
) -> Result<ParentCgroup, Obstacle> {
    if !geteuid().is_root() {
        return obstacle("only root may filter devices", "start steprun-helper");
    }
    // Cgroup v1 needs no BPF, but the same right, which `capget` misreports in a user namespace.
    if bpf::try_call() == Err(Errno::EPERM) {
        let cause = "filtering devices takes CAP_SYS_ADMIN on the host, and the bpf call";
        return obstacle(cause, "allow both, or have the container's runtime filter them");
    }
    let v2 = || parent().and_then(|it| filter::probe(&it.path).map(|()| ParentCgroup::V2(it)));
    if prefers_v2 || own.find(Hierarchy::V1("devices")).is_none() {
        return v2();
    }
    let directory = own.writable_directory(Hierarchy::V1("devices"))?;
    if files::read(&directory, "devices.list").is_ok_and(|list| list == v1::DENY_LIST) {
        return Ok(ParentCgroup::V1(directory));
    }
    v2().or(Ok(ParentCgroup::V1(directory)))
}
