//! Values that cannot stand together: two flags are an error, and a default gives way to a flag.

use std::fmt::Display;

use super::{Given, GpuBind, GpuCounts, Order, OverNodes, Request, asked, value};
use crate::message::Refusal;

/// The refusal of two flags that cannot both be obeyed.
pub fn contradiction(one: impl Display, other: impl Display) -> Refusal {
    Refusal::bad_flag(format!("{one} and {other} contradict each other")).remedy("drop one of them")
}

pub fn settle(request: &mut Request, flags: &[(&str, Option<&str>)]) -> Result<(), Refusal> {
    drop_job_totals(request);
    imply_gpus(request)?;
    if asked(&request.tasks).is_some() {
        // They describe how the job's own number of tasks was laid out.
        keep_if_asked(&mut request.tasks_per_node);
        keep_if_asked(&mut request.tasks_per_socket);
        keep_if_asked(&mut request.tasks_per_core);
    }
    either(&mut request.cpus_per_task, &mut request.cpus_per_gpu)?;
    either(&mut request.gpus_per_task, &mut request.tasks_per_gpu)?;
    either(&mut request.gpus_per_socket, &mut request.tasks_per_gpu)?;
    either(&mut request.gpus_per_node, &mut request.gpus_per_socket)?;
    either(&mut request.gpus, &mut request.gpus_per_socket)?;

    settle_distribution(request);

    if let (Some(per_core), Some(threads)) =
        (asked(&request.tasks_per_core), asked(&request.threads_per_core))
        && per_core.value > threads.value
    {
        return Err(contradiction(per_core, threads));
    }
    let has = |switch| flags.contains(&(switch, None));
    if has("exclusive") && has("overlap") {
        return Err(contradiction("--exclusive", "--overlap"));
    }
    if has("exclusive") {
        request.overlap = false;
    }
    Ok(())
}

/// A part is of one GPU, and a list is of all that it names, unless a flag counts GPUs.
fn imply_gpus(request: &mut Request) -> Result<(), Refusal> {
    let by_list = request.gpu_list.as_ref().map(|it| it.with(GpuCounts::any(it.value.len())));
    let by_part = request.gpu_part.as_ref().map(|it| it.with(GpuCounts::any(1)));
    let Some(implied) = by_list.or(by_part) else { return Ok(()) };
    let counts =
        [&request.gpus, &request.gpus_per_node, &request.gpus_per_socket, &request.gpus_per_task];
    let counted = counts.into_iter().find_map(asked).cloned();
    match counted {
        Some(none) if none.value.total() == 0 => return Err(contradiction(implied, none)),
        None if asked(&request.tasks_per_gpu).is_none() || asked(&request.tasks).is_none() => {
            request.gpus_per_node = Some(implied);
        }
        _ => {}
    }
    match request.gpu_part.as_ref().filter(|_| request.overlap) {
        Some(part) => Err(contradiction(part, "--overlap")),
        None => Ok(()),
    }
}

/// What the job asked its manager for is already in the allocation. Only "no GPUs" says more.
fn drop_job_totals(request: &mut Request) {
    keep_if_asked(&mut request.gpus);
    keep_if_asked(&mut request.gpus_per_socket);
    keep_if_asked(&mut request.memory);
    let overridden = request.gpus.is_some()
        || asked(&request.gpus_per_task).is_some()
        || asked(&request.tasks_per_gpu).is_some();
    request.gpus_per_node.take_if(|gpus| !gpus.asked && (overridden || gpus.value.total() > 0));
}

/// As in srun, a flag that names only the order over nodes leaves sockets at their default, cyclic.
fn settle_distribution(request: &mut Request) {
    let has_gpu_list = matches!(value(&request.gpu_bind), Some(GpuBind::List(_)));
    let Some(order) = request.distribution.as_mut().filter(|order| order.asked) else { return };
    if order.value.sockets.is_some() {
        request.cpu_bind.take_if(|binding| !binding.asked && binding.value.names_cpus());
    } else if !has_gpu_list && !matches!(order.value.over_nodes, OverNodes::Plane(_)) {
        order.value.sockets = Some(Order::Cyclic);
    }
}

fn keep_if_asked<T>(given: &mut Option<Given<T>>) {
    given.take_if(|given| !given.asked);
}

/// Leaves at most one of the two. Between two defaults, that is the first.
fn either<A, B>(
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
