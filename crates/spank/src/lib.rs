//! `steprun.so`, the plugin for Slurm. It tells `stepctl` of a step, in `srun` and in each task,
//! and does as that says.
//!
//! Every hook returns success, so the plugin never stops a daemon, `sbatch` or `salloc`. It refuses
//! a step by ending `srun`, or the task's own process.
#![allow(unsafe_code, reason = "Slurm calls it, and it calls Slurm, through C")]

mod helper;
mod inherit;
mod options;
mod program;
mod release;
mod report;
mod settings;
mod slurm;
mod srun;
mod task;

use std::ffi::{CStr, c_char, c_int};

use self::settings::Settings;
use self::slurm::{Handle, Place};

/// The variable in which `srun` tells the tasks what is left to do. Without it they do nothing.
const FOR_TASKS: &CStr = c"SLURM_STEPRUN";

#[unsafe(no_mangle)]
extern "C" fn slurm_spank_init(handle: Handle, _: c_int, _: *const *const c_char) -> c_int {
    match slurm::place() {
        Place::Srun => srun::prepare(),
        Place::Node => task::prepare(handle),
        Place::Submitter => {}
        Place::Other => return 0,
    }
    inherit::add_flag(handle);
    0
}

/// A refusal here comes before the step exists. Later, it would leak the step.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_init_post_opt(
    handle: Handle,
    count: c_int,
    words: *const *const c_char,
) -> c_int {
    match slurm::place() {
        Place::Srun => {
            // SAFETY: Slurm passes the words of our line in plugstack.conf.
            let words = unsafe { slurm::words(count, words) };
            srun::check(&Settings::parse(&words));
        }
        Place::Node => inherit::export_to_script(handle),
        Place::Submitter => inherit::export_from_submitter(),
        Place::Other => {}
    }
    0
}

/// Slurm calls this in the task's own process, as the user, after it has bound the task.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_task_init(
    handle: Handle,
    count: c_int,
    words: *const *const c_char,
) -> c_int {
    // SAFETY: Slurm passes the words of our line in plugstack.conf.
    let words = unsafe { slurm::words(count, words) };
    task::check(handle, &Settings::parse(&words));
    0
}
