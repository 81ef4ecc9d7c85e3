//! Starting a step of a Slurm job through `srun`, so that it has Slurm's signals, grace time,
//! accounting and limits.
//!
//! The steprun that the user started is the *caller*. It has `srun` start one *copy* of steprun on
//! each of the step's nodes, with the same command line, and each copy starts its node's tasks.
//!
//! - For a step on the caller's node alone, the caller waits for what the step holds, and hands the
//!   hold, the plan and its descriptors to the copy: see `this_node` and `handover`.
//! - For a step on other nodes, the caller becomes `srun`, and each copy plans and waits for
//!   itself: see `spread`.

mod call;
pub mod copy;
mod gpus;
pub mod handover;
pub mod hooks;
mod limits;
pub mod spread;
pub mod this_node;

use steprun_plan::message::Notice;

pub use self::call::SrunCall;
use crate::exec::launch::program::Program;
use crate::spec::StepSpec;
use crate::step::facts::Facts;

/// Whether a step on this node should be started through `srun`. A step inside a task is not, since
/// that task is in a Slurm step already. If `srun` should be used but is missing, this prints a
/// warning and returns false.
pub fn starts_steps(spec: &StepSpec, facts: &Facts) -> bool {
    let allocation = &facts.allocation;
    let is_outside_tasks = allocation.slurm.as_ref().is_some_and(|job| !job.within_step);
    let is_wanted = facts.config.slurm_steps.0
        && allocation.manager == Some("slurm")
        && is_outside_tasks
        && facts.user.is_none();
    if !is_wanted {
        return false;
    }
    let has_srun = has_srun();
    if !has_srun {
        spec.logger().say(&without_srun("srun is not in PATH"));
    }
    has_srun
}

pub fn has_srun() -> bool {
    Program::find(&["srun".into()], std::env::var_os("PATH").as_deref()).is_ok()
}

/// Returns the warning for a step that is started directly, and not through `srun`, because of
/// `cause`.
pub fn without_srun(cause: &str) -> Notice {
    Notice::warning(format!(
        "{cause}, so this is not a Slurm step: sacct will not list it, and its tasks get no signal \
         before Slurm kills them; --local does the same without this warning"
    ))
}
