//! Spreads steps over the CPUs when their tasks are pinned to CPUs that the steps have not
//! reserved, and so may share.

use std::io;

use steprun_plan::units::CpuSet;
use steprun_plan::{Held, Plan};

use super::Admission;
use crate::survey::{Listing, pins};

impl Admission<'_> {
    /// Returns the CPUs that the plan's tasks are pinned to. The set is empty if the tasks together may
    /// use all the job's CPUs, because other steps could not avoid them anyway.
    pub(super) fn pinned_cpus(&self, plan: &Plan) -> CpuSet {
        let cpus: CpuSet = plan.tasks.iter().map(|task| &task.cpus).collect();
        if self.ledger.allocation.cpus.is_subset(&cpus) { CpuSet::new() } else { cpus }
    }

    /// Adds the other steps' pinned CPUs to `held`, and plans again so as to prefer less busy CPUs.
    pub(super) fn pin_apart(
        &self,
        listing: &Listing,
        plan: Plan,
        held: &mut Held,
    ) -> io::Result<Plan> {
        if !self.pinned_cpus(&plan).is_empty() {
            held.pinned = pins(&listing.records)?;
        }
        if held.pinned.is_empty() {
            return Ok(plan);
        }
        let plan = (self.planner)(held).unwrap_or(plan);
        let Some(in_use) = self.cpus_in_use_if_exceeded(&self.pinned_cpus(&plan), listing)? else {
            return Ok(plan);
        };
        // To keep the job's steps within the number of CPUs that the job was given, make the CPUs
        // that the job does not use yet look the busiest to the planner.
        let unused = &self.ledger.allocation.cpus - &in_use;
        held.pinned.extend(vec![unused; held.pinned.len() + 1]);
        Ok((self.planner)(held).unwrap_or(plan))
    }

    /// Whether steps that started between `before` and `now`, two listings of the ledger, are
    /// pinned so that `own_cpus` has become a poor choice of CPUs for this step's tasks.
    pub(super) fn pins_collide(
        &self,
        own_cpus: &CpuSet,
        before: &Listing,
        now: &Listing,
    ) -> io::Result<bool> {
        let new_pins = pins(now.records.iter().filter(|path| !before.contains(path)))?;
        if new_pins.is_empty() {
            return Ok(false);
        }
        Ok(new_pins.iter().any(|cpus| cpus.intersects(own_cpus))
            || self.cpus_in_use_if_exceeded(own_cpus, now)?.is_some())
    }

    /// For a job that its manager has given only a count of CPUs: returns the CPUs that the job's steps are
    /// pinned to, if adding `own_cpus` would spread the job over more CPUs than that count.
    fn cpus_in_use_if_exceeded(
        &self,
        own_cpus: &CpuSet,
        listing: &Listing,
    ) -> io::Result<Option<CpuSet>> {
        let Some(count) = self.ledger.allocation.cpu_count else { return Ok(None) };
        let of_job = listing.records.iter().filter(|path| path.name.job == self.ledger.scope.job);
        let in_use: CpuSet = pins(of_job)?.iter().collect();
        if (&in_use | own_cpus).len() > count.max(in_use.len()) {
            Ok(Some(in_use))
        } else {
            Ok(None)
        }
    }
}
