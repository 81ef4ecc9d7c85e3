//! `--gres-inherit`, the flag that the plugin adds to `srun`, `sbatch` and `salloc`.
//!
//! The flag says which of its job's GPUs a step gets if the step asks for none. Given to `srun`, the
//! flag applies to that step. Given to `sbatch` or `salloc`, it sets a variable in the job, which both
//! `srun` and `steprun` then read.

use std::ffi::{OsString, c_char, c_int};
use std::sync::Mutex;

use crate::report::to_stderr;
use crate::slurm::{self, Handle};

const VARIABLE: &str = "STEPRUN_GRES_INHERIT";

/// The value of `--gres-inherit`, from Slurm's parsing of the options until a hook uses the value.
static MODE: Mutex<Option<String>> = Mutex::new(None);

/// Registers `--gres-inherit` with the Slurm program that has loaded the plugin.
pub fn add_flag(handle: Handle) {
    let help = c"what a step that asks for no GPUs gets of its job's";
    handle.add_option(c"gres-inherit", c"all|none|require", help, store_mode);
}

/// Records the value of `--gres-inherit`. Slurm calls this in the program that the flag was given to,
/// and again on each node, in `slurmstepd`. That call runs as root with the user's text, so nothing
/// but the three known words is kept.
extern "C" fn store_mode(_: c_int, value: *const c_char, is_on_node: c_int) -> c_int {
    // SAFETY: Slurm passes a string that lasts for this call.
    let value: OsString = unsafe { slurm::text(value) }.unwrap_or_default();
    match value.to_str() {
        Some(mode @ ("all" | "none" | "require")) => *MODE.lock().unwrap() = Some(mode.into()),
        // An error on a node would fail the whole launch, so a wrong value of `--gres-inherit` is
        // ignored there.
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

/// Returns the value of `--gres-inherit` and forgets it, as each part of a heterogeneous step has
/// its own.
pub fn take_mode() -> Option<String> {
    MODE.lock().unwrap().take()
}

/// Puts the value of `--gres-inherit` in the environment of `sbatch` or `salloc`, which the job
/// inherits. This is the only way to reach a shell that `salloc` starts on the login node.
pub fn export_from_submitter() {
    if let Some(mode) = take_mode() {
        // SAFETY: neither `sbatch` nor `salloc` has started a thread yet.
        unsafe { std::env::set_var(VARIABLE, mode) };
    }
}

/// Puts the value of `--gres-inherit` in the environment of a batch script, which under
/// `--export=NONE` inherits nothing from `sbatch`. This runs as root, in `slurmstepd`.
pub fn export_to_script(handle: Handle) {
    if let Some(mode) = take_mode()
        && !handle.is_ordinary_step()
    {
        let _ = handle.set(&format!("{VARIABLE}={mode}"));
    }
}
