//! `steprun.so`, the SPANK plugin that applies a site's steprun rules to steps that plain `srun` starts.
//!
//! The plugin makes no decision of its own. It runs `stepctl slurm-hook`, once in `srun` and once in
//! each task, and carries out the directives that `stepctl` prints. Both of those run as the user.
//!
//! Slurm's daemons load the plugin too, as root. All that runs as root is the module [`release`],
//! when the plugin is loaded, and in `slurmstepd` the two `init` hooks below.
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
use self::slurm::{Context, Handle};

/// The variable in which the plugin in `srun` tells the plugin in each task which checks remain to be
/// made on the node. In a step without this variable, the plugin does nothing on the node.
const FOR_TASKS: &CStr = c"SLURM_STEPRUN";

/// Slurm calls this hook first, before it parses any option. On a node it runs as root.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_init(handle: Handle, _: c_int, _: *const *const c_char) -> c_int {
    match slurm::context() {
        Context::Srun => srun::prepare(),
        Context::Node => task::prepare(handle),
        Context::Submitter => {}
        Context::Other => return 0,
    }
    inherit::add_flag(handle);
    0
}

/// Slurm calls this hook when it has parsed the options. On a node it runs as root.
///
/// In `srun` this is the last hook before the step is created. If `srun` exited in a later hook, the
/// step would stay in the controller with no task.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_init_post_opt(
    handle: Handle,
    count: c_int,
    words: *const *const c_char,
) -> c_int {
    match slurm::context() {
        Context::Srun => {
            // SAFETY: Slurm passes `count` strings, the words of the plugin's line in plugstack.conf.
            let words = unsafe { slurm::words(count, words) };
            srun::check(&Settings::parse(&words));
        }
        Context::Node => inherit::export_to_script(handle),
        Context::Submitter => inherit::export_from_submitter(),
        Context::Other => {}
    }
    0
}

/// Slurm calls this hook in each task's own process, as the user, after binding the task to its CPUs
/// and GPUs and before running the task's program.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_task_init(
    handle: Handle,
    count: c_int,
    words: *const *const c_char,
) -> c_int {
    // SAFETY: Slurm passes `count` strings, the words of the plugin's line in plugstack.conf.
    let words = unsafe { slurm::words(count, words) };
    task::check(handle, &Settings::parse(&words));
    0
}
