//! Keeps a step's place in the queue: finds the steps ahead, writes the ledger's record that says
//! the step is waiting, and moves the step forward or back.

use std::io;
use std::time::SystemTime;

use steprun_plan::{Held, Plan, Resources};

use super::Admission;
use crate::HoldRequest;
use crate::name::{self, Kind};
use crate::nesting::OtherSteps;
use crate::queue::order::Waiter;
use crate::queue::{self, Queue, StepAhead};
use crate::record::{Claim, OwnRecord, Promotion, QueueState, Record};
use crate::resources::{compete, total};
use crate::state::{RecordPath, State};
use crate::survey::{Condition, Listing, OtherStep, Survey};

/// Where a step stands in the queue. The place outlasts the step's record, so a step whose record is
/// removed, or that is suspended with Ctrl-Z, gets its old place back.
pub struct QueuePlace {
    /// The record in the ledger which says that the step is waiting, while the step has one.
    pub record: Option<OwnRecord>,
    /// The arrival time in the names of the step's records, which orders the steps of one user.
    pub arrival: u64,
    /// When the step arrived, in seconds since 1970, for `stepctl steps`.
    since: u64,
    /// When the step began to wait for its user's next turn to start a step. Among users who hold
    /// equally many GPUs, the user with the earliest time goes first.
    queued_at: SystemTime,
    /// Everything that the step has ever waited for. If this set could shrink, later steps could starve the
    /// step, by taking its CPUs while it waits for a GPU and its GPU while it waits for CPUs.
    pub awaited: Resources,
    /// Whether root has moved the step ahead of all users' steps.
    is_urgent: bool,
    /// Whether the step is one run of a sweep, and has not yet let other waiting steps go first, as
    /// it must do once.
    has_to_give_way: bool,
}

impl QueuePlace {
    pub fn new(arrival: u64, now: SystemTime, request: &HoldRequest) -> Self {
        Self {
            record: None,
            arrival,
            since: queue::since_1970(now).as_secs(),
            queued_at: now,
            awaited: Resources::default(),
            is_urgent: false,
            has_to_give_way: request.sweep.is_some() && request.gives_way,
        }
    }

    /// Whether the step has a waiting record that other steps can find, with a FIFO beside it that
    /// will wake them when this step leaves the queue.
    pub fn is_intact(&self) -> bool {
        self.record.as_ref().is_some_and(OwnRecord::is_intact)
    }

    /// Returns what the step's waiting record tells other steps: whether processes outside steprun
    /// are in the step's way, and whether root has moved the step to the top of the queue.
    pub fn published_state(&self) -> Option<&QueueState> {
        self.record.as_ref()?.contents().queue.as_ref()
    }
}

impl Admission<'_> {
    /// Takes in what other processes have set on the step's waiting record: that another step of
    /// the same user has ended, which counts as the user's turn in the queue, or a request of
    /// `stepctl update --top`.
    pub(super) fn follow_changes_to_own_record(&mut self, state: &State) -> io::Result<()> {
        let Some(record) = &self.place.record else { return Ok(()) };
        let (queued_at, promotion) = record.queue_marks()?;
        self.place.queued_at = queued_at;
        match promotion {
            Some(promotion) => self.move_forward(state, promotion),
            None => Ok(()),
        }
    }

    /// Gives the step an arrival time just before that of the steps which it is to overtake.
    fn move_forward(&mut self, state: &State, promotion: Promotion) -> io::Result<()> {
        let survey = self.ledger.survey(state, self.user, self.name.as_ref());
        let mut overtaken = survey.read_waiters(&survey.list()?)?;
        match promotion {
            Promotion::AheadOfOwnSteps => overtaken.retain(|step| step.record.uid == self.user),
            Promotion::AheadOfAllSteps => self.place.is_urgent = true,
        }
        let mut arrival = self.place.arrival;
        if let Some(first) = overtaken.first()
            && let Some(name) = first.name()
            && name.arrival <= arrival
        {
            arrival = name.arrival;
            // A step that moves ahead of its own user's steps counts as queued from when the first
            // of them was queued. The move then leaves the order between users unchanged.
            self.place.queued_at = first.modified;
        }
        self.place.has_to_give_way = false;
        // The file name of a step's record in the ledger cannot have an arrival time of 0.
        self.change_arrival(arrival.saturating_sub(1).max(1));
        Ok(())
    }

    fn change_arrival(&mut self, arrival: u64) {
        self.place.record = None;
        self.place.arrival = arrival;
        if let Some(name) = &mut self.name {
            name.arrival = arrival;
        }
    }

    /// Whether the step is a sweep's item whose turn has come, while a step that arrived later
    /// waits for the same resources. The sweep's item then lets the later step go first, once, or
    /// that step would wait for one item more than is fair.
    pub(super) fn must_give_way(
        &self,
        survey: &Survey,
        listing: &Listing,
        plan: &Plan,
    ) -> io::Result<bool> {
        if !self.place.has_to_give_way || plan.hold.is_empty() {
            return Ok(false);
        }
        let waiting = survey.of_job(&listing.records, Kind::Waits);
        let later = survey.read(waiting.filter(|path| path.name.arrival > self.place.arrival))?;
        Ok(later
            .iter()
            .any(|it| it.condition == Condition::Sound && compete(&it.claim, &plan.hold)))
    }

    pub(super) fn go_to_back_of_queue(&mut self) {
        self.place.has_to_give_way = false;
        self.place.queued_at = SystemTime::now();
        self.change_arrival(name::now());
    }

    /// Reads the records of the waiting steps that could be ahead of this step.
    pub(super) fn read_waiters(
        &self,
        survey: &Survey,
        listing: &Listing,
    ) -> io::Result<Vec<OtherStep>> {
        let mut waiting: Vec<&RecordPath> = survey.of_job(&listing.records, Kind::Waits).collect();
        // One user's steps keep their order. So if every waiting step is this user's, the step at the head
        // of a long queue need not read the rest of the queue before it starts.
        if waiting.iter().all(|path| path.owner().is_none_or(|owner| owner == self.user)) {
            waiting.retain(|path| path.name.arrival <= self.place.arrival);
        }
        survey.read(waiting)
    }

    /// Returns the earliest waiting rank of this step's `--per-rank` launch, if that rank arrived
    /// before this rank. All ranks of a launch have the first rank's place in the queue.
    pub(super) fn first_waiting_rank<'s>(&self, waiters: &'s [OtherStep]) -> Option<&'s OtherStep> {
        let first = waiters.iter().find(|step| self.launch_shared_with(step).is_some())?;
        if first.name()?.arrival < self.place.arrival { Some(first) } else { None }
    }

    /// Applies the rules of the queue, and returns the steps among `waiters` that this step may not
    /// overtake.
    pub(super) fn steps_ahead<'s>(
        &self,
        survey: &Survey,
        listing: &Listing,
        others: &OtherSteps,
        waiters: &'s [OtherStep],
        first_rank: Option<&OtherStep>,
    ) -> Vec<StepAhead<'s>> {
        if waiters.is_empty() {
            return Vec::new();
        }
        let own = match first_rank {
            Some(rank) => queue::waiter(survey, rank),
            None => Waiter {
                user: self.user,
                arrival: self.place.arrival,
                queued: queue::since_1970(self.place.queued_at),
                time_limit: self.request.time_limit,
                needed: self.needed(),
                is_urgent: self.place.is_urgent,
                ..Waiter::default()
            },
        };
        let rivals = waiters
            .iter()
            .filter(|step| others.queues_with(step) && self.launch_shared_with(step).is_none());
        Queue::new(survey, listing, rivals).ahead_of(own)
    }

    /// Describes for other steps how programs outside steprun affect this step. `occupied` has the GPUs, and
    /// the parts of GPUs, that such programs are known to use.
    pub(super) fn queue_state(&self, occupied: Resources, wanted: &Resources) -> QueueState {
        let mut occupied_gpus = Vec::new();
        for gpu in &occupied.gpus {
            if wanted.gpus.contains(gpu) || self.place.awaited.gpus.contains(gpu) {
                occupied_gpus.push(self.ledger.identities[gpu.0].clone());
            }
        }
        QueueState {
            is_urgent: self.place.is_urgent,
            occupied_gpus,
            is_behind_outsider: self.is_kept_out_by(occupied),
        }
    }

    /// Writes the step's waiting record, unless the present record already says the same. Replacing
    /// a record wakes the steps that are queued behind this step.
    pub(super) fn write_waiting_record(
        &mut self,
        state: &State,
        listing: &Listing,
        wanted: &Resources,
        queue_state: QueueState,
    ) -> io::Result<()> {
        let memory = self.place.awaited.memory.max(wanted.memory);
        let awaited = Resources { memory, ..total([&self.place.awaited, wanted]) };
        if awaited == self.place.awaited
            && self.place.published_state() == Some(&queue_state)
            && self.place.is_intact()
        {
            return Ok(());
        }
        let record = Record {
            since: self.place.since,
            claim: Claim::of(self.ledger.node, &awaited),
            uses: Claim::of(self.ledger.node, &self.needed()),
            queue: Some(queue_state),
            ..self.new_record(&Held::default())
        };
        let written = self.write_record(state, listing, Kind::Waits, &record)?;
        written.set_queued_at(self.place.queued_at)?;
        self.place.record = Some(written);
        self.place.awaited = awaited;
        Ok(())
    }
}
