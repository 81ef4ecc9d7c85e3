//! Where a process's cgroups are in the file system, and whether we may add to them.

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, Pid, access, getpid};

use crate::{Obstacle, files, obstacle};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hierarchy {
    /// It has one for each controller.
    V1(&'static str),
    V2,
}

impl Hierarchy {
    /// Those in which we make cgroups.
    pub const ALL: [Self; 4] =
        [Self::V1("cpuset"), Self::V1("memory"), Self::V1("devices"), Self::V2];
}

/// The cgroups that a process is in.
pub struct Membership {
    /// Its `/proc/PID/cgroup`.
    pub lines: Vec<u8>,
    /// Our own `/proc/self/mountinfo`.
    pub mounts: OnceCell<Vec<u8>>,
    /// The processes that we may move into a child of their cgroup, if it holds no others.
    pub movable: Vec<Pid>,
}

impl Membership {
    pub fn ours() -> Self {
        let lines = files::read_bytes("/proc/self/cgroup").unwrap_or_default();
        Self { lines, mounts: OnceCell::new(), movable: vec![getpid()] }
    }

    /// The hierarchy's controllers, and the path from its root, if this host has it.
    pub(crate) fn find(&self, hierarchy: Hierarchy) -> Option<(&[u8], &Path)> {
        self.lines.split(|&byte| byte == b'\n').find_map(|line| {
            let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
            let (controllers, path) = (fields.next()?, OsStr::from_bytes(fields.next()?));
            let is_it = match hierarchy {
                Hierarchy::V1(controller) => lists(controllers, controller),
                Hierarchy::V2 => controllers.is_empty(),
            };
            is_it.then_some((controllers, Path::new(path)))
        })
    }

    pub fn is_root(&self, hierarchy: Hierarchy) -> bool {
        self.find(hierarchy).is_some_and(|(_, path)| path == Path::new("/"))
    }

    pub fn directory(&self, hierarchy: Hierarchy) -> Result<PathBuf, Obstacle> {
        let read = || files::read_bytes("/proc/self/mountinfo").unwrap_or_default();
        let mounted = |(_, path)| find_mounted(self.mounts.get_or_init(read), hierarchy, path);
        if let Some(directory) = self.find(hierarchy).and_then(mounted) {
            return Ok(directory);
        }
        let cause = match hierarchy {
            Hierarchy::V1(name) => format!("no mount shows our own {name} cgroup"),
            Hierarchy::V2 => "no cgroup v2 mount shows our own cgroup".into(),
        };
        obstacle(cause, "mount the cgroup file system in this namespace")
    }

    /// The same, if we may make cgroups in it.
    pub(crate) fn writable_directory(&self, hierarchy: Hierarchy) -> Result<PathBuf, Obstacle> {
        if let (Hierarchy::V1(name), Some((controllers, _))) = (hierarchy, self.find(hierarchy))
            && controllers != name.as_bytes()
        {
            let cause = format!("the {name} controller is mounted together with others");
            return obstacle(cause, "mount it alone, or use cgroup v2");
        }
        let directory = self.directory(hierarchy)?;
        match writable(&directory) {
            Ok(()) => Ok(directory),
            Err(Errno::EROFS) => {
                let cause = format!("{} is mounted read-only", directory.display());
                obstacle(cause, "give the container a writable cgroup mount")
            }
            Err(_) => {
                let cause = format!("this user may not make cgroups in {}", directory.display());
                obstacle(cause, "start steprun-helper, or run steprun in a delegated cgroup")
            }
        }
    }
}

/// Whether we may make cgroups in `cgroup`, and move processes among them.
pub fn writable(cgroup: &Path) -> nix::Result<()> {
    access(&cgroup.join("cgroup.procs"), AccessFlags::W_OK)?;
    access(cgroup, AccessFlags::W_OK)
}

fn lists(list: &[u8], item: &str) -> bool {
    list.split(|&byte| byte == b',').any(|other| other == item.as_bytes())
}

/// Where the cgroup at `path` shows in a mount of the cgroup at `root`.
fn beneath(mount_point: &Path, root: &Path, path: &Path) -> Option<PathBuf> {
    let rest = path.strip_prefix(root).ok()?;
    let descends = rest.components().all(|part| matches!(part, Component::Normal(_)));
    descends.then(|| mount_point.components().chain(rest.components()).collect())
}

pub fn find_mounted(mountinfo: &[u8], hierarchy: Hierarchy, path: &Path) -> Option<PathBuf> {
    let mut covering: Vec<PathBuf> = Vec::new();
    // Backwards, since a later mount hides an earlier one in the same place.
    mountinfo.rsplit(|&byte| byte == b'\n').find_map(|line| {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let &[_, _, _, root, mount_point, .., kind, _, options] = &fields[..] else { return None };
        let mount_point = unescaped(mount_point);
        let is_wanted = match hierarchy {
            Hierarchy::V1(controller) => kind == b"cgroup" && lists(options, controller),
            Hierarchy::V2 => kind == b"cgroup2",
        };
        let is_shown = is_wanted && !covering.contains(&mount_point);
        let found = is_shown.then(|| beneath(&mount_point, &unescaped(root), path)).flatten();
        covering.push(mount_point);
        found
    })
}

/// `mountinfo` writes spaces and backslashes in octal, as `\040`.
fn unescaped(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| (byte << 3) | (digit & 7)));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}
