//! Who gets which CPUs and GPUs: a pure function of the node, the job, the policy and the request.
#![forbid(unsafe_code)]

mod advice;
mod binding;
mod confinement;
mod context;
mod cpus;
mod gpus;
mod layout;
mod lists;
mod mem_bind;
mod memory;
mod shape;
mod topology;
mod transport;
mod variables;

use self::context::{Context, Findings};
pub use self::layout::layout_needed;
use self::shape::Shape;
use crate::allocation::Allocation;
use crate::config::{Config, DeviceScope};
use crate::message::{Notice, Refusal};
use crate::node::visibility::Variable;
use crate::node::{Node, NodeIndex};
use crate::request::Request;
use crate::units::{Bytes, CpuSet};

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub node: &'a Node,
    pub allocation: &'a Allocation,
    pub config: &'a Config,
    pub request: &'a Request,
    pub enforceable: &'a Enforceable,
}

/// For each part of the confinement, `Ok` if the kernel will enforce it, or else why not.
#[derive(Clone, Debug, PartialEq)]
pub struct Enforceable {
    pub cpus: Result<(), String>,
    pub devices: Result<(), String>,
    pub memory: Result<(), String>,
}

impl Enforceable {
    pub fn nothing(reason: &str) -> Self {
        let no = || Err(reason.to_owned());
        Self { cpus: no(), devices: no(), memory: no() }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resources {
    pub cpus: CpuSet,
    /// Ascending.
    pub gpus: Vec<NodeIndex>,
    pub memory: Bytes,
}

impl Resources {
    pub fn is_empty(&self) -> bool {
        self.cpus.is_empty() && self.gpus.is_empty() && self.memory.0 == 0
    }
}

/// What other steps have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Held {
    /// What they hold.
    pub all: Resources,
    /// The part of `all` that is other users'.
    pub by_other_users: Resources,
    /// What earlier steps wait for. A step that holds may take none of it.
    pub awaited: Resources,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NoPlan {
    /// It would not fit even an idle job.
    Refused(Refusal),
    /// It fits once other steps end. The value is all that it could use of each kind that it is
    /// short of, and how much memory it needs if it is short of that.
    Busy(Resources),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// The step's CPUs (its cpuset) and GPUs, ascending.
    pub cpus: CpuSet,
    pub gpus: Vec<NodeIndex>,
    /// The step's memory limit, enforced or not.
    pub memory: Option<Bytes>,
    pub hold: Resources,
    pub confinement: Confinement,
    /// `-c` or the job's default for it, before any rounding.
    pub cpus_per_task: Option<usize>,
    /// In the order of their local ranks.
    pub tasks: Vec<Task>,
    pub notices: Vec<Notice>,
}

/// What will be enforced: wanted by the policy, possible here, and with something to keep out.
#[derive(Clone, Debug, PartialEq)]
pub struct Confinement {
    pub cpus: bool,
    pub devices: DeviceScope,
    pub memory: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub cpus: CpuSet,
    pub gpus: Vec<NodeIndex>,
    /// The NUMA nodes of its CPUs.
    pub numa: Vec<usize>,
    pub memory_policy: Option<MemoryPolicy>,
    /// The visibility variables, and OpenMP's if asked for.
    pub env: Vec<Variable>,
}

/// What `--mem-bind` comes to: NUMA node ids for `set_mempolicy`.
#[derive(Clone, Debug, PartialEq)]
pub enum MemoryPolicy {
    Bind(Vec<usize>),
    Prefer(usize),
}

pub fn plan(inputs: Inputs<'_>, held: &Held) -> Result<Plan, NoPlan> {
    let outcome = attempt(inputs, held);
    // The GPUs that happen to be free may suit the request less well than those of an idle job.
    if matches!(outcome, Err(NoPlan::Refused(_)))
        && !(held.all.is_empty() && held.awaited.is_empty())
    {
        let idle = Held { by_other_users: held.by_other_users.clone(), ..Held::default() };
        let hold = attempt(inputs, &idle)?.hold;
        if !hold.is_empty() {
            return Err(NoPlan::Busy(hold));
        }
    }
    outcome
}

fn attempt(inputs: Inputs<'_>, held: &Held) -> Result<Plan, NoPlan> {
    let mut findings = Findings::default();
    let context = Context::new(inputs, held, &mut findings).map_err(NoPlan::Refused)?;
    let plan = solve(&context, &mut findings).map_err(NoPlan::Refused)?;
    if findings.short.is_empty() {
        Ok(Plan { notices: findings.notices, ..plan })
    } else {
        Err(NoPlan::Busy(findings.short))
    }
}

/// A stage that finds too little free records the shortage and goes on as in an idle job, so that
/// a step never waits for one thing only to be refused for another.
fn solve(context: &Context, findings: &mut Findings) -> Result<Plan, Refusal> {
    let mut shape = Shape::of(context, findings)?;
    shape.fixed_cpus = cpus::fixed(context, &shape);
    let step_gpus = gpus::for_step(context, &shape, findings)?;
    let mut task_gpus = gpus::for_tasks(context, &shape, &step_gpus, findings)?;
    let mut cpus = cpus::place(context, &shape, &step_gpus, &task_gpus, findings)?;
    gpus::pair_with_cpus(context, &shape, &step_gpus, &mut task_gpus, &mut cpus);
    cpus::check_enforced_binding(context, &cpus, &task_gpus)?;
    cpus::widen(context, &mut cpus);

    let held_gpus = if shape.holds_gpus { step_gpus.clone() } else { Vec::new() };
    let memory = memory::for_step(context, &shape, cpus.usable.len(), &step_gpus, findings)?;
    let mut tasks: Vec<Task> = std::iter::zip(cpus.tasks, task_gpus)
        .map(|(cpus, gpus)| Task {
            cpus,
            gpus,
            numa: Vec::new(),
            memory_policy: None,
            env: Vec::new(),
        })
        .collect();
    mem_bind::apply(context, &mut tasks, findings)?;

    let confinement =
        confinement::decide(context, &cpus.step, &step_gpus, &tasks, memory.limit, findings)?;
    let mut plan = Plan {
        cpus: cpus.step,
        gpus: step_gpus,
        memory: memory.limit,
        hold: Resources { cpus: cpus.hold, gpus: held_gpus, memory: memory.hold },
        confinement,
        cpus_per_task: shape.cpus_per_task.map(|each| each.value),
        tasks,
        notices: Vec::new(),
    };
    variables::set(context, &mut plan)?;
    advice::give(context, &plan, &cpus.usable, findings);
    Ok(plan)
}
