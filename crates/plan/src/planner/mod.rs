//! Who gets which CPUs and GPUs: a pure function of the node, the job, the policy and the request.

mod advice;
mod confinement;
mod context;
mod cpus;
mod gpus;
mod lists;
mod mem_bind;
mod memory;
mod search;
mod shape;
mod size_classes;
mod small_cards;
mod topology;
mod transport;
mod variables;

use self::context::{Context, Findings};
pub use self::gpus::check_gpu_binding;
use self::shape::Shape;
use crate::message::Refusal;
use crate::node::NodeIndex;
use crate::{Held, Inputs, NoPlan, Plan, Resources, Task};

/// A step that is known to fit its job, once the job is idle.
pub struct Planner<'a> {
    inputs: Inputs<'a>,
    idle: Plan,
}

impl<'a> Planner<'a> {
    /// Refuses a step that could never run, so that none waits only to be refused.
    pub fn new(inputs: Inputs<'a>) -> Result<Self, Refusal> {
        match place(inputs, &Held::default()) {
            Ok(idle) => Ok(Self { inputs, idle }),
            Err(NoPlan::Refused(refusal)) => Err(refusal),
            Err(NoPlan::Busy(_)) => Err(Refusal::no_fit("the step does not fit even an idle job")),
        }
    }

    /// The plan for a job in which no other step runs.
    pub fn idle(&self) -> &Plan {
        &self.idle
    }

    /// The plan beside other steps. Only a step that holds nothing, and so cannot wait, is refused.
    pub fn beside(&self, held: &Held) -> Result<Plan, NoPlan> {
        if *held == Held::default() {
            return Ok(self.idle.clone());
        }
        let Plan { cpus, gpus, hold, .. } = &self.idle;
        match place(self.inputs, held) {
            // It waits for what it would inherit from other users, or else for what it would hold.
            Err(NoPlan::Refused(_)) if !hold.is_empty() => {
                let (theirs, mut gpus) = (&held.by_other_users, gpus.clone());
                gpus.retain(|gpu| hold.gpus.is_empty() && theirs.gpus.contains(gpu));
                let cpus = &(cpus - &hold.cpus) & &theirs.cpus;
                let inherited = Resources { cpus, gpus, ..Resources::default() };
                Err(NoPlan::Busy(if inherited.is_empty() { hold.clone() } else { inherited }))
            }
            outcome => outcome,
        }
    }
}

/// [`Planner::beside`], for a step that is planned once.
pub fn plan(inputs: Inputs<'_>, held: &Held) -> Result<Plan, NoPlan> {
    Planner::new(inputs).map_err(NoPlan::Refused)?.beside(held)
}

/// How many GPUs the step would have in an idle job. It places nothing, so `plan` may yet refuse.
pub fn gpu_count(inputs: Inputs<'_>) -> Result<usize, Refusal> {
    let (idle, findings) = (&Held::default(), &mut Findings::default());
    Ok(Shape::of(&Context::new(inputs, idle)?, findings)?.gpus.count())
}

/// The planner's one pass: the step's shape, and then the best choice of GPUs and CPUs for it.
fn place(inputs: Inputs<'_>, held: &Held) -> Result<Plan, NoPlan> {
    let mut findings = Findings::default();
    let mut context = Context::new(inputs, held).map_err(NoPlan::Refused)?;
    context.reserves = cpus::reserves(&context, &mut findings);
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
            visible_gpus: Vec::new(),
            device: None,
            env: Vec::new(),
        })
        .collect();
    mem_bind::find_numa(context, &mut tasks);
    mem_bind::apply(context, &mut tasks, findings)?;

    let left_out_gpus = confinement::left_out_gpus(context, shape, &step_gpus);
    let confinement = confinement::decide(
        context,
        &cpus.step,
        &step_gpus,
        &left_out_gpus,
        &tasks,
        memory.limit,
        findings,
    )?;
    let mut plan = Plan {
        cpus: cpus.step,
        gpus: step_gpus,
        left_out_gpus,
        memory: memory.limit,
        hold: Resources {
            cpus: cpus.hold,
            parts: gpus::part::amounts(context, &held_gpus),
            gpus: held_gpus,
            memory: memory.hold,
        },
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
