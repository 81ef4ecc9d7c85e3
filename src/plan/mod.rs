//! Who gets which CPUs and GPUs: a pure function of the node, the job, the policy and the request.
#![forbid(unsafe_code)]

mod advice;
mod confinement;
mod context;
mod cpus;
mod gpus;
mod inputs;
mod layout;
mod lists;
mod mem_bind;
mod memory;
mod outcome;
mod search;
mod shape;
mod topology;
mod transport;
mod variables;
mod words;

pub use inputs::{Enforceable, Held, Inputs, Resources};
pub use layout::layout_needed;
pub use outcome::{Confinement, MemoryPolicy, NoPlan, Plan, Task};

use self::context::{Context, Findings};
use self::shape::Shape;
use crate::message::Refusal;
use crate::node::NodeIndex;

pub fn plan(inputs: Inputs<'_>, held: &Held) -> Result<Plan, NoPlan> {
    let outcome = plan_or_wait(inputs, held);
    // When the others have ended, a step may inherit more or pick other GPUs, and be refused.
    if matches!(outcome, Err(NoPlan::Busy(_))) {
        attempt(inputs, &Held::default())?;
    }
    outcome
}

fn plan_or_wait(inputs: Inputs<'_>, held: &Held) -> Result<Plan, NoPlan> {
    let mut outcome = attempt(inputs, held);
    // Keeping off other steps' CPUs is a preference: no step waits or is refused for it.
    if outcome.is_err() && !held.pinned.is_empty() {
        outcome = attempt(inputs, &Held { pinned: Vec::new(), ..held.clone() });
    }
    if !matches!(outcome, Err(NoPlan::Refused(_)))
        || (held.all.is_empty() && held.awaited.is_empty())
    {
        return outcome;
    }
    // The GPUs that happen to be free may suit the request less well than those of an idle job.
    let theirs = &held.by_other_users;
    let wanted = match attempt(inputs, &Held { by_other_users: theirs.clone(), ..Held::default() })
    {
        Ok(plan) => plan.hold,
        // A step that holds anything also waits for what it would inherit from other users.
        Err(NoPlan::Refused(_)) => match attempt(inputs, &Held::default())? {
            plan if plan.hold.is_empty() => plan.hold,
            Plan { cpus, mut gpus, hold, .. } => {
                gpus.retain(|gpu| hold.gpus.is_empty() && theirs.gpus.contains(gpu));
                Resources { cpus: &cpus & &theirs.cpus, gpus, ..Resources::default() }
            }
        },
        busy => return busy,
    };
    if wanted.is_empty() { outcome } else { Err(NoPlan::Busy(wanted)) }
}

/// How many GPUs the step would have in an idle job. It places nothing, so `plan` may yet refuse.
pub fn gpu_count(inputs: Inputs<'_>) -> Result<usize, Refusal> {
    let (idle, findings) = (&Held::default(), &mut Findings::default());
    Ok(Shape::of(&Context::new(inputs, idle, findings)?, findings)?.gpus.count())
}

fn attempt(inputs: Inputs<'_>, held: &Held) -> Result<Plan, NoPlan> {
    let mut findings = Findings::default();
    let context = Context::new(inputs, held, &mut findings).map_err(NoPlan::Refused)?;
    let shape = Shape::of(&context, &mut findings).map_err(NoPlan::Refused)?;
    let plan = search::best(&context, &shape, &mut findings).map_err(NoPlan::Refused)?;
    if findings.short.is_empty() {
        Ok(Plan { notices: findings.notices, ..plan })
    } else {
        Err(NoPlan::Busy(findings.short))
    }
}

/// The plan for one choice of GPUs. A stage that finds too little free records the shortage and
/// goes on as in an idle job, so that a step never waits for one thing only to be refused for another.
fn solve(
    context: &Context,
    shape: &Shape,
    step_gpus: Vec<NodeIndex>,
    lots: gpus::Lots,
    findings: &mut Findings,
) -> Result<Plan, Refusal> {
    let mut task_gpus = gpus::for_tasks(context, shape, &step_gpus, lots, findings)?;
    let opened = gpus::opened_by_rank(context, shape, &step_gpus);
    let beside = opened.as_ref().unwrap_or(&task_gpus);
    let mut cpus = cpus::place(context, shape, &step_gpus, beside, findings)?;
    gpus::pair_with_cpus(context, shape, &step_gpus, &mut task_gpus, &mut cpus);
    cpus::check_enforced_binding(context, &cpus, &task_gpus)?;
    cpus::widen(context, &mut cpus, findings);

    let held_gpus = if shape.holds_gpus { step_gpus.clone() } else { Vec::new() };
    let memory = memory::for_step(context, shape, cpus.usable.len(), &step_gpus, findings)?;
    let mut tasks: Vec<Task> = std::iter::zip(cpus.tasks, task_gpus)
        .map(|(cpus, gpus)| Task {
            cpus,
            gpus,
            numa: Vec::new(),
            memory_policy: None,
            device: None,
            env: Vec::new(),
        })
        .collect();
    mem_bind::find_numa(context, &mut tasks);
    mem_bind::apply(context, &mut tasks, findings)?;

    let confinement =
        confinement::decide(context, &cpus.step, &step_gpus, &tasks, memory.limit, findings)?;
    let mut plan = Plan {
        cpus: cpus.step,
        gpus: step_gpus,
        memory: memory.limit,
        hold: Resources { cpus: cpus.hold, gpus: held_gpus, memory: memory.hold },
        confinement,
        cpus_per_task: shape.cpus_per_task.as_ref().map(|each| each.value),
        tasks,
        notices: Vec::new(),
    };
    variables::set(context, &mut plan)?;
    if let Some(devices) = gpus::devices(context, shape, &plan) {
        plan.tasks.iter_mut().zip(devices).for_each(|(task, device)| task.device = Some(device));
    }
    advice::give(context, shape, &plan, &cpus.eligible, cpus.follows_gpus, findings);
    Ok(plan)
}
