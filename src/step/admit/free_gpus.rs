//! Brings the GPU driver's view into admission, so that a step is not given a faulty GPU or one that a
//! process outside steprun is using.

use std::cell::RefCell;
use std::rc::Rc;

use steprun_discover::machine::activity::Activity;
use steprun_discover::machine::driver::{self, DriverFailure};
use steprun_discover::processes::ancestors;
use steprun_ledger::{GpuCheck, GpuFindings, GpuHold, GpuObstacle, ObstacleKind};
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::units::Bytes;
use steprun_plan::{Allocation, Held, Inputs, NoPlan, Plan, Planner};

use super::recent_plans::RecentPlans;
use crate::step::facts::Facts;
use crate::step::gpu_state::{GpuState, GpuUse, Outsider};

/// A step's planner, together with the GPU faults that the driver last reported.
#[derive(Clone)]
pub struct CheckedPlanner<'a> {
    facts: &'a Facts,
    inputs: Inputs<'a>,
    plans: Rc<RecentPlans<'a>>,
    /// A copy of the node with its faulty GPUs marked, if the driver's last snapshot showed any.
    with_faults: RefCell<Option<Node>>,
}

impl<'a> CheckedPlanner<'a> {
    /// Refuses a step that would not fit even if nothing else were running. The GPU driver is not
    /// asked.
    pub fn new(facts: &'a Facts, inputs: Inputs<'a>) -> Result<Self, Refusal> {
        let plans = Rc::new(RecentPlans::new(Planner::new(inputs)?));
        Ok(Self { facts, inputs, plans, with_faults: RefCell::default() })
    }

    /// Returns the plan that the step would get if nothing else were running.
    pub fn idle(&self) -> &Plan {
        self.plans.planner.idle()
    }

    /// Plans the step on the resources that other steps have left free. `held` has what is taken,
    /// and counts faulty GPUs as taken.
    pub fn beside(&self, held: &Held) -> Result<Plan, NoPlan> {
        let plan = self.plans.beside(held)?;
        let with_faults = self.with_faults.borrow();
        let Some(node) = &*with_faults else { return Ok(plan) };
        // Only a trial plan, which treats faulty GPUs as free, can have a faulty GPU. A trial plan
        // is never carried out. It shows whether it is worth asking the GPU driver if the faulty
        // GPUs have recovered.
        if plan.hold.gpus.iter().any(|&gpu| node[gpu].fault.is_some()) {
            return Ok(plan);
        }
        // CUDA may skip a faulty GPU when it numbers the devices, which shifts the indices after it. So
        // the step is planned again on the node with the faults marked, and its tasks get UUIDs.
        let mut allocation: Allocation = self.inputs.allocation.clone();
        allocation.gpus.retain(|&gpu| node[gpu].fault.is_none());
        let faults = node.faults_of(self.inputs.allocation.gpus.iter().copied());
        match steprun_plan::plan(Inputs { node, allocation: &allocation, ..self.inputs }, held) {
            Ok(mut plan) => {
                plan.notices.extend(faults.into_iter().map(Notice::note));
                Ok(plan)
            }
            Err(NoPlan::Refused(refusal)) => {
                Err(NoPlan::Refused(faults.into_iter().fold(refusal, Refusal::detail)))
            }
            busy => busy,
        }
    }

    /// Remembers which GPUs the driver's `snapshot` shows to be faulty, and the UUIDs of the others.
    fn note_faults(&self, snapshot: &[Result<Activity, DriverFailure>], states: &[GpuState]) {
        let mut node = self.inputs.node.clone();
        let mut has_faults = false;
        for ((gpu, activity), state) in self.inputs.allocation.gpus.iter().zip(snapshot).zip(states)
        {
            let gpu = &mut node.gpus[gpu.0];
            if let GpuState::Faulty(cause) | GpuState::Unchecked(cause) = state {
                gpu.fault = Some(cause.clone());
                has_faults = true;
            } else if let (None, Ok(activity)) = (&gpu.uuid, activity) {
                gpu.uuid.clone_from(&activity.uuid);
            }
        }
        self.with_faults.replace(has_faults.then_some(node));
    }
}

impl GpuCheck for CheckedPlanner<'_> {
    fn is_needed(&self, plan: &Plan, held_around: &[NodeIndex]) -> bool {
        if !self.facts.may_ask_driver() || plan.gpus.is_empty() {
            return false;
        }
        let takes_new_gpus = plan.hold.gpus.iter().any(|gpu| !held_around.contains(gpu));
        // In a manager's job, processes outside steprun do not make a GPU busy. There the GPU
        // driver is worth asking about faults only if the step could take other GPUs in place of a
        // faulty one.
        let has_choice = plan.gpus.len() < self.inputs.allocation.gpus.len()
            && (!plan.hold.gpus.is_empty() || self.inputs.request.overlap);
        // A step that inherits all the machine's GPUs and binds a task to each must have those GPUs
        // checked for faults, or one task could be bound to a GPU that has fallen off the bus.
        let deals_gpus = self.inputs.request.opens_gpu_by_rank
            || plan.tasks.iter().any(|task| task.gpus.len() < plan.gpus.len());
        let deals_inherited_gpus =
            deals_gpus && plan.hold.gpus.is_empty() && !self.inputs.allocation.names_gpus;
        let needs_machines_gpus = takes_new_gpus || deals_inherited_gpus;
        needs_machines_gpus && self.facts.can_have_outsiders
            || has_choice
            || !plan.hold.parts.is_empty()
    }

    fn look(&self, holds: &[GpuHold], held_around: &[NodeIndex]) -> GpuFindings {
        let gpus = &self.inputs.allocation.gpus;
        let snapshot = self.facts.node.activity(gpus);
        let states: Vec<GpuState> =
            gpus.iter().zip(&snapshot).map(|(&gpu, it)| GpuState::of(gpu, it, holds)).collect();
        self.note_faults(&snapshot, &states);

        let mut findings = GpuFindings::default();
        for (&gpu, state) in gpus.iter().zip(states) {
            match state {
                GpuState::Faulty(cause) => {
                    let text = format!("GPU {gpu} cannot be used: {cause}");
                    findings.obstacles.push(on_whole_gpu(gpu, ObstacleKind::Fault, text));
                }
                GpuState::Unchecked(cause) => {
                    let text = format!("GPU {gpu} could not be checked: {cause}");
                    findings.obstacles.push(on_whole_gpu(gpu, ObstacleKind::Unchecked, text));
                }
                GpuState::Sound(used) => {
                    if used.is_exclusive && used.is_held {
                        let text =
                            format!("GPU {gpu} runs one process at a time, by its compute mode");
                        findings.obstacles.push(on_whole_gpu(
                            gpu,
                            ObstacleKind::ExclusiveMode,
                            text,
                        ));
                    }
                    if self.facts.can_have_outsiders && !held_around.contains(&gpu) {
                        let outsiders = used.outsiders.iter();
                        findings.obstacles.extend(outsiders.map(|it| obstacle(gpu, it, &used)));
                        findings.barely_used.extend(used.is_barely_used.then_some(gpu));
                    }
                }
            }
        }
        findings
    }

    fn rest(&self) {
        driver::rest();
    }
}

/// Returns an obstacle that keeps steps off the whole of `gpu`.
fn on_whole_gpu(gpu: NodeIndex, kind: ObstacleKind, text: String) -> GpuObstacle {
    GpuObstacle { gpu, memory: None, kind, text }
}

/// Describes a process outside steprun that uses `gpu` as an obstacle to steps. If that process is
/// an ancestor of this process, as a notebook that calls steprun is, waiting for it to end would be
/// in vain, so the obstacle has a kind of its own.
fn obstacle(gpu: NodeIndex, outsider: &Outsider, used: &GpuUse) -> GpuObstacle {
    let is_ancestor =
        outsider.program.is_some() && ancestors().any(|it| Some(it.id) == outsider.pid);
    GpuObstacle {
        gpu,
        memory: if used.is_exclusive { None } else { outsider.bytes.map(Bytes) },
        kind: if is_ancestor { ObstacleKind::Ancestor } else { ObstacleKind::Outsider },
        text: format!("GPU {gpu} is used outside steprun by {}", outsider.text()),
    }
}
