//! The queue of waiting steps. `order` has the rules, and this module applies them to the ledger's records.

pub mod order;
#[cfg(test)]
mod simulation;

use std::io;
use std::time::{Duration, SystemTime};

use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use steprun_plan::Resources;

use self::order::{Holder, Waiter};
use crate::name::{Kind, Name};
use crate::record::{DeviceClaim, OpenedRecord, gpu_indices};
use crate::resources::WHOLE_GPU;
use crate::state::{RecordPath, State};
use crate::survey::{Listing, OtherStep, Survey, once_per_launch};
use crate::{mark, wake_fifo};

/// A waiting step that is ahead of the calling step in the queue, and that the calling step may not
/// overtake.
pub struct StepAhead<'s> {
    pub step: &'s OtherStep,
    /// The resources that the calling step must leave to the step ahead of it in the queue.
    pub reserved: Resources,
    /// The longest time limit with which the calling step could have overtaken the step ahead of it
    /// in the queue.
    pub passing_limit: Duration,
}

/// The job's running and waiting steps, in the form that the queue's rules, in the module `order`,
/// take.
pub struct Queue<'s> {
    pub now: Duration,
    pub holders: Vec<Holder>,
    pub waiters: Vec<Waiter>,
    /// The waiting steps as they were read from the ledger, in the same order as the field
    /// `waiters`.
    pub steps: Vec<&'s OtherStep>,
}

impl<'s> Queue<'s> {
    pub fn new(
        survey: &Survey,
        listing: &Listing,
        waiting: impl IntoIterator<Item = &'s OtherStep>,
    ) -> Self {
        let running = once_per_launch(&listing.holders);
        let steps = once_per_launch(waiting);
        Self {
            now: since_1970(SystemTime::now()),
            holders: running.iter().map(|step| holder(step, &running)).collect(),
            waiters: steps.iter().map(|step| waiter(survey, step)).collect(),
            steps,
        }
    }

    /// Places the calling step, described by `own`, in the queue. Returns the steps that it may not
    /// overtake.
    pub fn ahead_of(mut self, own: Waiter) -> Vec<StepAhead<'s>> {
        if self.waiters.is_empty() {
            return Vec::new();
        }
        let own_index = self.waiters.len();
        self.waiters.push(own);
        let mut ahead = Vec::new();
        for reservation in order::reservations(self.now, &self.holders, &self.waiters, own_index) {
            ahead.push(StepAhead {
                step: self.steps[reservation.waiter],
                reserved: reservation.resources,
                passing_limit: reservation.passing_limit,
            });
        }
        ahead
    }
}

pub fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

fn holder(step: &OtherStep, running: &[&OtherStep]) -> Holder {
    // A nested step's GPUs that an enclosing step holds have already been counted among the user's
    // GPUs, and must not count twice.
    let mut counted = Vec::from_iter(&step.record.claim.gpus);
    for outer in running.iter().filter(|outer| step.record.ancestors.contains(&outer.mark)) {
        let outers_gpus = &outer.record.claim.gpus;
        counted.retain(|gpu| outers_gpus.iter().all(|held| held.device() != gpu.device()));
    }
    let end = step.record.time_limit.map(|limit| step.record.since.saturating_add(limit));
    Holder {
        user: step.record.uid,
        arrival: step.name().map_or(0, |name| name.arrival),
        started: since_1970(step.modified),
        ends: end.map(Duration::from_secs),
        holds: step.claim.clone(),
        gpu_share: gpu_share(counted),
    }
}

/// Describes a waiting step for the rules of the queue.
pub fn waiter(survey: &Survey, step: &OtherStep) -> Waiter {
    let needed = step.record.uses.resolve(survey.identities);
    let state = step.record.queue.clone().unwrap_or_default();
    Waiter {
        user: step.record.uid,
        arrival: step.name().map_or(0, |name| name.arrival),
        queued: since_1970(step.modified),
        time_limit: step.record.time_limit.map(Duration::from_secs),
        wanted: step.claim.clone(),
        gpu_share: gpu_share(&step.record.uses.gpus),
        needed,
        occupied_gpus: gpu_indices(&state.occupied_gpus, survey.identities),
        is_behind_outsider: state.is_behind_outsider,
        is_urgent: state.is_urgent,
        knows_only_arrival_order: step.record.queue.is_none(),
    }
}

/// Counts the GPUs that a step holds or needs, in units of [`WHOLE_GPU`]. The count comes from the
/// record alone, and so includes GPUs that the reader cannot see, as from a container. If two
/// waiting steps counted differently, each could take the other to be ahead, and neither would
/// start.
fn gpu_share<'c>(gpus: impl IntoIterator<Item = &'c DeviceClaim>) -> u64 {
    let mut total = 0;
    for gpu in gpus {
        total += match gpu {
            DeviceClaim::Part { share: Some(share), .. } => WHOLE_GPU.min(*share),
            _ => WHOLE_GPU,
        };
    }
    total
}

/// The ledger's records of a job's waiting steps, listed by a step that is about to release its
/// resources.
#[derive(Default)]
pub struct WaitingRecords(Vec<RecordPath>);

impl WaitingRecords {
    pub fn list(state: &State, job: &str) -> io::Result<Self> {
        let mut records = state.records_of(&[Kind::Waits])?;
        records.retain(|path| path.name.job == job);
        Ok(Self(records))
    }

    /// Notes that `user` has just had a turn in the queue, because the user's step `ending` is
    /// ending. This is done by setting the modification time of the user's first waiting record.
    /// Other users who hold as few GPUs then go first.
    pub fn note_turn(&self, user: u32, ending: &Name) {
        let Some(next) = self.0.iter().find(|path| path.owner() == Some(user)) else { return };
        if order::is_predecessor(ending.arrival, next.name.arrival) {
            // The kernel's own idea of "now" for files is too coarse to order two users' turns in
            // the queue.
            let now = TimeSpec::from(since_1970(SystemTime::now()));
            let name = next.name.to_string();
            let flags = UtimensatFlags::NoFollowSymlink;
            let _ = utimensat(next.directory.handle(), name.as_str(), &now, &now, flags);
        }
    }

    /// Wakes the steps that are queued behind a stopped waiting step, so that they can overtake the
    /// stopped step.
    pub fn wake_steps_behind_stopped(&self) {
        for path in &self.0 {
            if let Ok(Some(opened)) = OpenedRecord::open(path)
                && opened.launcher().is_some_and(mark::is_stopped)
            {
                wake_fifo::wake_sleepers_on(path);
            }
        }
    }
}
