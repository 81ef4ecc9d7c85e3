//! `stepctl slurm-hook`: decides what the Slurm plugin (`crates/spank`) does with a step that plain
//! `srun` starts.
//!
//! The plugin runs this command as the user, once in `srun` and then once in each task. Slurm still
//! creates the step and chooses its GPUs. This code can refuse the step, change an option of
//! `srun`, move a task to other CPUs, or have root's `steprun-helper` deny a task other steps'
//! GPUs.
//!
//! The command changes nothing itself. It prints *directives*, lines of the form `@VERB ARGUMENT`,
//! which the plugin carries out.

mod binding;
mod filter;
mod flags;
mod placement;
mod srun;
mod task;

use std::fmt::Display;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use steprun_plan::message::{Level, Refusal, printable};

use self::binding::Binding;
use crate::render::logger::Logger;

/// The variable in which the hook in `srun` passes a JSON list of [`NodeWork`] to the hook in each task.
const FOR_TASKS: &str = "SLURM_STEPRUN";
const LOGGER: Logger = Logger { program: "steprun", level: Level::Note };

/// The checks and changes that can be made only on the nodes, once Slurm has chosen the step's GPUs.
/// A heterogeneous step has one such value for each of its parts.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct NodeWork {
    /// The GPU binding to check against each node's GPUs and tasks.
    binding: Option<Binding>,
    /// Whether the step is refused if Slurm gives it any GPU. That is so if the step has asked for
    /// no GPU, and the config's `gres.inherit` forbids it to inherit the job's GPUs.
    must_have_no_gpu: bool,
    /// Whether the step is meant to have no GPU, so that its tasks are to be denied all GPUs.
    deny_gpus: bool,
    /// Whether the tasks are to be denied the GPUs that are not the step's. That is needed where
    /// Slurm is configured without `ConstrainDevices`.
    deny_other_gpus: bool,
    /// The `srun` options by which to choose each task's CPUs, if the config's `slurm.place` applies.
    placement: Option<Vec<(String, String)>>,
    /// Whether each task prints its CPUs in Slurm's place, because of `--cpu-bind=verbose`.
    prints_cpus: bool,
    /// Whether nothing was checked in `srun`, because the plugin could not read `srun`'s options or
    /// could not run `stepctl`. Only the plugin sets this field.
    #[serde(skip_serializing)]
    is_unchecked: bool,
}

/// Runs the hook that `words` name, and prints its directives. The last is `@go` or `@refuse`.
///
/// A [`Refusal`] stops the step. Any other error is a fault in the site's set-up, and the plugin's
/// setting `on_error` then says what becomes of the step.
pub fn run(words: &[String]) {
    let outcome = match words {
        [hook, options @ ..] if hook == "srun" => srun::run(options),
        [hook, rank, tasks, gpus] if hook == "task" => task::run(rank, tasks, gpus),
        _ => Err(anyhow!("steprun.so and stepctl do not match; install them in one version")),
    };
    if let Err(error) = outcome {
        if let Some(refusal) = error.downcast_ref::<Refusal>() {
            // The `@refuse` line has what the plugin sends to syslog. The lines after it are for
            // the user.
            let kind = serde_json::json!(refusal.kind);
            let kind = kind.as_str().unwrap_or_default();
            direct("refusal", format_args!("{kind} {}", printable(&refusal.cause)));
            LOGGER.error(&error);
            println!("@refuse");
            return;
        }
        report_fault(&error);
    }
    println!("@go");
}

/// Has the Slurm plugin report a fault in the site's set-up to the user and to syslog.
fn report_fault(error: &anyhow::Error) {
    direct("fault", printable(format!("{error:#}").lines().next().unwrap_or_default()));
}

/// Prints a line of the form `@VERB ARGUMENT`, which the Slurm plugin reads and carries out.
fn direct(verb: &str, argument: impl Display) {
    println!("@{verb} {argument}");
}

/// Returns the checks and changes that the hook in `srun` has so far left for the nodes to make,
/// with one entry for each part of a heterogeneous step.
fn recorded_work() -> Result<Vec<NodeWork>> {
    let Ok(text) = std::env::var(FOR_TASKS) else { return Ok(Vec::new()) };
    serde_json::from_str(&text)
        .with_context(|| format!("{FOR_TASKS} is not from this version of steprun"))
}
