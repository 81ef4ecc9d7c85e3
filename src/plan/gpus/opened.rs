//! Which GPU a task opens when it sees several, as programs that go by their local rank do.

use super::Lots;
use crate::config::Visible;
use crate::node::NodeIndex;
use crate::plan::Plan;
use crate::plan::context::Context;
use crate::plan::shape::{Shape, StepGpus};

/// With no binding, the GPU that each task is taken to open, and is placed beside.
pub fn opened_by_rank(context: &Context, shape: &Shape, step: &[NodeIndex]) -> Option<Lots> {
    let seen = context.allocation.in_listed_order(step);
    (0..shape.tasks).map(|rank| Some(vec![seen[device_of(context, shape, step, rank)?]])).collect()
}

fn device_of(context: &Context, shape: &Shape, step: &[NodeIndex], rank: usize) -> Option<usize> {
    let (tasks, gpus, is_torch) = (shape.tasks, step.len(), context.request.opens_gpu_by_rank);
    match shape.gpus {
        _ if shape.binding.is_some() || gpus == 0 => None,
        _ if tasks == gpus || (tasks < gpus && is_torch) => Some(rank),
        // Ranks that only inherit too few GPUs may well use none.
        StepGpus::Asked(_) if is_torch => Some(rank * gpus / tasks),
        _ => None,
    }
}

/// Where each task's one GPU is among those that it sees. That is its local rank, unless tasks
/// share GPUs.
pub fn devices(context: &Context, shape: &Shape, plan: &Plan) -> Option<Vec<usize>> {
    if !context.request.opens_gpu_by_rank || context.config.gres.visible != Visible::Step {
        return None;
    }
    let seen = plan.gpus_in_task_order();
    let device = |rank: usize| match plan.tasks[rank].gpus[..] {
        [own] if shape.binding.is_some() => seen.iter().position(|&gpu| gpu == own),
        _ => device_of(context, shape, &plan.gpus, rank),
    };
    (0..shape.tasks).map(device).collect()
}
