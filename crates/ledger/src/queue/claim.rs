//! A step posts its claim, and only then checks it against everyone else's. Of two steps that race,
//! at least the second sees the first, takes its claim back, and plans again.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use nix::unistd::geteuid;
use steprun_plan::message::Refusal;
use steprun_plan::units::CpuSet;
use steprun_plan::{Held, NoPlan, Plan, Resources, TakeLast};

use super::{Admission, Failure};
use crate::mark;
use crate::name::{self, Kind};
use crate::obstacles::overlap;
use crate::record::{Claim, Joint, Record};
use crate::state::State;
use crate::survey::{Listing, pins};
use crate::ticket::{Running, Ticket};

/// After this many collisions a step no longer plans again only to be pinned elsewhere.
const MAX_PIN_COLLISIONS: u32 = 16;

impl Admission<'_> {
    /// Makes the plan that another rank of our launch has made.
    pub(super) fn join(
        &mut self,
        state: &Rc<State>,
        listing: &Listing,
        joint: &Joint,
    ) -> Result<Option<(Ticket, Plan)>, Failure> {
        let [all, by_other_users, awaited] =
            joint.planned_with.each_ref().map(|it| it.resolve(&listing.identities));
        let pinned = joint.planned_pins.clone();
        let mut held = Held { all, by_other_users, awaited, pinned, ..Held::default() };
        for (gpu, identity) in self.ledger.node.gpu_indices().zip(&listing.identities) {
            if joint.barely_used.contains(identity) {
                held.take_last.insert(gpu, TakeLast::BarelyUsed);
            }
        }
        // A faulty GPU changes how the others are named, so this rank must learn of it too.
        self.has_seen_faults = joint.has_faulty_gpus;
        if let Some(check) = self.calls.gpus
            && joint.has_faulty_gpus
        {
            self.ledger.others(&listing.holders, geteuid().as_raw()).look_at_gpus(check);
        }
        match (self.planner)(&held) {
            Ok(plan) => self.claim(state, listing, plan, &held, &held.all),
            Err(NoPlan::Refused(refusal)) => Err(refusal.into()),
            Err(NoPlan::Busy(_)) => Err(ranks_differ().into()),
        }
    }

    /// `held` is all that the plan was made with, and `by_steps` what the ledger had of that.
    pub(super) fn claim(
        &mut self,
        state: &Rc<State>,
        listing: &Listing,
        plan: Plan,
        held: &Held,
        by_steps: &Resources,
    ) -> Result<Option<(Ticket, Plan)>, Failure> {
        let node = self.ledger.node;
        let record = Record {
            tasks: plan.tasks.len(),
            claim: Claim::of(node, &plan.hold),
            uses: Claim::new(node, &plan.cpus, &plan.gpus, plan.memory.unwrap_or_default()),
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
        if self.collides(state, listing, &record, &plan, by_steps)? || running.record.is_removed() {
            drop(running);
            self.collisions += 1;
            back_off(self.collisions);
            return Ok(None);
        }
        let lineage = self.ledger.lineage.clone();
        let waited_before = self.request.predecessor.as_ref().map(|earlier| earlier.waited);
        let waited = waited_before.unwrap_or_default() + self.arrived.elapsed();
        Ok(Some((Ticket::new(running, self.request, lineage, waited), plan)))
    }

    /// Whether what we have posted clashes with what others have posted since we planned.
    fn collides(
        &self,
        state: &State,
        before: &Listing,
        record: &Record,
        plan: &Plan,
        planned_for: &Resources,
    ) -> Result<bool, Failure> {
        let minds_pins = !record.pinned.is_empty()
            && record.joint.is_none()
            && self.collisions < MAX_PIN_COLLISIONS;
        if plan.hold.is_empty() && !minds_pins {
            return Ok(false);
        }
        let listing = self.ledger.survey(state, geteuid().as_raw(), self.name.as_ref()).list()?;
        if minds_pins && self.pins_collide(&record.pinned, before, &listing)? {
            return Ok(true);
        }
        let (our_ranks, others): (Vec<_>, Vec<_>) =
            listing.holders.iter().partition(|it| self.joint_with(it).is_some());
        if our_ranks.iter().any(|rank| rank.record.joint != record.joint) {
            return Ok(true);
        } else if our_ranks.iter().any(|rank| rank.record.claim != record.claim) {
            return Err(ranks_differ().into());
        }
        let held = self.ledger.others(others, geteuid().as_raw()).held(&[]);
        // Memory, and a count of CPUs, are amounts that only the planner can weigh.
        Ok(!plan.hold.is_empty()
            && held.all != *planned_for
            && (overlap(&held.all, &plan.hold) || (self.planner)(&held).is_err()))
    }
}

fn ranks_differ() -> Refusal {
    Refusal::bad_launcher("the ranks of this launch do not all ask for the same")
        .remedy("give every rank's steprun the same flags")
}

/// Steps that collided must not try again in step. The clock's last digits are random enough.
fn back_off(collisions: u32) {
    let longest = 200_000 << collisions.min(8);
    std::thread::sleep(Duration::from_nanos(name::now().wrapping_mul(0x9e37_79b9) % longest));
}

impl Admission<'_> {
    /// The tasks' CPUs, or none if those are all the job's, which leaves nothing to keep off.
    pub(super) fn pinned(&self, plan: &Plan) -> CpuSet {
        let cpus: CpuSet = plan.tasks.iter().map(|task| &task.cpus).collect();
        if self.ledger.allocation.cpus.is_subset(&cpus) { CpuSet::new() } else { cpus }
    }

    /// Plans again, with the other steps' pins added to `held`.
    pub(super) fn pin_apart(
        &self,
        listing: &Listing,
        plan: Plan,
        held: &mut Held,
    ) -> io::Result<Plan> {
        if !self.pinned(&plan).is_empty() {
            held.pinned = pins(&listing.entries)?;
        }
        if held.pinned.is_empty() {
            return Ok(plan);
        }
        let plan = (self.planner)(held).unwrap_or(plan);
        let Some(in_use) = self.past_the_jobs_count(&self.pinned(&plan), listing)? else {
            return Ok(plan);
        };
        // The CPUs that the job is not on yet then count as busier than any that it is on.
        let rest = &self.ledger.allocation.cpus - &in_use;
        held.pinned.extend(vec![rest; held.pinned.len() + 1]);
        Ok((self.planner)(held).unwrap_or(plan))
    }

    /// Whether steps that were not there `before` have made ours a poor choice of CPUs.
    pub(super) fn pins_collide(
        &self,
        ours: &CpuSet,
        before: &Listing,
        now: &Listing,
    ) -> io::Result<bool> {
        let new = pins(now.entries.iter().filter(|entry| !before.has(entry)))?;
        Ok(new.iter().any(|theirs| theirs.intersects(ours))
            || !new.is_empty() && self.past_the_jobs_count(ours, now)?.is_some())
    }

    /// The CPUs that the job's steps are pinned to, if `ours` would spread a job that has only a
    /// count of CPUs over more than that.
    fn past_the_jobs_count(&self, ours: &CpuSet, listing: &Listing) -> io::Result<Option<CpuSet>> {
        let Some(count) = self.ledger.allocation.cpu_count else { return Ok(None) };
        let of_job = listing.entries.iter().filter(|entry| entry.name.job == self.ledger.scope.job);
        let in_use: CpuSet = pins(of_job)?.iter().collect();
        Ok(((&in_use | ours).len() > count.max(in_use.len())).then_some(in_use))
    }
}
