//! Keeps a running step's record in the ledger and its locks in place, and gives them up when the
//! step ends.

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use steprun_sys::directory_watch;

use crate::counter;
use crate::history::History;
use crate::mark::Mark;
use crate::presence::PresenceLock;
use crate::queue::WaitingRecords;
use crate::record::OwnRecord;
use crate::state::State;

/// How long a step runs before it starts to watch the state directory for the removal of its
/// record. Shorter steps skip that cost.
const WATCH_AFTER: Duration = Duration::from_millis(100);
/// How long a step waits before it rewrites its removed record, so that an `rm -r` can finish first.
const REWRITE_AFTER: Duration = Duration::from_millis(100);
/// How soon a step tries again if it could not rewrite its record or watch the state directory.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// What a running step is doing about a possible removal of its record.
enum Upkeep {
    /// The step will check that its record is still in the ledger, and start to watch the state
    /// directory, at this time.
    CheckAt(Instant),
    /// The kernel sends `SIGCHLD` when a file is removed from the state directory, for as long as this
    /// descriptor of the directory stays open.
    Watching { _directory: File },
    /// The step's record has been removed from the ledger, and the step will write the record again
    /// at this time.
    RewriteAt(Instant),
}

/// A running step's record and, if the step holds resources, the lock on a directory which shows
/// that the step is running even if the record is removed.
pub struct RunningStep {
    pub state: Rc<State>,
    pub record: OwnRecord,
    /// False while the step may still have to give its resources back, because another step has
    /// taken the same resources at the same moment.
    pub is_admitted: bool,
    presence: Option<PresenceLock>,
    upkeep: Upkeep,
}

impl RunningStep {
    /// If `record` is that of a step that holds resources, also takes the lock on a directory which
    /// shows that the step is running.
    pub fn new(state: &Rc<State>, record: OwnRecord) -> io::Result<Self> {
        let presence = match record.contents().mark {
            Some(mark) => Some(PresenceLock::take(state, mark)?),
            None => None,
        };
        let upkeep = Upkeep::CheckAt(Instant::now() + WATCH_AFTER);
        Ok(Self { state: state.clone(), record, is_admitted: false, presence, upkeep })
    }

    /// Returns the number that identifies the step's processes in `RLIMIT_LOCKS`. A step that holds
    /// no resources has none.
    pub fn mark(&self) -> Option<Mark> {
        self.presence.as_ref().map(|presence| presence.mark)
    }

    /// Rewrites the record of a step that holds resources, if the record has been removed. Returns the
    /// latest time at which to call again, or `None` if `SIGCHLD` will announce the need.
    pub fn keep_record(&mut self) -> Option<Instant> {
        // The record of a step that holds no resources is not rewritten, since no other step
        // depends on it.
        self.presence.as_ref()?;
        loop {
            let now = Instant::now();
            self.upkeep = match self.upkeep {
                Upkeep::CheckAt(time) | Upkeep::RewriteAt(time) if now < time => return Some(time),
                Upkeep::CheckAt(_) | Upkeep::Watching { .. } if self.record.is_removed() => {
                    Upkeep::RewriteAt(now + REWRITE_AFTER)
                }
                Upkeep::Watching { .. } => return None,
                Upkeep::CheckAt(_) => match self.watch_state_directory() {
                    Ok(directory) => Upkeep::Watching { _directory: directory },
                    Err(_) => Upkeep::CheckAt(now + RETRY_AFTER),
                },
                Upkeep::RewriteAt(_) => match self.write_record_again() {
                    Ok(()) => Upkeep::CheckAt(now),
                    Err(_) => Upkeep::RewriteAt(now + RETRY_AFTER),
                },
            };
        }
    }

    fn watch_state_directory(&self) -> io::Result<File> {
        let directory = self.record.path.directory.open_again()?;
        directory_watch::send_sigchld_on_removal(&directory)?;
        Ok(directory)
    }

    /// Writes the step's removed record to the ledger again, and first creates the state directory
    /// if that has been removed too.
    pub fn write_record_again(&mut self) -> Result<()> {
        if !self.state.is_current() {
            self.state = Rc::new(self.state.reopen()?);
            if let Some(presence) = &mut self.presence {
                presence.extend_to(&self.state)?;
            }
        }
        Ok(self.record.write_again(self.state.home()?)?)
    }
}

impl Drop for RunningStep {
    fn drop(&mut self) {
        if self.record.is_disowned {
            return;
        }
        // Both steprun's first process and its fork that supervises the tasks drop this value. The
        // second to do so finds the step's record removed.
        let is_first_to_end = self.is_admitted && !self.record.is_removed();
        let name = self.record.name();
        let mut waiting = WaitingRecords::default();
        if is_first_to_end && self.presence.is_some() {
            waiting = WaitingRecords::list(&self.state, &name.job).unwrap_or_default();
            // That the user has just had a turn in the queue is noted before the step's resources
            // are released, so that the steps that wake agree on who is next.
            waiting.note_turn(self.record.contents().uid, name);
        }
        // The lock which shows that the step is running is released before the record is removed. A
        // reader takes such a lock with no record for a running step whose record was removed by
        // mistake.
        if let Some(presence) = &self.presence {
            presence.unlock();
        }
        self.record.withdraw();
        waiting.wake_steps_behind_stopped();
        if is_first_to_end && let Ok(home) = self.state.home() {
            let name = self.record.name();
            History::forget(home, &counter::file_name(&name.job, Some(&name.step)));
        }
    }
}
