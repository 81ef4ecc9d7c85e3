//! Warns when a process that steprun did not start appears on a GPU that the step holds. Only a step
//! whose GPUs are being measured anyway gets this warning.

use std::collections::HashSet;

use steprun_discover::machine::activity::Activity;
use steprun_ledger::JobLedger;
use steprun_plan::Plan;
use steprun_plan::message::Notice;
use steprun_plan::node::NodeIndex;

use crate::step::facts::Facts;
use crate::step::gpu_state::GpuState;

pub struct OutsiderAlarm<'a> {
    facts: &'a Facts,
    plan: &'a Plan,
    /// The GPU and process id of each process in the GPU driver's last snapshot. `None` before the
    /// first snapshot.
    known: Option<HashSet<(NodeIndex, u32)>>,
}

impl<'a> OutsiderAlarm<'a> {
    pub fn new(facts: &'a Facts, plan: &'a Plan) -> Self {
        Self { facts, plan, known: None }
    }

    /// Returns a warning for each process outside steprun that has newly appeared on the step's
    /// GPUs in `snapshot`, which has the driver's view of each GPU of the plan. The ledger is read
    /// only if the snapshot shows a new process.
    pub fn warnings(&mut self, snapshot: &[Activity]) -> Vec<Notice> {
        let Facts { config, node, allocation, .. } = self.facts;
        if snapshot.is_empty() || !self.facts.may_ask_driver() || !self.facts.can_have_outsiders {
            return Vec::new();
        }
        let mut held: Vec<(NodeIndex, &Activity)> =
            self.plan.gpus.iter().copied().zip(snapshot).collect();
        held.retain(|(gpu, _)| self.plan.hold.gpus.contains(gpu));
        let mut present = HashSet::new();
        for (gpu, activity) in &held {
            present.extend(activity.processes.iter().map(|process| (*gpu, process.pid)));
        }
        let known = match self.known.replace(present.clone()) {
            Some(known) => known,
            None if self.plan.hold.parts.is_empty() => HashSet::new(),
            // A step with a part of a GPU was admitted beside the processes outside steprun that
            // were on that GPU already, so the first snapshot gives no warning.
            None => return Vec::new(),
        };
        if present.is_subset(&known) {
            return Vec::new();
        }
        let ledger = JobLedger::of(config.state_dir.as_deref(), allocation);
        let Ok(holds) = ledger.and_then(|ledger| ledger.gpu_holds(node)) else { return Vec::new() };

        let mut warnings = Vec::new();
        for (gpu, activity) in held {
            for outsider in GpuState::of(gpu, &Ok(activity.clone()), &holds).outsiders() {
                // A process that has ended since the snapshot has no program name. It may have belonged
                // to a step, so it is not reported.
                if outsider.program.is_some()
                    && outsider.pid.is_some_and(|pid| !known.contains(&(gpu, pid)))
                {
                    warnings.push(Notice::warning(format!(
                        "GPU {gpu}, which this step holds, is also used outside steprun by {}",
                        outsider.text()
                    )));
                }
            }
        }
        warnings
    }
}
