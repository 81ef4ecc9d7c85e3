//! Remembers a step's latest plans. The planner is a pure function, and a sweep's items meet the same
//! few sets of taken GPUs again and again.

use std::cell::RefCell;
use std::collections::VecDeque;

use steprun_plan::{Held, NoPlan, Plan, Planner};

/// How many plans are remembered.
const CAPACITY: usize = 16;

/// A planner that does not work out a plan again if it has done so lately.
pub struct RecentPlans<'a> {
    pub planner: Planner<'a>,
    /// The latest plans, oldest first, each with the resources that other steps held at the time.
    recent: RefCell<VecDeque<(Held, Plan)>>,
}

impl<'a> RecentPlans<'a> {
    pub fn new(planner: Planner<'a>) -> Self {
        Self { planner, recent: RefCell::default() }
    }

    /// Returns what [`Planner::beside`] returns.
    pub fn beside(&self, held: &Held) -> Result<Plan, NoPlan> {
        // `Planner` made the plan for an idle node when it was created, and only has to copy it.
        if *held == Held::default() {
            return self.planner.beside(held);
        }
        let mut recent = self.recent.borrow_mut();
        if let Some((_, plan)) = recent.iter().find(|(earlier, _)| earlier == held) {
            return Ok(plan.clone());
        }
        let plan = self.planner.beside(held)?;
        if recent.len() == CAPACITY {
            recent.pop_front();
        }
        recent.push_back((held.clone(), plan.clone()));
        Ok(plan)
    }
}
