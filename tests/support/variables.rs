//! Running the programs with the variables that a manager or a launcher would have set.

use std::process::Command;

use serde_json::Value;

use crate::{Run, Site};

pub trait WithVariables {
    /// `NAME=value`, split at semicolons. `HOST` in a value is this host's name.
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

pub fn four_gpus() -> Site {
    Site::new().with_gpus(4)
}

/// What `stepctl job` makes of these variables.
#[track_caller]
pub fn job(site: &Site, variables: &str) -> Value {
    site.stepctl("job --json").with(variables).run().json()
}

/// What a task with these flags, in a job with these variables, sees of the GPUs.
#[track_caller]
pub fn visible(site: &Site, flags: &str, variables: &str) -> Vec<String> {
    let script = "echo \"[$CUDA_VISIBLE_DEVICES]\"";
    let outcome = site.script(&format!("-O {flags}"), script).with(variables).run().succeeds();
    outcome.sorted_lines().into_iter().map(String::from).collect()
}

/// What a launcher would set, as `NAME=value` words.
pub fn under(variables: &str, mut command: Command) -> Command {
    command.envs(variables.split_whitespace().map(|word| word.split_once('=').unwrap()));
    command
}

pub const RANKS: &str = "echo $STEPRUN_RANK/$STEPRUN_NTASKS $STEPRUN_LOCAL_RANK";
