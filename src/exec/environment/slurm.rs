//! The variables that `srun` gives its tasks, for the programs that find their rank in them.

use steprun_discover::job::SlurmJob;
use steprun_plan::node::visibility::Variable;

use super::{StepVariables, comma_separated, set};

/// Every task gets the whole list, so its cost grows with the square of their number.
const MAX_LISTED_TASKS: usize = 256;

/// They would describe a binding that is not the task's, and an inner `srun` would ask for it.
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
        nodes => (here * nodes == world.tasks).then(|| format!("{here}(x{nodes})")),
    };
    let ranks_here = world.first_rank..world.first_rank + here;
    variables.extend([
        set("SLURM_PROCID", world.first_rank + rank),
        set("SLURM_LOCALID", rank),
        set("SLURM_NODEID", world.node_rank),
        ("SLURM_GTIDS", (here <= MAX_LISTED_TASKS).then(|| comma_separated(ranks_here))),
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
    let (plan, task) = (step.plan, &step.plan.tasks[rank]);
    let slurm_id = |gpu| job.gpu_ids.iter().find(|(ours, _)| *ours == gpu).map_or(gpu.0, |it| it.1);
    let gpu_ids = comma_separated(task.gpus.iter().copied().map(slurm_id));
    variables.extend([
        set("SLURM_CPUS_ON_NODE", plan.cpus.len()),
        ("SLURM_GPUS_ON_NODE", (!plan.gpus.is_empty()).then(|| plan.gpus.len().to_string())),
        ("SLURM_STEP_GPUS", (!task.gpus.is_empty()).then_some(gpu_ids)),
    ]);

    // An inner srun dies if these disagree. One that srun would not add is only kept up to date.
    let is_stated = |name| job.stated.contains(&name);
    let has_count = is_stated("SLURM_CPUS_PER_TASK") || is_stated("SRUN_CPUS_PER_TASK");
    let cpus = plan.cpus_per_task.or(has_count.then(|| task.cpus.len()));
    let gpus = Some(task.gpus.len()).filter(|count| *count > 0);
    let tres = [
        cpus.map(|count| format!("cpu={count}")),
        gpus.filter(|_| job.tres_has_gpus).map(|count| format!("gres/gpu={count}")),
    ];
    let tres = comma_separated(tres.into_iter().flatten());
    let updated = |name, count: Option<usize>| {
        (name, count.filter(|_| is_stated(name)).map(|it| it.to_string()))
    };
    variables.extend([
        ("SLURM_CPUS_PER_TASK", cpus.map(|count| count.to_string())),
        ("SLURM_TRES_PER_TASK", (!tres.is_empty()).then_some(tres)),
        updated("SRUN_CPUS_PER_TASK", cpus),
        updated("SLURM_GPUS_PER_TASK", gpus),
    ]);
}
