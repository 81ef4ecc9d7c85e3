//! What outlives a step: each user's folder of step counters and usage logs, and its pruning.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use nix::fcntl::{AtFlags, OFlag};
use nix::sys::stat::fstatat;
use nix::unistd::geteuid;

use crate::directory::Directory;
use crate::name::Name;
use crate::seconds_since_1970;

const PREFIX: &str = "user-";
const MODE: u32 = 0o755;

/// How many names to try, where other users have taken the first.
const MAX_NAMES: usize = 64;

/// A job's files go when it has had no step for a week, or when this many jobs are more recent.
const KEPT_SECONDS: i64 = 7 * 24 * 3600;
const KEPT_JOBS: usize = 1000;

const PRUNED_STAMP: &str = "pruned";
const PRUNE_EVERY_SECONDS: i64 = 600;

/// Who may read a file in the folder. Root always may.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readers {
    Owner,
    Everyone,
}

/// A folder that only its owner can write, so that the names in it can be trusted.
pub struct History<'a> {
    pub folder: Directory,
    state: &'a Directory,
}

impl<'a> History<'a> {
    pub fn own(state: &'a Directory) -> io::Result<Self> {
        for attempt in 0..MAX_NAMES {
            let suffix = if attempt == 0 { String::new() } else { format!(".{attempt}") };
            let name = format!("{PREFIX}{}{suffix}", geteuid());
            let folder = match state.subdirectory(&name) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    match state.make_subdirectory(&name) {
                        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                            return Err(error);
                        }
                        _ => state.subdirectory(&name),
                    }
                }
                opened => opened,
            };
            if let Some(folder) = folder.ok().filter(Directory::is_ours) {
                if folder.metadata.mode() & 0o777 != MODE {
                    folder.set_mode(MODE)?;
                }
                return Ok(Self { folder, state });
            }
        }
        Err(io::Error::other(format!("{PREFIX}{} in it is not a folder of ours", geteuid())))
    }

    /// Removes a file from our folder, if there is one. This costs one call where there is not.
    pub fn forget(state: &Directory, name: &str) {
        let path = format!("{PREFIX}{}/{name}", geteuid());
        if fstatat(state.handle(), path.as_str(), AtFlags::AT_SYMLINK_NOFOLLOW).is_ok()
            && let Ok(history) = History::own(state)
        {
            history.folder.remove(name);
        }
    }

    /// Every user's that we can open.
    pub fn all(state: &Directory) -> io::Result<Vec<Directory>> {
        let names = state.names()?.into_iter().filter(|name| name.starts_with(PREFIX));
        Ok(names.filter_map(|name| state.subdirectory(&name).ok()).collect())
    }

    pub fn append_to(&self, name: &str, readers: Readers) -> io::Result<File> {
        let append = OFlag::O_WRONLY | OFlag::O_APPEND;
        match self.folder.open_entry(name, append) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.prune_if_due();
                let file = self.folder.open_entry(name, append | OFlag::O_CREAT)?;
                if readers == Readers::Everyone {
                    file.set_permissions(Permissions::from_mode(0o644))?;
                }
                Ok(file)
            }
            opened => opened,
        }
    }

    /// A new file that only we can read.
    pub fn create(&self, name: &str) -> io::Result<File> {
        self.folder.open_entry(name, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)
    }

    /// Closes to other users every log that has commands in it.
    pub fn close_private_logs(&self) -> io::Result<()> {
        for name in self.folder.names()? {
            if is_private_log(&name)
                && let Some((log, metadata)) = self.folder.read_entry(&name)?
                && metadata.mode() & 0o077 != 0
            {
                log.set_permissions(Permissions::from_mode(0o600))?;
            }
        }
        Ok(())
    }

    fn modified(&self, name: &str) -> Option<i64> {
        let status = fstatat(self.folder.handle(), name, AtFlags::AT_SYMLINK_NOFOLLOW);
        status.ok().map(|status| status.st_mtime)
    }

    fn prune_if_due(&self) {
        let now = seconds_since_1970() as i64;
        let is_recent = |then| (0..PRUNE_EVERY_SECONDS).contains(&now.saturating_sub(then));
        if !self.modified(PRUNED_STAMP).is_some_and(is_recent) {
            self.folder.remove(PRUNED_STAMP);
            let _ = self.folder.open_entry(PRUNED_STAMP, OFlag::O_WRONLY | OFlag::O_CREAT);
            let _ = self.prune(now);
            let _ = self.close_private_logs();
        }
    }

    fn prune(&self, now: i64) -> io::Result<()> {
        let names = self.folder.names()?;
        let steps: Vec<_> =
            self.state.names()?.iter().filter_map(|name| Name::parse(name)).collect();
        let mut jobs: BTreeMap<&str, (i64, Vec<&str>)> = BTreeMap::new();
        for name in &names {
            let Some((job, rest)) = name.split_once(',') else { continue };
            let modified = self.modified(name).unwrap_or(now);
            // The counter of a step's nested steps, which a killed step leaves.
            let parent = rest.strip_suffix(".count").filter(|parent| *parent != "steps");
            if parent.is_some_and(|id| !steps.iter().any(|one| one.job == job && one.step == id))
                && now.saturating_sub(modified) > PRUNE_EVERY_SECONDS
            {
                self.folder.remove(name);
            }
            let (last_used, files) = jobs.entry(job).or_default();
            *last_used = modified.max(*last_used);
            files.push(name);
        }
        for step in &steps {
            jobs.remove(step.job.as_str());
        }
        let mut idle: Vec<_> = jobs.into_values().collect();
        idle.sort_unstable_by(|one, other| other.cmp(one));
        for (rank, (last_used, files)) in idle.into_iter().enumerate() {
            if rank >= KEPT_JOBS || now.saturating_sub(last_used) > KEPT_SECONDS {
                files.into_iter().for_each(|name| self.folder.remove(name));
            }
        }
        Ok(())
    }
}

/// Whether a file of this name has commands in it.
fn is_private_log(name: &str) -> bool {
    name.ends_with(",usage") || name.ends_with(",usage.older")
}
