//! `--gres-inherit`, the flag that the plugin adds to `srun`, `sbatch` and `salloc`.
//!
//! For `srun` it is the step's own. For a job it sets the variable that both plain `srun` and
//! `steprun` read in that job.

use std::ffi::{OsString, c_char, c_int};
use std::sync::Mutex;

use crate::report::to_stderr;
use crate::slurm::{self, Handle};

const VARIABLE: &str = "STEPRUN_GRES_INHERIT";

static MODE: Mutex<Option<String>> = Mutex::new(None);

pub fn add_flag(handle: Handle) {
    let help = c"what a step that asks for no GPUs gets of its job's";
    handle.add_option(c"gres-inherit", c"all|none|require", help, store_mode);
}

/// Slurm calls this where the flag is typed, for each part of a heterogeneous step that has it, and
/// again on the nodes.
extern "C" fn store_mode(_: c_int, value: *const c_char, is_on_node: c_int) -> c_int {
    // SAFETY: Slurm passes a string that lasts for this call.
    let value: OsString = unsafe { slurm::text(value) }.unwrap_or_default();
    match value.to_str() {
        Some(mode @ ("all" | "none" | "require")) => *MODE.lock().unwrap() = Some(mode.into()),
        _ if is_on_node != 0 => {}
        _ => {
            to_stderr(&format!(
                "steprun: error: --gres-inherit takes all, none or require, and not {value:?}"
            ));
            return -1;
        }
    }
    0
}

pub fn take_mode() -> Option<String> {
    MODE.lock().unwrap().take()
}

/// In `sbatch` or `salloc`. The shell of `salloc` may be its own child, on the login node.
pub fn export_from_submitter() {
    if let Some(mode) = take_mode() {
        // SAFETY: neither program has started a thread yet.
        unsafe { std::env::set_var(VARIABLE, mode) };
    }
}

/// In `slurmstepd`, for a batch script, to which `--export=NONE` gives none of `sbatch`'s variables.
pub fn export_to_script(handle: Handle) {
    if let Some(mode) = take_mode()
        && !handle.is_ordinary_step()
    {
        let _ = handle.set(&format!("{VARIABLE}={mode}"));
    }
}
