//! In each task, before its program: what only the node can tell. All its tasks come to one verdict.

use anyhow::{Result, anyhow};
use steprun_cgroup::{CgroupSpec, Wanted};
use steprun_discover::job::{PerNode, gpu_binding_in_tres};
use steprun_discover::machine::Machine;
use steprun_helper::protocol::{self, Request};
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::visibility::{HIP, SELECTORS};
use steprun_plan::request::GpuBind;

use super::binding::Binding;
use super::{LOGGER, Part, order, parts, placement};
use crate::config::Config;
use crate::confine;
use crate::outer::variable;

/// This task's place, and Slurm's numbers for the step's GPUs on this node.
struct Task {
    rank: usize,
    tasks: usize,
    gpus: Vec<usize>,
}

/// Returns whether the task may start.
pub fn run(rank: &str, tasks: &str, gpus: &str) -> Result<bool> {
    let gpus = gpus.split(',').filter_map(|id| id.parse().ok()).collect();
    let task = Task { rank: rank.parse()?, tasks: tasks.parse()?, gpus };
    let Some(part) = own_part(parts()?) else { return Ok(true) };
    match task.check(&part) {
        Ok(()) => {}
        Err(refusal) if task.rank == 0 => {
            LOGGER.error(&anyhow!(on_this_node(refusal)));
            if has_other_nodes() {
                order("end-step", step_id());
            }
            return Ok(false);
        }
        Err(_) => return Ok(false),
    }
    if part.deny_gpus && task.gpus.is_empty() {
        deny_gpus()?;
    }
    if let Some(flags) = part.placement.filter(|_| !task.gpus.is_empty()) {
        match placement::cpus_of(task.rank, task.tasks, &flags) {
            Ok(cpus) => {
                order("cpus", Vec::from_iter(cpus.words().iter().map(u64::to_string)).join(" "))
            }
            Err(error) if task.rank == 0 => {
                let cause = format!("{error:#}");
                let cause = cause.lines().next().unwrap_or_default();
                LOGGER.say(&Notice::warning(format!("the tasks keep Slurm's CPUs: {cause}")));
            }
            Err(_) => {}
        }
    }
    Ok(true)
}

/// Slurm tells a task nothing of its part in a heterogeneous step but its binding. Where several
/// parts may be this node's, only what they agree on is done.
fn own_part(parts: Vec<Part>) -> Option<Part> {
    let ours = variable("SLURMD_TRES_BIND").and_then(|all| gpu_binding_in_tres(&all));
    let is_ours = |part: &Part| {
        let binding = part.binding.as_ref();
        binding.map(|it| it.text.clone()) == ours
            || binding.and_then(|it| it.respelled(&format!("gpu:{}", it.text)))
                == Some(format!("gpu:{}", ours.as_deref().unwrap_or_default()))
    };
    let (is_only, has_ours) = (parts.len() == 1, parts.iter().any(is_ours));
    let may_be_ours =
        |part: &Part| is_only || if has_ours { is_ours(part) } else { part.binding.is_none() };
    parts.into_iter().filter(may_be_ours).reduce(|one, other| Part {
        binding: one.binding,
        must_have_no_gpu: one.must_have_no_gpu && other.must_have_no_gpu,
        deny_gpus: one.deny_gpus || other.deny_gpus,
        placement: one.placement.filter(|flags| Some(flags) == other.placement.as_ref()),
    })
}

impl Task {
    fn check(&self, part: &Part) -> Result<(), Refusal> {
        if part.must_have_no_gpu && !self.gpus.is_empty() {
            let how = format!("--gres=gpu:{} takes the job's", self.gpus.len());
            return Err(Refusal::must_state_gpus(&how));
        }
        let Some(binding) = &part.binding else { return Ok(()) };
        let counts = variable("SLURM_STEP_TASKS_PER_NODE").and_then(|it| PerNode::parse(&it).ok());
        let has_most_tasks = counts.is_some_and(|it| it.each().all(|tasks| tasks <= self.tasks));
        let numbers = self.numbers();
        match binding.check(self.tasks, &numbers, has_most_tasks) {
            Err(refusal) if binding.only_warns => self.warn(&refusal),
            Err(refusal) => return Err(refusal),
            Ok(()) if self.tasks == 1 && binding.is_typed => bind_lone_task(binding, &numbers)?,
            Ok(()) => {}
        }
        Ok(())
    }

    /// What a list calls the GPUs: their places in the step under `ConstrainDevices`, and else the
    /// node's numbers. The one task of a node is ours to bind, so it goes by the same.
    fn numbers(&self) -> Vec<usize> {
        match steprun_discover::slurm_conf::constrains_devices() {
            true => (0..self.gpus.len()).collect(),
            false => self.gpus.clone(),
        }
    }

    /// Its first line is the one that a site counts in `slurmd`'s log.
    fn warn(&self, refusal: &Refusal) {
        let lines = [format!("would refuse step {}: {}", step_id(), refusal.cause)];
        for line in lines.iter().chain(&refusal.details).filter(|_| self.rank == 0) {
            LOGGER.say(&Notice::warning(line));
        }
    }
}

/// Slurm ignores the binding of a node's only task, which would then use the step's first GPU.
fn bind_lone_task(binding: &Binding, numbers: &[usize]) -> Result<(), Refusal> {
    let Some(GpuBind::List(list)) = binding.parse()?.map(|given| given.value) else {
        return Ok(());
    };
    let own = list.entries[0].members.as_deref().unwrap_or_default();
    for name in SELECTORS {
        let all = variable(name).unwrap_or_default();
        if all.split(',').count() == numbers.len() && !all.is_empty() && name != HIP {
            let kept = all.split(',').zip(numbers).filter(|(_, number)| own.contains(number));
            order("variable", format!("{name}={}", Vec::from_iter(kept.map(|it| it.0)).join(",")));
        }
    }
    Ok(())
}

fn step_id() -> String {
    ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| variable(name).unwrap_or_default()).join(".")
}

fn has_other_nodes() -> bool {
    variable("SLURM_STEP_NUM_NODES").is_none_or(|nodes| nodes != "1")
}

fn on_this_node(refusal: Refusal) -> Refusal {
    match variable("SLURMD_NODENAME").filter(|_| has_other_nodes()) {
        Some(node) => Refusal { cause: format!("on {node}, {}", refusal.cause), ..refusal },
        None => refusal,
    }
}

/// Without `ConstrainDevices`, Slurm leaves every GPU open. The task asks the helper for a filter.
fn deny_gpus() -> Result<()> {
    let config = Config::load(None, false)?;
    let node = Machine::discover_quickly(config.gpus.as_deref())?;
    if node.openable_gpus().is_empty() {
        return Ok(());
    }
    if let Some(socket) = &config.helper.0 {
        let denied = confine::denied(&node, &[]);
        let wanted = Wanted { cpus: false, devices: true, memory: false };
        let probe = Request::Probe { wanted, devices: denied.clone() };
        let create = Request::Create(CgroupSpec { denied, ..CgroupSpec::default() });
        order("helper", socket.display());
        for request in [probe, create, Request::Enter(0)] {
            order("request", protocol::encode(&request)?);
        }
    }
    if config.confine.required {
        order("require-helper", "confine.required is set, and the helper has not denied the GPUs");
    }
    Ok(())
}
