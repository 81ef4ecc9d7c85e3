//! Chooses GPUs and CPUs together: each choice of GPUs is judged by the whole plan that it gives.
//!
//! The first choice nearly always does. Others are tried while the best plan so far is refused,
//! would wait for CPUs that other GPUs might spare it, or is poor. A plan that runs is never given
//! up for one whose GPUs have a worse [`Rank`].

use super::context::{Context, Findings};
use super::gpus::ranking::Rank;
use super::shape::Shape;
use super::{advice, gpus, solve};
use crate::Plan;
use crate::message::Refusal;
use crate::node::NodeIndex;
use crate::units::CpuSet;

/// How much is tried, in plans times their size: for one that can run, and for a better one.
const WORK_TO_FIT: usize = 1 << 20;
const WORK_TO_IMPROVE: usize = 1 << 16;

/// The best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Grade {
    Runs { flaws: usize },
    Waits,
    Refused,
}

pub fn best(context: &Context, shape: &Shape, findings: &mut Findings) -> Result<Plan, Refusal> {
    let steps = gpus::for_step(context, shape, findings)?;
    let mut choices = steps
        .flat_map(|step| gpus::splits(context, shape, &step).map(move |lots| (step.clone(), lots)));
    let attempt = |(step, lots)| {
        let mut found = findings.clone();
        let plan = solve(context, shape, step, lots, &mut found);
        let grade = match &plan {
            Ok(_) if !found.short.is_empty() => Grade::Waits,
            Ok(plan) => Grade::Runs { flaws: advice::flaws(context, shape, plan) },
            Err(_) => Grade::Refused,
        };
        (grade, plan, found)
    };
    let job = context.allocation;
    let size = job.cpus.len() + shape.tasks + job.gpus.len().pow(2);
    let gpus_limit_cpus =
        context.request.enforced_binding().is_some() || !context.reserved_for(&job.gpus).is_empty();

    let first = choices.next().expect("there is one at least");
    let first_rank = rank(context, shape, &first);
    let mut best_rank = first_rank;
    let (mut grade, mut plan, mut found) = attempt(first);
    let mut awaited = CpuSet::new();
    for tried in 1.. {
        let lacks_only_cpus = found.short.gpus.is_empty() && found.short.memory.0 == 0;
        let is_poor = |plan: &Plan| advice::is_poor(context, shape, plan);
        // The first choice did not fit, and the GPUs that took its place are worse ones.
        let is_second_best = best_rank > first_rank;
        let work = match grade {
            Grade::Runs { .. } if is_second_best => WORK_TO_IMPROVE,
            // A GPU map or mask must name the same GPUs however the tasks' CPUs turn out.
            Grade::Runs { .. } if shape.has_gpu_list() => break,
            Grade::Runs { .. } if plan.as_ref().is_ok_and(is_poor) => WORK_TO_IMPROVE,
            Grade::Runs { .. } => break,
            Grade::Waits if !(gpus_limit_cpus && lacks_only_cpus) => break,
            Grade::Waits | Grade::Refused => WORK_TO_FIT,
        };
        let Some(choice) = choices.next() else { break };
        if tried * size > work {
            if gpus_limit_cpus {
                let note = format!("only {tried} choices of GPUs were tried");
                plan = plan.map_err(|refusal| refusal.detail(note));
            }
            break;
        }
        let other_rank = rank(context, shape, &choice);
        if matches!(grade, Grade::Runs { .. }) && other_rank > best_rank {
            continue;
        }
        let other = attempt(choice);
        if other.0 == Grade::Waits {
            awaited |= &other.2.short.cpus;
        }
        let runs_on_better_gpus =
            is_second_best && other_rank < best_rank && matches!(other.0, Grade::Runs { .. });
        if other.0 < grade || runs_on_better_gpus {
            (grade, plan, found) = other;
            best_rank = other_rank;
        }
    }
    if grade == Grade::Waits {
        found.short.cpus |= &awaited;
    }
    *findings = found;
    plan
}

/// Ranks the step's GPUs, and then those that its tasks are bound to, which may be fewer.
fn rank(
    context: &Context,
    shape: &Shape,
    (step, lots): &(Vec<NodeIndex>, gpus::Lots),
) -> [Rank; 2] {
    let mut bound = lots.concat();
    bound.sort_unstable();
    [Rank::of(context, shape, step), Rank::of(context, shape, &bound)]
}
