//! Keeping tasks off the CPUs that other steps' tasks are pinned to, held or not.

use std::io;

use super::Admission;
use crate::hold::survey::{Listing, pins};
use crate::plan::{Held, Plan};
use crate::units::CpuSet;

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
