//! A running step's entry in the ledger, from the step's admission until its end.

mod running;
mod usage;

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};

pub use self::running::RunningStep;
use crate::nesting::Lineage;
use crate::record::SweepProgress;
use crate::{HoldRequest, mark, seconds_since_1970, shortened};

/// Proof that a step has been admitted. The step holds its resources while any fork of the
/// admitting process keeps the ticket, and releases them when any fork drops the ticket. Dropping
/// it again in another fork is harmless.
pub struct Ticket {
    /// The step's id, such as `3`, or `3.0` for a step that a task of step 3 started.
    pub step_id: String,
    name: String,
    uid: u32,
    /// When the step was admitted, in seconds since 1970.
    started: u64,
    waited: Duration,
    lineage: Lineage,
    /// The step's record in the ledger, and its locks. `None` for a step that holds nothing and
    /// runs without a record, because the ledger is unwritable.
    running: Option<RefCell<RunningStep>>,
}

impl Ticket {
    /// Makes the proof of admission for a step that runs without a record in the ledger.
    pub(crate) fn unrecorded(
        step_id: String,
        request: &HoldRequest,
        uid: u32,
        lineage: Lineage,
    ) -> Self {
        Self {
            step_id,
            name: shortened(&request.name),
            uid,
            started: seconds_since_1970(),
            waited: Duration::ZERO,
            lineage,
            running: None,
        }
    }

    pub(crate) fn new(mut running: RunningStep, mut lineage: Lineage, waited: Duration) -> Self {
        running.is_admitted = true;
        lineage.holders.extend(running.mark());
        let record = running.record.contents();
        lineage.holds_gpus |= !record.claim.gpus.is_empty();
        Self {
            step_id: running.record.name().step.clone(),
            name: record.name.clone(),
            uid: record.uid,
            started: record.since,
            waited,
            lineage,
            running: Some(RefCell::new(running)),
        }
    }

    /// Makes the step's resources stay held for as long as the calling process, or any process that
    /// it starts, lives. Those processes are found by a number in `RLIMIT_LOCKS` and by a
    /// descriptor, both of which they inherit. Does nothing for a step that holds no resources.
    pub fn mark_processes(&self) {
        let Some(running) = &self.running else { return };
        let running = running.borrow();
        if let Some(mark) = running.mark() {
            // A hard `RLIMIT_LOCKS` may forbid storing the number that identifies the step's
            // processes. The step's record then says so, and if the step is killed its resources
            // stay held.
            let _ = mark.apply();
            let _ = running.record.pass_to_descendants();
        }
    }

    /// Makes the calling process the one to which `stepctl` sends the step's signals. The step must have
    /// been admitted with `HoldRequest::keeper_receives_signals`.
    pub fn receive_signals_here(&self) {
        if let Some(running) = &self.running {
            let _ = running.borrow().record.receive_signals_here();
        }
    }

    /// Closes the descriptors of the step's files in the ledger without releasing the step's
    /// resources, in a forked process that does no work for the step.
    pub fn close_in_fork(self) {
        if let Some(running) = &self.running {
            running.borrow_mut().record.is_disowned = true;
        }
    }

    /// Writes the step's record again if someone has removed the record. The process that supervises the
    /// tasks calls this whenever it wakes, and at the returned time at the latest. If the result is `None`,
    /// the process will get `SIGCHLD` when there is a reason to call again.
    pub fn keep_record(&self) -> Option<Instant> {
        self.running.as_ref()?.borrow_mut().keep_record()
    }

    /// Publishes how many of a sweep's items have ended, for `stepctl steps`.
    pub fn show(&self, progress: &SweepProgress) {
        if let Some(running) = &self.running {
            let _ = running.borrow().record.show_progress(progress);
        }
    }

    /// Whether someone has removed the step's record, so that `stepctl` no longer lists the step.
    pub fn is_unlisted(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.borrow().record.is_removed())
    }

    /// Writes the step's removed record to the ledger again at once, with the same step id.
    pub fn list_again(&mut self) -> Result<()> {
        match &mut self.running {
            Some(running) => running.get_mut().write_record_again(),
            None => Ok(()),
        }
    }

    /// Whether any process has the step's identifying number in its `RLIMIT_LOCKS`. Returns true if
    /// `/proc` cannot be read.
    pub fn has_own_processes(&self) -> bool {
        let Some(mark) = self.running.as_ref().and_then(|running| running.borrow().mark()) else {
            return false;
        };
        match mark::marked_processes() {
            Ok(processes) => processes.iter().any(|process| process.mark == mark),
            Err(_) => true,
        }
    }

    /// Sends `signal` to every process that has the step's identifying number in its
    /// `RLIMIT_LOCKS`.
    pub fn signal_own_processes(&self, signal: Signal) {
        let own_mark = self.running.as_ref().and_then(|running| running.borrow().mark());
        for process in mark::marked_processes().unwrap_or_default() {
            if Some(process.mark) == own_mark {
                let _ = kill(process.pid, signal);
            }
        }
    }

    /// Returns the time limit with which the step was admitted.
    pub fn time_limit(&self) -> Option<Duration> {
        self.running.as_ref()?.borrow().record.contents().time_limit.map(Duration::from_secs)
    }

    /// Returns the words for the variable `STEPRUN_CONTEXT` of the step's tasks. A step that one of
    /// those tasks starts learns from them which running steps it is inside.
    pub fn lineage(&self) -> String {
        self.lineage.to_string()
    }
}
