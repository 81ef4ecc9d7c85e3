//! The folders in which a user's steps leave the files that outlive a step: usage logs and counters.
//!
//! Each user has two such folders, and only that user can write them.
//!
//! - The folder in `/var/tmp` survives a reboot. It has the usage of steps that ran outside any job.
//! - The folder in the state directory has the counters, and the usage of steps that ran in a
//!   resource manager's job. A job often has a private `/var/tmp`, which its epilog cannot see.

use std::collections::{BTreeMap, HashSet};
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use nix::fcntl::{AtFlags, OFlag};
use nix::sys::stat::fstatat;
use nix::unistd::geteuid;

use crate::directory::Directory;
use crate::name::{Name, WHOLE_NODE, is_id};
use crate::state::State;
use crate::{seconds_since_1970, stable_hash};

/// The one directory that every user can write and that a reboot leaves alone.
pub const DISK_DIRECTORY: &str = "/var/tmp";

/// What comes before the uid in the name of a user's folder in the state directory.
const STATE_FOLDER_PREFIX: &str = "user-";

/// How many names a user tries for their folder of usage logs, since another user may have taken
/// the first name.
const MAX_FOLDER_NAMES: usize = 64;

/// A job's usage logs and counters of step ids are removed once the job has had no step for this
/// long.
const KEPT_SECONDS: i64 = 7 * 24 * 3600;

/// A job's usage logs and counters of step ids are removed, whatever their age, once this many of
/// the user's jobs are more recent.
const KEPT_JOBS: usize = 1000;

/// The ending of the name of a file that has a running step's usage so far.
pub const INTERIM_SUFFIX: &str = ".interim";

/// A step that is killed leaves behind a file with what it had used until then. This many of those
/// files are kept in a user's folder in `/var/tmp`.
const KEPT_INTERIM_RECORDS: usize = 1000;

/// The name of an empty file whose modification time says when old usage logs and counters of step
/// ids were last removed.
const PRUNED_STAMP: &str = "pruned";
const PRUNE_EVERY_SECONDS: i64 = 600;

/// Who may read a file in a user's folder of usage logs, apart from root.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readers {
    Owner,
    Everyone,
}

/// Where a user's folder of usage logs and counters is: in `/var/tmp` or in the state directory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Storage {
    Disk,
    StateDirectory,
}

/// One of the calling user's two folders for usage logs and counters, opened for writing.
pub struct History<'a> {
    pub folder: Directory,
    storage: Storage,
    state: &'a State,
}

impl<'a> History<'a> {
    /// Opens the folder that takes the usage of `job`'s steps, and makes it if it is missing.
    pub fn for_usage(state: &'a State, job: &str) -> io::Result<Self> {
        // The usage of steps outside any job goes in /var/tmp. If that cannot be written, as in a
        // container with a read-only root, the usage goes in the state directory.
        if job == WHOLE_NODE
            && let Ok(history) = Self::on_disk(state)
        {
            return Ok(history);
        }
        Self::in_state_directory(state)
    }

    /// Opens the calling user's folder of usage logs and counters in the state directory, and makes
    /// it if it is missing.
    pub fn in_state_directory(state: &'a State) -> io::Result<Self> {
        let folder = open_own_folder(state.home()?, STATE_FOLDER_PREFIX, 0o755)?;
        Ok(Self { folder, storage: Storage::StateDirectory, state })
    }

    /// Opens the calling user's folder of usage logs in `/var/tmp`, and makes it if it is missing.
    fn on_disk(state: &'a State) -> io::Result<Self> {
        let mode = if state.is_shared() { 0o755 } else { 0o700 };
        let parent = Directory::open(DISK_DIRECTORY.into())?;
        let folder = open_own_folder(&parent, &disk_folder_prefix(state), mode)?;
        Ok(Self { folder, storage: Storage::Disk, state })
    }

    /// Removes the named file from the calling user's folder in the state directory. This takes
    /// one system call in the usual case, where there is no such file.
    pub fn forget(state_directory: &Directory, name: &str) {
        let path = format!("{STATE_FOLDER_PREFIX}{}/{name}", geteuid());
        if fstatat(state_directory.handle(), path.as_str(), AtFlags::AT_SYMLINK_NOFOLLOW).is_ok()
            && let Ok(folder) = open_own_folder(state_directory, STATE_FOLDER_PREFIX, 0o755)
        {
            folder.remove(name);
        }
    }

    /// Opens the named file for appending, and makes it if it is missing.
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

    /// Makes a new file that only the calling user can read.
    pub fn create(&self, name: &str) -> io::Result<File> {
        self.prune_if_due();
        self.folder.open_entry(name, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)
    }

    /// Takes other users' read permission from the usage logs that earlier releases left in the
    /// state directory. Those logs have commands in them, and were readable by everyone.
    pub fn close_earlier_logs(&self) -> io::Result<()> {
        let folder = self.state.home()?.subdirectory(&folder_name(STATE_FOLDER_PREFIX, 0))?;
        if !folder.is_ours() {
            return Ok(());
        }
        for name in folder.names()? {
            let has_commands = name.ends_with(",usage") || name.ends_with(",usage.older");
            if has_commands
                && let Some((log, metadata)) = folder.read_entry(&name)?
                && metadata.mode() & 0o077 != 0
            {
                log.set_permissions(Permissions::from_mode(0o600))?;
            }
        }
        Ok(())
    }

    /// Returns the modification time of the named file, in seconds since 1970.
    fn modified(&self, name: &str) -> Option<i64> {
        let status = fstatat(self.folder.handle(), name, AtFlags::AT_SYMLINK_NOFOLLOW).ok()?;
        Some(status.st_mtime)
    }

    /// Removes old files from the user's folder of usage logs and counters, unless that was done in
    /// the last ten minutes. A failure is ignored, because the step that is writing its own file
    /// must not suffer from it.
    fn prune_if_due(&self) {
        let now = seconds_since_1970() as i64;
        if let Some(pruned) = self.modified(PRUNED_STAMP)
            && (0..PRUNE_EVERY_SECONDS).contains(&now.saturating_sub(pruned))
        {
            return;
        }
        self.folder.remove(PRUNED_STAMP);
        let _ = self.folder.open_entry(PRUNED_STAMP, OFlag::O_WRONLY | OFlag::O_CREAT);
        let _ = match self.storage {
            Storage::Disk => self.remove_oldest_interim_records(),
            Storage::StateDirectory => self.remove_files_of_old_jobs(now),
        };
        let _ = self.close_earlier_logs();
    }

    fn remove_oldest_interim_records(&self) -> io::Result<()> {
        let mut names = self.folder.names()?;
        names.retain(|name| name.ends_with(INTERIM_SUFFIX));
        names.sort_by_cached_key(|name| self.modified(name));
        for name in names.iter().rev().skip(KEPT_INTERIM_RECORDS) {
            self.folder.remove(name);
        }
        Ok(())
    }

    fn remove_files_of_old_jobs(&self, now: i64) -> io::Result<()> {
        let mut live_jobs = HashSet::new();
        let mut live_steps = HashSet::new();
        for record in self.state.home()?.names()?.iter().filter_map(|name| Name::parse(name)) {
            live_steps.insert(format!("{},{}", record.job, record.step));
            live_jobs.insert(record.job);
        }

        let mut ended_jobs: BTreeMap<String, JobFiles> = BTreeMap::new();
        for name in self.folder.names()? {
            let Some((job, _)) = name.split_once(',') else { continue };
            let modified = self.modified(&name).unwrap_or(now);
            // A step that is killed leaves behind the file that numbers the steps nested inside it.
            if let Some(step) = name.strip_suffix(".count")
                && !step.ends_with(",steps")
                && !live_steps.contains(step)
                && now.saturating_sub(modified) > PRUNE_EVERY_SECONDS
            {
                self.folder.remove(&name);
            }
            if !live_jobs.contains(job) {
                let files = ended_jobs.entry(job.into()).or_default();
                files.last_modified = files.last_modified.max(modified);
                files.names.push(name);
            }
        }

        let mut newest_first: Vec<JobFiles> = ended_jobs.into_values().collect();
        newest_first.sort_by_key(|files| std::cmp::Reverse(files.last_modified));
        for (rank, files) in newest_first.iter().enumerate() {
            if rank >= KEPT_JOBS || now.saturating_sub(files.last_modified) > KEPT_SECONDS {
                for name in &files.names {
                    self.folder.remove(name);
                }
            }
        }
        Ok(())
    }
}

/// The files that one job has in a user's folder of usage logs and counters of step ids.
#[derive(Default)]
struct JobFiles {
    /// The latest modification time among the job's files, in seconds since 1970.
    last_modified: i64,
    names: Vec<String>,
}

/// Calls `visit` with each folder, of any user, that may have usage of `job`'s steps. Only one
/// folder is open at a time, because any user can make any number of folders.
pub fn visit_folders(
    state: &State,
    job: &str,
    mut visit: impl FnMut(&Directory) -> io::Result<()>,
) -> io::Result<()> {
    for directory in state.directories()? {
        for folder in folders_in(&directory, STATE_FOLDER_PREFIX) {
            visit(&folder)?;
        }
    }
    if job == WHOLE_NODE
        && let Ok(disk) = Directory::open(DISK_DIRECTORY.into())
    {
        let state_owner = state.home().map_or(geteuid().as_raw(), |home| home.metadata.uid());
        for folder in folders_in(&disk, &disk_folder_prefix(state)) {
            // Anyone can make a folder of usage logs in /var/tmp. So for a ledger that users do not
            // share, only the folders of the ledger's owner count.
            if state.is_shared() || folder.metadata.uid() == state_owner {
                visit(&folder)?;
            }
        }
    }
    Ok(())
}

/// Opens, one by one, the folders in `parent` that are named `prefix` and then a uid.
fn folders_in<'a>(
    parent: &'a Directory,
    prefix: &str,
) -> impl Iterator<Item = Directory> + use<'a> {
    let mut names = parent.names().unwrap_or_default();
    names.retain(|name| name.strip_prefix(prefix).is_some_and(is_id));
    names.into_iter().filter_map(|name| parent.subdirectory(&name).ok())
}

/// Returns the name that a ledger's file or folder has in `/var/tmp`. A ledger in a configured
/// `state_dir` gets a hash of that path after `stem`, so that two ledgers share no file.
pub fn name_on_disk(state: &State, stem: &str) -> String {
    if state.key.is_empty() {
        return stem.into();
    }
    format!("{stem}-{:016x}", stable_hash(&state.key))
}

fn disk_folder_prefix(state: &State) -> String {
    name_on_disk(state, "steprun-history") + "-"
}

/// Returns `prefix` and this process's uid, followed by `.1`, `.2` and so on if `attempt` is above
/// 0.
fn folder_name(prefix: &str, attempt: usize) -> String {
    match attempt {
        0 => format!("{prefix}{}", geteuid()),
        _ => format!("{prefix}{}.{attempt}", geteuid()),
    }
}

/// Opens or makes the calling user's folder of usage logs and counters in `parent`, skipping names
/// that other users have taken.
fn open_own_folder(parent: &Directory, prefix: &str, mode: u32) -> io::Result<Directory> {
    for attempt in 0..MAX_FOLDER_NAMES {
        let name = folder_name(prefix, attempt);
        let mut opened = parent.subdirectory(&name);
        if opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            match parent.make_subdirectory(&name) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => opened = parent.subdirectory(&name),
            }
        }
        if let Ok(folder) = opened
            && folder.is_ours()
        {
            if folder.metadata.mode() & 0o777 != mode {
                folder.set_mode(mode)?;
            }
            return Ok(folder);
        }
    }
    let first = parent.path.join(folder_name(prefix, 0));
    Err(io::Error::other(format!("{} is not a folder that you own", first.display())))
}
