//! One cgroup that steprun has made, from its making to its removal.
//!
//! The process that made the cgroup holds an `flock` on its directory, and that process's forks
//! share that lock. A step's cgroup that can be locked was therefore left behind by a process that
//! was killed.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid, getpid};

use crate::files;

/// A step's cgroup is named `steprun-PID-TIME`, after the process that made it.
const PREFIX: &str = "steprun-";
/// How many times making a cgroup is tried. The owner of a delegated parent can remove each new
/// cgroup before it is locked, and must not be able to keep root's helper process busy for ever.
const CREATE_ATTEMPTS: usize = 1000;
/// How many times removing a cgroup is tried. The pauses in between double, and add up to 0.8
/// seconds.
const REMOVE_ATTEMPTS: u32 = 14;

/// A cgroup that this process owns. Dropping this value kills the processes in the cgroup, and
/// removes the cgroup with all the cgroups beneath it.
pub struct Cgroup {
    pub path: PathBuf,
    /// The cgroup's directory, open and locked.
    pub directory: File,
}

impl Cgroup {
    /// Makes a cgroup in `parent`, with a new name that ends in `suffix`.
    pub fn create(parent: &Path, suffix: &str) -> Result<Self> {
        for _ in 0..CREATE_ATTEMPTS {
            // The cgroup's name has the time as well as the process id, because process ids repeat
            // across PID namespaces.
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            let name = format!("{PREFIX}{}-{:x}{suffix}", getpid(), now.as_nanos() as u32);
            let path = parent.join(name);
            let made = make_locked(&path)
                .with_context(|| format!("cannot make a cgroup in {}", parent.display()))?;
            if let Some(directory) = made {
                return Ok(Self { path, directory });
            }
        }
        bail!("cannot make a cgroup in {}: another process keeps removing it", parent.display())
    }

    /// Takes over the cgroup at `path`, if it is a step's cgroup whose maker has died.
    pub fn adopt(path: PathBuf) -> Option<Self> {
        let directory = lock_if_orphaned(&path)?;
        Some(Self { path, directory })
    }

    /// Whether there is no process in this cgroup or in any cgroup beneath it.
    pub fn is_empty(&self) -> bool {
        members(&self.path).is_empty()
    }

    /// Kills the processes in this cgroup and beneath it, except the calling process. Returns when
    /// the only processes left are ones that the calling process cannot kill.
    fn kill_members(&self) {
        let this_process = getpid();
        let mut pause = Duration::from_micros(100);
        loop {
            // No fork can outrun `cgroup.kill`, but it would not spare this process. It also needs
            // v2, Linux 5.14 and a cgroup that is not threaded, so a failure to write that file is
            // normal.
            let members = members(&self.path);
            if !members.is_empty() && !members.contains(&this_process) {
                let _ = files::write(&self.path, "cgroup.kill", "1");
            }

            // Kill each process by its id, whether or not `cgroup.kill` has worked. The loop goes
            // round again for any child that was forked meanwhile.
            let mut may_have_more = false;
            for member in members {
                // A thread in another PID namespace is listed as 0, which `kill` would take to
                // mean this process's own group.
                if member == this_process || member.as_raw() <= 0 {
                    continue;
                }
                if kill(member, Signal::SIGKILL) != Err(Errno::EPERM) {
                    may_have_more = true;
                }
            }
            if !may_have_more {
                return;
            }
            sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(100));
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A cgroup stays busy for a moment after its last process has left the list of members.
        for attempt in 0..REMOVE_ATTEMPTS {
            match remove_tree(&self.path) {
                Ok(()) => {
                    if let Some(parent) = self.path.parent() {
                        remove_empty_orphans(parent);
                    }
                    return;
                }
                Err(error) if error.kind() == ErrorKind::ResourceBusy => self.kill_members(),
                // A fork of this process has already removed the cgroup, or this process has no
                // right to remove it.
                Err(_) => return,
            }
            sleep(Duration::from_micros(50 << attempt));
        }
    }
}

/// Makes the cgroup `path`, and returns its directory open and locked. Returns `None` if the name
/// is taken, or if another steprun process mistook the new cgroup, not yet locked, for one that a
/// killed step had left behind.
fn make_locked(path: &Path) -> io::Result<Option<File>> {
    // The cgroup is closed to other users at first, so that none of them can `flock` its directory
    // before this process does.
    match DirBuilder::new().mode(0o700).create(path) {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
        Err(error) => return Err(error),
    }
    match lock_and_open_to_others(path) {
        Ok(directory) => Ok(Some(directory)),
        Err(error) => {
            let _ = fs::remove_dir(path);
            match error.kind() {
                ErrorKind::NotFound | ErrorKind::WouldBlock => Ok(None),
                _ => Err(error),
            }
        }
    }
}

/// Locks a new cgroup, and then lets every user read it, as the step's user must read its counters.
fn lock_and_open_to_others(path: &Path) -> io::Result<File> {
    let directory = File::open(path)?;
    directory.try_lock()?;
    fs::set_permissions(path, Permissions::from_mode(0o755))?;
    Ok(directory)
}

/// Whether `path` is named as a step's cgroup is. The prefix alone would not tell, since the
/// helper's own systemd unit is `steprun-helper.service`.
pub fn has_step_name(path: &Path) -> bool {
    let name = files::name(path);
    let Some(rest) = name.strip_prefix(PREFIX) else { return false };
    rest.split_once('-').is_some_and(|(pid, _)| pid.parse::<u32>().is_ok())
}

/// Whether `path` is a step's cgroup with a trusted owner, or is beneath such a cgroup.
pub fn is_in_a_step(path: &Path) -> bool {
    path.ancestors().any(|cgroup| has_step_name(cgroup) && files::has_trusted_owner(cgroup))
}

/// Removes the empty cgroups that killed steprun processes have left in `parent`. Kills no process.
fn remove_empty_orphans(parent: &Path) {
    for child in files::children(parent) {
        if let Some(_lock) = lock_if_orphaned(&child)
            && members(&child).is_empty()
        {
            let _ = remove_tree(&child);
        }
    }
}

/// Locks `cgroup` and returns its directory, if it is a step's cgroup whose maker has died.
fn lock_if_orphaned(cgroup: &Path) -> Option<File> {
    if !has_step_name(cgroup) {
        return None;
    }
    // A user can give any cgroup in a delegated tree a step's name, so a root process takes over
    // only cgroups that root made. The owner is read from the open directory, which the user cannot
    // swap.
    let directory = File::open(cgroup).ok()?;
    if geteuid().is_root() && directory.metadata().ok()?.uid() != 0 {
        return None;
    }
    directory.try_lock().ok()?;
    Some(directory)
}

/// Returns the ids of the threads in `cgroup` and in all the cgroups beneath it.
///
/// Threads are listed, and not processes, because a threaded v2 cgroup has no list of processes.
pub fn members(cgroup: &Path) -> Vec<Pid> {
    // The list is `cgroup.threads` on v2 and `tasks` on v1. A cgroup that is gone has neither.
    let list = files::read(cgroup, "cgroup.threads")
        .or_else(|_| files::read(cgroup, "tasks"))
        .unwrap_or_default();
    let mut threads: Vec<Pid> =
        list.lines().filter_map(|id| id.parse().ok()).map(Pid::from_raw).collect();
    for child in files::children(cgroup) {
        threads.extend(members(&child));
    }
    threads
}

/// Removes `cgroup` and the cgroups beneath it. Fails with `EBUSY` if any of them has a process.
pub fn remove_tree(cgroup: &Path) -> io::Result<()> {
    match fs::remove_dir(cgroup) {
        // The kernel gives the same error for a cgroup with children as for one with processes.
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            for child in files::children(cgroup) {
                let _ = remove_tree(&child);
            }
            fs::remove_dir(cgroup)
        }
        result => result,
    }
}
