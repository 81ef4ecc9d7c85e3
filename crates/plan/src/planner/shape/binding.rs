//! Decides which GPU binding applies to a step, among those that flags and the job's defaults name
//! or imply.

use super::gpu_count::StepGpus;
use crate::message::Refusal;
use crate::planner::context::Context;
use crate::planner::lists;
use crate::request::{Given, GpuBind, GpuCounts, List, asked, value};

/// How a step's GPUs are shared out among its tasks: `--gpu-bind`, combined with what
/// `--gpus-per-task` and `--ntasks-per-gpu` imply.
#[derive(Clone)]
pub enum Binding {
    Closest,
    /// This many tasks share each GPU.
    Single(usize),
    /// Each task has this many GPUs of its own.
    PerTask(GpuCounts),
    /// A `map_gpu` or `mask_gpu` list names each task's GPUs.
    List(List),
}

/// Returns the step's GPU binding, or `None` if every task gets all the step's GPUs. `by_exact`
/// says that `--exact` made the step treat the job's default `--gpus-per-task` or
/// `--ntasks-per-gpu` as a flag.
pub fn of(
    context: &Context,
    tasks: usize,
    gpus: &StepGpus,
    by_exact: bool,
) -> Result<Option<Given<Binding>>, Refusal> {
    let request = context.request;
    if gpus.count() == 0 {
        ensure_no_binding_flag(context)?;
        return Ok(None);
    }
    let implied = implied_binding(context, tasks, gpus);

    let Some(explicit) = &request.gpu_bind else { return Ok(implied) };
    // --gpus-per-task or --ntasks-per-gpu on the command line overrides the job's default GPU
    // binding.
    let overridden = !explicit.asked && asked(&implied).is_some();
    let binding = match &explicit.value {
        // A job's default of per_task:N only repeats the job's --gpus-per-task, so it is dropped
        // whenever the job's --gpus-per-task does not apply to the step.
        GpuBind::PerTask(each) if overridden || !applies(explicit.asked, each * tasks, gpus) => {
            return Ok(implied);
        }
        GpuBind::None | GpuBind::Single(_) if overridden => return Ok(implied),
        GpuBind::None => return Ok(None),
        // With --gpus-per-task or --ntasks-per-gpu, each task's GPUs are already the closest ones,
        // so --gpu-bind=closest changes nothing and each task keeps its own GPUs.
        GpuBind::Closest if implied.is_some() => return Ok(implied),
        GpuBind::Closest => Binding::Closest,
        GpuBind::Single(each) => Binding::Single(*each),
        GpuBind::PerTask(each) => match value(&implied) {
            Some(Binding::PerTask(typed)) if typed.total() == *each => return Ok(implied),
            _ => Binding::PerTask(GpuCounts::any(*each)),
        },
        GpuBind::List(list)
            if (overridden || by_exact && !explicit.asked)
                && !list_agrees(list, &implied, gpus.count()) =>
        {
            return Ok(implied);
        }
        GpuBind::List(list) => Binding::List(list.clone()),
    };
    Ok(Some(explicit.with(binding)))
}

/// Refuses a `--gpu-bind` flag in a step that has no GPUs. The job's default binding is ignored.
fn ensure_no_binding_flag(context: &Context) -> Result<(), Refusal> {
    let Some(flag) = asked(&context.request.gpu_bind) else { return Ok(()) };
    if flag.value == GpuBind::None {
        return Ok(());
    }
    let remedy = match context.allocation.gpus.len() {
        0 => format!("{} has none: drop the flag", context.owner()),
        count => format!("ask for them, as with --gres=gpu:{count}, or drop the flag"),
    };
    let cause = format!("{flag} binds GPUs, and this step has no GPUs");
    Err(Refusal::bad_gpu_binding(cause).remedy(remedy))
}

/// Returns the binding that `--gpus-per-task` or `--ntasks-per-gpu` implies, if either applies.
fn implied_binding(context: &Context, tasks: usize, gpus: &StepGpus) -> Option<Given<Binding>> {
    let request = context.request;
    if let Some(each) = &request.gpus_per_task
        && each.value.total() > 0
        && applies(each.asked, each.value.total() * tasks, gpus)
    {
        return Some(each.with(Binding::PerTask(each.value.clone())));
    }
    if let Some(each) = &request.tasks_per_gpu
        && applies(each.asked, tasks.div_ceil(each.value), gpus)
    {
        return Some(each.with(Binding::Single(each.value)));
    }
    None
}

/// Whether a setting such as `--gpus-per-task`, which comes to `total` GPUs for all the tasks,
/// applies to the step. A flag always applies. The job's default gives way to a flag that asks for
/// a different total.
fn applies(is_flag: bool, total: usize, gpus: &StepGpus) -> bool {
    is_flag || matches!(gpus, StepGpus::Inherited(_)) || total == gpus.count()
}

/// Whether the job's GPU map or mask stays within the step's `gpus` GPUs, and gives each task as
/// many GPUs as the `implied` binding does.
fn list_agrees(list: &List, implied: &Option<Given<Binding>>, gpus: usize) -> bool {
    let each = if let Some(Binding::PerTask(each)) = value(implied) { each.total() } else { 1 };
    lists::members(list)
        .all(|indices| indices.len() == each && indices.iter().all(|&index| index < gpus))
}
