//! A step's place in the ledger, from when it is let in until it ends.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::geteuid;
use steprun_plan::node::Node;
use steprun_plan::{Plan, Resources};

use crate::history::History;
use crate::locked_claim::Window;
use crate::mark::{self, Mark};
use crate::nesting::Lineage;
use crate::record::{Posted, SweepProgress};
use crate::roster::Roster;
use crate::state::State;
use crate::usage::{self, GpuUsage, Measured, Usage};
use crate::usage_log::{self, InterimRecord};
use crate::{HoldRequest, counter, seconds_since_1970, shortened, survey};

/// Its hold lasts while any fork of this value is alive, or until one is dropped. A second drop,
/// in another fork, is harmless.
pub struct Ticket {
    /// `3`, or `3.0` for a step started by a task of step 3.
    pub step_id: String,
    name: String,
    uid: u32,
    started: u64,
    waited: Duration,
    /// What a step that our tasks start needs to know.
    lineage: Lineage,
    /// `None` for a step that holds nothing and runs without the ledger.
    entry: Option<Entry>,
}

struct Entry {
    running: Running,
    /// Dropped last, once the hold has been given back.
    release: Release,
}

/// The record of a step that runs, and the two other signs of its hold if it has one.
pub struct Running {
    state: Rc<State>,
    hold: Option<(Mark, Roster)>,
    pub record: Posted,
}

impl Running {
    pub fn without_hold(state: &Rc<State>, record: Posted) -> Self {
        Self { state: state.clone(), hold: None, record }
    }

    pub fn holding(state: &Rc<State>, record: Posted, node: &Node, claim: &Resources) -> Self {
        let mark = Mark::of(&state.mark_key, &record.name);
        windows(state, mark).for_each(|window| window.write(node, claim, &record.name.step));
        let roster = Roster::open(state);
        roster.add(mark);
        Self { state: state.clone(), hold: Some((mark, roster)), record }
    }
}

fn windows(state: &State, mark: Mark) -> impl Iterator<Item = Window<'_>> {
    state.lock_directories.iter().map(move |directory| Window::of(directory.handle(), mark))
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some((mark, roster)) = &self.hold {
            // If the directory was emptied, another step has listed our mark in a new roster.
            let renewed = self.record.is_removed().then(|| Roster::open(&self.state));
            renewed.as_ref().unwrap_or(roster).remove(*mark);
            windows(&self.state, *mark).for_each(|window| window.erase());
        }
    }
}

/// The job whose waiters a step's end concerns, if it held anything.
struct Release(Option<(Rc<State>, String)>);

impl Drop for Release {
    fn drop(&mut self) {
        if let Some((state, job)) = &self.0 {
            let _ = survey::wake_those_behind_stopped(state, job);
        }
    }
}

impl Ticket {
    pub(super) fn unrecorded(step_id: String, request: &HoldRequest, lineage: Lineage) -> Self {
        let (name, uid) = (shortened(&request.name), geteuid().as_raw());
        let (started, waited) = (seconds_since_1970(), Duration::ZERO);
        Self { step_id, name, uid, started, waited, lineage, entry: None }
    }

    pub(super) fn new(
        running: Running,
        request: &HoldRequest,
        mut lineage: Lineage,
        waited: Duration,
    ) -> Self {
        let Running { state, hold, record } = &running;
        lineage.holders.extend(hold.as_ref().map(|(mark, _)| *mark));
        let unrecorded = Self::unrecorded(record.name.step.clone(), request, lineage);
        let release = Release(hold.as_ref().map(|_| (state.clone(), record.name.job.clone())));
        Self { waited, entry: Some(Entry { running, release }), ..unrecorded }
    }

    /// Ties the hold to this process and all that it starts. If a hard limit forbids that, the
    /// record says so, and a hold that is not given back stands.
    pub fn mark_processes(&self) {
        if let Some(Entry { running: Running { hold: Some((mark, _)), record, .. }, .. }) =
            &self.entry
        {
            let _ = (mark.apply(), record.pass_to_descendants());
        }
    }

    /// For `stepctl steps`.
    pub fn show(&self, progress: &SweepProgress) {
        let _ = self.entry.as_ref().map(|entry| entry.running.record.show(progress));
    }

    /// Whether someone has removed the step's record, so that `stepctl` no longer lists it.
    pub fn is_unlisted(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.running.record.is_removed())
    }

    /// Writes the record again, with the same id. Only for a step that holds nothing.
    pub fn list_again(&mut self) -> Result<()> {
        let Some(Entry { running, .. }) = &mut self.entry else { return Ok(()) };
        let state = Rc::new(running.state.reopen()?);
        let record = running.record.post_again(state.home()?)?;
        *running = Running::without_hold(&state, record);
        Ok(())
    }

    /// Whether a process has the step's mark. True if that cannot be told.
    pub fn has_own_processes(&self) -> bool {
        let Some(Entry { running: Running { hold: Some((mark, _)), .. }, .. }) = &self.entry else {
            return false;
        };
        mark::marked_processes().map_or(true, |all| all.iter().any(|process| process.mark == *mark))
    }

    /// The ledger's words of the tasks' `STEPRUN_CONTEXT`.
    pub fn lineage(&self) -> String {
        self.lineage.to_string()
    }

    /// What the step had against what it used, for the report and the log.
    pub fn usage(&self, node: &Node, plan: &Plan, measured: &Measured) -> Usage {
        let thousandths = |figure: f64| (figure * 1000.0).round() / 1000.0;
        let seconds = |time: Duration| thousandths(time.as_secs_f64());
        let gpus = plan.gpus.iter().enumerate().map(|(place, &index)| {
            let gpu = measured.gpus.get(place).copied().unwrap_or_default();
            let peak_memory_bytes = gpu.peak_memory.map(|bytes| bytes.0);
            let part_bytes = plan.hold.parts.get(&index).map(|bytes| bytes.0);
            let is_whole = part_bytes.is_none() && plan.hold.gpus.contains(&index);
            let whole_bytes = gpu.size.filter(|_| is_whole).map(|bytes| bytes.0);
            let part_share = match (part_bytes, node[index].memory) {
                (Some(part), Some(size)) if size.0 > 0 => Some(part as f64 / size.0 as f64),
                _ => None,
            };
            GpuUsage {
                index,
                busy: gpu.busy.map(thousandths),
                peak_memory_bytes,
                part_bytes,
                whole_bytes,
                part_share: part_share.map(thousandths),
            }
        });
        Usage {
            version: usage::VERSION,
            step: self.step_id.clone(),
            name: self.name.clone(),
            command: Some(crate::shortened_command(&measured.command)),
            uid: self.uid,
            started: self.started,
            waited_seconds: seconds(self.waited),
            seconds: seconds(measured.wall_time),
            status: measured.status,
            ended_by: measured.ended_by,
            tasks: plan.tasks.len(),
            cpus: plan.cpus.len(),
            held_cpus: !plan.hold.cpus.is_empty(),
            cpu_seconds: measured.cpu_time.map(seconds),
            memory_limit_bytes: plan.memory.map(|bytes| bytes.0),
            held_memory: plan.hold.memory.0 > 0,
            peak_memory_bytes: measured.peak_memory.map(|bytes| bytes.0),
            oom_kills: measured.oom_kills,
            met_memory_limit: measured.met_memory_limit,
            held_gpus: Some(!plan.hold.gpus.is_empty()),
            gpus: gpus.collect(),
            ..Usage::default()
        }
    }

    /// A place for what the step has used so far. `None` if the ledger has no room for it.
    pub fn interim_record(&self) -> Option<InterimRecord> {
        let Running { state, record, .. } = &self.entry.as_ref()?.running;
        InterimRecord::create(state, &record.name.job, &self.step_id, self.started).ok()
    }

    /// Appends to the job's log. A failure deserves a warning, and changes no exit status.
    pub fn record_usage(&self, usage: &Usage) -> Result<()> {
        let Some(Entry { running, .. }) = &self.entry else { return Ok(()) };
        let Running { state, record, .. } = running;
        let append = |state: &State| usage_log::append(state, &record.name.job, usage);
        // The directory itself may have gone with the record.
        let appended = if record.is_removed() { append(&state.reopen()?) } else { append(state) };
        appended
            .with_context(|| format!("cannot record the step's usage in {}", state.path.display()))
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Running { state, record, .. } = &self.running;
        if let Ok(home) = state.home() {
            History::forget(home, &counter::file_name(&record.name.job, Some(&record.name.step)));
        }
        // Of the launcher and the keeper, only the one that ends the hold need wake anyone.
        self.release.0.take_if(|_| record.is_removed());
    }
}
