//! `--dependency`: makes a step wait until detached steps have ended in the way that it asks for.
//!
//! The waiting step has a record in the ledger, so that it has an id and `stepctl` can list and
//! cancel it. That record holds nothing and has no place in the queue.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use steprun_discover::machine::driver;
use steprun_ledger::{JobLedger, Predecessor, Ticket};
use steprun_plan::message::{Notice, Refusal, printable};
use steprun_plan::{Allocation, Plan};

use super::batch;
use super::find::{self, DetachedStep};
use super::folder::Ending;
use crate::exec::supervise::messages::Messages;
use crate::exec::supervise::signals::{self, Signals};
use crate::exit;
use crate::spec::{Dependencies, DependencyType};
use crate::step::Step;
use crate::step::admit::{self, Admission};
use crate::step::confine::Confiner;
use crate::step::facts::Facts;
use crate::step::lookup::Candidate;
use crate::step::observer::{Observer, TaskEnd};

/// How often a step with `--dependency` checks whether the steps that it depends on have ended.
/// Their status files are locked until then, but a file lock cannot be waited for together with
/// other locks and with signals.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// The most bytes of a step's list of dependencies that `stepctl steps` shows.
const MAX_SHOWN_BYTES: usize = 50;

/// How the wait for a step's dependencies has ended.
pub enum WaitOutcome {
    /// The conditions of `--dependency` were met from the start, so the step has not waited.
    AlreadyMet,
    /// The conditions of `--dependency` are now met. The ticket is the step's record in the ledger,
    /// by which `stepctl` listed the step while it waited.
    Waited(Box<Ticket>),
    /// A signal has ended the step's wait for `--dependency`, and steprun must exit with this
    /// status.
    Cancelled(u8),
}

/// Waits until the conditions in `dependencies` are met, and refuses the step if they cannot be.
/// A dry run checks the conditions, and does not wait.
pub fn wait(step: Step<'_>, dependencies: &Dependencies) -> Result<WaitOutcome> {
    if let Some(name) = dependencies.type_of_slurm_only {
        // Inside a job, srun accepts a dependency type such as `singleton` and ignores it. steprun
        // does the same, so that a command line written for srun keeps working.
        if step.facts.allocation.slurm.is_some() && dependencies.conditions.is_empty() {
            return Ok(WaitOutcome::AlreadyMet);
        }
        let cause = format!("steprun does not have Slurm's dependency type {name}");
        bail!(Refusal::bad_flag(cause).remedy(Dependencies::REMEDY));
    }
    let mut conditions = Conditions::resolve(step.facts, dependencies)?;
    if conditions.check()? {
        return Ok(WaitOutcome::AlreadyMet);
    }
    let awaited = conditions.text();
    if step.spec.is_dry_run() {
        step.logger.say(&Notice::note(format!("the step would first wait for {awaited}")));
        return Ok(WaitOutcome::AlreadyMet);
    }
    if step.spec.step.immediate == Some(0) {
        bail!(conditions.out_of_patience());
    }
    ensure_can_ever_start(step)?;
    driver::release();

    let signals = Signals::block()?;
    let mut ticket = admit::list_without_hold(step, Some(shortened(&awaited)))?;
    let id = ticket.step_id.clone();
    step.logger.say(&Notice::note(format!("step {id} is waiting for {awaited}")));
    step.observer.queued(&step.facts.allocation, &id);
    let messages = Messages::new(step.logger, format!("step {id} ({})", step.spec.step_name()));
    signals.name_canceller(messages, step.spec.sweep.detach);

    let began = Instant::now();
    let patience = step.spec.step.immediate.map(|seconds| Duration::from_secs(seconds.into()));
    while !conditions.check()? {
        if patience.is_some_and(|patience| began.elapsed() >= patience) {
            bail!(conditions.out_of_patience());
        }
        if ticket.is_unlisted() {
            // If the waiting step's record in the ledger cannot be written now, the next round of
            // the wait tries again.
            let _ = ticket.list_again();
        }
        match signals.wait(None, Some(Instant::now() + CHECK_INTERVAL))? {
            Some(libc::SIGTSTP) => signals::suspend(),
            Some(signal) if signals::asks_to_end(signal) => {
                drop(ticket);
                signals.die_if_interrupted();
                return Ok(WaitOutcome::Cancelled(exit::for_signal(signal)));
            }
            _ => {}
        }
    }
    signals.original_mask.thread_set_mask()?;
    Ok(WaitOutcome::Waited(ticket.into()))
}

/// Refuses a step that asks for more than the machine has, so that the mistake shows before the
/// wait. The program and the files are not checked, because an earlier step may still make them.
fn ensure_can_ever_start(step: Step<'_>) -> Result<()> {
    let facts = step.facts;
    if !step.spec.sweep.is_sweep() {
        step.spec.ensure_can_launch()?;
    }
    // In a job, the step may be spread over several nodes, which is worked out only at launch. So
    // the request is checked against this one node only outside a job.
    if facts.allocation.job.is_none() {
        let confiner = Confiner::find(&facts.config, &facts.node, None)?;
        Admission::new(step, &facts.request, &confiner.enforceable())?;
    }
    Ok(())
}

/// Cuts a long list of dependencies after a whole step id, for `stepctl steps`.
fn shortened(awaited: &str) -> String {
    if awaited.len() <= MAX_SHOWN_BYTES {
        return awaited.into();
    }
    let last_whole_id = awaited[..MAX_SHOWN_BYTES].rfind([':', ',', '?']).unwrap_or(0);
    format!("{} and more", &awaited[..last_whole_id])
}

/// The conditions of `--dependency` that are not yet known to be met, with their steps looked up.
struct Conditions {
    open: Vec<Condition>,
    is_any_enough: bool,
    /// Whether a name in `--dependency` stands for more than one step.
    has_shared_name: bool,
}

/// One condition of `--dependency`. A name may stand for several steps, which must all comply.
struct Condition {
    kind: DependencyType,
    /// The steps that this condition of `--dependency` names, and that have not yet ended in the
    /// way that the condition requires.
    steps: Vec<DetachedStep>,
    /// Says how an earlier step has ended, if that ending has made this condition of `--dependency`
    /// impossible to meet.
    failure: Option<String>,
}

impl Conditions {
    fn resolve(facts: &Facts, dependencies: &Dependencies) -> Result<Self> {
        let job = facts.allocation.job.as_deref();
        let words: Vec<&str> =
            dependencies.conditions.iter().map(|dependency| dependency.step.as_str()).collect();
        let ledger = JobLedger::of(facts.config.state_dir.as_deref(), &facts.allocation)?;
        let remedy =
            "--dependency takes the id or the name of a step that you started with --async";
        let found = find::each(job, &words, &ledger, &facts.node, remedy)?;
        let mut open = Vec::new();
        for (dependency, found) in dependencies.conditions.iter().zip(found) {
            let steps = batch::of(job, &dependency.step, found)?;
            open.push(Condition { kind: dependency.kind, steps, failure: None });
        }
        let has_shared_name = open.iter().any(|condition| condition.steps.len() > 1);
        Ok(Self { open, is_any_enough: dependencies.is_any_enough, has_shared_name })
    }

    /// Checks the steps that `--dependency` names. Returns true if the dependent step may start,
    /// false if the step must wait longer, and a refusal if the step can never start.
    fn check(&mut self) -> Result<bool> {
        for condition in &mut self.open {
            condition.update()?;
        }
        if self.is_any_enough && self.open.iter().any(Condition::is_met) {
            return Ok(true);
        }
        self.open.retain(|condition| !condition.is_met());

        let failures: Vec<&String> =
            self.open.iter().filter_map(|condition| condition.failure.as_ref()).collect();
        let tolerated = if self.is_any_enough { self.open.len() - 1 } else { 0 };
        if failures.len() > tolerated {
            let mut refusal =
                Refusal::cannot_start("the dependency cannot be met, so the step does not run");
            for failure in failures {
                refusal = refusal.detail(failure);
            }
            let mut remedy = String::from("`stepctl logs` shows a step's output");
            if self.has_shared_name {
                remedy += "; to depend on only some steps of a name, give their ids";
            }
            bail!(refusal.remedy(remedy));
        }
        Ok(self.open.is_empty())
    }

    /// Formats the conditions of `--dependency` that are not met yet, with step ids in place of
    /// names, such as `afterok:3:4,afterany:7`.
    fn text(&self) -> String {
        let mut texts = Vec::new();
        for condition in self.open.iter().filter(|condition| condition.failure.is_none()) {
            let ids: Vec<&str> = condition.steps.iter().map(Candidate::id).collect();
            texts.push(format!("{}:{}", condition.kind, ids.join(":")));
        }
        texts.join(if self.is_any_enough { "?" } else { "," })
    }

    /// Returns the refusal for a step whose `--immediate` has run out.
    fn out_of_patience(&self) -> Refusal {
        let mut refusal = Refusal::busy("the dependency is not met yet");
        for step in self.open.iter().flat_map(|condition| &condition.steps) {
            refusal = refusal.detail(format!("{} has not ended", named(step)));
        }
        refusal.remedy("to wait for it, leave out --immediate")
    }
}

impl Condition {
    fn is_met(&self) -> bool {
        self.steps.is_empty() && self.failure.is_none()
    }

    /// Drops from this `--dependency` condition the steps that have ended, and notes a failure if
    /// one of them did not end as the condition requires.
    fn update(&mut self) -> Result<()> {
        for step in std::mem::take(&mut self.steps) {
            let Some(ending) = step.folder.ending()? else {
                self.steps.push(step);
                continue;
            };
            let complies = match self.kind {
                DependencyType::AfterOk => ending == Ending::Exited(0),
                DependencyType::AfterNotOk => ending != Ending::Exited(0),
                DependencyType::AfterAny => true,
            };
            if !complies {
                let how = match ending {
                    Ending::Exited(status) => format!("ended with status {status}"),
                    Ending::Lost => "is lost".into(),
                };
                self.failure = Some(format!("{}: {} {how}", self.kind, named(&step)));
            }
        }
        Ok(())
    }
}

/// Formats a step as `step 3 (train)`. A step that an earlier release of steprun started has no
/// known name.
fn named(step: &DetachedStep) -> String {
    match step.name() {
        "" => format!("step {}", step.id),
        name => format!("step {} ({})", step.id, printable(name)),
    }
}

/// Keeps a step listed in the ledger from the end of its wait for `--dependency` until it is queued
/// or admitted under a new record, so that `stepctl` finds the step at every moment. All the step's
/// events are passed on to `inner`.
pub struct RecordKeptUntilAdmission<'a> {
    inner: &'a dyn Observer,
    ticket: RefCell<Option<Ticket>>,
}

impl<'a> RecordKeptUntilAdmission<'a> {
    /// Wraps `inner` so that `ticket`, the step's record in the ledger from its wait for
    /// `--dependency`, lasts until the step has a new record there. Also returns the id that the
    /// step must keep.
    pub fn new(inner: &'a dyn Observer, ticket: Ticket) -> (Self, Predecessor) {
        let predecessor = Predecessor { step_id: ticket.step_id.clone(), waited: Duration::ZERO };
        (Self { inner, ticket: RefCell::new(Some(ticket)) }, predecessor)
    }
}

impl Observer for RecordKeptUntilAdmission<'_> {
    fn queued(&self, job: &Allocation, step_id: &str) {
        self.ticket.take();
        self.inner.queued(job, step_id);
    }

    fn admitted(&self, job: &Allocation, step_id: &str, plan: &Plan) {
        self.ticket.take();
        self.inner.admitted(job, step_id, plan);
    }

    fn task_ended(&self, task: &TaskEnd) {
        self.inner.task_ended(task);
    }

    fn killed_leftovers(&self) {
        self.inner.killed_leftovers();
    }

    fn cancelled(&self) {
        self.inner.cancelled();
    }

    fn add_to_dry_run(&self, plan: &mut serde_json::Value) {
        self.inner.add_to_dry_run(plan);
    }

    fn error(&self, error: &anyhow::Error) {
        self.inner.error(error);
    }
}
