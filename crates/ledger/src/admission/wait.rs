//! Tells the user why a step waits for resources, and sleeps until the step may be able to start.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

use steprun_plan::message::{Notice, Refusal};
use steprun_plan::{Held, NoPlan, Resources};

use super::{Admission, AdmissionError, occupied_ahead};
use crate::explain;
use crate::gpu_check::GpuFindings;
use crate::mark::{self, Mark};
use crate::nesting::OtherSteps;
use crate::queue::StepAhead;
use crate::record::{Claim, OwnRecord, QueueState};
use crate::resources::{compete, describe, total};
use crate::state::State;
use crate::survey::{Listing, OtherStep, Survey};
use crate::wake_fifo::{BlockedSignals, LONGEST_DELAY, wait_for_any};

/// The longest time between two checks, by a step far back in the queue, of whether it may now be
/// able to start.
const LONGEST_INTERVAL: Duration = Duration::from_secs(600);

const OUTSIDERS_HINT: &str =
    "to take a GPU whatever else runs on it, set gres.outsiders = \"ignore\" in the config";

/// What keeps a step from starting, as one reading of the ledger showed it.
pub struct Blockage<'s> {
    /// All the resources that the step could use, of each kind that the step is short of.
    pub wanted: Resources,
    pub others: OtherSteps<'s>,
    /// The waiting steps that this step may not overtake, in the order of the queue.
    pub ahead: Vec<StepAhead<'s>>,
    /// The resources that the other steps hold, and those that the steps ahead in the queue wait
    /// for.
    pub held: Held,
    /// Which GPUs the GPU driver showed to be in use or faulty. Empty if the driver was not asked.
    pub findings: GpuFindings,
    /// Whether the GPU driver was asked which GPUs are in use. The step then asks again every
    /// second while it waits. The steps behind it find its GPUs reserved in the ledger, so they do
    /// not ask the driver.
    pub has_asked_driver: bool,
    /// The modification times of the ledger's directories just before the ledger was read. `None`
    /// if the step was not yet queued then.
    pub last_changes: Option<Vec<SystemTime>>,
    /// The rank of this step's `--per-rank` launch that is first in the queue, if that is another
    /// rank.
    pub first_rank: Option<&'s OtherStep>,
    /// Whether the step fits beside the running steps, so that only the queue, or processes outside
    /// steprun that use GPUs, keep it waiting.
    pub fits_beside_holders: bool,
}

impl<'s> Blockage<'s> {
    /// Returns the steps ahead in the queue that wait for resources which this step wants, nearest
    /// first.
    fn rivals(&self) -> Vec<&StepAhead<'s>> {
        self.ahead.iter().rev().filter(|step| compete(&step.reserved, &self.wanted)).collect()
    }

    /// Returns how often the step checks for changes that no FIFO reports: a process outside
    /// steprun has taken or left a GPU, a step ahead has been stopped, or the order of the queue
    /// has changed. The interval grows so fast with the place in the queue that a queue of any
    /// length makes fewer than three checks a second.
    fn check_interval(&self) -> Option<Duration> {
        if self.has_asked_driver {
            Some(LONGEST_DELAY)
        } else if self.fits_beside_holders {
            let place = self.rivals().len().max(1) as f64;
            Some(LONGEST_DELAY.mul_f64(place * place.sqrt()).min(LONGEST_INTERVAL))
        } else {
            None
        }
    }
}

/// Which messages about its wait a step has already shown.
#[derive(Default)]
pub struct Announced {
    wait: bool,
    /// Whether the step has told the user of a process outside steprun that uses a GPU, or of
    /// another obstacle that the GPU driver showed.
    pub gpu_obstacles: bool,
    /// The steps, killed or with an unreadable record, that the waiting step has already told the
    /// user about.
    troubled_holders: BTreeSet<Mark>,
}

/// The other steps whose end wakes a waiting step from its sleep.
struct Watched<'s> {
    steps: Vec<&'s OtherStep>,
    /// True if `steps` are earlier steps of the same user, which must start or leave before this step can
    /// start. No change in the order between users can then let this step start.
    are_predecessors: bool,
}

/// What woke a step that was sleeping while it waited for resources.
#[derive(PartialEq)]
enum WakeUp {
    /// The sleep reached its deadline, and none of the steps whose end it waited for has ended.
    Deadline,
    /// The waiting step woke before its deadline: a step in its way may have ended, or something
    /// else may have changed.
    Event,
}

impl Admission<'_> {
    /// Returns the time at which `--immediate` ends the wait.
    fn deadline(&self) -> Option<Instant> {
        self.arrived.checked_add(self.request.patience?)
    }

    /// Returns the modification times of the ledger's directories, if the step is in the queue.
    pub(super) fn last_changes_if_queued(&self, state: &State) -> Option<Vec<SystemTime>> {
        if self.place.record.is_some() { Some(last_changes(state)) } else { None }
    }

    /// Takes or keeps the step's place in the queue, and sleeps until the ledger is worth reading again.
    pub(super) fn wait(
        &mut self,
        survey: &Survey,
        listing: &Listing,
        blockage: &Blockage,
    ) -> Result<(), AdmissionError> {
        if self.deadline().is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(self.out_of_patience(blockage).into());
        }
        let was_queued = self.place.record.is_some();
        let queue_state = self.state_with_outsiders(blockage, &blockage.findings);
        self.write_waiting_record(survey.state, listing, &blockage.wanted, queue_state)?;
        self.announce_wait(blockage)?;
        if blockage.others.is_inside_a_holder() {
            // A deadlock is looked for in a listing of the ledger made after this step was queued.
            // Of two nested steps that arrive together, at least one then sees the other.
            if !was_queued {
                return Ok(());
            }
            ensure_no_deadlock(survey, listing, blockage)?;
        }
        if let Some(check) = self.calls.gpus
            && !blockage.has_asked_driver
        {
            check.rest();
        }

        let watched = self.steps_to_watch(blockage);
        let has_nothing_to_watch = watched.steps.is_empty() && !blockage.has_asked_driver;
        let interval =
            if has_nothing_to_watch { Some(LONGEST_DELAY) } else { blockage.check_interval() };
        let latest = self.deadline().into_iter().chain(self.next_look_for_ranks()).min();
        loop {
            let next_check = interval.map(|interval| Instant::now() + interval);
            let wake_at = latest.into_iter().chain(next_check).min();
            if self.sleep(&watched.steps, wake_at)? == WakeUp::Event
                || wake_at != next_check
                || self.has_anything_changed(survey.state, blockage, &watched)
            {
                return Ok(());
            }
        }
    }

    /// Returns what this step tells the queue about GPUs that processes outside steprun occupy:
    /// those in the GPU driver's `findings`, and those that the steps ahead have reported.
    fn state_with_outsiders(&self, blockage: &Blockage, findings: &GpuFindings) -> QueueState {
        let occupied = total([&findings.occupied(), &occupied_ahead(&blockage.ahead)]);
        self.queue_state(occupied, &blockage.wanted)
    }

    /// Sleeps until one of the `watched` steps may have ended, or until `deadline`.
    fn sleep(
        &mut self,
        watched: &[&OtherStep],
        deadline: Option<Instant>,
    ) -> Result<WakeUp, AdmissionError> {
        // The descriptor for signals is opened first, because the FIFOs that report other steps'
        // ends may use up all descriptors.
        let signals =
            if self.calls.sleep.is_none() { Some(BlockedSignals::block()?) } else { None };
        let records: Vec<_> = watched.iter().map(|step| step.record_to_sleep_on()).collect();
        let fifos = self.fifo_watcher.open(&records);
        let deadline = deadline.into_iter().chain(fifos.look_again_at).min();
        let mut descriptors = fifos.descriptors();
        // `stepctl update` wakes a step through the step's own FIFO.
        descriptors.extend(self.place.record.as_ref().and_then(OwnRecord::fifo));
        descriptors.extend(signals.as_ref().map(BlockedSignals::descriptor));

        let mut has_event = fifos.look_again_at.is_some();
        let is_ready = match self.calls.sleep {
            Some(sleep_hook) => {
                has_event |= sleep_hook(&descriptors, deadline).map_err(AdmissionError::Refused)?;
                wait_for_any(&descriptors, Some(Instant::now()))?
            }
            None => wait_for_any(&descriptors, deadline)?,
        };
        if let Some(signals) = &signals
            && is_ready.last() == Some(&true)
        {
            self.leave_queue_for_signal(signals)?;
        }
        self.fifo_watcher.note_wake_ups(&fifos, &is_ready);
        if has_event || is_ready.contains(&true) { Ok(WakeUp::Event) } else { Ok(WakeUp::Deadline) }
    }

    /// Removes the step's record from the ledger before a pending signal stops or ends the step, so
    /// that other steps can overtake it in the queue. A stopped step writes the record again when
    /// it continues, and has its old place.
    fn leave_queue_for_signal(&mut self, signals: &BlockedSignals) -> Result<(), AdmissionError> {
        let canceller = signals.canceller()?;
        if let Some(record) = self.place.record.take()
            && let Some(sender) = canceller
        {
            let text =
                format!("step {} was cancelled by {sender} while it waited", record.name().step);
            (self.calls.say)(&Notice::warning(text));
        }
        Ok(())
    }

    /// Returns when a rank of a `--per-rank` launch should read the ledger again. Nothing wakes a
    /// rank if another rank obtained the launch's resources just as this rank was queued. That can
    /// only happen early, so the rank looks after one second, and then each time that its wait has
    /// doubled.
    fn next_look_for_ranks(&self) -> Option<Instant> {
        self.request.launch.as_ref()?;
        Some(Instant::now() + self.arrived.elapsed().max(LONGEST_DELAY))
    }

    /// The periodic check of a sleeping step: whether the ledger is worth reading again.
    fn has_anything_changed(&self, state: &State, blockage: &Blockage, watched: &Watched) -> bool {
        let mut watched_waiters = watched.steps.iter().filter(|step| step.is_waiting());
        if watched_waiters.any(|step| step.launcher.is_some_and(mark::is_stopped))
            || !self.place.is_intact()
        {
            return true;
        }
        let check = if blockage.has_asked_driver { self.calls.gpus } else { None };
        let Some(check) = check else {
            // The order of users in the queue changes with time, and with steps whose end does not
            // wake this step. So the ledger is read again, unless this step waits behind its own
            // user's steps.
            return !watched.are_predecessors;
        };
        if blockage.last_changes != Some(last_changes(state)) {
            return true;
        }
        let findings = blockage.others.look_at_gpus(check);
        let outcome = (self.planner)(&findings.added_to(&blockage.held));
        !matches!(outcome, Err(NoPlan::Busy(_)))
            || findings.ensure_wait_can_end(self.planner).is_err()
            || self.place.published_state() != Some(&self.state_with_outsiders(blockage, &findings))
    }

    /// Chooses the steps whose end could let this step start. If a few earlier steps of the same user would
    /// keep this step out of even an idle job, only those are watched. So the end of a running step wakes
    /// the head of a long queue, and not the whole queue.
    fn steps_to_watch<'s>(&self, blockage: &Blockage<'s>) -> Watched<'s> {
        let mut watched = match self.blocking_predecessors(blockage) {
            Some(steps) => Watched { steps, are_predecessors: true },
            None => {
                let mut steps = blockage.others.holders.clone();
                steps.extend(blockage.ahead.iter().map(|waiter| waiter.step));
                // The steps that have resources which this step wants come first, in case there are
                // too many steps to open the FIFO of each.
                steps.sort_by_key(|step| !compete(&step.claim, &blockage.wanted));
                Watched { steps, are_predecessors: false }
            }
        };
        watched.steps.extend(blockage.first_rank);
        watched
    }

    /// Looks for a few of the nearest steps ahead in the queue that are enough to keep this step
    /// from starting, and that this step can never overtake.
    fn blocking_predecessors<'s>(&self, blockage: &Blockage<'s>) -> Option<Vec<&'s OtherStep>> {
        let mut nearest = blockage.rivals();
        if nearest.is_empty() {
            return None;
        }
        let needed = Claim::of(self.ledger.node, &self.needed());
        nearest.retain(|waiter| self.always_follows(waiter.step, &needed));
        let mut count = 0;
        while count < nearest.len() {
            count = (2 * count).clamp(1, nearest.len());
            let awaited = total(nearest[..count].iter().map(|waiter| &waiter.reserved));
            if matches!((self.planner)(&Held { awaited, ..Held::default() }), Err(NoPlan::Busy(_)))
            {
                // This step sleeps until a step ahead of it leaves the queue. Besides those that
                // are enough to keep it from starting, it watches one more. It is then woken as it
                // moves up the queue, and can begin to check the ledger more often.
                nearest.truncate(count + usize::from(blockage.fits_beside_holders));
                return Some(nearest.iter().map(|waiter| waiter.step).collect());
            }
        }
        None
    }

    /// Whether this step stays behind the waiting step `earlier` however the running steps change.
    /// Another user's step can fall back in the queue, and a step with a time limit can overtake a
    /// larger or longer step.
    fn always_follows(&self, earlier: &OtherStep, needed: &Claim) -> bool {
        if earlier.record.uid != self.user {
            return false;
        }
        let Some(own_limit) = self.request.time_limit else { return true };
        let is_no_longer = earlier.record.time_limit.is_some_and(|it| it <= own_limit.as_secs());
        is_no_longer && earlier.record.uses == *needed
    }

    /// Tells the user why the step waits, when the wait begins and when a new kind of obstacle appears.
    fn announce_wait(&mut self, blockage: &Blockage) -> Result<(), AdmissionError> {
        let has_new_gpu_obstacles =
            !blockage.findings.obstacles.is_empty() && !self.announced.gpu_obstacles;
        let id = self.name.as_ref().map_or("", |name| &name.step);
        let mut notes = Vec::new();
        if !self.announced.wait {
            (self.calls.before_waiting)(id).map_err(AdmissionError::Refused)?;
            notes.push(format!("step {id} is waiting for {}", self.explain(blockage)));
            notes.extend(self.hints(blockage));
        } else if has_new_gpu_obstacles {
            notes.push(format!("step {id} is now waiting for {}", self.explain(blockage)));
        }
        if has_new_gpu_obstacles && blockage.findings.has_outsiders() {
            notes.push(OUTSIDERS_HINT.into());
        }
        for (mark, text) in troubles(blockage) {
            if self.announced.troubled_holders.insert(mark) {
                notes.push(text);
            }
        }
        self.announced.wait = true;
        self.announced.gpu_obstacles |= has_new_gpu_obstacles;
        for note in notes {
            (self.calls.say)(&Notice::note(note));
        }
        Ok(())
    }

    fn explain(&self, blockage: &Blockage) -> String {
        let Blockage { wanted, others, ahead, findings, .. } = blockage;
        explain::wait(wanted, &self.needed(), &others.holders, ahead, &findings.obstacles)
    }

    /// Returns advice on what the user could change to make the step start sooner.
    fn hints(&self, blockage: &Blockage) -> Vec<String> {
        let mut hints = Vec::new();
        if let Some(variable) = self.request.narrowed_by
            && !blockage.wanted.gpus.is_empty()
        {
            let gpus = self.ledger.allocation.gpus.clone();
            let allowed = describe(&Resources { gpus, ..Resources::default() });
            hints.push(format!(
                "the exported {variable} limits this step to {allowed}; unset {variable} to let the \
                 step take any free GPU"
            ));
        }
        if blockage.fits_beside_holders
            && blockage.findings.obstacles.is_empty()
            && occupied_ahead(&blockage.ahead).is_empty()
            && let Some(limit) = blockage.rivals().iter().map(|step| step.passing_limit).min()
        {
            hints.extend(explain::how_to_pass(limit));
        }
        hints
    }

    /// Makes the refusal for a step that has waited for as long as `--immediate` allows.
    fn out_of_patience(&self, blockage: &Blockage) -> Refusal {
        let when = match self.request.patience {
            Some(time) if !time.is_zero() => {
                format!("could not start within {} s", time.as_secs_f64())
            }
            _ => "cannot start at once".into(),
        };
        let mut refusal = Refusal::busy(format!("the step {when}, as --immediate demands"))
            .detail(format!("it would be waiting for {}", self.explain(blockage)))
            .remedy("leave out --immediate to wait, or see `stepctl steps`");
        let mut details = self.hints(blockage);
        if blockage.findings.has_outsiders() {
            details.push(OUTSIDERS_HINT.into());
        }
        details.extend(troubles(blockage).into_iter().map(|(_, text)| text));
        for detail in details {
            refusal = refusal.detail(detail);
        }
        refusal
    }
}

/// Returns an identifying number and a description for each step that is in the waiting step's way,
/// and that was killed or has an unreadable record.
fn troubles(blockage: &Blockage) -> Vec<(Mark, String)> {
    let mut troubles = Vec::new();
    for holder in &blockage.others.holders {
        if compete(&holder.claim, &blockage.wanted)
            && let Some(text) = explain::trouble(holder)
        {
            troubles.push((holder.mark, text));
        }
    }
    troubles
}

/// Returns when a file was last created or removed in each of the ledger's directories.
fn last_changes(state: &State) -> Vec<SystemTime> {
    let directories = state.directories().into_iter().flatten();
    directories.filter_map(|it| it.handle().metadata().ok()?.modified().ok()).collect()
}

/// Refuses a nested step whose wait could never end, because the step in its way is itself waiting
/// for the nested step's parent to end.
fn ensure_no_deadlock(
    survey: &Survey,
    listing: &Listing,
    blockage: &Blockage,
) -> Result<(), AdmissionError> {
    let waiters = survey.read_waiters(listing)?;
    let Some(holder) = blockage.others.deadlock(&blockage.wanted, &waiters) else { return Ok(()) };
    Err(Refusal::busy(format!("the step would wait for ever for {}", describe(&blockage.wanted)))
        .detail(format!(
            "step {} holds that, and a step inside it waits for what one around this step holds",
            holder.id
        ))
        .remedy("have the outer steps ask for all that the steps inside them will need")
        .into())
}
