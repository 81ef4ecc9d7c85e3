//! Where the job's CPUs, GPUs and defaults come from, and what tasks are told of them.

#[path = "../support/mod.rs"]
mod support;

mod containers;
mod file;
mod managers;
mod nested;
mod outside_jobs;
mod slurm;
mod slurm_gpu_types;
mod slurm_task_flags;
mod slurm_tasks;

use std::process::Command;

use serde_json::Value;
use steprun_plan::units::CpuSet;
use support::{Run, Site};

trait WithVariables {
    /// `NAME=value`, split at semicolons. `HOST` in a value is this host's name.
    fn with(&mut self, variables: &str) -> &mut Self;
}

impl WithVariables for Command {
    fn with(&mut self, variables: &str) -> &mut Self {
        let pairs = variables.split(';').filter_map(|pair| pair.trim_start().split_once('='));
        self.envs(pairs.map(|(name, value)| (name, value.replace("HOST", &host()))))
    }
}

fn host() -> String {
    nix::unistd::gethostname().unwrap().into_string().unwrap()
}

fn our_cpus() -> CpuSet {
    steprun_discover::job::affinity().unwrap()
}

fn first_cpu() -> usize {
    our_cpus().first().unwrap()
}

fn four_gpus() -> Site {
    Site::new().with_gpus(4)
}

/// What `stepctl job` makes of these variables.
#[track_caller]
fn job(site: &Site, variables: &str) -> Value {
    site.stepctl("job --json").with(variables).run().json()
}

/// What a task with these flags, in a job with these variables, sees of the GPUs.
#[track_caller]
fn visible(site: &Site, flags: &str, variables: &str) -> Vec<String> {
    let script = "echo \"[$CUDA_VISIBLE_DEVICES]\"";
    let outcome = site.script(&format!("-O {flags}"), script).with(variables).run().succeeds();
    outcome.sorted_lines().into_iter().map(String::from).collect()
}
