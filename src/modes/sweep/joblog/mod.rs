//! The file of `--joblog`, which has a line of JSON for each try of an item, and `--resume`.

mod identity;
mod reader;
mod resume;

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use steprun_plan::message::{Notice, Refusal, ranges};

use self::identity::SweepIdentity;
use self::reader::LogContents;
use super::items::Items;
use crate::render::logger::Logger;
use crate::spec::StepSpec;

/// The version of the job log's format, which every line states.
const VERSION: u32 = 1;

/// How long `--resume` waits for the job log's lock. When a sweep is killed, the processes that
/// supervise its items keep that lock until they have ended their tasks.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// What the job log records about one try of one item.
#[derive(Serialize, Deserialize)]
pub struct LoggedTry {
    pub index: u32,
    /// The item's text, as in `STEPRUN_ITEM`.
    pub item: String,
    /// The values of an item of a grid, by the parameters' names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub params: BTreeMap<String, String>,
    pub status: u8,
    /// The whole sweep was asked to end while the item ran, or the item's node was lost.
    pub interrupted: bool,
    /// This item was asked to end, and the rest of the sweep was not.
    #[serde(default)]
    pub cancelled: bool,
    /// The item's tasks left processes running, which were killed after `--grace`.
    #[serde(default)]
    pub killed_leftovers: bool,
    /// Which try of the sweep's item this was, from 1.
    pub attempt: u32,
    pub node: Option<String>,
    /// The id, on its node, of the step that ran the sweep's item.
    pub step: Option<String>,
    /// When this try of the sweep's item started, in seconds since 1970.
    pub started: u64,
    pub seconds: f64,
}

/// One line of the job log. Every line names its sweep, so a log needs no header that could be lost.
#[derive(Serialize, Deserialize)]
struct LogLine {
    version: u32,
    #[serde(flatten)]
    logged: LoggedTry,
    sweep: SweepIdentity,
}

/// A job log that is open for appending, and locked against other sweeps.
pub struct JobLog {
    file: File,
    path: PathBuf,
    sweep: SweepIdentity,
}

impl JobLog {
    /// Opens the sweep's job log, which must be empty unless the sweep has `--resume`. Also
    /// returns, for each of the sweep's items, whether the log shows that the item has succeeded.
    pub fn open(path: &Path, spec: &StepSpec, items: &mut Items) -> Result<(Self, Vec<bool>)> {
        let opened = File::options().read(true).append(true).create(true).open(path);
        let file = opened.map_err(|error| cannot_open(path, &error))?;
        lock(&file, path, spec)?;
        let log = Self { file, path: path.into(), sweep: SweepIdentity::of(spec, items) };
        if log.file.metadata()?.len() == 0 {
            return Ok((log, vec![false; items.count()]));
        }
        let contents = read_to_resume(&log.file, path, spec, &log.sweep)?;
        log.mend(&contents, spec.logger())?;
        let done = resume::find_done_items(contents.past_items, items);
        Ok((log, done))
    }

    /// For `--dry-run`: returns which of the sweep's items the job log shows as done, and leaves
    /// the log as it is.
    pub fn preview(path: &Path, spec: &StepSpec, items: &mut Items) -> Result<Vec<bool>> {
        match File::open(path) {
            Ok(file) if file.metadata()?.len() > 0 => {
                let contents = read_to_resume(&file, path, spec, &SweepIdentity::of(spec, items))?;
                Ok(resume::find_done_items(contents.past_items, items))
            }
            Err(error) if error.kind() != ErrorKind::NotFound => bail!(cannot_open(path, &error)),
            _ => Ok(vec![false; items.count()]),
        }
    }

    pub fn append(&self, logged: LoggedTry) -> Result<()> {
        let line = LogLine { version: VERSION, logged, sweep: self.sweep.clone() };
        let text = serde_json::to_string(&line)? + "\n";
        let written = (&self.file).write_all(text.as_bytes());
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Cuts off what a crash has left after the job log's last whole line, and ends that line with
    /// a newline.
    fn mend(&self, contents: &LogContents, logger: Logger) -> Result<()> {
        if !contents.damaged_lines.is_empty() {
            logger.say(&Notice::warning(format!(
                "{} is damaged in line {}; an item whose success was logged there runs again",
                self.path.display(),
                ranges(contents.damaged_lines.iter().copied())
            )));
        }
        // Text in the job log that steprun did not write may be the user's own notes, so it is
        // kept.
        if contents.first_foreign_line.is_none() {
            self.file.set_len(contents.intact_length)?;
        }
        if let Some(last_offset) = self.file.metadata()?.len().checked_sub(1) {
            let mut last_byte = [0];
            self.file.read_exact_at(&mut last_byte, last_offset)?;
            if last_byte != *b"\n" {
                (&self.file).write_all(b"\n")?;
            }
        }
        Ok(())
    }
}

fn cannot_open(path: &Path, error: &std::io::Error) -> Refusal {
    Refusal::cannot_start(format!("cannot open --joblog={}: {error}", path.display()))
}

/// Locks the job log against other sweeps. On a file system that has no locks, the sweep goes on
/// without the lock.
fn lock(file: &File, path: &Path, spec: &StepSpec) -> Result<(), Refusal> {
    let cause = format!("another sweep is writing {}", path.display());
    let deadline = Instant::now() + LOCK_PATIENCE;
    let mut has_said_so = false;
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        if !spec.sweep.resume || Instant::now() >= deadline {
            return Err(Refusal::busy(cause).remedy("end that sweep first, or name another file"));
        }
        if !has_said_so {
            let seconds = LOCK_PATIENCE.as_secs();
            let text = format!("{cause}; this one waits up to {seconds} seconds for it to end");
            spec.logger().say(&Notice::note(text));
            has_said_so = true;
        }
        std::thread::sleep(LOCK_RETRY_INTERVAL);
    }
    Ok(())
}

/// Reads a job log that is not empty. Only a sweep with `--resume` may use such a log.
fn read_to_resume(
    file: &File,
    path: &Path,
    spec: &StepSpec,
    sweep: &SweepIdentity,
) -> Result<LogContents> {
    if !spec.sweep.resume {
        bail!(
            Refusal::bad_flag(format!("--joblog={} is not empty", path.display()))
                .remedy("add --resume to go on from it, or remove it to start again")
        );
    }
    reader::read(file, path, sweep)
}
