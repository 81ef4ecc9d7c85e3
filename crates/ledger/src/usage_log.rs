//! The files that keep each step's usage.
//!
//! A command line may hold a secret, so each user has two logs for a job: a private one with whole
//! records, and a public one whose records have no command. A step that may be killed before it
//! can append to them also keeps an interim record, in a file of its own.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::rc::Rc;

use nix::fcntl::renameat;

use crate::directory::{Directory, may_grow_to};
use crate::history::{History, Readers};
use crate::name::Scope;
use crate::state::State;
use crate::usage::Usage;

/// A log this long becomes the older of two, and the one before it is lost.
const ROTATE_AT_BYTES: u64 = 16 << 20;

/// Far more than a record with the most GPUs that a node may have.
const MAX_INTERIM_BYTES: u64 = 1 << 20;
const INTERIM_SUFFIX: &str = ".interim";

/// A job's finished steps, in the order they started.
#[derive(Default)]
pub struct UsageLog {
    pub steps: Vec<Usage>,
    /// Lines that are garbled or of another version.
    pub unreadable: usize,
    /// Whether the oldest records have been dropped to keep the log small.
    pub is_trimmed: bool,
}

/// The names of the files of one log.
struct LogNames {
    newer: String,
    older: String,
    /// This file exists once records have been dropped.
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

pub fn append(state: &State, job: &str, usage: &Usage) -> io::Result<()> {
    let history = History::own(state.home()?)?;
    append_line(&open_log(&history, job, Readers::Owner)?, usage)?;
    let public = Usage { command: None, ..usage.clone() };
    append_line(&open_log(&history, job, Readers::Everyone)?, &public)
}

fn open_log(history: &History, job: &str, readers: Readers) -> io::Result<File> {
    let names = LogNames::of(job, readers);
    let log = history.append_to(&names.newer, readers)?;
    let metadata = log.metadata()?;
    if readers == Readers::Owner && metadata.mode() & 0o077 != 0 {
        // Earlier releases let everyone read this log, and the user's others.
        history.close_private_logs()?;
    }
    // The lock is never waited for. It keeps two steps from both rotating the same log.
    if metadata.len() < ROTATE_AT_BYTES || log.try_lock().is_err() {
        return Ok(log);
    }
    if history.append_to(&names.newer, readers)?.metadata()?.ino() == metadata.ino() {
        if history.folder.read_entry(&names.older)?.is_some() {
            history.append_to(&names.loss_mark, readers)?;
        }
        let folder = history.folder.handle();
        renameat(folder, names.newer.as_str(), folder, names.older.as_str())?;
    }
    history.append_to(&names.newer, readers)
}

fn append_line(mut log: &File, usage: &Usage) -> io::Result<()> {
    // The newline comes first, so that a line cut short by a full disk spoils no other.
    let line = format!("\n{}", serde_json::to_string(usage)?);
    may_grow_to(log.metadata()?.len() + 2 * line.len() as u64)?;
    log.write_all(line.as_bytes())
}

/// What a running step has used so far. The file is locked while the step lives and is removed
/// when this value is dropped, so readers find it only if the step was killed.
pub struct InterimRecord {
    folder: Rc<Directory>,
    name: String,
    file: File,
}

impl InterimRecord {
    pub(crate) fn create(state: &State, job: &str, step: &str, started: u64) -> io::Result<Self> {
        let history = History::own(state.home()?)?;
        let name = format!("{job},{step}-{started}{INTERIM_SUFFIX}");
        let file = history.create(&name)?;
        file.lock()?;
        Ok(Self { folder: Rc::new(history.folder), name, file })
    }

    /// Replaces the record. Readers take only the first line, so a longer one's tail does no harm.
    pub fn update(&self, usage: &Usage) -> io::Result<()> {
        let line = serde_json::to_string(usage)? + "\n";
        may_grow_to(line.len() as u64)?;
        self.file.write_all_at(line.as_bytes(), 0)
    }
}

impl Drop for InterimRecord {
    fn drop(&mut self) {
        self.folder.remove(&self.name);
    }
}

/// The records of a job, as `user` may see them.
pub fn read(state: &State, scope: &Scope, user: u32) -> io::Result<UsageLog> {
    let mut found = UsageLog::default();
    for folder in state.directories()?.flat_map(|it| History::all(&it).unwrap_or_default()) {
        let owner = folder.metadata.uid();
        if !scope.counts_owner(owner, user) {
            continue;
        }
        let mut steps = read_log(&folder, &scope.job, &mut found)?;
        for killed in read_interim_records(&folder, &scope.job)? {
            // The step may have been killed just after it had appended its final record.
            if !steps.iter().any(|step| step.step == killed.step && step.started == killed.started)
            {
                steps.push(killed);
            }
        }
        for mut step in steps {
            // Only root may speak for another user.
            if owner != 0 {
                step.uid = owner;
            }
            if user != 0 && user != step.uid {
                step.command = None;
            }
            found.steps.push(step);
        }
    }
    found.steps.sort_by_cached_key(|usage| (usage.started, crate::id_order(&usage.step)));
    Ok(found)
}

/// Reads the private log if we may, and else the public one. Notes in `found` what is missing.
fn read_log(folder: &Directory, job: &str, found: &mut UsageLog) -> io::Result<Vec<Usage>> {
    let mut steps = Vec::new();
    for readers in [Readers::Owner, Readers::Everyone] {
        let names = LogNames::of(job, readers);
        let logs = [folder.read_entry(&names.older)?, folder.read_entry(&names.newer)?];
        if logs.iter().all(Option::is_none) {
            continue;
        }
        found.is_trimmed |= folder.read_entry(&names.loss_mark)?.is_some();
        for (log, _) in logs.into_iter().flatten() {
            for line in BufReader::new(log.take(2 * ROTATE_AT_BYTES)).split(b'\n') {
                let line = line?;
                match Usage::parse(&line) {
                    Some(usage) => steps.push(usage),
                    None if line.is_empty() => {}
                    None => found.unreadable += 1,
                }
            }
        }
        break;
    }
    Ok(steps)
}

/// The interim records of steps that were killed.
fn read_interim_records(folder: &Directory, job: &str) -> io::Result<Vec<Usage>> {
    let prefix = format!("{job},");
    let mut steps = Vec::new();
    for name in folder.names()? {
        if !name.starts_with(&prefix) || !name.ends_with(INTERIM_SUFFIX) {
            continue;
        }
        let Some((file, _)) = folder.read_entry(&name)? else { continue };
        if file.try_lock_shared().is_err() {
            continue;
        }
        let mut line = Vec::new();
        BufReader::new(file.take(MAX_INTERIM_BYTES)).read_until(b'\n', &mut line)?;
        steps.extend(Usage::parse(&line));
    }
    Ok(steps)
}
