//! The folder in which a detached step keeps its output, its exit status and its command line.
//!
//! The folders are in `${XDG_STATE_HOME:-~/.local/state}/steprun/HOST`, which is on a disk, because
//! output can be large and must outlast a logout. Only the step's owner can read a folder.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{gethostname, getpid};
use serde::{Deserialize, Serialize};
use steprun_ledger::{Invocation, seconds_since_1970};
use steprun_plan::message::Refusal;

use crate::exit;

/// The file in a detached step's folder that takes the step's standard output and standard error.
const OUTPUT: &str = "output";

/// The file in a detached step's folder that takes the step's exit status. The file is locked while
/// the step's processes live.
const STATUS: &str = "status";

/// The file in a detached step's folder that has the step's name and command line. Earlier releases
/// of steprun wrote no such file.
const SUBMISSION: &str = "step.json";

/// The file in which `stepctl rerun` notes the [`Invocation`] with which it starts the step again.
const RERUN: &str = "rerun";

/// If a full disk keeps a detached step from writing its exit status, the status file is given a
/// length of this number plus the exit status. Setting a file's length needs no free space.
const STATUS_LENGTH_BASE: u64 = 1000;

/// What the user asked for when starting a detached step.
#[derive(Clone, Serialize, Deserialize)]
pub struct Submission {
    pub version: u32,
    pub name: String,
    /// When `steprun --async` was run, in seconds since 1970.
    pub submitted: u64,
    pub invocation: Option<Invocation>,
}

/// How a detached step has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Exited(u8),
    /// The step left no exit status: the machine went down, or all the step's processes were killed.
    Lost,
}

impl Ending {
    /// Returns the step's exit status. A lost step counts as killed by `SIGKILL`.
    pub fn status(self) -> u8 {
        match self {
            Self::Exited(status) => status,
            Self::Lost => exit::for_signal(libc::SIGKILL),
        }
    }
}

/// The folder of one detached step or sweep.
#[derive(Clone)]
pub struct Folder(PathBuf);

/// Returns the directory that has the folders of the calling user's detached steps. The path has
/// the host's name in it, because a home directory is often shared between hosts.
pub fn parent_directory() -> Result<PathBuf> {
    let state = match std::env::var_os("XDG_STATE_HOME").map(PathBuf::from) {
        Some(path) if path.is_absolute() => path,
        _ => {
            let refusal = Refusal::cannot_start("there is no home for the step's output");
            let home = std::env::home_dir().ok_or(refusal.remedy("set XDG_STATE_HOME"))?;
            home.join(".local/state")
        }
    };
    Ok(state.join("steprun").join(gethostname()?))
}

/// Returns what comes before the step's id in the names of the folders in which `job`'s detached
/// steps keep their output.
fn name_prefix(job: Option<&str>) -> String {
    job.map_or(String::new(), |job| format!("job-{job}-"))
}

/// Returns the ids of the calling user's detached steps in `job`, lowest first.
pub fn ids(job: Option<&str>) -> Result<Vec<u64>> {
    let prefix = name_prefix(job);
    let mut ids = Vec::new();
    // The directory of the detached steps' folders is missing until the user starts such a step.
    for entry in fs::read_dir(parent_directory()?).into_iter().flatten().flatten() {
        if let Some(id) = entry.file_name().to_string_lossy().strip_prefix(&prefix)
            && let Ok(id) = id.parse()
        {
            ids.push(id);
        }
    }
    ids.sort_unstable();
    Ok(ids)
}

impl Folder {
    /// Names the folder of the step with this id. The folder need not exist.
    pub fn of_step(job: Option<&str>, step: &str) -> Result<Self> {
        Ok(Self(parent_directory()?.join(name_prefix(job) + step)))
    }

    /// Makes the folder for a detached step's files, under a temporary name since the step has no
    /// id yet. Returns the folder, the open output file, and the locked status file.
    pub fn create() -> Result<(Self, File, StatusFile)> {
        let submitted = seconds_since_1970();
        let folder = Self(parent_directory()?.join(format!("starting-{}-{submitted}", getpid())));
        let (output, status) = match folder.create_files() {
            Ok(files) => files,
            Err(error) => {
                folder.remove();
                let cause = format!("cannot make {}: {error}", folder.0.display());
                let remedy = "make room there, or set XDG_STATE_HOME to another directory";
                return Err(Refusal::cannot_start(cause).remedy(remedy).into());
            }
        };
        Ok((folder, output, StatusFile(status)))
    }

    fn create_files(&self) -> io::Result<(File, File)> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let mut new_file = File::options();
        new_file.append(true).create_new(true);
        let output = new_file.open(self.output())?;
        let status = new_file.open(self.0.join(STATUS))?;
        status.lock()?;
        Ok((output, status))
    }

    /// Records a detached step's name and the calling process's command line. This is the first
    /// data written to the step's folder, so a failure shows that the disk or the user's quota is
    /// full.
    pub fn write_submission(&self, name: String) -> io::Result<()> {
        // Past `ulimit -f`, a write raises SIGXFSZ, which would kill this process.
        SigSet::from(Signal::SIGXFSZ).thread_block()?;
        let submitted = seconds_since_1970();
        let invocation = Invocation::of_this_process();
        let submission = Submission { version: 1, name, submitted, invocation };
        fs::write(self.0.join(SUBMISSION), serde_json::to_string(&submission)? + "\n")
    }

    /// Reads what the user asked for when starting this detached step. Returns `None` for a folder
    /// of an earlier release, or after a full disk or a crash.
    pub fn submission(&self) -> Option<Submission> {
        serde_json::from_slice(&fs::read(self.0.join(SUBMISSION)).ok()?).ok()
    }

    /// Makes up a description of a detached step that left no exit status and whose `step.json` is
    /// missing or garbled. The step's status file was never written, so that file's time is when
    /// the step was submitted.
    pub fn unknown_submission(&self) -> Submission {
        let made = fs::metadata(self.0.join(STATUS)).map_or(0, |status| status.mtime());
        let submitted = u64::try_from(made).unwrap_or(0);
        Submission { version: 1, name: "?".into(), submitted, invocation: None }
    }

    /// Records in a detached step's folder that `stepctl rerun` is starting the step again. Does
    /// nothing for a step that has no folder.
    pub fn note_rerun(&self, invocation: &Invocation) {
        if let Ok(text) = serde_json::to_string(invocation) {
            let _ = fs::write(self.0.join(RERUN), text + "\n");
        }
    }

    /// Returns the time at which a detached step was submitted. Like the time at which it ended,
    /// this is a file's modification time, so the times can be compared even if a file server's
    /// clock is wrong.
    pub fn submitted_at(&self) -> Option<SystemTime> {
        self.modified(SUBMISSION)
    }

    /// Returns the time at which a detached step ended: when it wrote its exit status or, if it
    /// left none, its last output.
    pub fn ended_at(&self) -> Option<SystemTime> {
        self.modified(STATUS).max(self.modified(OUTPUT))
    }

    /// Returns when, and with which command line, `stepctl rerun` last started the step again.
    pub fn rerun(&self) -> Option<(SystemTime, Invocation)> {
        let invocation = serde_json::from_slice(&fs::read(self.0.join(RERUN)).ok()?).ok()?;
        Some((self.modified(RERUN)?, invocation))
    }

    fn modified(&self, file: &str) -> Option<SystemTime> {
        fs::metadata(self.0.join(file)).ok()?.modified().ok()
    }

    /// Renames a detached step's temporary folder after the step's id, and returns the renamed
    /// folder.
    pub fn rename_for_step(&self, job: Option<&str>, step: &str) -> Result<Self> {
        let renamed = Self::of_step(job, step)?;
        // A step's id can be given out a second time if the ledger, which numbers the steps, could
        // not be written. The earlier step's output is then kept under another name.
        if renamed.exists() {
            let aside = Self::of_step(job, &format!("{step}-before-{}", seconds_since_1970()))?;
            fs::rename(&renamed.0, aside.0)?;
        }
        fs::rename(&self.0, &renamed.0)
            .with_context(|| format!("cannot make {}", renamed.0.display()))?;
        Ok(renamed)
    }

    pub fn exists(&self) -> bool {
        self.0.is_dir()
    }

    pub fn remove(&self) {
        let _ = fs::remove_dir_all(&self.0);
    }

    pub fn output(&self) -> PathBuf {
        self.0.join(OUTPUT)
    }

    /// Returns how the step has ended, or `None` while the step is waiting or running.
    pub fn ending(&self) -> Result<Option<Ending>> {
        let path = self.0.join(STATUS);
        let file = open(&path)?;
        match file.try_lock_shared() {
            Ok(()) => Ok(Some(read_ending(file)?)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {}", path.display()))
            }
        }
    }

    /// Sleeps until the step has ended, and returns how the step ended.
    pub fn wait(&self) -> Result<Ending> {
        let file = open(&self.0.join(STATUS))?;
        file.lock_shared()?;
        read_ending(file)
    }

    /// Whether the step has ended with no exit status. This takes one system call for a step that
    /// has a status.
    pub fn is_lost(&self) -> bool {
        let is_empty = fs::metadata(self.0.join(STATUS)).is_ok_and(|status| status.len() == 0);
        is_empty && matches!(self.ending(), Ok(Some(Ending::Lost)))
    }
}

fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

fn read_ending(status_file: File) -> Result<Ending> {
    let status = match status_file.metadata()?.len().checked_sub(STATUS_LENGTH_BASE) {
        Some(status) => u8::try_from(status).ok(),
        None => io::read_to_string(status_file).ok().and_then(|text| text.trim().parse().ok()),
    };
    Ok(status.map_or(Ending::Lost, Ending::Exited))
}

/// A step's locked status file. Readers take the step to have ended once every process that
/// inherited this file has closed it.
pub struct StatusFile(File);

impl StatusFile {
    /// Writes the step's exit status, in a way that also works on a full disk.
    pub fn write(mut self, status: u8) -> io::Result<()> {
        SigSet::from(Signal::SIGXFSZ).thread_block()?;
        // The exit status is synced after it is written, because a file server may report a full
        // quota only once the data has been sent to it.
        let line = format!("{status}\n");
        if self.0.write_all(line.as_bytes()).and_then(|()| self.0.sync_data()).is_err() {
            self.0.set_len(STATUS_LENGTH_BASE + u64::from(status))?;
        }
        Ok(())
    }
}
