//! In each task, before its program: what only the node can tell. All its tasks come to one verdict.

use anyhow::Result;
use steprun_discover::job::{PerNode, gpu_binding_in_tres};
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::visibility::{HIP, SELECTORS};
use steprun_plan::policy::BadBinding;
use steprun_plan::request::GpuBind;

use super::binding::Binding;
use super::{LOGGER, Part, filter, order, parts, placement};
use crate::config::Config;
use crate::multinode::outer::variable;

/// The GPU variables that we have changed, and their new values.
type Changed = Vec<(&'static str, String)>;

/// This task's place, and Slurm's numbers for the step's GPUs on this node.
struct Task {
    rank: usize,
    tasks: usize,
    gpus: Vec<usize>,
}

pub fn run(rank: &str, tasks: &str, gpus: &str) -> Result<()> {
    let gpus = gpus.split(',').filter_map(|id| id.parse().ok()).collect();
    let task = Task { rank: rank.parse()?, tasks: tasks.parse()?, gpus };
    let Some(mut part) = own_part(parts()?) else { return Ok(()) };
    if part.is_unchecked {
        let config = Config::load_for_site().unwrap_or_default();
        let only_warns = config.gres.bad_binding == BadBinding::Warn;
        part.binding = slurms_binding().and_then(|it| Binding::of_unchecked_step(it, only_warns));
    }
    let changed = task.check(&part).map_err(on_this_node)?;
    for (name, list) in &changed {
        order("variable", format_args!("{name}={list}"));
    }
    let flags = if task.gpus.is_empty() { None } else { part.placement.as_deref() };
    placement::place(task.rank, task.tasks, flags, part.prints_cpus);
    if part.deny_other_gpus || part.deny_gpus && task.gpus.is_empty() {
        filter::order_renumbering(&task.gpus, &changed);
        filter::order_filter(&task.gpus)?;
    }
    Ok(())
}

/// The GPU binding that Slurm applies on this node.
fn slurms_binding() -> Option<String> {
    gpu_binding_in_tres(&variable("SLURMD_TRES_BIND")?)
}

/// Slurm tells a task nothing of its part in a heterogeneous step but its binding. Where several
/// parts may be this node's, only what they agree on is done.
fn own_part(parts: Vec<Part>) -> Option<Part> {
    let ours = slurms_binding();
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
        deny_other_gpus: one.deny_other_gpus || other.deny_other_gpus,
        prints_cpus: one.prints_cpus || other.prints_cpus,
        is_unchecked: one.is_unchecked || other.is_unchecked,
        placement: one.placement.filter(|flags| Some(flags) == other.placement.as_ref()),
    })
}

impl Task {
    fn check(&self, part: &Part) -> Result<Changed, Refusal> {
        if part.must_have_no_gpu && !self.gpus.is_empty() {
            let how = format!("--gres=gpu:{} takes the job's", self.gpus.len());
            return Err(Refusal::must_state_gpus(&how));
        }
        let Some(binding) = &part.binding else { return Ok(Vec::new()) };
        let counts = variable("SLURM_STEP_TASKS_PER_NODE").and_then(|it| PerNode::parse(&it).ok());
        let has_most_tasks = counts.is_some_and(|it| it.each().all(|tasks| tasks <= self.tasks));
        let numbers = self.numbers();
        match binding.check(self.tasks, &numbers, has_most_tasks) {
            Err(refusal) if binding.only_warns => self.warn(&refusal),
            Err(refusal) => return Err(refusal),
            Ok(()) if self.tasks == 1 && binding.is_typed => {
                return bind_lone_task(binding, &numbers);
            }
            Ok(()) => {}
        }
        Ok(Vec::new())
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
fn bind_lone_task(binding: &Binding, numbers: &[usize]) -> Result<Changed, Refusal> {
    let mut changed = Vec::new();
    let Some(GpuBind::List(list)) = binding.parse()?.map(|given| given.value) else {
        return Ok(changed);
    };
    let own = list.entries[0].members.as_deref().unwrap_or_default();
    for name in SELECTORS {
        let all = variable(name).unwrap_or_default();
        if all.split(',').count() == numbers.len() && !all.is_empty() && name != HIP {
            let kept = all.split(',').zip(numbers).filter(|(_, number)| own.contains(number));
            changed.push((name, Vec::from_iter(kept.map(|(entry, _)| entry)).join(",")));
        }
    }
    Ok(changed)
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
