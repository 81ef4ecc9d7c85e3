//! Taking a hold, or waiting for one, with no lock that a stopped process could sit on.
//!
//! A step posts its claim, and only then checks it against everyone else's. Of two steps that race,
//! at least the second sees the first, takes its claim back, and plans again.

use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::bell::Sleeper;
use super::counter::next_number;
use super::directory::Directory;
use super::name::{self, Kind, Name, Scope};
use super::record::{self, Posted, Record, Share};
use super::survey::{self, GpuNames, Rival, Survey, describe, describe_obstacles, of_kind};
use super::{Applicant, seconds_since_1970, shortened};
use crate::message::{Notice, Refusal, Voice};
use crate::node::Node;
use crate::plan::{Held, NoPlan, Plan, Resources};

/// A directory of more names than this is swept only by every so many steps.
const FEW_NAMES: usize = 8;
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

pub type Planner<'a> = &'a dyn Fn(&Held) -> Result<Plan, NoPlan>;

/// One step on its way in.
pub struct Entrant<'a> {
    directory: &'a Rc<Directory>,
    survey: Survey<'a>,
    node: &'a Node,
    applicant: &'a Applicant,
    arrival: u64,
    /// The name of our last record. A step gets its id only once it is known not to be refused.
    name: Option<Name>,
    /// Our place in the queue. What we wait for only grows: if it could shrink, later steps could
    /// take the CPUs while we wait for a GPU and the GPU while we wait for CPUs, for ever.
    place: Option<Posted>,
    awaited: Resources,
}

impl<'a> Entrant<'a> {
    pub fn new(
        directory: &'a Rc<Directory>,
        scope: &'a Scope,
        node: &'a Node,
        applicant: &'a Applicant,
    ) -> Self {
        let survey = Survey { directory, scope, gpus: GpuNames::new(node), user: applicant.uid };
        let (arrival, awaited) = (name::now(), Resources::default());
        Self { directory, survey, node, applicant, arrival, name: None, place: None, awaited }
    }

    pub fn enter(
        mut self,
        voice: Voice,
        planner: Planner,
        before_waiting: &dyn Fn() -> anyhow::Result<()>,
    ) -> Result<(Posted, Plan), Failure> {
        let deadline = self.applicant.patience.and_then(|time| Instant::now().checked_add(time));
        let mut sleeper = Sleeper::default();
        let mut collisions = 0;
        loop {
            let names = self.others()?;
            let holders = self.survey.rivals(of_kind(&names, Kind::Holds))?;
            let mut held = self.survey.held(&holders, &[]);
            let mut outcome = match planner(&held) {
                Ok(plan) if plan.hold.is_empty() => {
                    return Ok((self.post_running(Kind::Runs, &plan, &names)?, plan));
                }
                outcome => outcome,
            };
            let waiters = self.earlier_waiters(&names)?;
            if !waiters.is_empty() {
                held = self.survey.held(&holders, &waiters);
                outcome = planner(&held);
            }
            match outcome {
                Err(NoPlan::Refused(refusal)) => return Err(Failure::Refused(refusal.into())),
                Ok(plan) => {
                    let claim = self.post_running(Kind::Holds, &plan, &names)?;
                    if let Some(plan) = self.confirm(plan, &held, &waiters, planner)? {
                        return Ok((claim, plan));
                    }
                    drop(claim);
                    collisions += 1;
                    back_off(collisions);
                }
                Err(NoPlan::Busy(wanted)) => {
                    let obstacles = || describe_obstacles(&wanted, &holders, &waiters);
                    if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                        return Err(Failure::Refused(
                            self.out_of_patience(&wanted, &obstacles()).into(),
                        ));
                    }
                    let is_news = self.awaited.is_empty();
                    let id = self.queue_for(&wanted, &names)?;
                    if is_news {
                        before_waiting().map_err(Failure::Refused)?;
                        let (what, why) = (describe(&wanted), obstacles());
                        voice
                            .say(&Notice::note(format!("step {id} is waiting for {what} ({why})")));
                    }
                    let watched = worth_watching(&wanted, &holders, &waiters);
                    // A suspended step lets others pass, and has its old place when it continues.
                    sleeper.sleep(self.directory, &watched, deadline, || self.place = None)?;
                }
            }
        }
    }

    fn others(&self) -> io::Result<Vec<Name>> {
        let mut names = survey::list(self.directory)?;
        names.retain(|name| !self.name.as_ref().is_some_and(|ours| ours.is_same_step(name)));
        Ok(names)
    }

    fn earlier_waiters(&self, names: &[Name]) -> io::Result<Vec<Rival>> {
        let is_earlier = |name: &&Name| match &self.name {
            Some(ours) => *name < ours,
            None => name.arrival < self.arrival,
        };
        self.survey.rivals(of_kind(names, Kind::Waits).filter(is_earlier))
    }

    /// The plan, if the claim that we have posted for it stands beside those posted meanwhile.
    fn confirm(
        &self,
        plan: Plan,
        planned_for: &Held,
        waiters: &[Rival],
        planner: Planner,
    ) -> io::Result<Option<Plan>> {
        let holders = self.survey.rivals(of_kind(&self.others()?, Kind::Holds))?;
        let held = self.survey.held(&holders, waiters);
        if held == *planned_for {
            return Ok(Some(plan));
        }
        Ok(planner(&held).ok().filter(|again| again.hold == plan.hold))
    }

    /// Returns the step's id.
    fn queue_for(&mut self, wanted: &Resources, names: &[Name]) -> io::Result<String> {
        let awaited = survey::either(&self.awaited, wanted);
        let place = match self.place.take() {
            Some(place) if awaited == self.awaited => place,
            _kept_until_replaced => {
                let record = Record { claim: Share::of(self.node, &awaited), ..self.record() };
                self.post(Kind::Waits, &record, names)?
            }
        };
        self.awaited = awaited;
        Ok(self.place.insert(place).name.step.clone())
    }

    fn post_running(&mut self, kind: Kind, plan: &Plan, names: &[Name]) -> io::Result<Posted> {
        let record = Record {
            tasks: plan.tasks.len(),
            claim: Share::of(self.node, &plan.hold),
            uses: Share::new(self.node, &plan.cpus, &plan.gpus, plan.memory.unwrap_or_default()),
            ..self.record()
        };
        self.post(kind, &record, names)
    }

    fn record(&self) -> Record {
        Record {
            version: record::VERSION,
            name: shortened(&self.applicant.name),
            uid: self.applicant.uid,
            since: seconds_since_1970(),
            ..Record::default()
        }
    }

    fn post(&mut self, kind: Kind, record: &Record, names: &[Name]) -> io::Result<Posted> {
        let mut name = match self.name.take() {
            Some(name) => name.with_kind(kind),
            None => self.first_name(kind, names)?,
        };
        let mut spoilt = 0;
        loop {
            name.serial = name.serial.wrapping_add(1);
            self.name = Some(name.clone());
            match Posted::new(self.directory, name.clone(), record.clone()) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => spoilt += 1,
                posted => return posted,
            }
            if spoilt == MAX_SPOILT_NAMES {
                return Err(io::Error::other("another process keeps taking our records' names"));
            }
        }
    }

    fn first_name(&self, kind: Kind, names: &[Name]) -> io::Result<Name> {
        let scope = self.survey.scope;
        // An id is in use only if someone has tampered with the counter.
        let in_use = |id: &str| names.iter().any(|name| name.job == scope.job && name.step == id);
        let mut number = next_number(self.directory, scope)?;
        for _ in names {
            if !in_use(&scope.step_id(number)) {
                break;
            }
            number = next_number(self.directory, scope)?;
        }
        if names.len() <= FEW_NAMES || number % SWEEP_EVERY == 0 {
            survey::sweep(self.directory, names.iter());
        }
        let (job, step) = (scope.job.clone(), scope.step_id(number));
        Ok(Name { arrival: self.arrival, job, step, serial: 0, kind })
    }

    fn out_of_patience(&self, wanted: &Resources, obstacles: &str) -> Refusal {
        let when = match self.applicant.patience.filter(|time| !time.is_zero()) {
            Some(time) => format!("could not start within {} s", time.as_secs_f64()),
            None => "cannot start at once".into(),
        };
        Refusal::new(format!("the step {when}, as --immediate demands"))
            .detail(format!("it would be waiting for {} ({obstacles})", describe(wanted)))
            .remedy("leave out --immediate to wait, or see `stepctl steps`")
    }
}

/// The records whose end could let us in. Behind a waiter that claims all we could use, only its
/// own matters: so a release wakes the head of a long queue, and not the rest.
fn worth_watching<'r>(
    wanted: &Resources,
    holders: &'r [Rival],
    waiters: &'r [Rival],
) -> Vec<&'r Name> {
    if let Some(just_ahead) = waiters.iter().rfind(|waiter| waiter.covers(wanted)) {
        return vec![&just_ahead.name];
    }
    let mut watched: Vec<&Rival> = holders.iter().chain(waiters).collect();
    watched.sort_by_key(|rival| !rival.touches(wanted));
    watched.into_iter().map(|rival| &rival.name).collect()
}

/// Steps that collided must not try again in step. The clock's last digits are random enough.
fn back_off(collisions: u32) {
    let longest = 200_000 << collisions.min(8);
    std::thread::sleep(Duration::from_nanos(name::now().wrapping_mul(0x9e37_79b9) % longest));
}
