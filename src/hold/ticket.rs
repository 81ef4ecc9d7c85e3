//! A step's place in the ledger, from when it is let in until it ends.

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::geteuid;

use super::directory::Directory;
use super::history::History;
use super::record::Posted;
use super::usage::{self, GpuUsage, Measured, Usage};
use super::{Applicant, counter, seconds_since_1970, shortened};
use crate::plan::Plan;

/// Its hold lasts while any fork of this value is alive, or until one is dropped. A second drop,
/// in another fork, is harmless.
pub struct Ticket {
    /// `3`, or `3.0` for a step started by a task of step 3.
    pub step_id: String,
    name: String,
    uid: u32,
    started: u64,
    waited: Duration,
    /// `None` for a step that holds nothing and runs without the ledger.
    entry: Option<Entry>,
}

struct Entry {
    directory: Rc<Directory>,
    record: Posted,
    /// Opened ahead where we may lose the right to open it.
    log: Option<io::Result<File>>,
}

impl Ticket {
    pub(super) fn unrecorded(step_id: String, applicant: &Applicant) -> Self {
        let (name, uid) = (shortened(&applicant.name), applicant.uid);
        let (started, waited) = (seconds_since_1970(), Duration::ZERO);
        Self { step_id, name, uid, started, waited, entry: None }
    }

    pub(super) fn new(
        directory: &Rc<Directory>,
        record: Posted,
        applicant: &Applicant,
        waited: Duration,
    ) -> Self {
        let is_for_another = applicant.uid != geteuid().as_raw();
        let log = is_for_another.then(|| usage::open_log(directory, &record.name.job));
        let unrecorded = Self::unrecorded(record.name.step.clone(), applicant);
        let entry = Some(Entry { directory: directory.clone(), record, log });
        Self { waited, entry, ..unrecorded }
    }

    /// What the step had against what it used, for the report and the log.
    pub fn usage(&self, plan: &Plan, measured: &Measured) -> Usage {
        let thousandths = |figure: f64| (figure * 1000.0).round() / 1000.0;
        let seconds = |time: Duration| thousandths(time.as_secs_f64());
        let gpus = plan.gpus.iter().enumerate().map(|(place, &index)| {
            let gpu = measured.gpus.get(place).copied().unwrap_or_default();
            let peak_memory_bytes = gpu.peak_memory.map(|bytes| bytes.0);
            GpuUsage { index, busy: gpu.busy.map(thousandths), peak_memory_bytes }
        });
        Usage {
            version: usage::VERSION,
            step: self.step_id.clone(),
            name: self.name.clone(),
            uid: self.uid,
            started: self.started,
            waited_seconds: seconds(self.waited),
            seconds: seconds(measured.wall_time),
            status: measured.status,
            tasks: plan.tasks.len(),
            cpus: plan.cpus.len(),
            held_cpus: !plan.hold.cpus.is_empty(),
            cpu_seconds: measured.cpu_time.map(seconds),
            memory_limit_bytes: plan.memory.map(|bytes| bytes.0),
            held_memory: plan.hold.memory.0 > 0,
            peak_memory_bytes: measured.peak_memory.map(|bytes| bytes.0),
            oom_kills: measured.oom_kills,
            met_memory_limit: measured.met_memory_limit,
            gpus: gpus.collect(),
        }
    }

    /// Appends to the job's log. A failure deserves a warning, and changes no exit status.
    pub fn record_usage(&self, usage: &Usage) -> Result<()> {
        let Some(Entry { directory, record, log }) = &self.entry else { return Ok(()) };
        let appended = match log {
            Some(Ok(log)) => usage::append(log, usage),
            Some(Err(error)) => Err(io::Error::other(error.to_string())),
            None => usage::open_log(directory, &record.name.job)
                .and_then(|log| usage::append(&log, usage)),
        };
        appended.with_context(|| {
            format!("cannot record the step's usage in {}", directory.path.display())
        })
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let name = &self.record.name;
        History::forget(&self.directory, &counter::file_name(&name.job, Some(&name.step)));
    }
}
