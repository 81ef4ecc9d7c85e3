//! Checks a GPU binding that another launcher, such as srun, will carry out.

use super::map_and_mask;
use crate::message::{Refusal, counted, named};
use crate::planner::lists::{self, FaultKind};
use crate::request::{Given, GpuBind};

/// Refuses a GPU binding that does not fit `tasks` tasks on one node. `gpus` has the numbers by
/// which a map or mask names the step's GPUs, ascending. With `may_be_long`, a map or mask may have
/// more entries than there are tasks.
pub fn check_gpu_binding(
    binding: &Given<GpuBind>,
    tasks: usize,
    gpus: &[usize],
    may_be_long: bool,
) -> Result<(), Refusal> {
    if gpus.is_empty() {
        if binding.value == GpuBind::None || !binding.asked {
            return Ok(());
        }
        let cause = format!("{binding} binds GPUs, and this step has no GPUs");
        let remedy = "ask for them with --gres, or drop the flag";
        return Err(Refusal::bad_gpu_binding(cause).remedy(remedy));
    }
    match &binding.value {
        GpuBind::PerTask(each) if each * tasks > gpus.len() => {
            let had = named("GPU", gpus.iter().copied());
            Err(too_few(binding, each * tasks, tasks, &had))
        }
        GpuBind::List(list) => {
            let mut faults = lists::faults(
                list,
                tasks,
                "GPU",
                |gpu| gpus.binary_search(&gpu).is_ok(),
                "out of range",
            );
            if may_be_long {
                faults.retain(|fault| fault.kind != FaultKind::Spare);
            }
            if faults.is_empty() {
                return Ok(());
            }
            Err(map_and_mask::refusal(&binding.with(list), tasks, gpus, faults))
        }
        GpuBind::None | GpuBind::PerTask(_) | GpuBind::Closest | GpuBind::Single(_) => Ok(()),
    }
}

/// Returns the refusal of a binding that needs `needed` GPUs for `tasks` tasks. `had` names the
/// GPUs that the step has.
pub fn too_few<T>(binding: &Given<T>, needed: usize, tasks: usize, had: &str) -> Refusal {
    let needed = counted(needed, "GPU");
    let tasks = counted(tasks, "task");
    let cause = format!("{binding} needs {needed} for {tasks}, and this step has {had}");
    Refusal::bad_gpu_binding(cause)
        .remedy("run fewer tasks, or let them share GPUs with --ntasks-per-gpu")
}
