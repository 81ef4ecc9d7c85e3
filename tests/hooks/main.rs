//! steprun under every job: the Slurm plugin, and `steprun-starter`.

#[path = "../support/mod.rs"]
mod support;

#[path = "../real_managers/job.rs"]
#[allow(dead_code, reason = "these tests use a part")]
mod job;
#[path = "../real_managers/slurm.rs"]
#[allow(dead_code, reason = "these tests use a part")]
mod slurm;

mod check;
mod guest_plugin;
mod guest_plugin_faults;
mod guest_plugin_two_nodes;
mod guest_starter_gridengine;
mod guest_starter_htcondor;
mod orders;
mod pbs_hook;
mod starter;

use std::fs;
use std::process::Command;
use std::sync::OnceLock;

use support::{Outcome, Run, project};

const CONFIG: &str = "/etc/steprun/config.toml";

/// As the guest's root, with only installed programs.
fn shell(script: &str) -> Outcome {
    Command::new("sh").args(["-ec", script]).env("PATH", "/usr/sbin:/usr/bin").run().succeeds()
}

/// Installs the packages, starts the helper and runs `hook`, once. The site's config then has `keys`.
fn install(hook: &str, keys: &str) {
    static GPUS: OnceLock<String> = OnceLock::new();
    let gpus = GPUS.get_or_init(|| {
        let gpus = fs::read_to_string(CONFIG).unwrap_or_default();
        shell(&format!(
            "dpkg --force-confold --install {:?}/*.deb
             setsid steprun-helper --listen /run/steprun-helper.sock \
                 $(printf ' --device /dev/gpu%s' 0 1 2 3) <&- >&- 2>&- &
             {hook}",
            project("target/debug-package")
        ));
        gpus
    });
    fs::write(CONFIG, format!("{keys}\n{gpus}")).unwrap();
}

fn with_plugin(keys: &str) {
    with_plugin_line("required steprun.so", keys);
}

fn with_plugin_line(line: &str, keys: &str) {
    install("", keys);
    fs::write("/etc/slurm/plugstack.conf", format!("{line}\n")).unwrap();
}

/// A task that prints `RANK CPUS@GPUS`.
fn task() -> String {
    project("tests/srun_comparison/task.sh").display().to_string()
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
fn assert_no_step_is_left(job: &job::Job) {
    let steps = format!("squeue --noheader --steps --jobs={} --format=%i", job.id);
    support::eventually("the step ends", || {
        shell(&steps).stdout.lines().all(|it| it.contains("batch"))
    });
    job.run("srun --immediate=60 --gres=none -n1 -N1 --gpu-bind=none echo next").prints(&["next"]);
}

fn assert_no_cgroup_is_left() {
    let find = "find /sys/fs/cgroup -name 'steprun[-.]*' || :";
    support::eventually("our cgroups go", || shell(find).stdout.is_empty());
}
