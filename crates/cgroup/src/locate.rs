//! Finds the directories of a process's cgroups, from `/proc/PID/cgroup` and the table of mounts.

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, Pid, access, getpid};

use crate::{Obstacle, files, obstacle};

/// A tree of cgroups. Every process is in exactly one cgroup of each hierarchy that the host has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hierarchy {
    /// The v1 hierarchy that has the controller of this name.
    V1(&'static str),
    V2,
}

impl Hierarchy {
    /// The hierarchies in which steprun makes cgroups.
    pub const ALL: [Self; 4] =
        [Self::V1("cpuset"), Self::V1("memory"), Self::V1("devices"), Self::V2];
}

/// The cgroups that one process is in.
pub struct Membership {
    /// The text of a process's `/proc/PID/cgroup`. The kernel writes the paths from the root of the
    /// reader's cgroup namespace, so a client of root's helper process gains nothing by making a
    /// namespace of its own.
    pub lines: Vec<u8>,
    /// The text of `/proc/self/mountinfo`, read when first needed. Root's helper process looks up a
    /// client's cgroups in the helper's own mounts, which the client cannot change.
    pub mounts: OnceCell<Vec<u8>>,
    /// The processes that may be moved from their v2 cgroup into a child cgroup, so that the cgroup
    /// can give controllers to its children. They are moved only if the cgroup holds no other
    /// process.
    pub movable: Vec<Pid>,
}

/// What `/proc/PID/cgroup` says about one hierarchy.
pub(crate) struct ProcEntry<'a> {
    /// The hierarchy's controllers, separated by commas. The list is empty for v2.
    controllers: &'a [u8],
    /// The process's cgroup, as a path from the root of the hierarchy.
    path: &'a Path,
}

impl Membership {
    /// Returns the cgroups of this process. On a kernel without cgroups, there are none.
    pub fn ours() -> Self {
        let lines = files::read_bytes("/proc/self/cgroup").unwrap_or_default();
        Self { lines, mounts: OnceCell::new(), movable: vec![getpid()] }
    }

    /// Returns the process's entry for `hierarchy`, or `None` if the host has no such hierarchy.
    pub(crate) fn find(&self, hierarchy: Hierarchy) -> Option<ProcEntry<'_>> {
        for line in self.lines.split(|&byte| byte == b'\n') {
            // A line is `ID:CONTROLLERS:PATH`. The path may have colons, and need not be UTF-8.
            // The kernel allows no newline in a cgroup's name, so a user cannot forge a line.
            let fields: Vec<&[u8]> = line.splitn(3, |&byte| byte == b':').collect();
            let [_id, controllers, path] = fields[..] else { continue };
            let is_match = match hierarchy {
                Hierarchy::V1(controller) => list_contains(controllers, controller),
                Hierarchy::V2 => controllers.is_empty(),
            };
            if is_match {
                return Some(ProcEntry { controllers, path: Path::new(OsStr::from_bytes(path)) });
            }
        }
        None
    }

    /// Whether the process is in the topmost cgroup of `hierarchy` that this process can see.
    pub fn is_root(&self, hierarchy: Hierarchy) -> bool {
        self.find(hierarchy).is_some_and(|entry| entry.path == Path::new("/"))
    }

    /// Returns the directory of the process's cgroup in `hierarchy`.
    pub fn directory(&self, hierarchy: Hierarchy) -> Result<PathBuf, Obstacle> {
        if let Some(entry) = self.find(hierarchy)
            && let Some(directory) = find_mounted(self.mountinfo(), hierarchy, entry.path)
        {
            return Ok(directory);
        }
        let cause = match hierarchy {
            Hierarchy::V1(name) => format!("no mount shows our own {name} cgroup"),
            Hierarchy::V2 => "no cgroup v2 mount shows our own cgroup".into(),
        };
        obstacle(cause, "mount the cgroup file system in this namespace")
    }

    fn mountinfo(&self) -> &[u8] {
        self.mounts.get_or_init(|| files::read_bytes("/proc/self/mountinfo").unwrap_or_default())
    }

    /// Returns the directory of the process's cgroup in `hierarchy`. Fails unless this process can
    /// make a step's cgroup there.
    pub(crate) fn writable_directory(&self, hierarchy: Hierarchy) -> Result<PathBuf, Obstacle> {
        // Several v1 controllers can share a hierarchy. A cgroup made there for one of them would
        // give the step fresh settings for the others.
        if let Hierarchy::V1(name) = hierarchy
            && let Some(entry) = self.find(hierarchy)
            && entry.controllers != name.as_bytes()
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

/// Fails unless this process may make cgroups in `cgroup`, and move processes among them.
pub fn writable(cgroup: &Path) -> nix::Result<()> {
    access(&cgroup.join("cgroup.procs"), AccessFlags::W_OK)?;
    access(cgroup, AccessFlags::W_OK)
}

/// Whether the comma-separated `list` has `item`.
fn list_contains(list: &[u8], item: &str) -> bool {
    list.split(|&byte| byte == b',').any(|other| other == item.as_bytes())
}

/// Returns the directory in which some mount of `hierarchy` shows the cgroup `path`.
pub fn find_mounted(mountinfo: &[u8], hierarchy: Hierarchy, path: &Path) -> Option<PathBuf> {
    // A later mount hides an earlier mount at the same point, so the table is read backwards.
    let mut later_mount_points: Vec<PathBuf> = Vec::new();
    for line in mountinfo.rsplit(|&byte| byte == b'\n') {
        // proc_pid_mountinfo(5) describes the fields of a line. The number of optional fields in
        // the middle varies.
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let [_, _, _, root, mount_point, .., file_system, _, options] = fields[..] else {
            continue;
        };
        let mount_point = unescaped(mount_point);
        let is_hierarchy = match hierarchy {
            Hierarchy::V1(name) => file_system == b"cgroup" && list_contains(options, name),
            Hierarchy::V2 => file_system == b"cgroup2",
        };
        if is_hierarchy
            && !later_mount_points.contains(&mount_point)
            && let Some(directory) = directory_in_mount(&mount_point, &unescaped(root), path)
        {
            return Some(directory);
        }
        later_mount_points.push(mount_point);
    }
    None
}

/// Returns the directory of the cgroup `path`, in a mount that shows the cgroup `root` and all that
/// is beneath it at `mount_point`. Returns `None` if that mount does not show `path`.
fn directory_in_mount(mount_point: &Path, root: &Path, path: &Path) -> Option<PathBuf> {
    // The kernel shows a cgroup outside this process's cgroup namespace with `..` in its path.
    // Following that would lead out of the mount.
    let rest = path.strip_prefix(root).ok()?;
    if !rest.components().all(|part| matches!(part, Component::Normal(_))) {
        return None;
    }
    Some(mount_point.components().chain(rest.components()).collect())
}

/// Decodes a path from `mountinfo`, which writes a space or a backslash in octal, as in `\040`.
fn unescaped(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let Some((digits, rest)) = piece.split_at_checked(3) else { continue };
        bytes.push(digits.iter().fold(0, |byte, digit| (byte << 3) | (digit & 7)));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}
