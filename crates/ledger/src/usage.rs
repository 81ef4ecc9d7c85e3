//! What a step had and used, and the log that keeps a line of it for each step.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::fcntl::renameat;
use serde::{Deserialize, Serialize};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::node::NodeIndex;
use steprun_plan::units::Bytes;

use crate::directory::may_grow_to;
use crate::history::History;
use crate::name::{Scope, is_id};
use crate::state::State;

pub const VERSION: u32 = 1;

/// Past any real step's. One line, which any user can write, must not make the job's sums infinite.
const MAX_FIGURE: f64 = 1e15;

/// A log this long becomes the older of two, and the one before it is lost.
const ROTATE_AT_BYTES: u64 = 16 << 20;
const NEWER: &str = "usage";
const OLDER: &str = "usage.older";
const LOSS_MARK: &str = "usage.lost";

/// What the supervisor saw. `None` is a figure that it could not measure.
#[derive(Clone, Debug, Default)]
pub struct Measured {
    pub wall_time: Duration,
    pub cpu_time: Option<Duration>,
    pub peak_memory: Option<Bytes>,
    pub oom_kills: Option<u64>,
    pub met_memory_limit: Option<bool>,
    pub status: u8,
    pub command: String,
    /// In the order of the plan's GPUs. Those past its end were not measured.
    pub gpus: Vec<MeasuredGpu>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct MeasuredGpu {
    /// The mean, from 0 to 1.
    pub busy: Option<f64>,
    pub peak_memory: Option<Bytes>,
    pub size: Option<Bytes>,
}

/// One line of the log, and one step of `stepctl usage --json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub version: u32,
    pub step: String,
    pub name: String,
    /// As a shell would take it, cut short if it is long.
    #[serde(default)]
    pub command: Option<String>,
    pub uid: u32,
    /// Seconds since 1970.
    pub started: u64,
    pub waited_seconds: f64,
    pub seconds: f64,
    pub status: u8,
    pub tasks: usize,
    pub cpus: usize,
    /// Whether it asked for its CPUs, or only inherited them.
    pub held_cpus: bool,
    pub cpu_seconds: Option<f64>,
    pub memory_limit_bytes: Option<u64>,
    pub held_memory: bool,
    pub peak_memory_bytes: Option<u64>,
    pub oom_kills: Option<u64>,
    /// After such a kill: whether it was the step's own limit that was met.
    pub met_memory_limit: Option<bool>,
    pub gpus: Vec<GpuUsage>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuUsage {
    pub index: NodeIndex,
    pub busy: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    /// What the step held of it, if only a part, and its size if the step held it whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub whole_bytes: Option<u64>,
}

/// A job's finished steps, in the order they started.
#[derive(Default)]
pub struct UsageLog {
    pub steps: Vec<Usage>,
    /// Lines that are garbled or of another version.
    pub unreadable: usize,
    /// Whether the oldest records have been dropped to keep the log small.
    pub is_trimmed: bool,
}

pub fn open_log(state: &State, job: &str) -> io::Result<File> {
    let history = History::own(state.home()?)?;
    let (newer, older) = (format!("{job},{NEWER}"), format!("{job},{OLDER}"));
    let log = history.append_to(&newer)?;
    // The lock is never waited for. It keeps two steps from both rotating the same log.
    if log.metadata()?.len() < ROTATE_AT_BYTES || log.try_lock().is_err() {
        return Ok(log);
    }
    if history.append_to(&newer)?.metadata()?.ino() == log.metadata()?.ino() {
        if history.folder.read_entry(&older)?.is_some() {
            history.append_to(&format!("{job},{LOSS_MARK}"))?;
        }
        let folder = history.folder.handle();
        renameat(folder, newer.as_str(), folder, older.as_str())?;
    }
    history.append_to(&newer)
}

pub fn append(mut log: &File, usage: &Usage) -> io::Result<()> {
    // The newline comes first, so that a line cut short by a full disk spoils no other.
    let line = format!("\n{}", serde_json::to_string(usage)?);
    may_grow_to(log.metadata()?.len() + 2 * line.len() as u64)?;
    log.write_all(line.as_bytes())
}

pub fn read(state: &State, scope: &Scope, user: u32) -> io::Result<UsageLog> {
    let mut found = UsageLog::default();
    for folder in state.directories()?.flat_map(|it| History::all(&it).unwrap_or_default()) {
        let owner = folder.metadata.uid();
        if !scope.counts_owner(owner, user) {
            continue;
        }
        let open = |suffix| folder.read_entry(&format!("{},{suffix}", scope.job));
        found.is_trimmed |= open(LOSS_MARK)?.is_some();
        for (log, _) in [open(OLDER)?, open(NEWER)?].into_iter().flatten() {
            for line in BufReader::new(log.take(2 * ROTATE_AT_BYTES)).split(b'\n') {
                match line? {
                    line if line.is_empty() => {}
                    line => match Usage::parse(&line) {
                        // Only root may speak for another user.
                        Some(usage) if owner == 0 => found.steps.push(usage),
                        Some(usage) => found.steps.push(Usage { uid: owner, ..usage }),
                        None => found.unreadable += 1,
                    },
                }
            }
        }
    }
    found.steps.sort_by_cached_key(|usage| (usage.started, crate::id_order(&usage.step)));
    Ok(found)
}

impl Usage {
    pub fn parse(line: &[u8]) -> Option<Self> {
        let usage: Self = serde_json::from_slice(line).ok()?;
        let times = [Some(usage.waited_seconds), Some(usage.seconds), usage.cpu_seconds];
        let mut figures = times.into_iter().chain(usage.gpus.iter().map(|gpu| gpu.busy)).flatten();
        let is_sound = usage.version == VERSION
            && is_id(&usage.step)
            && usage.gpus.len() <= MAX_GPUS
            && figures.all(|figure| (0.0..MAX_FIGURE).contains(&figure));
        let command = usage.command.as_deref().map(crate::shortened_command);
        is_sound.then(|| Self { name: crate::shortened(&usage.name), command, ..usage })
    }

    /// Whether a task of another step started it, so that the other's figures include its own.
    pub fn is_nested(&self) -> bool {
        self.step.contains('.')
    }
}
