//! Where this process's own cgroups are in the file system, and whether it may add to them.

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::files;
use crate::message::Refusal;

const USUAL_MOUNTS: &str = "/sys/fs/cgroup";
/// The kernel gives its first cgroup namespace a fixed number.
const FIRST_NAMESPACE: &str = "cgroup:[4026531835]";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hierarchy {
    /// Cgroup v1, which has one for each controller.
    Legacy(&'static str),
    /// Cgroup v2.
    Unified,
}

pub struct OwnCgroups {
    /// `/proc/self/cgroup`.
    memberships: Vec<u8>,
    in_first_namespace: OnceCell<bool>,
    /// `/proc/self/mountinfo`, which is long on a busy host, and seldom needed.
    mounts: OnceCell<Vec<u8>>,
}

impl OwnCgroups {
    pub fn read() -> Self {
        let memberships = files::read_bytes(Path::new("/proc/self/cgroup")).unwrap_or_default();
        Self { memberships, in_first_namespace: OnceCell::new(), mounts: OnceCell::new() }
    }

    #[cfg(fuzzing)]
    pub fn supposing(memberships: &[u8], mountinfo: &[u8]) -> Self {
        let (memberships, mounts) = (memberships.into(), mountinfo.to_vec().into());
        Self { memberships, in_first_namespace: OnceCell::new(), mounts }
    }

    /// Each hierarchy's controllers, and our path from its root.
    fn memberships(&self) -> impl Iterator<Item = (&[u8], &Path)> {
        self.memberships.split(|&byte| byte == b'\n').filter_map(|line| {
            let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
            Some((fields.next()?, Path::new(OsStr::from_bytes(fields.next()?))))
        })
    }

    fn membership(&self, hierarchy: Hierarchy) -> Option<(&[u8], &Path)> {
        self.memberships().find(|(controllers, _)| match hierarchy {
            Hierarchy::Legacy(controller) => lists(controllers, controller),
            Hierarchy::Unified => controllers.is_empty(),
        })
    }

    /// Our path from the hierarchy's root, if this host has the hierarchy.
    pub fn path(&self, hierarchy: Hierarchy) -> Option<&Path> {
        self.membership(hierarchy).map(|(_, path)| path)
    }

    /// The directory of our own cgroup, if we may make cgroups in it.
    pub fn writable_directory(&self, hierarchy: Hierarchy) -> Result<PathBuf, Refusal> {
        if let (Hierarchy::Legacy(controller), Some((controllers, _))) =
            (hierarchy, self.membership(hierarchy))
            && controllers != controller.as_bytes()
        {
            let cause = format!("the {controller} controller is mounted together with others");
            return Err(Refusal::new(cause).remedy("mount it alone, or use cgroup v2"));
        }
        if let Some(usual) = self.usual_directory(hierarchy) {
            match writable(&usual) {
                // In a namespace, the usual place can show a cgroup above ours.
                Ok(()) if self.in_first_namespace() => return Ok(usual),
                Ok(()) | Err(Errno::ENOENT) => {}
                Err(errno) => return Err(not_writable(&usual, errno)),
            }
        }
        let directory = self.mounted_directory(hierarchy)?;
        writable(&directory).map_err(|errno| not_writable(&directory, errno))?;
        Ok(directory)
    }

    /// The directory of our own cgroup.
    pub fn mounted_directory(&self, hierarchy: Hierarchy) -> Result<PathBuf, Refusal> {
        let mounts = self.mounts.get_or_init(|| {
            files::read_bytes(Path::new("/proc/self/mountinfo")).unwrap_or_default()
        });
        let directory = self.path(hierarchy).and_then(|path| find_mounted(mounts, hierarchy, path));
        directory.ok_or_else(|| {
            Refusal::new(match hierarchy {
                Hierarchy::Legacy(name) => format!("no mount shows our own {name} cgroup"),
                Hierarchy::Unified => "no cgroup v2 mount shows our own cgroup".into(),
            })
            .remedy("mount the cgroup file system in this namespace")
        })
    }

    fn usual_directory(&self, hierarchy: Hierarchy) -> Option<PathBuf> {
        let mount = match hierarchy {
            Hierarchy::Legacy(controller) => controller,
            Hierarchy::Unified if self.memberships().count() > 1 => "unified",
            Hierarchy::Unified => "",
        };
        beneath(&Path::new(USUAL_MOUNTS).join(mount), Path::new("/"), self.path(hierarchy)?)
    }

    fn in_first_namespace(&self) -> bool {
        *self.in_first_namespace.get_or_init(|| {
            fs::read_link("/proc/self/ns/cgroup")
                .is_ok_and(|link| link == Path::new(FIRST_NAMESPACE))
        })
    }
}

/// Whether we may make cgroups in `cgroup`, and move processes among them.
pub fn writable(cgroup: &Path) -> nix::Result<()> {
    access(&cgroup.join("cgroup.procs"), AccessFlags::W_OK)?;
    access(cgroup, AccessFlags::W_OK)
}

fn not_writable(cgroup: &Path, errno: Errno) -> Refusal {
    let cgroup = cgroup.display();
    if errno == Errno::EROFS {
        return Refusal::new(format!("{cgroup} is mounted read-only"))
            .remedy("give the container a writable cgroup mount");
    }
    Refusal::new(format!("this user may not make cgroups in {cgroup}"))
        .remedy("have the manager call steprun as root, or run it in a delegated cgroup")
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

fn find_mounted(mountinfo: &[u8], hierarchy: Hierarchy, path: &Path) -> Option<PathBuf> {
    let mut covering: Vec<PathBuf> = Vec::new();
    // Backwards, since a later mount hides an earlier one in the same place.
    mountinfo.rsplit(|&byte| byte == b'\n').find_map(|line| {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let &[_, _, _, root, mount_point, .., kind, _, options] = &fields[..] else { return None };
        let mount_point = unescaped(mount_point);
        let is_wanted = match hierarchy {
            Hierarchy::Legacy(controller) => kind == b"cgroup" && lists(options, controller),
            Hierarchy::Unified => kind == b"cgroup2",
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

#[cfg(test)]
mod tests {
    use super::*;

    fn found(mounts: &[(&str, &str, &str)], hierarchy: Hierarchy, path: &str) -> Option<String> {
        let line = |(root, at, rest)| format!("37 36 0:33 {root} {at} rw shared:9 - {rest}\n");
        let mountinfo: String = mounts.iter().copied().map(line).collect();
        let directory = find_mounted(mountinfo.as_bytes(), hierarchy, Path::new(path));
        directory.map(|directory| directory.display().to_string())
    }

    #[test]
    fn each_controller_is_found_in_its_own_mount() {
        let mounts = [
            ("/", r"/c\040g/cpuset", "cgroup cgroup rw,cpuset"),
            ("/", "/cg/cpu", "cgroup cgroup rw,cpu,cpuacct"),
            ("/", "/cg/two", "cgroup2 cgroup2 rw"),
        ];
        assert_eq!(found(&mounts, Hierarchy::Legacy("cpuset"), "/a").unwrap(), "/c g/cpuset/a");
        assert_eq!(found(&mounts, Hierarchy::Unified, "/").unwrap(), "/cg/two");
        assert_eq!(found(&mounts, Hierarchy::Legacy("devices"), "/"), None);
    }

    #[test]
    fn a_mount_of_a_subtree_shows_only_what_is_in_it() {
        let mounts = [("/docker/ab", "/cg", "cgroup2 cgroup2 rw")];
        assert_eq!(found(&mounts, Hierarchy::Unified, "/docker/ab/job").unwrap(), "/cg/job");
        assert_eq!(found(&mounts, Hierarchy::Unified, "/docker/abc"), None);
    }

    #[test]
    fn a_cgroup_above_ours_is_never_taken_for_it() {
        let hosts = ("/../..", "/cg", "cgroup2 cgroup2 rw");
        let namespaces = ("/", "/cg", "cgroup2 cgroup2 rw");
        assert_eq!(found(&[hosts], Hierarchy::Unified, "/"), None);
        assert_eq!(found(&[namespaces], Hierarchy::Unified, "/../other"), None);
        assert_eq!(found(&[namespaces, hosts], Hierarchy::Unified, "/"), None);
        assert_eq!(found(&[hosts, namespaces], Hierarchy::Unified, "/").unwrap(), "/cg");
    }
}
