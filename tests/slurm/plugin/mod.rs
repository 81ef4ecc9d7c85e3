//! Tests of the SPANK plugin, which puts every step of plain `srun` under steprun.

mod comparison;
mod faults;
mod one_node;
mod requests;
mod two_nodes;

use std::fs;

use support::managers::Job;
use support::packages::{CONFIG, assert_no_cgroup_is_left, install, shell};
use support::{Outcome, project};

/// Installs the plugin as `required` in `plugstack.conf`, and puts `keys` in
/// `/etc/steprun/config.toml`.
fn with_plugin(keys: &str) {
    with_plugin_line("required steprun.so", keys);
}

/// Installs the plugin with `line` as all of `plugstack.conf`, and puts `keys` in
/// `/etc/steprun/config.toml`.
fn with_plugin_line(line: &str, keys: &str) {
    install("", keys);
    fs::write("/etc/slurm/plugstack.conf", format!("{line}\n")).unwrap();
}

/// Returns the path of a task that prints `RANK CPUS@GPUS`.
fn task() -> String {
    project("tests/slurm/comparison/task.sh").display().to_string()
}

/// Returns the GPUs that each [`task`] printed, in the order of the ranks and separated by ` / `.
/// With `cpus`, each has the form `CPUS@GPUS`.
#[track_caller]
fn places(outcome: Outcome, cpus: bool) -> String {
    let outcome = outcome.succeeds();
    let separator = if cpus { ' ' } else { '@' };
    let mut places = Vec::new();
    for line in outcome.sorted_lines() {
        places.push(line.split_once(separator).unwrap().1);
    }
    places.join(" / ")
}

/// Asserts that Slurm lists no step of the job but the batch script, and that the job can start
/// another step.
#[track_caller]
fn assert_no_step_is_left(job: &Job) {
    let steps = format!("squeue --noheader --steps --jobs={} --format=%i", job.id);
    support::eventually("the step ends", || {
        shell(&steps).stdout.lines().all(|it| it.contains("batch"))
    });
    job.run("srun --immediate=60 --gres=none -n1 -N1 --gpu-bind=none echo next").prints(&["next"]);
}
