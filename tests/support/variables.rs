//! Runs steprun's programs with the variables that a resource manager or a launcher such as
//! `mpirun` would have set.

use std::process::Command;

use serde_json::Value;

use crate::{Run, Site};

/// Adds `.with("A=1;B=2")` to `Command`.
pub trait WithVariables {
    /// Sets variables that are written as `NAME=value`, separated by semicolons. The text `HOST` in
    /// a value stands for this host's name.
    fn with(&mut self, variables: &str) -> &mut Self;
}

impl WithVariables for Command {
    fn with(&mut self, variables: &str) -> &mut Self {
        let pairs = variables.split(';').filter_map(|pair| pair.trim_start().split_once('='));
        self.envs(pairs.map(|(name, value)| (name, value.replace("HOST", &host()))))
    }
}

pub fn host() -> String {
    nix::unistd::gethostname().unwrap().into_string().unwrap()
}

/// Returns a test fixture with four stand-in GPUs.
pub fn four_gpus() -> Site {
    Site::new().with_gpus(4)
}

/// Returns the output of `stepctl job --json` with these variables set.
#[track_caller]
pub fn job(site: &Site, variables: &str) -> Value {
    site.stepctl("job --json").with(variables).run().json()
}

/// Runs a step with these flags and variables, and returns each task's `CUDA_VISIBLE_DEVICES` in
/// brackets, sorted.
#[track_caller]
pub fn visible(site: &Site, flags: &str, variables: &str) -> Vec<String> {
    let script = "echo \"[$CUDA_VISIBLE_DEVICES]\"";
    let outcome = site.script(&format!("-O {flags}"), script).with(variables).run().succeeds();
    outcome.sorted_lines().into_iter().map(String::from).collect()
}

/// Adds the variables of a launcher such as `mpirun` to the command. They are `NAME=value` words,
/// separated by spaces.
pub fn under(variables: &str, mut command: Command) -> Command {
    command.envs(variables.split_whitespace().map(|word| word.split_once('=').unwrap()));
    command
}

/// A task's script that prints `RANK/TASKS LOCAL_RANK`.
pub const RANKS: &str = "echo $STEPRUN_RANK/$STEPRUN_NTASKS $STEPRUN_LOCAL_RANK";
