//! Chooses a step's GPUs and CPUs together, by judging each choice of GPUs by the whole plan that
//! results from it.
//!
//! The first choice of GPUs is nearly always good enough. Other choices are tried while the best
//! plan so far is refused, would wait for CPUs that other GPUs might spare it, or puts a task far
//! from its GPUs. A plan that can run is never given up for one whose GPUs have worse
//! [`SetDrawbacks`].

use super::context::{Context, Findings};
use super::gpus::ranking::SetDrawbacks;
use super::shape::Shape;
use super::{advice, gpus, plan_with_gpus};
use crate::Plan;
use crate::message::Refusal;
use crate::node::NodeIndex;
use crate::units::CpuSet;

/// The most work to spend on trying choices of GPUs until a plan can run. Work is the number of
/// plans tried times the size of the problem, which grows with the CPUs, tasks and GPUs.
const WORK_TO_FIT: usize = 1 << 20;
/// The most work to spend on trying other GPUs to improve a plan that can already run. Work is the
/// number of plans tried times the size of the problem, which grows with the CPUs, tasks and GPUs.
const WORK_TO_IMPROVE: usize = 1 << 16;

/// One way to give a step its GPUs.
struct Choice {
    step_gpus: Vec<NodeIndex>,
    /// How the step's GPUs are grouped for its tasks. It is empty unless the binding is of a kind
    /// such as `per_task:N` or `single:N`.
    gpu_groups: gpus::GpuGroups,
}

/// What counts against one choice of GPUs: first the drawbacks of all the step's GPUs, and then
/// those of only the GPUs that its tasks are bound to. The least value is the best.
type ChoiceDrawbacks = [SetDrawbacks; 2];

fn drawbacks_of<'a>(
    context: &Context,
    shape: &Shape,
    step_gpus: &[NodeIndex],
    bound_gpus: impl Iterator<Item = &'a NodeIndex>,
) -> ChoiceDrawbacks {
    let mut bound: Vec<NodeIndex> = bound_gpus.copied().collect();
    bound.sort_unstable();
    bound.dedup();
    [SetDrawbacks::of(context, shape, step_gpus), SetDrawbacks::of(context, shape, &bound)]
}

impl Choice {
    fn drawbacks(&self, context: &Context, shape: &Shape) -> ChoiceDrawbacks {
        drawbacks_of(context, shape, &self.step_gpus, self.gpu_groups.iter().flatten())
    }
}

/// How good the result of planning with one choice of GPUs is. The least value is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Grade {
    Runs { flaws: usize },
    Waits,
    Refused,
}

/// The result of planning a step with one choice of GPUs.
struct GradedPlan {
    grade: Grade,
    drawbacks: ChoiceDrawbacks,
    plan: Result<Plan, Refusal>,
    findings: Findings,
}

impl GradedPlan {
    /// Plans the step with one `choice` of GPUs. The resulting notices for the user, and the
    /// resources that the step must wait for, are added to a copy of those in `earlier`.
    fn with(choice: Choice, context: &Context, shape: &Shape, earlier: &Findings) -> Self {
        let mut drawbacks = choice.drawbacks(context, shape);
        let counts_gpus_by_task = !choice.gpu_groups.is_empty();
        let mut findings = earlier.clone();
        let plan =
            plan_with_gpus(context, shape, choice.step_gpus, choice.gpu_groups, &mut findings);
        let grade = match &plan {
            Ok(_) if !findings.shortage.is_empty() => Grade::Waits,
            Ok(plan) => Grade::Runs { flaws: advice::count_flaws(context, shape, plan) },
            Err(_) => Grade::Refused,
        };
        // When flags dictate the tasks' CPUs, the planner may have moved tasks to other GPUs of the
        // step. The choice of GPUs is therefore rated again, by the GPUs that the tasks really
        // have.
        if counts_gpus_by_task && let Ok(plan) = &plan {
            let bound = plan.tasks.iter().flat_map(|task| &task.gpus);
            drawbacks = drawbacks_of(context, shape, &plan.gpus, bound);
        }
        Self { grade, drawbacks, plan, findings }
    }

    fn runs(&self) -> bool {
        matches!(self.grade, Grade::Runs { .. })
    }

    /// Returns how much work to spend on planning the step with other choices of GPUs while this
    /// plan is the best so far, or `None` if no other choice can help. `is_fallback` says that the
    /// planner's first choice of GPUs did not fit, and that this plan has worse GPUs.
    fn work_worth_spending(
        &self,
        context: &Context,
        shape: &Shape,
        is_fallback: bool,
    ) -> Option<usize> {
        let Ok(plan) = &self.plan else { return Some(WORK_TO_FIT) };
        if self.grade == Grade::Waits {
            let shortage = &self.findings.shortage;
            let lacks_only_cpus = shortage.gpus.is_empty() && shortage.memory.0 == 0;
            return if lacks_only_cpus && gpus_limit_cpus(context) {
                Some(WORK_TO_FIT)
            } else {
                None
            };
        }
        // A step with a GPU map or mask does not look for GPUs nearer to its tasks, because the map
        // or mask must name the same GPUs whichever CPUs the tasks get.
        let may_improve = !shape.has_gpu_list() && advice::is_poor(context, shape, plan);
        if is_fallback || may_improve { Some(WORK_TO_IMPROVE) } else { None }
    }
}

/// Whether the choice of GPUs decides which CPUs the step may have, as it does under
/// `enforce-binding` or `cpu.reserve_per_gpu`.
fn gpus_limit_cpus(context: &Context) -> bool {
    context.request.enforced_binding().is_some()
        || !context.reserved_for(&context.allocation.gpus).is_empty()
}

/// Plans the step with several choices of GPUs, and returns the best plan. That plan's notices for
/// the user, and the resources that it must wait for, are added to `findings`.
pub fn best_plan(
    context: &Context,
    shape: &Shape,
    findings: &mut Findings,
) -> Result<Plan, Refusal> {
    let mut choices = gpus::for_step(context, shape, findings)?.flat_map(|step_gpus| {
        gpus::groupings(context, shape, &step_gpus)
            .map(move |gpu_groups| Choice { step_gpus: step_gpus.clone(), gpu_groups })
    });
    let job = context.allocation;
    let problem_size = job.cpus.len() + shape.tasks + job.gpus.len().pow(2);

    let first = choices.next().expect("a step has at least one choice of GPUs");
    let mut best = GradedPlan::with(first, context, shape, findings);
    let first_drawbacks = best.drawbacks;
    // A step that must wait can start as soon as the CPUs for any one choice of GPUs are free, so
    // this set collects the CPUs that the step would wait for under each choice that is tried.
    let mut awaited_cpus = CpuSet::new();
    for tried in 1.. {
        let is_fallback = best.drawbacks > first_drawbacks;
        let Some(work) = best.work_worth_spending(context, shape, is_fallback) else { break };
        let Some(choice) = choices.next() else { break };
        if tried * problem_size > work {
            if gpus_limit_cpus(context) {
                let note = format!("only {tried} choices of GPUs were tried");
                best.plan = best.plan.map_err(|refusal| refusal.detail(note));
            }
            break;
        }
        if best.runs() && choice.drawbacks(context, shape) > best.drawbacks {
            continue;
        }
        let other = GradedPlan::with(choice, context, shape, findings);
        if best.runs() && other.drawbacks > best.drawbacks {
            continue;
        }
        if other.grade == Grade::Waits {
            awaited_cpus |= &other.findings.shortage.cpus;
        }
        let runs_on_better_gpus = is_fallback && other.drawbacks < best.drawbacks && other.runs();
        if other.grade < best.grade || runs_on_better_gpus {
            best = other;
        }
    }
    if best.grade == Grade::Waits {
        best.findings.shortage.cpus |= &awaited_cpus;
    }
    *findings = best.findings;
    best.plan
}
