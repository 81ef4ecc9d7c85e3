//! Processes outside steprun that compute on a GPU. To the planner, each is a part that is held.

use steprun_plan::node::NodeIndex;
use steprun_plan::{Held, NoPlan, Plan, Resources};

use super::Admission;
use crate::obstacles::{Outsider, total};

/// What one look at the ledger has learnt of outsiders.
pub struct Outsiders {
    asked: Vec<NodeIndex>,
    pub found: Vec<Outsider>,
}

impl Outsiders {
    /// `gpus` are ours already, whoever else is on them.
    pub fn except_on(gpus: Vec<NodeIndex>) -> Self {
        Self { asked: gpus, found: Vec::new() }
    }

    /// `held`, with what they use.
    pub fn beside(&self, held: &Held) -> Held {
        let part = |Outsider { gpu, memory, .. }: &Outsider| Resources {
            gpus: vec![*gpu],
            parts: [(*gpu, *memory)].into(),
            ..Resources::default()
        };
        let parts: Vec<Resources> = self.found.iter().map(part).collect();
        Held { all: total(parts.iter().chain([&held.all])), ..held.clone() }
    }
}

impl Admission<'_> {
    /// Asks only about the GPUs that a plan would take, until one has none that are news.
    pub(super) fn plan_around(
        &self,
        outsiders: &mut Outsiders,
        held: &Held,
    ) -> Result<Plan, NoPlan> {
        loop {
            let plan = (self.planner)(&outsiders.beside(held))?;
            let mut new = plan.hold.gpus.clone();
            new.retain(|gpu| !outsiders.asked.contains(gpu));
            let found = if new.is_empty() { Vec::new() } else { (self.calls.outsiders)(&new) };
            outsiders.asked.extend(new);
            if found.is_empty() {
                return Ok(plan);
            }
            outsiders.found.extend(found);
        }
    }
}
