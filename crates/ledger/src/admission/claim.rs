//! Takes the CPUs, GPUs and memory that a step's plan needs, without a lock.
//!
//! A step writes a record of these resources in the ledger, and only then reads the other steps'
//! records again to look for a clash. Of two steps that race for one GPU, at least the second sees
//! the first. That step withdraws its record, pauses briefly and plans again.
//!
//! A lock would be simpler, but whoever had it could keep every other step from starting: another
//! user, a step that is stopped with Ctrl-Z, or a step that waits for a GPU driver that hangs.

use std::rc::Rc;
use std::time::Duration;

use steprun_plan::message::Refusal;
use steprun_plan::{Held, NoPlan, Plan, Resources, TakeLast};

use super::{Admission, AdmissionError, Attempt};
use crate::mark;
use crate::name::{self, Kind};
use crate::nesting::OtherSteps;
use crate::record::{Claim, Record, SharedLaunch, gpu_indices};
use crate::resources::clash;
use crate::state::State;
use crate::survey::Listing;
use crate::ticket::{RunningStep, Ticket};

/// After clashing this many times with steps that start at the same moment, a step accepts being
/// pinned to the same CPUs as another step.
const MAX_PIN_COLLISIONS: u32 = 16;

impl Admission<'_> {
    /// Makes the same plan as another steprun process that shares this step's resources and has
    /// already been admitted, such as another rank of `--per-rank`. Records that this process holds
    /// the plan's resources too.
    pub(super) fn join_launch(
        &mut self,
        state: &Rc<State>,
        listing: &Listing,
        launch: &SharedLaunch,
    ) -> Result<Attempt, AdmissionError> {
        let identities = &self.ledger.identities;
        let [all, by_other_users, awaited] =
            launch.planned_with.each_ref().map(|claim| claim.resolve(identities));
        let pinned = launch.planned_pins.clone();
        let mut held = Held { all, by_other_users, awaited, pinned, ..Held::default() };
        for gpu in gpu_indices(&launch.barely_used, identities) {
            held.take_last.insert(gpu, TakeLast::BarelyUsed);
        }
        // A faulty GPU changes how the other GPUs are named in the tasks' variables, so if the
        // first rank of a `--per-rank` launch saw a fault, this rank has to ask the GPU driver
        // about it as well.
        self.has_seen_faults = launch.has_faulty_gpus;
        if let Some(check) = self.calls.gpus
            && launch.has_faulty_gpus
        {
            OtherSteps::new(self.ledger, &listing.holders, self.user).look_at_gpus(check);
        }
        match (self.planner)(&held) {
            Ok(plan) => self.claim(state, listing, plan, &held, &held.all),
            Err(NoPlan::Refused(refusal)) => Err(refusal.into()),
            Err(NoPlan::Busy(_)) => Err(ranks_differ().into()),
        }
    }

    /// Writes the record of a running step for `plan`, and checks that no other step has taken the
    /// same resources. `planned_with` is all that the planner was given, and `held_by_steps` is
    /// what other steps held.
    pub(super) fn claim(
        &mut self,
        state: &Rc<State>,
        listing: &Listing,
        plan: Plan,
        planned_with: &Held,
        held_by_steps: &Resources,
    ) -> Result<Attempt, AdmissionError> {
        let uses = Resources {
            cpus: plan.cpus.clone(),
            gpus: plan.gpus.clone(),
            memory: plan.memory.unwrap_or_default(),
            ..Resources::default()
        };
        let mut record = Record {
            tasks: plan.tasks.len(),
            claim: Claim::of(self.ledger.node, &plan.hold),
            uses: Claim::of(self.ledger.node, &uses),
            pinned: self.pinned_cpus(&plan),
            ..self.new_record(planned_with)
        };
        let kind = if plan.hold.is_empty() { Kind::Runs } else { Kind::Holds };
        if kind == Kind::Holds {
            record.pid_namespace = mark::namespace_of_marks();
        }
        let running = RunningStep::new(state, self.write_record(state, listing, kind, &record)?)?;
        if self.collides(state, listing, &record, &plan, held_by_steps)? {
            drop(running);
            self.collisions += 1;
            pause_after_collision(self.collisions);
            return Ok(Attempt::TryAgain);
        }
        let waited_before = self.request.predecessor.as_ref().map(|earlier| earlier.waited);
        let waited = waited_before.unwrap_or_default() + self.arrived.elapsed();
        let ticket = Ticket::new(running, self.ledger.lineage.clone(), waited);
        Ok(Attempt::Admitted(Box::new((ticket, plan))))
    }

    /// Whether the step's new `record` clashes with records written since the ledger was listed as `before`.
    fn collides(
        &self,
        state: &State,
        before: &Listing,
        record: &Record,
        plan: &Plan,
        held_before: &Resources,
    ) -> Result<bool, AdmissionError> {
        let checks_pins = !record.pinned.is_empty()
            && record.shared_launch.is_none()
            && self.collisions < MAX_PIN_COLLISIONS;
        if plan.hold.is_empty() && !checks_pins {
            return Ok(false);
        }
        let survey = self.ledger.survey(state, self.user, self.name.as_ref());
        let listing = survey.list_reusing(&before.holders)?;
        if checks_pins && self.pins_collide(&record.pinned, before, &listing)? {
            return Ok(true);
        }
        let (own_ranks, other_steps): (Vec<_>, Vec<_>) =
            listing.holders.iter().partition(|step| self.launch_shared_with(step).is_some());
        if own_ranks.iter().any(|rank| rank.record.shared_launch != record.shared_launch) {
            return Ok(true);
        }
        if own_ranks.iter().any(|rank| rank.record.claim != record.claim) {
            return Err(ranks_differ().into());
        }
        let held = OtherSteps::new(self.ledger, other_steps, self.user).held();
        if plan.hold.is_empty() || held.all == *held_before {
            return Ok(false);
        }
        // Memory and a job's count of CPUs are amounts, so only the planner can tell if enough of
        // them is still free for this step.
        Ok(clash(self.ledger.node, &held.all, &plan.hold) || (self.planner)(&held).is_err())
    }
}

fn ranks_differ() -> Refusal {
    Refusal::bad_launcher("the ranks of this launch do not all ask for the same")
        .remedy("give every rank's steprun the same flags")
}

/// Sleeps for a random time that grows with each collision, so that two steps do not collide for ever.
fn pause_after_collision(collisions: u32) {
    let longest_nanoseconds = 200_000 << collisions.min(8);
    // The last digits of the clock are random enough for the pause after two steps have claimed the
    // same resources at once.
    let random = name::now().wrapping_mul(0x9e37_79b9);
    std::thread::sleep(Duration::from_nanos(random % longest_nanoseconds));
}
