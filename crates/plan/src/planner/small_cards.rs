//! Finds the GPUs that have much less memory than the job's other GPUs, such as a workstation's
//! display card. A step gets such a GPU only if it names the GPU's type or index.

use std::fmt::Display;

use crate::message::{Notice, Refusal, counted, ranges};
use crate::node::{NodeIndex, named_gpus};
use crate::planner::context::{Context, Findings};
use crate::request::{GpuBind, value};

/// Returns the GPUs that have much less memory than the job's other GPUs, except those that the
/// step or the job names.
fn passed_over(context: &Context) -> Vec<NodeIndex> {
    let request = context.request;
    if context.allocation.names_gpus || request.gpu_list.is_some() {
        return Vec::new();
    }
    let mut cards = much_smaller(context);
    cards.retain(|&card| !request.gpu_types().any(|kind| context.is_of_type(card, Some(kind))));
    cards
}

/// Returns the job's GPUs that have less than a quarter of the memory of every other GPU, or less
/// than a tenth of the largest GPU's. MIG instances and partitions are small on purpose, and are
/// never returned.
fn much_smaller(context: &Context) -> Vec<NodeIndex> {
    let mut cards: Vec<(u64, NodeIndex)> = Vec::new();
    for &index in &context.allocation.gpus {
        let gpu = &context.node[index];
        if gpu.part.is_none()
            && let Some(size) = gpu.memory
        {
            cards.push((size.0, index));
        }
    }
    cards.sort_unstable();
    if cards.len() < 2 {
        return Vec::new();
    }
    let (second_smallest, _) = cards[1];
    let (largest, _) = cards[cards.len() - 1];
    cards.retain(|&(size, _)| size < second_smallest / 4 || size < largest / 10);
    cards.into_iter().map(|(_, index)| index).collect()
}

/// Returns the job's GPUs that a count such as `--gres=gpu:2` chooses from.
pub fn countable(context: &Context) -> Vec<NodeIndex> {
    let small = passed_over(context);
    context.allocation.gpus.iter().copied().filter(|gpu| !small.contains(gpu)).collect()
}

/// Returns the GPUs that a step inherits when it asks for none: the job's, less any that are much
/// smaller than the others.
pub fn inheritable(context: &Context, findings: &mut Findings) -> Vec<NodeIndex> {
    // A step with a GPU map or mask gets even the job's smallest GPUs, because the list's entries
    // are indices, which would shift if a GPU were left out.
    if matches!(value(&context.request.gpu_bind), Some(GpuBind::List(_))) {
        return context.allocation.gpus.clone();
    }
    let small = passed_over(context);
    if !small.is_empty() {
        findings.add(Notice::detail(format!(
            "leaving out {}, much smaller than the others; --gpu-list takes any GPU",
            named_gpus(&small)
        )));
    }
    countable(context)
}

/// Refuses a step whose `flag` needs more GPUs than the job has once the GPUs with much less memory
/// than the rest are left out.
pub fn ensure_enough_others(
    context: &Context,
    flag: impl Display,
    count: usize,
) -> Result<(), Refusal> {
    let job = &context.allocation.gpus;
    let small = &passed_over(context);
    if small.is_empty() || count <= job.len() - small.len() {
        return Ok(());
    }
    let cause = format!(
        "{flag} needs {}, and {} has {} without {}, much smaller than the others",
        counted(count, "GPU"),
        context.owner(),
        job.len() - small.len(),
        named_gpus(small)
    );
    let all = ranges(job.iter().map(|gpu| gpu.0));
    Err(Refusal::no_fit(cause)
        .remedy(format!("ask for fewer, or add --gpu-list={all} to allow any")))
}
