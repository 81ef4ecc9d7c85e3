//! Resolves a step's settings that cannot both apply. Two conflicting flags are an error, and a
//! default that comes from the job gives way to a flag.

use std::fmt::Display;

use super::{DealOrder, Given, GpuBind, GpuCounts, OverNodes, Request, asked, value};
use crate::message::Refusal;

/// Returns the refusal for two flags that cannot both be followed.
pub fn contradiction(one: impl Display, other: impl Display) -> Refusal {
    Refusal::bad_flag(format!("{one} and {other} contradict each other")).remedy("drop one of them")
}

/// Drops the job's defaults that flags override, and refuses flags that contradict each other.
pub fn resolve(request: &mut Request, flags: &[(&str, Option<&str>)]) -> Result<(), Refusal> {
    drop_job_totals(request);
    add_implied_gpu_count(request)?;
    if asked(&request.tasks).is_some() {
        // The job's --ntasks-per-node, -socket and -core describe how the job's own number of tasks
        // was laid out, so they do not apply to a step that gives its own --ntasks.
        drop_job_default(&mut request.tasks_per_node);
        drop_job_default(&mut request.tasks_per_socket);
        drop_job_default(&mut request.tasks_per_core);
    }
    keep_one(&mut request.cpus_per_task, &mut request.cpus_per_gpu)?;
    keep_one(&mut request.gpus_per_task, &mut request.tasks_per_gpu)?;
    keep_one(&mut request.gpus_per_socket, &mut request.tasks_per_gpu)?;
    keep_one(&mut request.gpus_per_node, &mut request.gpus_per_socket)?;
    keep_one(&mut request.gpus, &mut request.gpus_per_socket)?;
    keep_one(&mut request.all_gpus, &mut request.gpus_per_node)?;
    keep_one(&mut request.all_gpus, &mut request.gpus_per_socket)?;
    keep_one(&mut request.all_gpus, &mut request.gpus)?;

    resolve_distribution(request);

    if let Some(per_core) = asked(&request.tasks_per_core)
        && let Some(threads) = asked(&request.threads_per_core)
        && per_core.value > threads.value
    {
        return Err(contradiction(per_core, threads));
    }
    if flags.contains(&("exclusive", None)) {
        if flags.contains(&("overlap", None)) {
            return Err(contradiction("--exclusive", "--overlap"));
        }
        request.overlap = false;
    }
    Ok(())
}

/// When no flag counts GPUs, `--gpu-list` asks for all the GPUs that it names, and `--gpu-memory`
/// asks for one GPU.
fn add_implied_gpu_count(request: &mut Request) -> Result<(), Refusal> {
    let implied = match (&request.gpu_list, &request.gpu_part) {
        (Some(list), _) => list.with(GpuCounts::any(list.value.len())),
        (None, Some(part)) => part.with(GpuCounts::any(1)),
        (None, None) => return Ok(()),
    };
    let counts =
        [&request.gpus, &request.gpus_per_node, &request.gpus_per_socket, &request.gpus_per_task];
    let is_counted_by_tasks =
        asked(&request.tasks_per_gpu).is_some() && asked(&request.tasks).is_some();
    if let Some(count) = counts.into_iter().find_map(asked) {
        if count.value.total() == 0 {
            return Err(contradiction(implied, count));
        }
    } else if !is_counted_by_tasks && request.all_gpus.is_none() {
        request.gpus_per_node = Some(implied);
    }
    if request.overlap
        && let Some(part) = &request.gpu_part
    {
        return Err(contradiction(part, "--overlap"));
    }
    Ok(())
}

/// Removes from a step's request the totals of GPUs and memory that the job asked its resource
/// manager for, since the job's allocation already reflects them. If the job's default is that a
/// step gets no GPUs, that default is kept unless a flag counts GPUs.
fn drop_job_totals(request: &mut Request) {
    drop_job_default(&mut request.gpus);
    drop_job_default(&mut request.gpus_per_socket);
    drop_job_default(&mut request.all_gpus);
    drop_job_default(&mut request.memory);
    let flag_counts_gpus = request.gpus.is_some()
        || asked(&request.gpus_per_task).is_some()
        || asked(&request.tasks_per_gpu).is_some();
    let is_no_gpus = value(&request.gpus_per_node).is_some_and(|gpus| gpus.total() == 0);
    if flag_counts_gpus || !is_no_gpus {
        drop_job_default(&mut request.gpus_per_node);
    }
}

/// Applies what a `--distribution` flag implies. A flag that names an order for taking CPUs from
/// sockets overrides the job's default CPU map or mask. A flag that names only an order for nodes
/// takes CPUs from sockets cyclically, as in srun.
fn resolve_distribution(request: &mut Request) {
    let has_gpu_list = matches!(value(&request.gpu_bind), Some(GpuBind::List(_)));
    let Some(Given { value: distribution, asked: true, .. }) = &mut request.distribution else {
        return;
    };
    if distribution.sockets.is_some() {
        if request.names_cpus() {
            drop_job_default(&mut request.cpu_bind);
        }
    } else if !has_gpu_list && !matches!(distribution.over_nodes, OverNodes::Plane(_)) {
        distribution.sockets = Some(DealOrder::Cyclic);
    }
}

/// Clears a setting if its value is the job's default, and keeps it if a flag gave it.
pub fn drop_job_default<T>(setting: &mut Option<Given<T>>) {
    if asked(setting).is_none() {
        *setting = None;
    }
}

/// Leaves at most one of two settings that exclude each other. A flag wins over a job's default,
/// `first` wins between two defaults, and two flags are refused.
fn keep_one<A, B>(
    first: &mut Option<Given<A>>,
    second: &mut Option<Given<B>>,
) -> Result<(), Refusal> {
    match (&*first, &*second) {
        (Some(one), Some(other)) if one.asked && other.asked => {
            return Err(contradiction(one, other));
        }
        (Some(_), Some(other)) if other.asked => *first = None,
        (Some(_), Some(_)) => *second = None,
        _ => {}
    }
    Ok(())
}
