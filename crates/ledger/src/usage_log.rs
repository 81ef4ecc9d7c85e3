//! Writes and reads the logs that have one line of JSON for each step that has ended.
//!
//! A command line may contain a secret, so each user has two logs for a job. The private log has
//! whole records, and the public log has the same records without commands and directories.
//!
//! Logs are only appended to and renamed. A crash can lose the last lines, and harms no other line.
//! A running step also keeps an interim record in a file of its own, in case the step is killed or
//! the machine goes down before the step can append to the logs.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::rc::Rc;

use anyhow::Context;
use nix::fcntl::renameat;

use crate::directory::{Directory, may_grow_to};
use crate::history::{self, History, INTERIM_SUFFIX, Readers};
use crate::name::Scope;
use crate::state::State;
use crate::usage::Usage;

/// A log of this size is renamed to `.older`, which drops the previous `.older` file.
const ROTATE_AT_BYTES: u64 = 32 << 20;

/// The most that is read of the file in which a step keeps its usage so far. No real record comes
/// near this size.
const MAX_INTERIM_BYTES: u64 = 1 << 20;

/// What the usage logs say about one job.
#[derive(Default)]
pub struct UsageLog {
    /// The steps that have ended, in the order in which they started.
    pub steps: Vec<Usage>,
    /// How many lines were left out because they are garbled or have an unknown format version.
    pub unreadable: usize,
    /// Whether the oldest records have been dropped to keep a usage log small.
    pub is_trimmed: bool,
}

/// The names of the files that make up one user's private or public log for one job.
struct LogNames {
    newer: String,
    older: String,
    /// The name of an empty file that is made when a usage log's oldest records are first dropped.
    loss_mark: String,
}

impl LogNames {
    fn of(job: &str, readers: Readers) -> Self {
        let newer = match readers {
            Readers::Owner => format!("{job},usage"),
            Readers::Everyone => format!("{job},public-usage"),
        };
        Self { older: format!("{newer}.older"), loss_mark: format!("{newer}.lost"), newer }
    }
}

/// Adds a step's record to the calling user's logs for `job`.
pub fn append(state: &State, job: &str, usage: &Usage) -> anyhow::Result<()> {
    let history =
        History::for_usage(state, job).with_context(|| state.path.display().to_string())?;
    append_to_logs(state, &history, job, usage)
        .with_context(|| history.folder.path.display().to_string())
}

fn append_to_logs(state: &State, history: &History, job: &str, usage: &Usage) -> io::Result<()> {
    append_line(history, job, Readers::Owner, usage)?;
    if state.is_shared() {
        let mut public = usage.clone();
        public.remove_private_fields();
        append_line(history, job, Readers::Everyone, &public)?;
    }
    Ok(())
}

fn append_line(history: &History, job: &str, readers: Readers, usage: &Usage) -> io::Result<()> {
    // The newline comes first, so that this record starts a new line of the usage log even if a
    // full disk has cut the previous line short.
    let mut line = vec![b'\n'];
    serde_json::to_writer(&mut line, usage)?;

    let names = LogNames::of(job, readers);
    let mut log = history.append_to(&names.newer, readers)?;
    let metadata = log.metadata()?;
    if !is_of_folders_owner(&metadata, &history.folder) {
        return Err(io::Error::other(format!("{} belongs to another user", names.newer)));
    }
    if readers == Readers::Owner && metadata.mode() & 0o077 != 0 {
        history.close_earlier_logs()?;
    }
    // The lock keeps two steps from both rotating the same log. No step waits for the lock.
    if metadata.len() >= ROTATE_AT_BYTES && log.try_lock().is_ok() {
        rotate(history, &names, readers, metadata.ino())?;
        log = history.append_to(&names.newer, readers)?;
    }
    may_grow_to(metadata.len() + 2 * line.len() as u64)?;
    log.write_all(&line)
}

/// Whether a file in a folder of usage logs belongs to the folder's owner. Another user's file must
/// neither receive the owner's commands nor pass for the owner's records, whose commands
/// `stepctl rerun` runs.
fn is_of_folders_owner(file: &Metadata, folder: &Directory) -> bool {
    file.uid() == folder.metadata.uid()
}

/// Renames the full log, whose inode is `inode`, unless another step has just renamed it.
fn rotate(history: &History, names: &LogNames, readers: Readers, inode: u64) -> io::Result<()> {
    if history.append_to(&names.newer, readers)?.metadata()?.ino() != inode {
        return Ok(());
    }
    if history.folder.read_entry(&names.older)?.is_some() {
        history.append_to(&names.loss_mark, readers)?;
    }
    let folder = history.folder.handle();
    Ok(renameat(folder, names.newer.as_str(), folder, names.older.as_str())?)
}

/// A file with what a running step has used so far. The file is locked while the step lives, and
/// is removed when this value is dropped, so readers count the file only if the step was killed.
pub struct InterimRecord {
    state: Rc<State>,
    job: String,
    name: String,
    /// The file with the step's usage so far, and its folder. `None` until the usage is first
    /// written.
    created: Option<(Directory, File)>,
}

impl InterimRecord {
    /// Chooses the name of the file for the step's usage so far. No file is made until the first
    /// update, so a short step pays nothing.
    pub(crate) fn new(state: &Rc<State>, job: &str, step: &str, started: u64) -> Self {
        let name = format!("{job},{step}-{started}{INTERIM_SUFFIX}");
        Self { state: state.clone(), job: job.into(), name, created: None }
    }

    /// Overwrites the file that has the running step's usage so far. Readers take only the file's
    /// first line, so the tail of an earlier, longer record does no harm.
    pub fn update(&mut self, usage: &Usage) -> io::Result<()> {
        let line = serde_json::to_string(usage)? + "\n";
        may_grow_to(line.len() as u64)?;
        let (_, file) = match &mut self.created {
            Some(created) => created,
            None => {
                let history = History::for_usage(&self.state, &self.job)?;
                let file = history.create(&self.name)?;
                file.lock()?;
                self.created.insert((history.folder, file))
            }
        };
        file.write_all_at(line.as_bytes(), 0)
    }
}

impl Drop for InterimRecord {
    fn drop(&mut self) {
        if let Some((folder, _)) = &self.created {
            folder.remove(&self.name);
        }
    }
}

/// Reads the usage logs' records of a job's steps, with only the fields that the uid `user` may
/// see.
pub fn read(state: &State, scope: &Scope, user: u32) -> io::Result<UsageLog> {
    let mut log = UsageLog::default();
    history::visit_folders(state, &scope.job, |folder| {
        if scope.counts_owner(folder.metadata.uid(), user) {
            read_folder(folder, &scope.job, user, &mut log)?;
        }
        Ok(())
    })?;
    log.steps.sort_by_cached_key(|usage| (usage.started, crate::id_order(&usage.step)));
    Ok(log)
}

/// Adds the records of steps' usage in one user's folder to `log`.
fn read_folder(folder: &Directory, job: &str, user: u32, log: &mut UsageLog) -> io::Result<()> {
    let first = log.steps.len();
    // The files in which running steps keep their usage so far are read before the usage log, so
    // that a step that ends meanwhile, and removes its file, is found in the log.
    let mut killed = read_interim_records(folder, job)?;
    if !read_log(folder, &LogNames::of(job, Readers::Owner), log)? {
        read_log(folder, &LogNames::of(job, Readers::Everyone), log)?;
    }
    if !killed.is_empty() {
        // A step may have been killed just after it had appended its final record to the usage log.
        for step in &log.steps[first..] {
            killed.remove(&(step.step.clone(), step.started));
        }
        log.steps.extend(killed.into_values());
    }

    let owner = folder.metadata.uid();
    for step in &mut log.steps[first..] {
        // The uid in a usage log's record is believed only if root wrote the record.
        if owner != 0 {
            step.uid = owner;
        }
        if user != 0 && user != step.uid {
            step.remove_private_fields();
        }
    }
    Ok(())
}

/// Adds the records of the named log to `log`. Returns false if the log is missing or is closed
/// to the calling user.
fn read_log(folder: &Directory, names: &LogNames, log: &mut UsageLog) -> io::Result<bool> {
    let files = [folder.read_entry(&names.older)?, folder.read_entry(&names.newer)?];
    if files.iter().all(Option::is_none) {
        return Ok(false);
    }
    log.is_trimmed |= folder.read_entry(&names.loss_mark)?.is_some();
    for (file, metadata) in files.into_iter().flatten() {
        if !is_of_folders_owner(&metadata, folder) {
            continue;
        }
        for line in BufReader::new(file.take(2 * ROTATE_AT_BYTES)).split(b'\n') {
            // After a crash, some file systems show zeros in place of the last lines appended.
            for text in line?.split(|&byte| byte == 0) {
                if text.trim_ascii().is_empty() {
                    continue;
                }
                match Usage::parse(text) {
                    Some(usage) => log.steps.push(usage),
                    None => log.unreadable += 1,
                }
            }
        }
    }
    Ok(true)
}

/// Returns what killed steps had used until they were killed, from the files that they left behind,
/// by each step's id and start time.
fn read_interim_records(
    folder: &Directory,
    job: &str,
) -> io::Result<HashMap<(String, u64), Usage>> {
    let prefix = format!("{job},");
    let mut steps = HashMap::new();
    for name in folder.names()? {
        if !name.starts_with(&prefix) || !name.ends_with(INTERIM_SUFFIX) {
            continue;
        }
        let Some((file, metadata)) = folder.read_entry(&name)? else { continue };
        let is_running = file.try_lock_shared().is_err();
        if is_running || !is_of_folders_owner(&metadata, folder) {
            continue;
        }
        let mut line = Vec::new();
        BufReader::new(file.take(MAX_INTERIM_BYTES)).read_until(b'\n', &mut line)?;
        if let Some(usage) = Usage::parse(&line) {
            steps.insert((usage.step.clone(), usage.started), usage);
        }
    }
    Ok(steps)
}
