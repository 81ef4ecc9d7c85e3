//! The planner, which decides which CPUs and GPUs each task gets. It is a pure function of the
//! node, the job's allocation, the site's policy and the request.
//!
//! [`shape`] turns the flags into numbers of tasks, GPUs and CPUs. [`search`] then tries choices of
//! GPUs, and for each one [`plan_with_gpus`] places the CPUs and the memory and decides what the
//! kernel is to enforce.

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

/// Plans one step, which is known to fit its job when no other step runs there.
pub struct Planner<'a> {
    inputs: Inputs<'a>,
    idle: Plan,
}

impl<'a> Planner<'a> {
    /// Plans the step for an idle job. A step that could never run is refused here, so that no step
    /// waits in the queue only to be refused.
    pub fn new(inputs: Inputs<'a>) -> Result<Self, Refusal> {
        match place(inputs, &Held::default()) {
            Ok(idle) => Ok(Self { inputs, idle }),
            Err(NoPlan::Refused(refusal)) => Err(refusal),
            Err(NoPlan::Busy(_)) => Err(Refusal::no_fit("the step does not fit even an idle job")),
        }
    }

    /// Returns the step's plan for a job in which no other step runs.
    pub fn idle(&self) -> &Plan {
        &self.idle
    }

    /// Returns the step's plan given what other steps hold, or else what the step has to wait for.
    /// Only a step that reserves no CPUs, GPUs or memory, and so never queues, can be refused here.
    pub fn beside(&self, held: &Held) -> Result<Plan, NoPlan> {
        if *held == Held::default() {
            return Ok(self.idle.clone());
        }
        match place(self.inputs, held) {
            Err(NoPlan::Refused(_)) if !self.idle.hold.is_empty() => {
                Err(NoPlan::Busy(self.resources_to_wait_for(held)))
            }
            outcome => outcome,
        }
    }

    /// Returns what a step waits for when it fits an idle job but is refused beside other steps:
    /// the CPUs and GPUs that it would get without asking but that other users have reserved, or if
    /// there are none, everything that it would reserve.
    fn resources_to_wait_for(&self, held: &Held) -> Resources {
        let Plan { cpus, gpus, hold, .. } = &self.idle;
        let other_users = &held.by_other_users;
        let inherited_cpus = cpus - &hold.cpus;
        let mut inherited =
            Resources { cpus: &inherited_cpus & &other_users.cpus, ..Resources::default() };
        if hold.gpus.is_empty() {
            inherited.gpus.extend(gpus.iter().filter(|gpu| other_users.gpus.contains(gpu)));
        }
        if inherited.is_empty() { hold.clone() } else { inherited }
    }
}

/// Plans a step once, given what other steps hold. Code that plans again whenever other steps start
/// or end should keep a [`Planner`].
pub fn plan(inputs: Inputs<'_>, held: &Held) -> Result<Plan, NoPlan> {
    Planner::new(inputs).map_err(NoPlan::Refused)?.beside(held)
}

/// Returns how many GPUs the step would have in an idle job. Nothing is placed, so [`plan`] may
/// still refuse the step.
pub fn gpu_count(inputs: Inputs<'_>) -> Result<usize, Refusal> {
    let idle = Held::default();
    let context = Context::new(inputs, &idle)?;
    Ok(Shape::of(&context, &mut Findings::default())?.gpus.count())
}

/// Runs the planner once: counts the step's tasks, GPUs and CPUs, and then finds the best choice of
/// GPUs and CPUs for those counts.
fn place(inputs: Inputs<'_>, held: &Held) -> Result<Plan, NoPlan> {
    let mut findings = Findings::default();
    let mut context = Context::new(inputs, held).map_err(NoPlan::Refused)?;
    context.reserves = cpus::reserves(&context, &mut findings);
    let shape = Shape::of(&context, &mut findings).map_err(NoPlan::Refused)?;
    let plan = search::best_plan(&context, &shape, &mut findings).map_err(NoPlan::Refused)?;
    if findings.shortage.is_empty() {
        Ok(Plan { notices: findings.notices, ..plan })
    } else {
        Err(NoPlan::Busy(findings.shortage))
    }
}

/// Returns the plan that results from one choice of GPUs.
///
/// A stage that finds too few free resources records the shortage in `findings`, and carries on as
/// if the job were idle. A step therefore never waits for one resource only to be refused for
/// another.
fn plan_with_gpus(
    context: &Context,
    shape: &Shape,
    step_gpus: Vec<NodeIndex>,
    gpu_groups: gpus::GpuGroups,
    findings: &mut Findings,
) -> Result<Plan, Refusal> {
    let mut task_gpus = gpus::for_tasks(context, shape, &step_gpus, gpu_groups, findings)?;
    // With no GPU binding every task has all the step's GPUs, but a task may be expected to use
    // only the GPU that goes with its rank.
    let opened = gpus::opened_by_rank(context, shape, &step_gpus);
    let gpus_in_use = opened.as_ref().unwrap_or(&task_gpus);
    let mut cpus = cpus::place(context, shape, &step_gpus, gpus_in_use, findings)?;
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
    if let Some(devices) = gpus::device_numbers(context, shape, &plan) {
        for (task, device) in plan.tasks.iter_mut().zip(devices) {
            task.device = Some(device);
        }
    }
    advice::add_notices(context, shape, &plan, &cpus.eligible, cpus.follows_gpus, findings);
    Ok(plan)
}
