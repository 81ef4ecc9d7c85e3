//! What the Slurm plugin, `crates/spank`, asks of `stepctl`: once in `srun`, and then in each task.
//!
//! Slurm makes the step and picks its GPUs. We refuse, change an option, or move a task's CPUs.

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

/// The plugin carries it from `srun` to the tasks.
const FOR_TASKS: &str = "SLURM_STEPRUN";
const LOGGER: Logger = Logger { program: "steprun", level: Level::Note };

/// What is left for the tasks to do of a step, or of one part of a heterogeneous step.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Part {
    binding: Option<Binding>,
    /// `gres.inherit` is "require", so the step is refused if it has any GPU.
    must_have_no_gpu: bool,
    /// The step is to have no GPU, so none should open.
    deny_gpus: bool,
    /// Slurm leaves open the GPUs that are not the step's, so the tasks must close them.
    deny_other_gpus: bool,
    /// The flags to place it by, if `slurm.place` applies.
    placement: Option<Vec<(String, String)>>,
    /// The step had `--cpu-bind=verbose`, and the tasks print their CPUs in Slurm's stead.
    prints_cpus: bool,
    /// The plugin could not read `srun`'s options, or could not run `stepctl` there.
    #[serde(skip_serializing)]
    is_unchecked: bool,
}

/// Prints the plugin's orders. The last says whether the step may go on.
///
/// A [`Refusal`] stops the step. Any other error is a fault in the site's set-up, and the plugin's
/// `on_error` says what becomes of the step.
pub fn run(words: &[String]) {
    let outcome = match words {
        [hook, options @ ..] if hook == "srun" => srun::run(options),
        [hook, rank, tasks, gpus] if hook == "task" => task::run(rank, tasks, gpus),
        _ => Err(anyhow!("steprun.so and stepctl do not match; install them in one version")),
    };
    if let Err(error) = outcome {
        if let Some(refusal) = error.downcast_ref::<Refusal>() {
            let kind = serde_json::json!(refusal.kind);
            let kind = kind.as_str().unwrap_or_default();
            order("refusal", format_args!("{kind} {}", printable(&refusal.cause)));
            LOGGER.error(&error);
            println!("@refuse");
            return;
        }
        report_fault(&error);
    }
    println!("@go");
}

fn report_fault(error: &anyhow::Error) {
    order("fault", printable(format!("{error:#}").lines().next().unwrap_or_default()));
}

fn order(verb: &str, text: impl Display) {
    println!("@{verb} {text}");
}

fn parts() -> Result<Vec<Part>> {
    let text = std::env::var(FOR_TASKS).unwrap_or("[]".into());
    serde_json::from_str(&text)
        .with_context(|| format!("{FOR_TASKS} is not from this version of steprun"))
}
