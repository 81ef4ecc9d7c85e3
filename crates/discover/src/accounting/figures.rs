//! Works out what a job used from the `sacct` rows of its steps.
//!
//! Slurm records only the highest figure of any task in a step, so every task is assumed to have
//! reached that figure. Use may therefore be overstated but is never understated, and advice that
//! is based on these figures never asks for too little.

use std::collections::HashMap;

use crate::host_list;

use super::job::AccountedJob;
use super::row::Row;

/// The limit on the length of a step's node list, which is more than any cluster has.
const MAX_NODES: usize = 1 << 20;

/// Combines the row of a job with the rows of its steps.
pub fn of_job(job: &Row<'_>, steps: &[Row<'_>]) -> AccountedJob {
    let waited = match (job.submitted, job.started) {
        (Some(submitted), Some(started)) => started.saturating_sub(submitted),
        _ => 0,
    };
    let mut figures = AccountedJob {
        job: job.id.into(),
        name: job.name.into(),
        user: job.user.into(),
        state: job.state.into(),
        ended: job.ended,
        waited_seconds: waited as f64,
        seconds: job.seconds.into(),
        time_limit_seconds: job.limit_minutes.map(|minutes| u64::from(minutes) * 60),
        nodes: job.nodes,
        tasks: steps
            .iter()
            .filter(|step| !is_extern(step))
            .map(|step| step.tasks)
            .max()
            .unwrap_or(0),
        cpus: job.allocated.amount("cpu").unwrap_or(0) as usize,
        memory_bytes: job.allocated.amount("mem").filter(|&bytes| bytes > 0),
        ran_out_of_memory: steps.iter().chain([job]).any(|row| row.state == "OUT_OF_MEMORY"),
        gpus: job.allocated.gpus(),
        ..AccountedJob::default()
    };
    let has_ended = job.ended.is_some() && steps.iter().all(|step| has_reported(step, job));
    let is_gathered = steps.iter().any(|step| step.highest_use.amount("mem").is_some());
    if !has_ended || !is_gathered {
        return figures;
    }
    figures.cpu_seconds = Some(steps.iter().map(cpu_seconds).sum());
    if let Some(peaks) = memory_peaks_by_node(steps) {
        figures.node_peak_memory_bytes = peaks.iter().copied().max();
        figures.peak_memory_bytes = peaks.into_iter().reduce(u64::saturating_add);
    }
    // NVML cannot measure the load of a MIG instance, so Slurm may record a load of 0 for a busy
    // instance.
    if figures.gpus > 0 && !job.allocated.has_mig() {
        figures.gpu_seconds_at_most = steps.iter().filter_map(gpu_seconds).reduce(|a, b| a + b);
        let peaks = steps.iter().filter_map(|step| step.highest_use.amount("gres/gpumem"));
        figures.gpu_peak_memory_bytes = peaks.max();
    }
    figures
}

/// Whether the step's own end has reached Slurm's database. That can be well after the job's end,
/// as when the step outlasts `SIGTERM`. Until then, `sacct` shows the step with the job's end time
/// and state, and with no figures of resource use.
fn has_reported(step: &Row<'_>, job: &Row<'_>) -> bool {
    let has_use = step.highest_use.amount("mem").is_some();
    step.ended.is_some() && (has_use || step.ended != job.ended || step.state != job.state)
}

/// Whether the row is of Slurm's extern step, which adopts logins and has one idle task on each
/// node.
fn is_extern(step: &Row<'_>) -> bool {
    step.id.ends_with(".extern")
}

/// Returns a step's CPU time, as the larger of Slurm's two figures. `TotalCPU` alone leaves out any
/// process that its parent did not wait for, as when a step is killed.
fn cpu_seconds(step: &Row<'_>) -> f64 {
    step.cpu_seconds.unwrap_or(0.0).max(step.total_use.cpu_seconds().unwrap_or(0.0))
}

/// Returns an upper bound on the time that a step kept GPUs busy. Slurm records a task's load in
/// percent of one GPU.
fn gpu_seconds(step: &Row<'_>) -> Option<f64> {
    let gpus_per_task = step.highest_use.amount("gres/gpuutil")? as f64 / 100.0;
    Some(gpus_per_task * step.tasks.max(1) as f64 * f64::from(step.seconds))
}

/// Returns, for each node, an upper bound on the memory that a job's steps used there at any one
/// time. `None` if Slurm saw no use at all, as for a job that ended before it was first sampled.
fn memory_peaks_by_node(steps: &[Row<'_>]) -> Option<Vec<u64>> {
    // For each node, the times at which the job's memory use changes, and by how much.
    let mut changes: HashMap<String, Vec<(u64, i128)>> = HashMap::new();
    for step in steps {
        let Some(per_task) = step.highest_use.amount("mem") else { continue };
        let tasks_per_node = step.tasks.max(1).div_ceil(step.nodes.max(1));
        let bytes = i128::from(per_task) * tasks_per_node as i128;
        let started = step.started?;
        let ended = step.ended?.max(started.saturating_add(1));
        for node in host_list::expand(step.node_list, MAX_NODES).ok()? {
            changes.entry(node).or_default().extend([(started, bytes), (ended, -bytes)]);
        }
    }
    let peaks = Vec::from_iter(changes.into_values().map(highest_sum));
    if peaks.iter().any(|&peak| peak > 0) { Some(peaks) } else { None }
}

/// Adds up pairs of a time and a change in memory use, in order of time, and returns the highest
/// total that is reached.
fn highest_sum(mut changes: Vec<(u64, i128)>) -> u64 {
    changes.sort_unstable();
    let mut sum = 0;
    let mut highest = 0;
    for (_, change) in changes {
        sum += change;
        highest = highest.max(sum);
    }
    u64::try_from(highest).unwrap_or(u64::MAX)
}
