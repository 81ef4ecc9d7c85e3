//! Taking a hold, or waiting for one, with no lock that a stopped process could sit on.

mod claim;
mod wait;

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Instant;

use nix::unistd::geteuid;
use steprun_plan::message::Refusal;
use steprun_plan::{Held, NoPlan, Plan, Resources, TakeLast};

use self::wait::Obstacles;
use crate::counter::next_number;
use crate::gpu_check::GpuFindings;
use crate::mark::Mark;
use crate::name::{self, Kind, Name};
use crate::nesting::OtherSteps;
use crate::obstacles::touch;
use crate::record::{self, Claim, Joint, Posted, Record};
use crate::state::State;
use crate::survey::{Condition, Listing, OtherStep, Survey};
use crate::ticket::Ticket;
use crate::wake_fifo::Sleeper;
use crate::{Calls, HoldRequest, Ledger, seconds_since_1970, shortened};

/// A directory of more records than this is swept only by every so many steps.
const FEW_RECORDS: usize = 8;
const SWEEP_EVERY: u64 = 32;

const MAX_SPOILT_NAMES: usize = 16;

pub enum Failure {
    Refused(anyhow::Error),
    Ledger(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Ledger(error)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal.into())
    }
}

pub type Planner<'a> = &'a dyn Fn(&Held) -> Result<Plan, NoPlan>;

/// One step on its way in.
pub struct Admission<'a> {
    ledger: &'a Ledger<'a>,
    request: &'a HoldRequest,
    calls: Calls<'a>,
    planner: Planner<'a>,
    arrived: Instant,
    arrival: u64,
    /// The name of our last record. A step gets its id only once it is known not to be refused.
    name: Option<Name>,
    /// Our place in the queue. What we wait for only grows: if it could shrink, later steps could
    /// take the CPUs while we wait for a GPU and the GPU while we wait for CPUs, for ever.
    place: Option<Posted>,
    awaited: Resources,
    sleeper: Sleeper,
    collisions: u32,
    must_give_way: bool,
    /// The holders whose trouble we have told of.
    told_of: BTreeSet<Mark>,
    told_of_gpu_obstacles: bool,
    /// Whether the driver's last snapshot had a GPU that cannot be used.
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
            must_give_way: request.sweep.is_some() && request.gives_way,
            arrived: Instant::now(),
            arrival: name::now(),
            name: None,
            place: None,
            awaited: Resources::default(),
            sleeper: Sleeper::default(),
            collisions: 0,
            told_of: BTreeSet::new(),
            told_of_gpu_obstacles: false,
            has_seen_faults: false,
        }
    }

    /// `None` after a sleep or a collision, when it is time to try again.
    pub fn try_to_enter(&mut self, state: &Rc<State>) -> Result<Option<(Ticket, Plan)>, Failure> {
        let ours = self.name.clone();
        let survey = self.ledger.survey(state, geteuid().as_raw(), ours.as_ref());
        let last_changes = self.place.as_ref().map(|_| wait::last_changes(state));
        let listing = survey.list()?;
        if let Some(joint) = listing.holders.iter().find_map(|holder| self.joint_with(holder)) {
            return self.join(state, &listing, joint);
        }
        let others = self.ledger.others(&listing.holders, geteuid().as_raw());
        let mut held = others.held(&[]);
        let mut outcome = (self.planner)(&held);
        let fits_what_is_free = outcome.is_ok();

        let mut waiters = Vec::new();
        if !outcome.as_ref().is_ok_and(|plan| plan.hold.is_empty()) {
            let is_earlier =
                |name: &Name| ours.as_ref().map_or(name.arrival < self.arrival, |ours| name < ours);
            waiters = survey.read(&listing, |name| name.kind == Kind::Waits && is_earlier(name))?;
        }
        let (our_ranks, waiters): (Vec<_>, Vec<_>) =
            waiters.iter().partition(|it| self.joint_with(it).is_some());
        // The ranks of one launch all have the place of the first.
        let first_rank = our_ranks.first().and_then(|rank| rank.name());
        let ahead = others.ahead(
            waiters.into_iter().filter(|it| first_rank.is_none_or(|first| it.name() < Some(first))),
        );
        if !ahead.is_empty() {
            held = others.held(&ahead);
            outcome = (self.planner)(&held);
        }
        let first_rank = our_ranks.first().copied();
        let mut findings = GpuFindings::default();
        if let Ok(plan) = &outcome
            && let Some(check) = self.calls.gpus
            && check.is_needed(plan, &others.held_around())
        {
            if let Some(watcher) = first_rank.filter(|rank| self.leaves_watching_to(rank)) {
                outcome = Err(NoPlan::Busy(watcher.claim.clone()));
            } else {
                findings = others.look_at_gpus(check);
                self.has_seen_faults = findings.has_faults();
                outcome = (self.planner)(&findings.beside(&held));
            }
        }
        match outcome {
            Err(NoPlan::Refused(refusal)) => Err(refusal.into()),
            Ok(plan) if self.gives_way(&survey, &listing, &plan)? => Ok(None),
            Ok(plan) => {
                let mut planned_with = findings.beside(&held);
                let plan = self.avoid_failed_gpus(plan, &mut planned_with);
                let plan = self.pin_apart(&listing, plan, &mut planned_with)?;
                self.claim(state, &listing, plan, &planned_with, &held.all)
            }
            Err(NoPlan::Busy(_)) if has_new_holder(&survey, &others, &findings)? => Ok(None),
            Err(NoPlan::Busy(wanted)) => {
                findings.ensure_wait_can_end(self.planner)?;
                let obstacles = Obstacles {
                    wanted,
                    others,
                    ahead,
                    held,
                    findings,
                    last_changes,
                    first_rank,
                    fits_what_is_free,
                };
                self.wait(&survey, &listing, &obstacles)?;
                Ok(None)
            }
        }
    }

    /// Of the ranks of one launch that wait for a GPU to be free, only the first asks the driver.
    fn leaves_watching_to(&self, first_rank: &OtherStep) -> bool {
        self.told_of_gpu_obstacles && first_rank.condition == Condition::Sound
    }

    /// Plans again, preferring GPUs on which no earlier try of this step has failed.
    fn avoid_failed_gpus(&self, plan: Plan, held: &mut Held) -> Plan {
        if self.request.avoided_gpus.is_empty() {
            return plan;
        }
        let failed = self.request.avoided_gpus.iter();
        held.take_last.extend(failed.map(|&gpu| (gpu, TakeLast::FailedBefore)));
        (self.planner)(held).unwrap_or(plan)
    }

    /// When its turn comes, a sweep's item goes once to the back of the queue, if a later step could
    /// use what it would take. Otherwise that step would wait for one more item than is fair.
    fn gives_way(&mut self, survey: &Survey, listing: &Listing, plan: &Plan) -> io::Result<bool> {
        if !self.must_give_way || plan.hold.is_empty() {
            return Ok(false);
        }
        let later =
            survey.read(listing, |it| it.kind == Kind::Waits && it.arrival > self.arrival)?;
        if !later.iter().any(|it| it.condition == Condition::Sound && touch(&it.claim, &plan.hold))
        {
            return Ok(false);
        }
        (self.must_give_way, self.place, self.arrival) = (false, None, name::now());
        self.name.iter_mut().for_each(|name| name.arrival = self.arrival);
        Ok(true)
    }

    fn joint_with<'s>(&self, step: &'s OtherStep) -> Option<&'s Joint> {
        let ours = self.request.launch.as_deref().map(|launch| (launch, geteuid().as_raw()));
        step.record.joint.as_ref().filter(|_| step.launch() == ours)
    }

    fn record(&self, held: &Held) -> Record {
        let claim = |resources| Claim::of(self.ledger.node, resources);
        let joint = |launch| Joint {
            launch,
            planned_with: [&held.all, &held.by_other_users, &held.awaited].map(claim),
            planned_pins: held.pinned.clone(),
            barely_used: held
                .take_last
                .keys()
                .map(|&it| self.ledger.node.gpu_identity(it))
                .collect(),
            has_faulty_gpus: self.has_seen_faults,
        };
        Record {
            version: record::VERSION,
            name: shortened(&self.request.name),
            uid: geteuid().as_raw(),
            since: seconds_since_1970(),
            ancestors: self.ledger.lineage.holders.clone(),
            time_limit: self.request.time_limit.map(|limit| limit.as_secs()),
            sweep: self.request.sweep.clone(),
            joint: self.request.launch.clone().map(joint),
            ..Record::default()
        }
    }

    fn post(
        &mut self,
        state: &State,
        listing: &Listing,
        kind: Kind,
        record: &Record,
    ) -> io::Result<Posted> {
        let mut name = match self.name.take() {
            Some(name) => name.with_kind(kind),
            None => self.first_name(state, listing, kind)?,
        };
        for _ in 0..MAX_SPOILT_NAMES {
            name.serial = name.serial.wrapping_add(1);
            self.name = Some(name.clone());
            let mark = (kind == Kind::Holds).then(|| Mark::of(&state.mark_key, &name));
            let record = Record { mark, ..record.clone() };
            match Posted::new(state.home()?, name.clone(), record, self.ledger.scope.is_communal) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                posted => return posted,
            }
        }
        Err(io::Error::other("another process keeps taking our records' names"))
    }

    fn first_name(&self, state: &State, listing: &Listing, kind: Kind) -> io::Result<Name> {
        let scope = &self.ledger.scope;
        if let Some(predecessor) = &self.request.predecessor {
            let job = scope.job.clone();
            let step = predecessor.step_id.clone();
            return Ok(Name { arrival: self.arrival, job, step, serial: 0, kind });
        }
        // An id is in use only if the counter has been removed or tampered with.
        let names =
            listing.entries.iter().map(|entry| &entry.name).filter(|name| name.job == scope.job);
        let in_use: BTreeSet<&String> =
            names.map(|name| &name.step).chain(listing.holders.iter().map(|it| &it.id)).collect();
        let mut number = next_number(state, scope)?;
        for _ in &in_use {
            if !in_use.contains(&scope.step_id(number)) {
                break;
            }
            number = next_number(state, scope)?;
        }
        if listing.entries.len() <= FEW_RECORDS || number % SWEEP_EVERY == 0 {
            let _ = self.ledger.survey(state, geteuid().as_raw(), None).sweep(listing);
        }
        let (job, step) = (scope.job.clone(), scope.step_id(number));
        Ok(Name { arrival: self.arrival, job, step, serial: 0, kind })
    }
}

/// Whether a step has taken a GPU since `others` was listed. The driver can be slow, and the programs
/// of such a step would have been mistaken for outsiders.
fn has_new_holder(
    survey: &Survey,
    others: &OtherSteps,
    findings: &GpuFindings,
) -> io::Result<bool> {
    if findings.obstacles.is_empty() {
        return Ok(false);
    }
    let mut holders = survey.list()?.holders;
    holders.retain(|holder| !others.includes(holder));
    Ok(findings
        .obstacles
        .iter()
        .any(|it| holders.iter().any(|new| new.claim.gpus.contains(&it.gpu))))
}
