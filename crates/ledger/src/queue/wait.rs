//! A step's place in the queue, and whom it sleeps on.

use std::time::Instant;

use steprun_plan::message::{Notice, Refusal};
use steprun_plan::{Held, NoPlan, Resources};

use super::{Admission, Failure};
use crate::name::Kind;
use crate::nesting::OtherSteps;
use crate::obstacles::{self, Outsider, total, touch};
use crate::record::{Claim, Posted, Record};
use crate::state::State;
use crate::survey::{Listing, OtherStep, Survey};
use crate::wake_fifo::LONGEST_DELAY;

/// What a step is short of, and who has it.
pub struct Obstacles<'s> {
    pub wanted: Resources,
    pub others: OtherSteps<'s>,
    pub ahead: Vec<&'s OtherStep>,
    pub outsiders: Vec<Outsider>,
    /// The rank of our launch that is first in the queue, whose turn is ours.
    pub first_rank: Option<&'s OtherStep>,
    /// Whether only the waiters ahead, or outsiders, keep it out.
    pub fits_what_is_free: bool,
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
        let watched = self.worth_watching(obstacles).into_iter().chain(obstacles.first_rank);
        let fifos: Vec<_> = watched.map(OtherStep::fifo).collect();
        // Nothing tells us if the waiters for whom something is kept free are stopped, if an outsider
        // has ended, or if another rank of our launch has taken the hold since we looked.
        let polls = obstacles.fits_what_is_free || self.request.launch.is_some();
        let soon = polls.then(|| Instant::now() + LONGEST_DELAY);
        let deadline = self.deadline().into_iter().chain(soon).min();
        // A suspended step lets others pass, and has its old place when it continues.
        Ok(self.sleeper.sleep(&fifos, deadline, |canceller| {
            if let (Some(place), Some(sender)) = (self.place.take(), canceller) {
                let id = &place.name.step;
                let text = format!("step {id} was cancelled by {sender} while it waited");
                (self.calls.say)(&Notice::warning(text));
            }
        })?)
    }

    fn queue_for(
        &mut self,
        state: &State,
        listing: &Listing,
        obstacles: &Obstacles,
    ) -> Result<(), Failure> {
        let Obstacles { wanted, others, ahead, outsiders, .. } = obstacles;
        let needed = || (self.planner)(&Held::default()).map(|plan| plan.hold).unwrap_or_default();
        let explain = |needed: &Resources| {
            obstacles::explain(wanted, needed, &others.holders, ahead, outsiders)
        };
        let in_the_way = others.holders.iter().filter(|holder| touch(&holder.claim, wanted));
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
            let (claim, uses) = (Claim::of(node, &awaited), Claim::of(node, &needed));
            let record = Record { claim, uses, ..self.record(&Held::default()) };
            let place = self.post(state, listing, Kind::Waits, &record)?;
            let id = &self.place.insert(place).name.step;
            if std::mem::replace(&mut self.awaited, awaited).is_empty() {
                (self.calls.before_waiting)(id).map_err(Failure::Refused)?;
                self.told_of_outsiders = !outsiders.is_empty();
                (self.calls.say)(&Notice::note(format!(
                    "step {id} is waiting for {}",
                    explain(&needed)
                )));
            }
        }
        if !outsiders.is_empty() && !std::mem::replace(&mut self.told_of_outsiders, true) {
            (self.calls.say)(&Notice::note(format!(
                "it is now waiting for {}",
                explain(&needed())
            )));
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
