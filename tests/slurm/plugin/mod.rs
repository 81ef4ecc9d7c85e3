//! The SPANK plugin, which puts every step of plain `srun` under steprun.

mod faults;
mod one_node;
mod requests;
mod two_nodes;

use std::fs;

use support::managers::Job;
use support::packages::{CONFIG, assert_no_cgroup_is_left, install, shell};
use support::{Outcome, project};

fn with_plugin(keys: &str) {
    with_plugin_line("required steprun.so", keys);
}

fn with_plugin_line(line: &str, keys: &str) {
    install("", keys);
    fs::write("/etc/slurm/plugstack.conf", format!("{line}\n")).unwrap();
}

/// A task that prints `RANK CPUS@GPUS`.
fn task() -> String {
    project("tests/slurm/comparison/task.sh").display().to_string()
}

/// What each task has after the `@`, or with `cpus` all of it, in the order of their ranks.
#[track_caller]
fn places(outcome: Outcome, cpus: bool) -> String {
    let outcome = outcome.succeeds();
    let part = |line: &str| line.split_once(if cpus { ' ' } else { '@' }).unwrap().1.to_owned();
    Vec::from_iter(outcome.sorted_lines().into_iter().map(part)).join(" / ")
}

/// The job has no step but its script's, and can start another.
#[track_caller]
fn assert_no_step_is_left(job: &Job) {
    let steps = format!("squeue --noheader --steps --jobs={} --format=%i", job.id);
    support::eventually("the step ends", || {
        shell(&steps).stdout.lines().all(|it| it.contains("batch"))
    });
    job.run("srun --immediate=60 --gres=none -n1 -N1 --gpu-bind=none echo next").prints(&["next"]);
}
