//! What the Slurm plugin, `crates/spank`, asks of `stepctl`: once in `srun`, and then in each task.
//!
//! Slurm makes the step and picks its GPUs. We refuse, change an option, or move a task's CPUs.

mod binding;
mod flags;
mod placement;
mod srun;
mod task;

use std::fmt::Display;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use steprun_plan::message::Level;

use self::binding::Binding;
use crate::logger::Logger;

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
    /// It is to have none, so none should open.
    deny_gpus: bool,
    /// The flags to place it by, if `slurm.place` applies.
    placement: Option<Vec<(String, String)>>,
}

/// Prints the plugin's orders. The last says whether the step may go on.
pub fn run(words: &[String]) {
    let outcome = match words {
        [hook, options @ ..] if hook == "srun" => srun::run(options).map(|()| true),
        [hook, rank, tasks, gpus] if hook == "task" => task::run(rank, tasks, gpus),
        _ => other_version(),
    };
    let goes_on = outcome.inspect_err(|error| LOGGER.error(error)).unwrap_or(false);
    println!("{}", if goes_on { "@go" } else { "@refuse" });
}

fn other_version() -> Result<bool> {
    bail!("steprun.so and stepctl do not match\ninstall them in one version")
}

fn order(verb: &str, text: impl Display) {
    println!("@{verb} {text}");
}

fn parts() -> Result<Vec<Part>> {
    let text = std::env::var(FOR_TASKS).unwrap_or("[]".into());
    serde_json::from_str(&text).with_context(|| format!("{FOR_TASKS} is not steprun's\nunset it"))
}
