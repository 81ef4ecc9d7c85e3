//! Taking a hold, or waiting for one, with no lock that a stopped process could sit on.
//!
//! A step posts its claim, and only then checks it against everyone else's. Of two steps that race,
//! at least the second sees the first, takes its claim back, and plans again.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::bell::{LONGEST_NAP, Sleeper};
use super::counter::next_number;
use super::mark::{self, Mark};
use super::name::{self, Kind, Name};
use super::nesting::Rivals;
use super::obstacles::{self, overlap, total, touch};
use super::record::{self, Joint, Posted, Record, Share};
use super::state::State;
use super::survey::{Listing, OtherStep, Survey};
use super::ticket::{Running, Ticket};
use super::{Applicant, Ledger, seconds_since_1970, shortened};
use crate::message::{Notice, Refusal, Voice};
use crate::plan::{Held, NoPlan, Plan, Resources};
use crate::units::CpuSet;

/// A directory of more records than this is swept only by every so many steps.
const FEW_RECORDS: usize = 8;
const SWEEP_EVERY: u64 = 32;

const MAX_SPOILT_NAMES: usize = 16;

/// After this many collisions a step no longer plans again only to be pinned elsewhere.
const MAX_PIN_COLLISIONS: u32 = 16;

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
    applicant: &'a Applicant,
    voice: Voice,
    planner: Planner<'a>,
    before_waiting: &'a dyn Fn() -> anyhow::Result<()>,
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
    /// The holders whose trouble we have told of.
    told_of: BTreeSet<Mark>,
}

impl<'a> Admission<'a> {
    pub fn new(
        ledger: &'a Ledger<'a>,
        applicant: &'a Applicant,
        voice: Voice,
        planner: Planner<'a>,
        before_waiting: &'a dyn Fn() -> anyhow::Result<()>,
    ) -> Self {
        Self {
            ledger,
            applicant,
            voice,
            planner,
            before_waiting,
            arrived: Instant::now(),
            arrival: name::now(),
            name: None,
            place: None,
            awaited: Resources::default(),
            sleeper: Sleeper::default(),
            collisions: 0,
            told_of: BTreeSet::new(),
        }
    }

    /// `None` after a sleep or a collision, when it is time to try again.
    pub fn try_to_enter(&mut self, state: &Rc<State>) -> Result<Option<(Ticket, Plan)>, Failure> {
        let ours = self.name.clone();
        let survey = self.ledger.survey(state, self.applicant.uid, ours.as_ref());
        let listing = survey.list()?;
        if let Some(joint) = listing.holders.iter().find_map(|holder| self.joint_with(holder)) {
            return self.join(state, &listing, joint);
        }
        let rivals = self.ledger.rivals(&listing.holders, self.applicant.uid);
        let mut held = rivals.held(&[]);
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
        let ahead = rivals.ahead(
            waiters.into_iter().filter(|it| first_rank.is_none_or(|first| it.name() < Some(first))),
        );
        if !ahead.is_empty() {
            held = rivals.held(&ahead);
            outcome = (self.planner)(&held);
        }
        if outcome.as_ref().is_ok_and(|plan| !self.pinned(plan).is_empty()) {
            held.pinned = survey.pins(listing.entries.iter())?;
            if !held.pinned.is_empty() {
                outcome = (self.planner)(&held);
            }
        }
        match outcome {
            Err(NoPlan::Refused(refusal)) => Err(refusal.into()),
            Ok(plan) => self.claim(state, &listing, plan, &held),
            Err(NoPlan::Busy(wanted)) => {
                let was_queued = self.place.is_some();
                self.queue_for(state, &listing, &wanted, &rivals, &ahead)?;
                if rivals.is_inside_a_holder() {
                    // From a listing made once we are queued, so that of two that arrive together
                    // at least one sees the other.
                    if !was_queued {
                        return Ok(None);
                    }
                    ensure_no_deadlock(&survey, &listing, &rivals, &wanted)?;
                }
                let mut watched = self.worth_watching(&wanted, &rivals, &ahead);
                watched.extend(our_ranks.first());
                // Nothing tells us if those that what is free is kept for are stopped.
                let soon = fits_what_is_free.then(|| Instant::now() + LONGEST_NAP);
                let deadline = self.deadline().into_iter().chain(soon).min();
                let bells: Vec<_> = watched.iter().map(|step| step.bell()).collect();
                // A suspended step lets others pass, and has its old place when it continues.
                self.sleeper.sleep(&bells, deadline, || self.place = None)?;
                Ok(None)
            }
        }
    }

    fn joint_with<'s>(&self, step: &'s OtherStep) -> Option<&'s Joint> {
        let ours = self.applicant.launch.as_deref().map(|launch| (launch, self.applicant.uid));
        step.record.joint.as_ref().filter(|_| step.launch() == ours)
    }

    /// Makes the plan that another rank of our launch has made.
    fn join(
        &mut self,
        state: &Rc<State>,
        listing: &Listing,
        joint: &Joint,
    ) -> Result<Option<(Ticket, Plan)>, Failure> {
        let [all, by_other_users, awaited] =
            joint.planned_with.each_ref().map(|it| it.resolve(&listing.identities));
        let held = Held { all, by_other_users, awaited, pinned: joint.planned_pins.clone() };
        match (self.planner)(&held) {
            Ok(plan) => self.claim(state, listing, plan, &held),
            Err(NoPlan::Refused(refusal)) => Err(refusal.into()),
            Err(NoPlan::Busy(_)) => Err(ranks_differ().into()),
        }
    }

    fn claim(
        &mut self,
        state: &Rc<State>,
        listing: &Listing,
        plan: Plan,
        held: &Held,
    ) -> Result<Option<(Ticket, Plan)>, Failure> {
        let node = self.ledger.node;
        let record = Record {
            tasks: plan.tasks.len(),
            claim: Share::of(node, &plan.hold),
            uses: Share::new(node, &plan.cpus, &plan.gpus, plan.memory.unwrap_or_default()),
            pinned: self.pinned(&plan),
            ..self.record(held)
        };
        let running = if plan.hold.is_empty() {
            Running::without_hold(state, self.post(state, listing, Kind::Runs, &record)?)
        } else {
            let record = Record { pid_namespace: mark::namespace_of_marks(), ..record.clone() };
            let posted = self.post(state, listing, Kind::Holds, &record)?;
            // Locks name no ancestors, so those of a nested step cover the GPUs that it inherits.
            let gpus = if record.ancestors.is_empty() { &plan.hold.gpus } else { &plan.gpus };
            Running::holding(
                state,
                posted,
                node,
                &Resources { gpus: gpus.clone(), ..plan.hold.clone() },
            )
        };
        if self.collides(state, listing, &record, &plan, held)? || running.record.is_removed() {
            drop(running);
            self.collisions += 1;
            back_off(self.collisions);
            return Ok(None);
        }
        let lineage = self.ledger.lineage.clone();
        Ok(Some((Ticket::new(running, self.applicant, lineage, self.arrived.elapsed()), plan)))
    }

    /// Whether what we have posted clashes with what others have posted since we planned.
    fn collides(
        &self,
        state: &State,
        before: &Listing,
        record: &Record,
        plan: &Plan,
        planned_for: &Held,
    ) -> Result<bool, Failure> {
        let minds_pins = !record.pinned.is_empty()
            && record.joint.is_none()
            && self.collisions < MAX_PIN_COLLISIONS;
        if plan.hold.is_empty() && !minds_pins {
            return Ok(false);
        }
        let survey = self.ledger.survey(state, self.applicant.uid, self.name.as_ref());
        let listing = survey.list()?;
        let is_new = |entry: &&_| !before.has(entry);
        if minds_pins
            && survey
                .pins(listing.entries.iter().filter(is_new))?
                .iter()
                .any(|it| it.intersects(&record.pinned))
        {
            return Ok(true);
        }
        let (our_ranks, others): (Vec<_>, Vec<_>) =
            listing.holders.iter().partition(|it| self.joint_with(it).is_some());
        if our_ranks.iter().any(|rank| rank.record.joint != record.joint) {
            return Ok(true);
        } else if our_ranks.iter().any(|rank| rank.record.claim != record.claim) {
            return Err(ranks_differ().into());
        }
        let held = self.ledger.rivals(others, self.applicant.uid).held(&[]);
        // Memory, and a count of CPUs, are amounts that only the planner can weigh.
        Ok(!plan.hold.is_empty()
            && held.all != planned_for.all
            && (overlap(&held.all, &plan.hold) || (self.planner)(&held).is_err()))
    }

    /// The tasks' CPUs, or none if those are all the job's, which leaves nothing to keep off.
    fn pinned(&self, plan: &Plan) -> CpuSet {
        let cpus: CpuSet = plan.tasks.iter().map(|task| &task.cpus).collect();
        if self.ledger.allocation.cpus.is_subset(&cpus) { CpuSet::new() } else { cpus }
    }

    fn deadline(&self) -> Option<Instant> {
        self.applicant.patience.and_then(|time| self.arrived.checked_add(time))
    }

    fn queue_for(
        &mut self,
        state: &State,
        listing: &Listing,
        wanted: &Resources,
        rivals: &Rivals,
        ahead: &[&OtherStep],
    ) -> Result<(), Failure> {
        let needed = || (self.planner)(&Held::default()).map(|plan| plan.hold).unwrap_or_default();
        let explain =
            |needed: &Resources| obstacles::explain(wanted, needed, &rivals.holders, ahead);
        let in_the_way = rivals.holders.iter().filter(|holder| touch(&holder.claim, wanted));
        let troubles =
            in_the_way.filter_map(|holder| Some((holder.mark, obstacles::trouble(holder)?)));
        if self.deadline().is_some_and(|deadline| Instant::now() >= deadline) {
            let refusal = self.out_of_patience(&explain(&needed()));
            return Err(troubles.fold(refusal, |refusal, (_, text)| refusal.detail(text)).into());
        }
        let memory = self.awaited.memory.max(wanted.memory);
        let awaited = Resources { memory, ..total([&self.awaited, wanted]) };
        if awaited != self.awaited || !self.place.as_ref().is_some_and(Posted::is_intact) {
            let (needed, node) = (needed(), self.ledger.node);
            let (claim, uses) = (Share::of(node, &awaited), Share::of(node, &needed));
            let record = Record { claim, uses, ..self.record(&Held::default()) };
            let place = self.post(state, listing, Kind::Waits, &record)?;
            let id = &self.place.insert(place).name.step;
            if std::mem::replace(&mut self.awaited, awaited).is_empty() {
                (self.before_waiting)().map_err(Failure::Refused)?;
                self.voice
                    .say(&Notice::note(format!("step {id} is waiting for {}", explain(&needed))));
            }
        }
        for (_, text) in troubles.filter(|(mark, _)| self.told_of.insert(*mark)) {
            self.voice.say(&Notice::note(text));
        }
        Ok(())
    }

    /// The steps whose end could let us in. Where a few waiters just ahead would keep us out of
    /// even an idle job, only theirs can: so a release wakes the head of a long queue, not the rest.
    fn worth_watching<'s>(
        &self,
        wanted: &Resources,
        rivals: &Rivals<'s>,
        ahead: &[&'s OtherStep],
    ) -> Vec<&'s OtherStep> {
        let near: Vec<&OtherStep> =
            ahead.iter().rev().filter(|it| touch(&it.claim, wanted)).copied().collect();
        let doubling = std::iter::successors(Some(1), |count| Some(count * 2));
        for few in doubling
            .take_while(|count| count / 2 < near.len())
            .map(|count| &near[..count.min(near.len())])
        {
            let held = Held { awaited: total(few.iter().map(|it| &it.claim)), ..Held::default() };
            if matches!((self.planner)(&held), Err(NoPlan::Busy(_))) {
                return few.into();
            }
        }
        let mut watched = [&rivals.holders, ahead].concat();
        watched.sort_by_key(|step| !touch(&step.claim, wanted));
        watched
    }

    fn record(&self, held: &Held) -> Record {
        let share = |resources| Share::of(self.ledger.node, resources);
        let joint = |launch| Joint {
            launch,
            planned_with: [&held.all, &held.by_other_users, &held.awaited].map(share),
            planned_pins: held.pinned.clone(),
        };
        Record {
            version: record::VERSION,
            name: shortened(&self.applicant.name),
            uid: self.applicant.uid,
            since: seconds_since_1970(),
            ancestors: self.ledger.lineage.holders.clone(),
            joint: self.applicant.launch.clone().map(joint),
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
            let mark = (kind == Kind::Holds).then(|| Mark::of(&state.key, &name));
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
            let _ = self.ledger.survey(state, self.applicant.uid, None).sweep(listing);
        }
        let (job, step) = (scope.job.clone(), scope.step_id(number));
        Ok(Name { arrival: self.arrival, job, step, serial: 0, kind })
    }

    fn out_of_patience(&self, obstacles: &str) -> Refusal {
        let when = match self.applicant.patience.filter(|time| !time.is_zero()) {
            Some(time) => format!("could not start within {} s", time.as_secs_f64()),
            None => "cannot start at once".into(),
        };
        Refusal::new(format!("the step {when}, as --immediate demands"))
            .detail(format!("it would be waiting for {obstacles}"))
            .remedy("leave out --immediate to wait, or see `stepctl steps`")
    }
}

fn ensure_no_deadlock(
    survey: &Survey,
    listing: &Listing,
    rivals: &Rivals,
    wanted: &Resources,
) -> Result<(), Failure> {
    let waiters = survey.read(listing, |name| name.kind == Kind::Waits)?;
    let Some(holder) = rivals.deadlock(wanted, &waiters) else { return Ok(()) };
    Err(Refusal::new(format!("the step would wait for ever for {}", obstacles::describe(wanted)))
        .detail(format!(
            "step {} holds that, and a step inside it waits for what one around this step holds",
            holder.id
        ))
        .remedy("have the outer steps ask for all that the steps inside them will need")
        .into())
}

fn ranks_differ() -> Refusal {
    Refusal::new("the ranks of this launch do not all ask for the same")
        .remedy("give every rank's steprun the same flags")
}

/// Steps that collided must not try again in step. The clock's last digits are random enough.
fn back_off(collisions: u32) {
    let longest = 200_000 << collisions.min(8);
    std::thread::sleep(Duration::from_nanos(name::now().wrapping_mul(0x9e37_79b9) % longest));
}
