//! What the kernel will enforce for this process, found without changing anything.

use std::cell::LazyCell;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::geteuid;

use super::locate::{Hierarchy, OwnCgroups};
use super::unified::{self, Parent};
use super::{attach, files, legacy};
use crate::config::{Confine, DeviceScope};
use crate::message::Refusal;
use crate::plan::Enforceable;
use crate::sys::bpf;

/// The cgroup beneath which one part of the confinement goes.
#[derive(Clone)]
pub enum Home {
    Legacy(PathBuf),
    Unified(Parent),
}

impl Home {
    pub fn path(&self) -> &Path {
        match self {
            Self::Legacy(path) => path,
            Self::Unified(parent) => &parent.path,
        }
    }

    fn closed_to(self, uid: u32) -> Result<Self, Refusal> {
        let is_open = |file: PathBuf| {
            fs::metadata(file).is_ok_and(|file| file.uid() == uid || file.mode() & 0o022 != 0)
        };
        let doors: &[&str] = match self {
            // On v1, whoever can make a cgroup can move into it.
            Self::Legacy(_) => &["cgroup.procs", "tasks", "."],
            Self::Unified(_) => &["cgroup.procs"],
        };
        let has_door = |cgroup: &&Path| doors.iter().any(|name| is_open(cgroup.join(name)));
        // Above the hierarchy's root, anyone may have made files of these names.
        let device = |path: &Path| fs::metadata(path).map(|directory| directory.dev()).ok();
        let hierarchy = device(self.path());
        let mut cgroups = self.path().ancestors().take_while(|above| device(above) == hierarchy);
        match cgroups.find(has_door) {
            None => Ok(self),
            Some(cgroup) => {
                Err(Refusal::new(format!("the user could move its tasks to {}", cgroup.display()))
                    .remedy("call steprun from a cgroup that only root can write"))
            }
        }
    }
}

/// The cgroups that this process is in, and what it may do beneath them.
pub struct Host {
    pub enforceable: Enforceable,
    pub cpus: Result<Home, Refusal>,
    pub devices: Result<Home, Refusal>,
    pub memory: Result<Home, Refusal>,
    /// `confine.cgroup_parent`, where a step goes even if it has nothing to be kept from.
    pub configured_parent: Option<Result<Parent, Refusal>>,
}

impl Host {
    /// Changes nothing, and looks only at the parts that `policy` turns on.
    pub fn probe(policy: &Confine) -> Self {
        let own = LazyCell::new(OwnCgroups::read);
        let configured = policy.cgroup_parent.as_deref();
        let configured_parent = configured
            .filter(|_| !unified::is_inside_a_step(&own))
            .map(|path| Parent::configured(&own, path));
        let parent =
            LazyCell::new(|| configured_parent.clone().unwrap_or_else(|| Parent::own(&own)));

        let controller = |name| {
            if own.path(Hierarchy::Legacy(name)).is_some() {
                return own.writable_directory(Hierarchy::Legacy(name)).map(Home::Legacy);
            }
            let parent = (*parent).clone()?;
            parent.offers(name)?;
            Ok(Home::Unified(parent))
        };
        let cpus = turned_on(policy.cpus, "confine.cpus").and_then(|()| controller("cpuset"));
        let memory = turned_on(policy.memory, "confine.memory").and_then(|()| controller("memory"));
        let devices = turned_on(policy.devices != DeviceScope::None, "confine.devices")
            .and_then(|()| device_home(&own, configured_parent.is_some(), || (*parent).clone()));

        Self::new([cpus, devices, memory], configured_parent.clone())
    }

    /// For root on behalf of `uid`: only the parts that this user could not step out of.
    pub fn closed_to(self, uid: u32) -> Self {
        let homes = [self.cpus, self.devices, self.memory];
        Self::new(homes.map(|home| home?.closed_to(uid)), self.configured_parent)
    }

    fn new(
        [cpus, devices, memory]: [Result<Home, Refusal>; 3],
        configured_parent: Option<Result<Parent, Refusal>>,
    ) -> Self {
        let enforceable = Enforceable {
            cpus: verdict(&cpus),
            devices: verdict(&devices),
            memory: verdict(&memory),
        };
        Self { enforceable, cpus, devices, memory, configured_parent }
    }
}

fn turned_on(is_on: bool, key: &str) -> Result<(), Refusal> {
    if is_on { Ok(()) } else { Err(Refusal::new(format!("{key} is off"))) }
}

/// A hybrid host has both kinds of filter. That of v1 is the cheaper, but it is sure only beneath
/// a list of denied devices.
fn device_home(
    own: &OwnCgroups,
    prefers_unified: bool,
    parent: impl FnOnce() -> Result<Parent, Refusal>,
) -> Result<Home, Refusal> {
    if !geteuid().is_root() {
        return Err(Refusal::new("only root may filter devices")
            .remedy("have the manager call steprun as root"));
    }
    // Cgroup v1 needs no BPF, but the same right, which `capget` misreports in a user namespace.
    if bpf::try_call() == Err(Errno::EPERM) {
        return Err(Refusal::new(
            "filtering devices takes CAP_SYS_ADMIN on the host, and the bpf call",
        )
        .remedy("allow both, or have the container's runtime filter them"));
    }
    let unified = || {
        let parent = parent()?;
        attach::probe(&parent.path)?;
        Ok(Home::Unified(parent))
    };
    let hierarchy = Hierarchy::Legacy("devices");
    if prefers_unified || own.path(hierarchy).is_none() {
        return unified();
    }
    let directory = own.writable_directory(hierarchy)?;
    if files::read(&directory, "devices.list").is_ok_and(|list| list == legacy::DENY_LIST) {
        return Ok(Home::Legacy(directory));
    }
    unified().or(Ok(Home::Legacy(directory)))
}

fn verdict(home: &Result<Home, Refusal>) -> Result<(), String> {
    match home {
        Ok(_) => Ok(()),
        Err(Refusal { cause, remedy: Some(remedy), .. }) => Err(format!("{cause}; {remedy}")),
        Err(Refusal { cause, .. }) => Err(cause.clone()),
    }
}
