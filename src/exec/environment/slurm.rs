//! The `SLURM_*` variables that `srun` would give a task, for programs that find their rank and
//! resources in them.

use std::fmt::Display;

use steprun_discover::job::SlurmJob;
use steprun_plan::node::NodeIndex;
use steprun_plan::node::visibility::Variable;

use super::{StepVariables, comma_separated, set};

/// Above this many tasks on a node, `SLURM_GTIDS` is left unset. Every task gets the whole list, so
/// the cost grows with the square of the number of tasks.
const MAX_LISTED_TASKS: usize = 256;

/// The variables that are removed from a task's environment. They describe an outer step's binding,
/// which an `srun` inside the task would ask for again.
const STALE: [&str; 9] = [
    "SLURM_CPU_BIND",
    "SLURM_CPU_BIND_LIST",
    "SLURM_CPU_BIND_TYPE",
    "SLURM_CPU_BIND_VERBOSE",
    "SLURM_MEM_BIND",
    "SLURM_MEM_BIND_LIST",
    "SLURM_MEM_BIND_PREFER",
    "SLURM_MEM_BIND_TYPE",
    "SLURM_MEM_BIND_VERBOSE",
];

/// Adds the Slurm variables of the task with this local rank.
pub fn add(variables: &mut Vec<Variable>, step: &StepVariables, job: &SlurmJob, rank: usize) {
    add_ranks(variables, step, job, rank);
    add_resources(variables, step, job, rank);
    variables.extend(STALE.map(|name| (name, None)));
}

fn add_ranks(variables: &mut Vec<Variable>, step: &StepVariables, job: &SlurmJob, rank: usize) {
    let StepVariables { world, plan, step_id, .. } = *step;
    let here = plan.tasks.len();
    let per_node = match world.nodes {
        1 => Some(here.to_string()),
        nodes if here * nodes == world.tasks => Some(format!("{here}(x{nodes})")),
        // The nodes have different numbers of tasks, and only this node's count is known here.
        _ => None,
    };
    let ranks_here = if here <= MAX_LISTED_TASKS {
        Some(comma_separated(world.first_rank..world.first_rank + here))
    } else {
        None
    };
    variables.extend([
        set("SLURM_PROCID", world.first_rank + rank),
        set("SLURM_LOCALID", rank),
        set("SLURM_NODEID", world.node_rank),
        ("SLURM_GTIDS", ranks_here),
        set("SLURM_NTASKS", world.tasks),
        set("SLURM_NPROCS", world.tasks),
        set("SLURM_STEP_NUM_TASKS", world.tasks),
        set("SLURM_NNODES", world.nodes),
        set("SLURM_STEP_NUM_NODES", world.nodes),
        ("SLURM_TASKS_PER_NODE", per_node.clone()),
        ("SLURM_STEP_TASKS_PER_NODE", per_node),
    ]);
    if job.stated.contains(&"SLURM_NTASKS_PER_NODE") {
        variables.push(set("SLURM_NTASKS_PER_NODE", here));
    }
    if world.nodes == 1 {
        variables.push(set("SLURM_STEP_NODELIST", &job.node_name));
    }
    if !job.within_step {
        variables.extend([set("SLURM_STEP_ID", step_id), set("SLURM_STEPID", step_id)]);
    }
}

fn add_resources(variables: &mut Vec<Variable>, step: &StepVariables, job: &SlurmJob, rank: usize) {
    let plan = step.plan;
    let task = &plan.tasks[rank];
    let gpu_ids = task.gpus.iter().map(|&gpu| slurm_id(job, gpu));
    variables.extend([
        set("SLURM_CPUS_ON_NODE", plan.cpus.len()),
        set_count("SLURM_GPUS_ON_NODE", plan.gpus.len()),
        set_list("SLURM_STEP_GPUS", gpu_ids),
    ]);

    // An `srun` inside the task fails if Slurm's variables for the CPUs and GPUs of each task
    // contradict each other. So steprun sets those of them that plain `srun` would not add only if
    // the job already had them.
    let had_srun_cpus = job.stated.contains(&"SRUN_CPUS_PER_TASK");
    let had_cpus = had_srun_cpus || job.stated.contains(&"SLURM_CPUS_PER_TASK");
    let had_gpus = job.stated.contains(&"SLURM_GPUS_PER_TASK");
    let cpus = plan.cpus_per_task.unwrap_or(if had_cpus { task.cpus.len() } else { 0 });
    let gpus = task.gpus.len();
    let mut tres = Vec::new();
    if cpus > 0 {
        tres.push(format!("cpu={cpus}"));
    }
    if gpus > 0 && job.tres_has_gpus {
        tres.push(format!("gres/gpu={gpus}"));
    }
    variables.extend([
        set_count("SLURM_CPUS_PER_TASK", cpus),
        set_list("SLURM_TRES_PER_TASK", tres),
        set_count("SRUN_CPUS_PER_TASK", if had_srun_cpus { cpus } else { 0 }),
        set_count("SLURM_GPUS_PER_TASK", if had_gpus { gpus } else { 0 }),
    ]);
}

/// Returns Slurm's number for a GPU, which can differ from steprun's index.
fn slurm_id(job: &SlurmJob, gpu: NodeIndex) -> usize {
    let known = job.gpu_ids.iter().find(|(index, _)| *index == gpu);
    known.map_or(gpu.0, |(_, id)| *id)
}

/// Sets a variable to a count, or unsets it if the count is 0.
fn set_count(name: &'static str, count: usize) -> Variable {
    if count == 0 { (name, None) } else { set(name, count) }
}

/// Sets a variable to a comma-separated list, or unsets it if the list is empty.
fn set_list(name: &'static str, items: impl IntoIterator<Item: Display>) -> Variable {
    let list = comma_separated(items);
    if list.is_empty() { (name, None) } else { (name, Some(list)) }
}
