//! A step's place in the queue, and whom it sleeps on.

use std::time::{Duration, Instant, SystemTime};

use steprun_plan::message::{Notice, Refusal};
use steprun_plan::{Held, NoPlan, Resources};

use super::{Admission, Failure};
use crate::gpu_check::GpuFindings;
use crate::mark;
use crate::name::Kind;
use crate::nesting::OtherSteps;
use crate::obstacles::{self, total, touch};
use crate::record::{Claim, Posted, Record};
use crate::state::State;
use crate::survey::{Listing, OtherStep, Survey};
use crate::wake_fifo::LONGEST_DELAY;

/// The longest time between two checks by a waiter far back in the queue.
const LONGEST_INTERVAL: Duration = Duration::from_secs(600);

const OUTSIDERS_HINT: &str =
    "to take a GPU whatever else runs on it, set gres.outsiders = \"ignore\" in the config";

/// What a step is short of, and who has it.
pub struct Obstacles<'s> {
    pub wanted: Resources,
    pub others: OtherSteps<'s>,
    pub ahead: Vec<&'s OtherStep>,
    /// What `others` hold and `ahead` wait for.
    pub held: Held,
    /// Empty unless the ledger would let the step start, and only the driver's view keeps it out.
    pub findings: GpuFindings,
    /// When the ledger's directories had last changed before they were read.
    pub last_changes: Option<Vec<SystemTime>>,
    /// The rank of our launch that is first in the queue, whose turn is ours.
    pub first_rank: Option<&'s OtherStep>,
    /// Whether only the waiters ahead, or outsiders, keep it out.
    pub fits_what_is_free: bool,
}

impl<'s> Obstacles<'s> {
    /// The earlier waiters that want some of what the step wants, nearest first.
    fn rivals(&self) -> Vec<&'s OtherStep> {
        self.ahead.iter().rev().filter(|it| touch(&it.claim, &self.wanted)).copied().collect()
    }

    /// Whether the step is the one waiter that watches the driver for its GPUs. Later steps that
    /// want the same GPUs find them awaited in the ledger, and so never ask the driver.
    fn is_watcher(&self) -> bool {
        !self.findings.obstacles.is_empty()
    }

    /// How often to check for what no FIFO tells: that an outsider has left, or that a waiter for
    /// which something is kept free has been stopped. The interval grows with the place in the
    /// queue, fast enough that the checks of a queue of any length add up to under three a second.
    fn check_interval(&self) -> Option<Duration> {
        if self.is_watcher() {
            return Some(LONGEST_DELAY);
        }
        let place = self.rivals().len().max(1) as f64;
        self.fits_what_is_free.then(|| LONGEST_DELAY.mul_f64(place.powf(1.5)).min(LONGEST_INTERVAL))
    }
}

impl Admission<'_> {
    fn deadline(&self) -> Option<Instant> {
        self.request.patience.and_then(|time| self.arrived.checked_add(time))
    }

    /// Takes or keeps our place in the queue, and sleeps until it is worth looking again.
    pub(super) fn wait(
        &mut self,
        survey: &Survey,
        listing: &Listing,
        obstacles: &Obstacles,
    ) -> Result<(), Failure> {
        let was_queued = self.place.is_some();
        self.queue_for(survey.state, listing, obstacles)?;
        if obstacles.others.is_inside_a_holder() {
            // From a listing made once we are queued, so that of two that arrive together at
            // least one sees the other.
            if !was_queued {
                return Ok(());
            }
            ensure_no_deadlock(survey, listing, &obstacles.others, &obstacles.wanted)?;
        }
        if let Some(check) = self.calls.gpus
            && !obstacles.is_watcher()
        {
            check.rest();
        }
        let mut watched = self.worth_watching(obstacles);
        watched.extend(obstacles.first_rank);
        let fifos: Vec<_> = watched.iter().map(|step| step.fifo()).collect();
        let reads_ledger_again = watched.is_empty() && !obstacles.is_watcher();
        let latest = self.deadline().into_iter().chain(self.next_look_for_ranks()).min();
        let interval =
            if reads_ledger_again { Some(LONGEST_DELAY) } else { obstacles.check_interval() };
        loop {
            let next_check = interval.map(|interval| Instant::now() + interval);
            let wake_at = latest.into_iter().chain(next_check).min();
            // A suspended step lets others pass, and has its old place when it continues.
            let was_quiet = self.sleeper.sleep(&fifos, wake_at, |canceller| {
                if let (Some(place), Some(sender)) = (self.place.take(), canceller) {
                    let id = &place.name.step;
                    let text = format!("step {id} was cancelled by {sender} while it waited");
                    (self.calls.say)(&Notice::warning(text));
                }
            })?;
            if !was_quiet
                || reads_ledger_again
                || wake_at != next_check
                || self.has_news(survey.state, obstacles, &watched)
            {
                return Ok(());
            }
        }
    }

    /// Nothing tells a rank that another rank of its launch took the hold just as it queued. That can
    /// only happen early, so it looks after a second, and then each time that its wait has doubled.
    fn next_look_for_ranks(&self) -> Option<Instant> {
        self.request.launch.as_ref()?;
        Some(Instant::now() + self.arrived.elapsed().max(LONGEST_DELAY))
    }

    /// Whether the ledger is worth reading again. Finding out takes no longer in a longer queue.
    fn has_news(&self, state: &State, obstacles: &Obstacles, watched: &[&OtherStep]) -> bool {
        let is_stopped =
            |step: &&OtherStep| step.is_waiting() && step.launcher.is_some_and(mark::is_stopped);
        if watched.iter().any(is_stopped) || !self.place.as_ref().is_some_and(Posted::is_intact) {
            return true;
        }
        let Some(check) = self.calls.gpus else { return false };
        if !obstacles.is_watcher() {
            return false;
        }
        if obstacles.last_changes != Some(last_changes(state)) {
            return true;
        }
        let findings = obstacles.others.look_at_gpus(check);
        findings.ensure_wait_can_end(self.planner).is_err()
            || !matches!((self.planner)(&findings.beside(&obstacles.held)), Err(NoPlan::Busy(_)))
    }

    fn queue_for(
        &mut self,
        state: &State,
        listing: &Listing,
        obstacles: &Obstacles,
    ) -> Result<(), Failure> {
        let Obstacles { wanted, others, ahead, findings, .. } = obstacles;
        let needed = || (self.planner)(&Held::default()).map(|plan| plan.hold).unwrap_or_default();
        let explain = |needed: &Resources| {
            obstacles::explain(wanted, needed, &others.holders, ahead, &findings.obstacles)
        };
        let in_the_way = others.holders.iter().filter(|holder| touch(&holder.claim, wanted));
        let troubles =
            in_the_way.filter_map(|holder| Some((holder.mark, obstacles::trouble(holder)?)));
        if self.deadline().is_some_and(|deadline| Instant::now() >= deadline) {
            let mut refusal = self.out_of_patience(&explain(&needed()));
            if findings.has_outsiders() {
                refusal = refusal.detail(OUTSIDERS_HINT);
            }
            return Err(troubles.fold(refusal, |refusal, (_, text)| refusal.detail(text)).into());
        }
        let had_told_of_gpu_obstacles = self.told_of_gpu_obstacles;
        let memory = self.awaited.memory.max(wanted.memory);
        let awaited = Resources { memory, ..total([&self.awaited, wanted]) };
        if awaited != self.awaited || !self.place.as_ref().is_some_and(Posted::is_intact) {
            let (needed, node) = (needed(), self.ledger.node);
            let (claim, uses) = (Claim::of(node, &awaited), Claim::of(node, &needed));
            let record = Record { claim, uses, ..self.record(&Held::default()) };
            let place = self.post(state, listing, Kind::Waits, &record)?;
            let id = &self.place.insert(place).name.step;
            if std::mem::replace(&mut self.awaited, awaited).is_empty() {
                (self.calls.before_waiting)(id).map_err(Failure::Refused)?;
                self.told_of_gpu_obstacles = obstacles.is_watcher();
                (self.calls.say)(&Notice::note(format!(
                    "step {id} is waiting for {}",
                    explain(&needed)
                )));
            }
        }
        if obstacles.is_watcher() && !std::mem::replace(&mut self.told_of_gpu_obstacles, true) {
            (self.calls.say)(&Notice::note(format!(
                "it is now waiting for {}",
                explain(&needed())
            )));
        }
        if findings.has_outsiders() && !had_told_of_gpu_obstacles {
            (self.calls.say)(&Notice::note(OUTSIDERS_HINT));
        }
        for (_, text) in troubles.filter(|(mark, _)| self.told_of.insert(*mark)) {
            (self.calls.say)(&Notice::note(text));
        }
        Ok(())
    }

    /// The steps whose end could let us in. Where a few waiters just ahead would keep us out of
    /// even an idle job, only theirs can: so a release wakes the head of a long queue, not the rest.
    fn worth_watching<'s>(&self, obstacles: &Obstacles<'s>) -> Vec<&'s OtherStep> {
        let Obstacles { wanted, others, ahead, .. } = obstacles;
        let near = obstacles.rivals();
        let doubling = std::iter::successors(Some(1), |count| Some(count * 2));
        for few in doubling
            .take_while(|count| count / 2 < near.len())
            .map(|count| &near[..count.min(near.len())])
        {
            let held = Held { awaited: total(few.iter().map(|it| &it.claim)), ..Held::default() };
            if matches!((self.planner)(&held), Err(NoPlan::Busy(_))) {
                // With one more, a step wakes as it becomes second, and checks more often from then.
                let count = few.len() + usize::from(obstacles.fits_what_is_free);
                return near[..count.min(near.len())].into();
            }
        }
        let mut watched = [&others.holders[..], ahead].concat();
        watched.sort_by_key(|step| !touch(&step.claim, wanted));
        watched
    }

    fn out_of_patience(&self, obstacles: &str) -> Refusal {
        let when = match self.request.patience.filter(|time| !time.is_zero()) {
            Some(time) => format!("could not start within {} s", time.as_secs_f64()),
            None => "cannot start at once".into(),
        };
        Refusal::busy(format!("the step {when}, as --immediate demands"))
            .detail(format!("it would be waiting for {obstacles}"))
            .remedy("leave out --immediate to wait, or see `stepctl steps`")
    }
}

/// Returns when a file was last made or removed in each of the ledger's directories.
pub(super) fn last_changes(state: &State) -> Vec<SystemTime> {
    let directories = state.directories().into_iter().flatten();
    directories.filter_map(|it| it.handle().metadata().ok()?.modified().ok()).collect()
}

fn ensure_no_deadlock(
    survey: &Survey,
    listing: &Listing,
    others: &OtherSteps,
    wanted: &Resources,
) -> Result<(), Failure> {
    let waiters = survey.read(listing, |name| name.kind == Kind::Waits)?;
    let Some(holder) = others.deadlock(wanted, &waiters) else { return Ok(()) };
    Err(Refusal::busy(format!("the step would wait for ever for {}", obstacles::describe(wanted)))
        .detail(format!(
            "step {} holds that, and a step inside it waits for what one around this step holds",
            holder.id
        ))
        .remedy("have the outer steps ask for all that the steps inside them will need")
        .into())
}
