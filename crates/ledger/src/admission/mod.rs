//! Admits a step: reads the ledger, plans the step's resources around those of other steps, and
//! then either takes the planned resources or waits.
//!
//! No lock surrounds these stages. Instead a step records its resources and then checks that no other
//! step has recorded the same ones, as the module `claim` describes.

mod claim;
mod pins;
mod place;
mod wait;

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::{Instant, SystemTime};

use nix::unistd::geteuid;
use steprun_plan::message::Refusal;
use steprun_plan::{Held, NoPlan, Plan, Resources, TakeLast};

use self::place::QueuePlace;
use self::wait::{Announced, Blockage};
use crate::counter::next_number;
use crate::gpu_check::GpuFindings;
use crate::mark::Mark;
use crate::name::{self, Kind, Name};
use crate::nesting::OtherSteps;
use crate::queue::StepAhead;
use crate::record::{self, Claim, OwnRecord, Record, SharedLaunch, WriteOptions};
use crate::resources::{Planner, total};
use crate::state::{RecordPath, State};
use crate::survey::{Condition, Listing, OtherStep, Survey};
use crate::ticket::Ticket;
use crate::wake_fifo::FifoWatcher;
use crate::{Calls, HoldRequest, Ledger, seconds_since_1970, shortened};

/// If the ledger has at most this many records, each new step removes the records of dead steps.
const FEW_RECORDS: usize = 8;
/// In a larger ledger, and within a sweep, only one in this many steps removes the records of dead steps.
const CLEAN_EVERY: u64 = 32;

/// The most file names that a step tries for one of its records in the ledger.
const MAX_NAME_ATTEMPTS: usize = 16;

/// Why an attempt to admit a step has failed.
pub enum AdmissionError {
    /// The step must not run, and the error says why.
    Refused(anyhow::Error),
    /// The ledger could not be read or written.
    Ledger(io::Error),
}

impl From<io::Error> for AdmissionError {
    fn from(error: io::Error) -> Self {
        Self::Ledger(error)
    }
}

impl From<Refusal> for AdmissionError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal.into())
    }
}

/// How one attempt to admit a step has ended.
pub enum Attempt {
    Admitted(Box<(Ticket, Plan)>),
    /// The step has slept, or has lost a race for its resources, and should read the ledger again.
    TryAgain,
}

/// The state of one step, from its arrival until it is admitted or refused.
pub struct Admission<'a> {
    ledger: &'a Ledger<'a>,
    request: &'a HoldRequest,
    calls: Calls<'a>,
    planner: Planner<'a>,
    /// The uid of the step's user.
    user: u32,
    arrived: Instant,
    /// The name of the step's latest record in the ledger. A step gets its id with its first
    /// record, so a step that is refused at once uses up no id.
    name: Option<Name>,
    place: QueuePlace,
    fifo_watcher: FifoWatcher,
    announced: Announced,
    /// How many times another step has claimed the same resources at the same moment.
    collisions: u32,
    /// Whether the GPU driver's latest snapshot showed a GPU that cannot be used.
    has_seen_faults: bool,
}

impl<'a> Admission<'a> {
    pub fn new(
        ledger: &'a Ledger<'a>,
        request: &'a HoldRequest,
        calls: Calls<'a>,
        planner: Planner<'a>,
    ) -> Self {
        Self {
            ledger,
            request,
            calls,
            planner,
            user: geteuid().as_raw(),
            arrived: Instant::now(),
            name: None,
            place: QueuePlace::new(name::now(), SystemTime::now(), request),
            fifo_watcher: FifoWatcher::default(),
            announced: Announced::default(),
            collisions: 0,
            has_seen_faults: false,
        }
    }

    /// Reads the ledger once. Then either claims the step's resources, or sleeps until something changes.
    pub fn attempt(&mut self, state: &Rc<State>) -> Result<Attempt, AdmissionError> {
        self.follow_changes_to_own_record(state)?;
        let own_name = self.name.clone();
        let survey = self.ledger.survey(state, self.user, own_name.as_ref());
        let last_changes = self.last_changes_if_queued(state);
        let listing = survey.list()?;
        if let Some(launch) = listing.holders.iter().find_map(|step| self.launch_shared_with(step))
        {
            return self.join_launch(state, &listing, launch);
        }

        // Plan this step's resources, leaving out those that running steps hold.
        let others = OtherSteps::new(self.ledger, &listing.holders, self.user);
        let mut held = others.held();
        let mut outcome = (self.planner)(&held);
        let fits_beside_holders = outcome.is_ok();

        // Plan again without the resources that steps ahead in the queue wait for. A step that asks
        // to hold no resources never queues.
        let waiters = match &outcome {
            Ok(plan) if plan.hold.is_empty() => Vec::new(),
            _ => self.read_waiters(&survey, &listing)?,
        };
        let first_rank = self.first_waiting_rank(&waiters);
        let ahead = self.steps_ahead(&survey, &listing, &others, &waiters, first_rank);
        if !ahead.is_empty() {
            held.awaited = total(ahead.iter().map(|step| &step.reserved));
            outcome = (self.planner)(&held);
        }

        // Plan again without the GPUs that the driver shows to be in use or faulty.
        let mut findings = None;
        if let Some(check) = self.calls.gpus
            && self.needs_driver(&outcome, &others, &held, &ahead)
        {
            match first_rank {
                // Of the waiting ranks of one `--per-rank` launch, only the first in the queue
                // keeps asking the GPU driver whether the GPUs have become free.
                Some(rank)
                    if self.announced.gpu_obstacles && rank.condition == Condition::Sound =>
                {
                    outcome = Err(NoPlan::Busy(rank.claim.clone()));
                }
                _ => {
                    let seen = findings.insert(others.look_at_gpus(check));
                    self.has_seen_faults = seen.has_faults();
                    outcome = (self.planner)(&seen.added_to(&held));
                }
            }
        }
        let has_asked_driver = findings.is_some();
        let findings = findings.unwrap_or_default();

        match outcome {
            Err(NoPlan::Refused(refusal)) => Err(refusal.into()),
            Ok(plan) => {
                if self.must_give_way(&survey, &listing, &plan)? {
                    self.go_to_back_of_queue();
                    return Ok(Attempt::TryAgain);
                }
                let mut planned_with = findings.added_to(&held);
                let plan = self.avoid_failed_gpus(plan, &mut planned_with);
                let plan = self.pin_apart(&listing, plan, &mut planned_with)?;
                self.claim(state, &listing, plan, &planned_with, &held.all)
            }
            Err(NoPlan::Busy(wanted)) => {
                if has_new_holder(&survey, &others, &findings)? {
                    return Ok(Attempt::TryAgain);
                }
                findings.ensure_wait_can_end(self.planner)?;
                let blockage = Blockage {
                    wanted,
                    others,
                    ahead,
                    held,
                    findings,
                    has_asked_driver,
                    last_changes,
                    first_rank,
                    fits_beside_holders,
                };
                self.wait(&survey, &listing, &blockage)?;
                Ok(Attempt::TryAgain)
            }
        }
    }

    /// Whether the GPU driver has to be asked. A step that is about to take GPUs asks whether they
    /// are free. A waiting step that keeps later steps off idle GPUs, to have them itself, asks
    /// whether a process outside steprun would keep it from starting anyway.
    fn needs_driver(
        &self,
        outcome: &Result<Plan, NoPlan>,
        others: &OtherSteps,
        held: &Held,
        ahead: &[StepAhead],
    ) -> bool {
        let Some(check) = self.calls.gpus else { return false };
        match outcome {
            Ok(plan) => check.is_needed(plan, &others.held_around()),
            Err(NoPlan::Refused(_)) => false,
            Err(NoPlan::Busy(wanted)) => {
                let mut kept = wanted.gpus.iter().chain(&self.place.awaited.gpus);
                let keeps_gpu_idle = kept
                    .any(|gpu| !held.all.gpus.contains(gpu) && !held.awaited.gpus.contains(gpu));
                // A step that waits in a resource manager's job need not ask the GPU driver, since
                // no process outside steprun is expected on the job's GPUs.
                keeps_gpu_idle
                    && self.ledger.scope.is_communal
                    && !self.is_kept_out_by(occupied_ahead(ahead))
                    && self
                        .idle_plan()
                        .is_some_and(|it| check.is_needed(&it, &others.held_around()))
            }
        }
    }

    /// Returns the plan that the step would get if no other step ran or waited.
    fn idle_plan(&self) -> Option<Plan> {
        (self.planner)(&Held::default()).ok()
    }

    /// Returns what the step would hold if no other step ran or waited.
    fn needed(&self) -> Resources {
        self.idle_plan().map(|plan| plan.hold).unwrap_or_default()
    }

    /// Whether the step could not start while the resources `taken` are unavailable, even if
    /// everything else were free.
    fn is_kept_out_by(&self, taken: Resources) -> bool {
        if taken.is_empty() {
            return false;
        }
        matches!((self.planner)(&Held { all: taken, ..Held::default() }), Err(NoPlan::Busy(_)))
    }

    /// Plans again, preferring GPUs on which no earlier try of this step has failed.
    fn avoid_failed_gpus(&self, plan: Plan, held: &mut Held) -> Plan {
        if self.request.avoided_gpus.is_empty() {
            return plan;
        }
        for &gpu in &self.request.avoided_gpus {
            held.take_last.insert(gpu, TakeLast::FailedBefore);
        }
        (self.planner)(held).unwrap_or(plan)
    }

    /// If `step` and the calling step are ranks of one launch, as with `--per-rank`, returns the
    /// data that those ranks share.
    fn launch_shared_with<'s>(&self, step: &'s OtherStep) -> Option<&'s SharedLaunch> {
        let own_launch = (self.request.launch.as_deref()?, self.user);
        if step.launch() == Some(own_launch) { step.record.shared_launch.as_ref() } else { None }
    }

    /// Fills in the fields that every ledger record of this step has. `planned_with` is what the
    /// planner was given.
    fn new_record(&self, planned_with: &Held) -> Record {
        let request = self.request;
        Record {
            version: record::VERSION,
            name: shortened(&request.name),
            uid: self.user,
            since: seconds_since_1970(),
            ancestors: self.ledger.lineage.holders.clone(),
            time_limit: request.time_limit.map(|limit| limit.as_secs()),
            sweep: request.sweep.clone(),
            label: request.label.as_deref().map(shortened),
            dependency: request.dependency.as_deref().map(shortened),
            shared_launch: request.launch.as_ref().map(|it| self.shared_launch(it, planned_with)),
            ..Record::default()
        }
    }

    fn shared_launch(&self, launch: &str, held: &Held) -> SharedLaunch {
        let node = self.ledger.node;
        let planned_with = [&held.all, &held.by_other_users, &held.awaited];
        SharedLaunch {
            launch: launch.into(),
            planned_with: planned_with.map(|resources| Claim::of(node, resources)),
            planned_pins: held.pinned.clone(),
            barely_used: held.take_last.keys().map(|&gpu| node.gpu_identity(gpu)).collect(),
            has_faulty_gpus: self.has_seen_faults,
        }
    }

    /// Writes `record` to a new file in the ledger, whose name has `kind` and the next serial
    /// number among the step's records.
    fn write_record(
        &mut self,
        state: &State,
        listing: &Listing,
        kind: Kind,
        record: &Record,
    ) -> io::Result<OwnRecord> {
        let mut name = match &self.name {
            Some(name) => name.with_kind(kind),
            None => {
                let job = self.ledger.scope.job.clone();
                let step = self.new_step_id(state, listing)?;
                Name { arrival: self.place.arrival, job, step, serial: 0, kind }
            }
        };
        let options = WriteOptions {
            is_communal: self.ledger.scope.is_communal,
            receives_signals: kind == Kind::Waits || !self.request.keeper_receives_signals,
        };
        for _ in 0..MAX_NAME_ATTEMPTS {
            name.serial = name.serial.wrapping_add(1);
            self.name = Some(name.clone());
            let mut record = record.clone();
            if kind == Kind::Holds {
                record.mark = Some(Mark::of(&state.mark_key, &name));
            }
            let path = RecordPath { name: name.clone(), directory: state.home()?.clone() };
            match OwnRecord::write(path, record, options) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                written => return written,
            }
        }
        Err(io::Error::other("another process keeps taking our records' names"))
    }

    /// Takes the job's next step id. Now and then this also removes the records of dead steps.
    fn new_step_id(&self, state: &State, listing: &Listing) -> io::Result<String> {
        if let Some(predecessor) = &self.request.predecessor {
            return Ok(predecessor.step_id.clone());
        }
        let scope = &self.ledger.scope;
        let of_job = listing.records.iter().filter(|path| path.name.job == scope.job);
        let ids_in_use: BTreeSet<&String> = of_job.map(|path| &path.name.step).collect();
        // The counter of step ids can repeat an id that is in use, but only if someone has removed
        // or changed the counter's file.
        let mut number = next_number(state, scope)?;
        for _ in 0..ids_in_use.len() {
            if !ids_in_use.contains(&scope.step_id(number)) {
                break;
            }
            number = next_number(state, scope)?;
        }
        let is_cleaning_cheap =
            listing.records.len() <= FEW_RECORDS && self.request.sweep.is_none();
        if is_cleaning_cheap || number % CLEAN_EVERY == 0 {
            let _ = self.ledger.survey(state, self.user, None).remove_dead_records(listing);
        }
        Ok(scope.step_id(number))
    }
}

/// Returns the GPUs that the steps ahead in the queue have found to be occupied by programs outside
/// steprun.
fn occupied_ahead(ahead: &[StepAhead]) -> Resources {
    let behind_outsiders = ahead.iter().filter(|waiter| {
        waiter.step.record.queue.as_ref().is_some_and(|state| state.is_behind_outsider)
    });
    total(behind_outsiders.map(|waiter| &waiter.reserved))
}

/// Whether a step that is not among `others` now holds a GPU that the GPU driver showed to be
/// unavailable. The driver can be slow, and the programs of a step that started meanwhile would be
/// mistaken for processes outside steprun.
fn has_new_holder(
    survey: &Survey,
    others: &OtherSteps,
    findings: &GpuFindings,
) -> io::Result<bool> {
    if findings.obstacles.is_empty() {
        return Ok(false);
    }
    let mut new_holders = survey.list()?.holders;
    new_holders.retain(|holder| !others.includes(holder));
    let newly_held = total(new_holders.iter().map(|holder| &holder.claim));
    Ok(findings.obstacles.iter().any(|obstacle| newly_held.gpus.contains(&obstacle.gpu)))
}
