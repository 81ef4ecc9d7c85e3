//! One cgroup of ours, from its making to its removal.
//!
//! Its directory is locked for as long as its maker or a fork of that lives, so one that can be
//! locked was left by a process that was killed.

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

const PREFIX: &str = "steprun-";

/// Dropping it kills what is still in it, removes it with all that is beneath it, and sweeps up
/// beside it.
pub struct Cgroup {
    pub path: PathBuf,
    pub directory: File,
}

impl Cgroup {
    pub fn create(parent: &Path, label: &str) -> Result<Self> {
        // The owner of a delegated parent can remove each new cgroup before it is locked.
        for _ in 0..1000 {
            // A process id alone repeats across PID namespaces.
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            let path =
                parent.join(format!("{PREFIX}{}-{:x}{label}", getpid(), now.as_nanos() as u32));
            let made = make_locked(&path)
                .with_context(|| format!("cannot make a cgroup in {}", parent.display()))?;
            if let Some(directory) = made {
                return Ok(Self { path, directory });
            }
        }
        bail!("cannot make a cgroup in {}: another process keeps removing it", parent.display())
    }

    /// Takes over one that no process has locked.
    pub fn adopt(path: PathBuf) -> Option<Self> {
        Some(Self { directory: lock(&path)?, path })
    }

    pub fn is_empty(&self) -> bool {
        members(&self.path).is_empty()
    }

    /// Kills every process in it and beneath it but the caller, and waits until none is left that
    /// the caller may kill.
    fn kill(&self) {
        let ourselves = getpid();
        let mut pause = Duration::from_micros(100);
        loop {
            let members = members(&self.path);
            if !members.is_empty() && !members.contains(&ourselves) {
                // No fork outruns this, but it needs v2, Linux 5.14 and a cgroup that is not threaded.
                let _ = files::write(&self.path, "cgroup.kill", "1");
            }
            // A thread in another PID namespace is listed as 0.
            let others = members.into_iter().filter(|&id| id != ourselves && id.as_raw() > 0);
            if others.filter(|&id| kill(id, Signal::SIGKILL) != Err(Errno::EPERM)).count() == 0 {
                return;
            }
            sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(100));
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A dead process leaves its cgroup a moment after it leaves the list of members.
        for attempt in 0..14 {
            match remove_tree(&self.path) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy => self.kill(),
                // It is gone, because a fork of ours came first, or it is not ours to remove.
                Err(_) => return,
                Ok(()) => return sweep(&self.path.with_file_name("")),
            }
            sleep(Duration::from_micros(50 << attempt));
        }
    }
}

/// `None` if the name is taken, or another launcher's sweep came before the lock.
fn make_locked(path: &Path) -> io::Result<Option<File>> {
    // Closed to other users until it is locked, so that they cannot lock it first.
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
        made => made?,
    }
    let locked = File::open(path).and_then(|directory| {
        directory.try_lock()?;
        fs::set_permissions(path, Permissions::from_mode(0o755))?;
        Ok(directory)
    });
    locked.map(Some).or_else(|error| {
        let _ = fs::remove_dir(path);
        let swept = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::WouldBlock);
        if swept { Ok(None) } else { Err(error) }
    })
}

/// Whether `path` is named as a step's cgroup is. The helper's systemd unit has the prefix alone.
pub fn has_step_name(path: &Path) -> bool {
    let name = files::name(path);
    let process = name.strip_prefix(PREFIX).and_then(|rest| rest.split_once('-'));
    process.is_some_and(|(id, _)| id.parse::<u32>().is_ok())
}

/// Whether `path` is a step's cgroup with a trusted owner, or is beneath one.
pub fn is_in_ours(path: &Path) -> bool {
    path.ancestors().any(|cgroup| has_step_name(cgroup) && files::has_trusted_owner(cgroup))
}

/// Removes the empty cgroups that killed launchers left in `parent`. Ends no process.
fn sweep(parent: &Path) {
    for child in files::children(parent) {
        if let Some(_locked) = lock(&child).filter(|_| members(&child).is_empty()) {
            let _ = remove_tree(&child);
        }
    }
}

/// Locks a step's cgroup whose maker has died. Root takes only cgroups that root made.
fn lock(cgroup: &Path) -> Option<File> {
    if !has_step_name(cgroup) {
        return None;
    }
    let directory = File::open(cgroup).ok()?;
    if geteuid().is_root() && directory.metadata().ok()?.uid() != 0 {
        return None;
    }
    directory.try_lock().ok()?;
    Some(directory)
}

/// The threads in `cgroup` and beneath it.
pub fn members(cgroup: &Path) -> Vec<Pid> {
    let list = files::read(cgroup, "cgroup.threads")
        .or_else(|_| files::read(cgroup, "tasks"))
        .unwrap_or_default();
    let own = list.lines().filter_map(|id| id.parse().ok()).map(Pid::from_raw);
    own.chain(files::children(cgroup).iter().flat_map(|child| members(child))).collect()
}

pub fn remove_tree(cgroup: &Path) -> io::Result<()> {
    match fs::remove_dir(cgroup) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            for child in files::children(cgroup) {
                let _ = remove_tree(&child);
            }
            fs::remove_dir(cgroup)
        }
        result => result,
    }
}
