//! Which GPU binding applies, of those that flags and the job name or imply.

use super::gpu_count::StepGpus;
use crate::message::Refusal;
use crate::planner::context::Context;
use crate::planner::lists;
use crate::request::{Given, GpuBind, GpuCounts, List, asked, value};

/// [`GpuBind`], with what the other flags imply.
#[derive(Clone)]
pub enum Binding {
    Closest,
    Single(usize),
    PerTask(GpuCounts),
    List(List),
}

/// `None` gives each task all the step's GPUs.
pub fn of(
    context: &Context,
    tasks: usize,
    gpus: &StepGpus,
    by_exact: bool,
) -> Result<Option<Given<Binding>>, Refusal> {
    let request = context.request;
    if gpus.count() == 0 {
        return match asked(&request.gpu_bind).filter(|flag| flag.value != GpuBind::None) {
            Some(flag) => Err(Refusal::bad_gpu_binding(format!(
                "{flag} binds GPUs, and this step has no GPUs"
            ))
            .remedy(match context.allocation.gpus.len() {
                0 => format!("{} has none: drop the flag", context.owner()),
                count => format!("ask for them, as with --gres=gpu:{count}, or drop the flag"),
            })),
            None => Ok(None),
        };
    }
    // The job's count for each task gives way to a flag that asks for another number in all.
    let stands = |asked: bool, total: usize| {
        asked || matches!(gpus, StepGpus::Inherited(_)) || total == gpus.count()
    };
    let per_task = request.gpus_per_task.as_ref().filter(|each| each.value.total() > 0);
    let per_task = per_task
        .filter(|each| stands(each.asked, each.value.total() * tasks))
        .map(|each| each.with(Binding::PerTask(each.value.clone())));
    let per_gpu = (request.tasks_per_gpu.as_ref())
        .filter(|each| stands(each.asked, tasks.div_ceil(each.value)))
        .map(|each| each.with(Binding::Single(each.value)));
    let implied = per_task.or(per_gpu);

    let Some(explicit) = &request.gpu_bind else { return Ok(implied) };
    let overridden = !explicit.asked && asked(&implied).is_some();
    let binding = match &explicit.value {
        // The job's own per_task is only its --gpus-per-task again.
        GpuBind::PerTask(each) if overridden || !stands(explicit.asked, each * tasks) => {
            return Ok(implied);
        }
        GpuBind::None | GpuBind::Single(_) if overridden => return Ok(implied),
        GpuBind::None => return Ok(None),
        // Counted GPUs are already the closest, and stay each task's own.
        GpuBind::Closest if implied.is_some() => return Ok(implied),
        GpuBind::Closest => Binding::Closest,
        GpuBind::Single(each) => Binding::Single(*each),
        GpuBind::PerTask(each) => match value(&implied) {
            Some(Binding::PerTask(typed)) if typed.total() == *each => return Ok(implied),
            _ => Binding::PerTask(GpuCounts::any(*each)),
        },
        GpuBind::List(list)
            if (overridden || by_exact && !explicit.asked)
                && !agrees(list, &implied, gpus.count()) =>
        {
            return Ok(implied);
        }
        GpuBind::List(list) => Binding::List(list.clone()),
    };
    Ok(Some(explicit.with(binding)))
}

/// Whether the job's list gives each task as many of the step's GPUs as a flag implies.
fn agrees(list: &List, implied: &Option<Given<Binding>>, gpus: usize) -> bool {
    let each = if let Some(Binding::PerTask(each)) = value(implied) { each.total() } else { 1 };
    lists::members(list).all(|lot| lot.len() == each && lot.iter().all(|&index| index < gpus))
}
