//! A binding that another launcher will carry out.

use super::map_and_mask;
use crate::message::{Refusal, counted, named};
use crate::planner::lists::{self, FaultKind};
use crate::request::{Given, GpuBind};

/// Refuses a binding that does not fit `tasks` on one node. `gpus` are the numbers that its lists
/// know the step's GPUs by, ascending. With `may_be_long`, a list may have entries for no task.
pub fn check_gpu_binding(
    binding: &Given<GpuBind>,
    tasks: usize,
    gpus: &[usize],
    may_be_long: bool,
) -> Result<(), Refusal> {
    match &binding.value {
        GpuBind::None => Ok(()),
        _ if gpus.is_empty() && !binding.asked => Ok(()),
        _ if gpus.is_empty() => {
            let cause = format!("{binding} binds GPUs, and this step has no GPUs");
            Err(Refusal::bad_gpu_binding(cause)
                .remedy("ask for them with --gres, or drop the flag"))
        }
        GpuBind::PerTask(each) if each * tasks > gpus.len() => {
            let had = named("GPU", gpus.iter().copied());
            Err(too_few(binding, each * tasks, tasks, &had))
        }
        GpuBind::List(list) => {
            let has = |number| gpus.binary_search(&number).is_ok();
            let mut faults = lists::faults(list, tasks, "GPU", has, "out of range");
            faults.retain(|fault| !(may_be_long && fault.kind == FaultKind::Spare));
            match faults.is_empty() {
                true => Ok(()),
                false => Err(map_and_mask::refusal(&binding.with(list), tasks, gpus, faults)),
            }
        }
        GpuBind::PerTask(_) | GpuBind::Closest | GpuBind::Single(_) => Ok(()),
    }
}

pub fn too_few<T>(binding: &Given<T>, needed: usize, tasks: usize, had: &str) -> Refusal {
    let (needed, tasks) = (counted(needed, "GPU"), counted(tasks, "task"));
    Refusal::bad_gpu_binding(format!(
        "{binding} needs {needed} for {tasks}, and this step has {had}"
    ))
    .remedy("run fewer tasks, or let them share GPUs with --ntasks-per-gpu")
}
