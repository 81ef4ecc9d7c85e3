//! Works out how many of a step's tasks each of its nodes runs.

use anyhow::{Result, bail, ensure};
use steprun_discover::job::Job;
use steprun_plan::limits::MAX_TASKS;
use steprun_plan::message::Refusal;
use steprun_plan::request::{Request, asked, value};
use steprun_plan::{Enforceable, Plan, Planner};

use crate::multinode::outer;
use crate::step::facts::Facts;

/// Returns the number of tasks on each of `nodes` nodes, for a request whose flags describe the
/// whole step and not one node.
pub fn count_tasks(
    facts: &Facts,
    request: &Request,
    nodes: usize,
    in_slurm_job: bool,
) -> Result<Vec<usize>> {
    let layout = if in_slurm_job { job_layout()? } else { Vec::new() };
    let per_node = asked(&request.tasks_per_node);
    let fits_job = layout.len() == nodes && per_node.is_none();
    if let Some(tasks) = asked(&request.tasks) {
        ensure!(
            tasks.value >= nodes,
            Refusal::no_fit(format!("{tasks} leaves some of {nodes} nodes without a task"))
                .remedy("lower -N, or raise -n")
        );
        if let Some(most) = per_node.filter(|most| most.value * nodes < tasks.value) {
            bail!(
                Refusal::no_fit(format!("{tasks} is more than {most} on {nodes} nodes"))
                    .remedy("drop one of them")
            );
        }
        if fits_job
            && tasks.value == layout.iter().sum::<usize>()
            && asked(&request.cpus_per_task).is_none()
        {
            return Ok(layout);
        }
        return Ok(outer::deal(tasks.value, &room(request, &facts.allocation, nodes)?));
    }
    let mut of_one_node = request.clone();
    of_one_node.narrow_to_node(1, nodes)?;
    of_one_node.tasks = request.tasks.clone();
    let here = idle_plan(facts, &of_one_node)?.tasks.len();
    let is_the_jobs = fits_job && request.tasks.as_ref().is_some_and(|tasks| tasks.value == here);
    ensure!(
        here * nodes <= MAX_TASKS,
        "{here} tasks on each of {nodes} nodes is past the limit of {MAX_TASKS}"
    );
    Ok(if is_the_jobs { layout } else { vec![here; nodes] })
}

/// Returns the Slurm job's own number of tasks on each of its nodes. The list is empty if the job
/// did not ask for a number of tasks.
pub fn job_layout() -> Result<Vec<usize>, Refusal> {
    let layout = outer::counts_by_node("SLURM_TASKS_PER_NODE")?;
    let is_stated = outer::number(&["SLURM_NTASKS"])? == Some(layout.iter().sum());
    Ok(if is_stated && !layout.contains(&0) { layout } else { Vec::new() })
}

/// Returns how many tasks each of `nodes` nodes has CPUs for. A node whose CPUs are unknown has
/// unlimited room.
fn room(request: &Request, allocation: &Job, nodes: usize) -> Result<Vec<usize>, Refusal> {
    let has_all_nodes = allocation.slurm.is_some() && nodes == allocation.nodes;
    let cpus =
        if has_all_nodes { outer::counts_by_node("SLURM_JOB_CPUS_PER_NODE")? } else { Vec::new() };
    let each = value(&request.cpus_per_task).copied().unwrap_or(1);
    let most = asked(&request.tasks_per_node).map_or(usize::MAX, |most| most.value);
    Ok((0..nodes).map(|node| cpus.get(node).map_or(most, |cpus| most.min(cpus / each))).collect())
}

/// Returns the plan for `request` on this node if no other step were running. Confinement is
/// assumed to be available, since the steprun on each node checks that for itself.
pub fn idle_plan(facts: &Facts, request: &Request) -> Result<Plan, Refusal> {
    Ok(Planner::new(facts.inputs(request, &Enforceable::EVERYTHING))?.idle().clone())
}
