//! The hook that runs in each task, before the task's program starts.
//!
//! It makes the checks that need the GPUs which Slurm has chosen on this node. The checks use only
//! facts about the whole step, so all the node's tasks come to the same verdict.

use anyhow::{Error, Result, anyhow};
use steprun_discover::job::{PerNode, gpu_binding_in_tres};
use steprun_discover::slurm_conf;
use steprun_plan::message::{Notice, Refusal, RefusalKind};
use steprun_plan::node::visibility::{HIP, SELECTORS};
use steprun_plan::policy::BadBinding;
use steprun_plan::request::GpuBind;

use super::binding::Binding;
use super::srun::how_to_take;
use super::{LOGGER, NodeWork, direct, filter, placement, recorded_work};
use crate::config::Config;
use crate::multinode::outer::variable;

/// The names and new values of those variables, such as `CUDA_VISIBLE_DEVICES`, that this hook changes.
type ChangedVariables = Vec<(&'static str, String)>;

/// The task for which the Slurm plugin has run this command, and what its step has on this node.
struct Task {
    /// The task's rank among the step's tasks on this node.
    rank: usize,
    /// The number of the step's tasks on this node.
    tasks: usize,
    /// Slurm's numbers for the step's GPUs on this node.
    step_gpus: Vec<usize>,
}

/// Prints the Slurm plugin's instructions for one task. The arguments are the text of the fields of
/// [`Task`].
pub fn run(rank: &str, tasks: &str, step_gpus: &str) -> Result<()> {
    let step_gpus = step_gpus.split(',').filter_map(|id| id.parse().ok()).collect();
    let task = Task { rank: rank.parse()?, tasks: tasks.parse()?, step_gpus };
    let Some(mut work) = work_for_this_node(recorded_work()?) else { return Ok(()) };

    // If the Slurm plugin could not check the step's options in `srun`, it can still check the GPU
    // binding that Slurm applies on this node.
    if work.is_unchecked {
        let config = Config::load_for_site().unwrap_or_default();
        let only_warns = config.gres.bad_binding == BadBinding::Warn;
        work.binding =
            applied_binding().and_then(|text| Binding::of_unchecked_step(text, only_warns));
    }

    let changed = task.check(&work).map_err(naming_this_node)?;
    for (name, list) in &changed {
        direct("variable", format_args!("{name}={list}"));
    }

    // A step with no GPU needs no CPUs chosen near its GPUs.
    let has_gpus = !task.step_gpus.is_empty();
    let placement_options = if has_gpus { work.placement.as_deref() } else { None };
    placement::place(task.rank, task.tasks, placement_options, work.prints_cpus);

    if work.deny_other_gpus || (work.deny_gpus && !has_gpus) {
        filter::direct_renumbering(&task.step_gpus, &changed);
        filter::direct_filter(&task.step_gpus).map_err(refusal_or_fault)?;
    }
    Ok(())
}

/// Decides whether a failure to prepare the device filter refuses the step. It does if the filter
/// is required, or if the user's own config is wrong. A failure to read the node or the site's
/// config is reported as a fault in the site's set-up, even if `error` is a [`Refusal`].
fn refusal_or_fault(error: Error) -> Error {
    let kind = error.downcast_ref::<Refusal>().map(|refusal| refusal.kind);
    let is_users_fault = Config::load(None, false).is_err() && Config::load_for_site().is_ok();
    if kind == Some(RefusalKind::Unconfined) || is_users_fault {
        return error;
    }
    anyhow!("{error:#}")
}

/// Returns the GPU binding that Slurm applies on this node, in the form that `--gpu-bind` takes.
fn applied_binding() -> Option<String> {
    gpu_binding_in_tres(&variable("SLURMD_TRES_BIND")?)
}

/// Picks, from the work for each part of a heterogeneous step, the work for this node's part.
///
/// Slurm does not tell a task which part it is in, so the part is recognised by its GPU binding. If
/// several parts could be this node's, their work is merged.
fn work_for_this_node(mut parts: Vec<NodeWork>) -> Option<NodeWork> {
    if parts.len() > 1 {
        let applied = applied_binding();
        if parts.iter().any(|part| has_binding(part, applied.as_deref())) {
            parts.retain(|part| has_binding(part, applied.as_deref()));
        } else {
            // The GPU binding that Slurm applies here must be an implied one, as from
            // `--gpus-per-task`. So keep the parts of the heterogeneous step that have recorded no
            // binding.
            parts.retain(|part| part.binding.is_none());
        }
    }
    parts.into_iter().reduce(merge)
}

/// Whether `applied` is the GPU binding of `part`, one part of a heterogeneous step, either as it
/// was given or as steprun rewrote it for Slurm.
fn has_binding(part: &NodeWork, applied: Option<&str>) -> bool {
    match (&part.binding, applied) {
        (None, None) => true,
        (Some(binding), Some(applied)) => {
            binding.text == applied || binding.respelled().as_deref() == Some(applied)
        }
        _ => false,
    }
}

/// Merges the work of two parts of a heterogeneous step, either of which may be this node's. A task
/// is refused or moved only if both parts call for that. Denying GPUs that are not the step's is
/// right for either part.
fn merge(one: NodeWork, other: NodeWork) -> NodeWork {
    NodeWork {
        binding: one.binding,
        must_have_no_gpu: one.must_have_no_gpu && other.must_have_no_gpu,
        deny_gpus: one.deny_gpus || other.deny_gpus,
        deny_other_gpus: one.deny_other_gpus || other.deny_other_gpus,
        prints_cpus: one.prints_cpus || other.prints_cpus,
        is_unchecked: one.is_unchecked || other.is_unchecked,
        placement: if one.placement == other.placement { one.placement } else { None },
    }
}

impl Task {
    /// Refuses the step if it has GPUs that it did not ask for, or a GPU binding that does not fit.
    fn check(&self, work: &NodeWork) -> Result<ChangedVariables, Refusal> {
        if work.must_have_no_gpu && !self.step_gpus.is_empty() {
            return Err(Refusal::must_state_gpus(&how_to_take(self.step_gpus.len())));
        }
        let Some(binding) = &work.binding else { return Ok(Vec::new()) };
        let numbers = self.numbers_in_lists();
        match binding.check(self.tasks, &numbers, self.node_has_most_tasks()) {
            Err(refusal) if binding.only_warns => self.warn(&refusal),
            Err(refusal) => return Err(refusal),
            Ok(()) if self.tasks == 1 && binding.is_typed => {
                return bind_lone_task(binding, &numbers);
            }
            Ok(()) => {}
        }
        Ok(Vec::new())
    }

    /// Whether it is known that no other node has more of the step's tasks than this node.
    fn node_has_most_tasks(&self) -> bool {
        let Some(list) = variable("SLURM_STEP_TASKS_PER_NODE") else { return false };
        PerNode::parse(&list).is_ok_and(|counts| counts.each().all(|tasks| tasks <= self.tasks))
    }

    /// Returns the numbers by which `map_gpu` and `mask_gpu` name the step's GPUs. Under
    /// `ConstrainDevices` Slurm counts the step's GPUs from 0, and otherwise uses the node's numbers.
    fn numbers_in_lists(&self) -> Vec<usize> {
        if slurm_conf::constrains_devices() {
            (0..self.step_gpus.len()).collect()
        } else {
            self.step_gpus.clone()
        }
    }

    /// Prints a refusal as warnings, from the node's first task only. A site that is trying out the
    /// check of GPU bindings counts the lines with "would refuse" in `slurmd`'s log.
    fn warn(&self, refusal: &Refusal) {
        if self.rank != 0 {
            return;
        }
        LOGGER.say(&Notice::warning(format!("would refuse step {}: {}", step_id(), refusal.cause)));
        for detail in &refusal.details {
            LOGGER.say(&Notice::warning(detail));
        }
    }
}

/// Narrows the GPU variables of a node's only task to the first entry of its `map_gpu` or `mask_gpu`
/// list. Slurm ignores the binding of such a task, which would then use the step's first GPU.
fn bind_lone_task(binding: &Binding, numbers: &[usize]) -> Result<ChangedVariables, Refusal> {
    let mut changed = Vec::new();
    let Some(GpuBind::List(list)) = binding.parse()?.map(|given| given.value) else {
        return Ok(changed);
    };
    let own_numbers = list.entries[0].members.as_deref().unwrap_or_default();
    for name in SELECTORS {
        // Change only a variable in which Slurm has listed all of the step's GPUs.
        let value = variable(name).unwrap_or_default();
        if name == HIP || value.is_empty() || value.split(',').count() != numbers.len() {
            continue;
        }
        let mut kept = Vec::new();
        for (entry, number) in value.split(',').zip(numbers) {
            if own_numbers.contains(number) {
                kept.push(entry);
            }
        }
        changed.push((name, kept.join(",")));
    }
    Ok(changed)
}

/// Returns the step's id as Slurm writes it, `JOB.STEP`.
fn step_id() -> String {
    let job = variable("SLURM_JOB_ID").unwrap_or_default();
    let step = variable("SLURM_STEP_ID").unwrap_or_default();
    format!("{job}.{step}")
}

/// Adds this node's name to a refusal, if the step has other nodes.
fn naming_this_node(refusal: Refusal) -> Refusal {
    let is_on_one_node = variable("SLURM_STEP_NUM_NODES").is_some_and(|nodes| nodes == "1");
    match variable("SLURMD_NODENAME") {
        Some(node) if !is_on_one_node => {
            Refusal { cause: format!("on {node}, {}", refusal.cause), ..refusal }
        }
        _ => refusal,
    }
}
