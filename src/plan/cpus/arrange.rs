//! Which way the tasks are laid over the CPUs: dealt in an order that a flag names, or near their GPUs.

use super::deal::Dealing;
use super::share::Share;
use super::{near, slots};
use crate::message::{Refusal, counted};
use crate::node::NodeIndex;
use crate::plan::context::Context;
use crate::plan::shape::Shape;
use crate::plan::topology::{NUMA, SOCKET};
use crate::request::{CpuBind, Domain, Order, value};
use crate::units::CpuSet;

/// The CPUs of each task, and whether they follow its GPUs.
type Layout = (Vec<CpuSet>, bool);

/// `None` if the tasks do not fit in `cpus`.
pub fn lay_out(
    context: &Context,
    shape: &Shape,
    share: &Share,
    task_gpus: &[Vec<NodeIndex>],
    cpus: &CpuSet,
) -> Option<Layout> {
    let request = context.request;
    let slots = slots::cut(&context.topology, cpus, share.size, share.seats)?;
    let most = shape.tasks_per_socket.filter(|_| share.seats == shape.tasks);
    let dealt = |level, domains, cores: Option<Order>| {
        let dealing = Dealing { level, domains, cores: cores.unwrap_or(domains), most };
        let seats = dealing.deal(&slots, share.seats)?;
        Some((seats.into_iter().cycle().take(shape.tasks).collect(), false))
    };
    if let Some(order) = value(&request.distribution)
        && let Some(sockets) = order.sockets
    {
        return dealt(SOCKET, sockets, order.cores);
    }
    let has_own_gpus = shape.binding.is_some();
    match value(&request.cpu_bind) {
        Some(CpuBind::To(Domain::Socket)) if !has_own_gpus => {
            return dealt(SOCKET, Order::Cyclic, None);
        }
        Some(CpuBind::To(Domain::Ldom)) if !has_own_gpus => {
            return dealt(NUMA, Order::Cyclic, None);
        }
        _ => {}
    }
    let tasks = near::place(context, &slots, task_gpus, share.seats);
    match most {
        Some(most) if !keeps_to_sockets(context, &tasks, most) => dealt(SOCKET, Order::Block, None),
        _ => Some((tasks, true)),
    }
}

/// Whether each task is on one socket, and no socket has more than `most`.
fn keeps_to_sockets(context: &Context, tasks: &[CpuSet], most: usize) -> bool {
    context.topology.sockets().iter().all(|socket| {
        let here: Vec<&CpuSet> = tasks.iter().filter(|cpus| cpus.intersects(socket)).collect();
        here.len() <= most && here.iter().all(|cpus| cpus.is_subset(socket))
    })
}

/// The share fits the job's CPUs, so only a limit on each socket can leave no layout.
pub fn crowded_sockets(context: &Context, shape: &Shape) -> Refusal {
    let limit = context.request.tasks_per_socket.as_ref().map(|limit| format!(" with {limit}"));
    let tasks = counted(shape.tasks, "task");
    Refusal::new(format!(
        "{tasks} cannot fit {}'s sockets{}",
        context.owner(),
        limit.unwrap_or_default()
    ))
    .remedy("run fewer tasks, give each fewer CPUs, or raise --ntasks-per-socket")
}
