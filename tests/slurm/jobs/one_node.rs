//! Tests in batch jobs on one Slurm node, with `ConstrainDevices` on and off, on cgroup v1 and v2.
//!
//! GPUs 0 and 1 are near CPUs 0-7, and 2 and 3 near 8-15. Neighbouring CPUs share a core.

use std::process::Command;

use support::managers::{PROBE_AND_STAY, assert_that_cancelling_ends_every_task};
use support::slurm::{SLURM, constrains_devices, neighbour};
use support::{Run, Site, eventually};

/// The options of a job that gets CPUs 8-11 and GPUs 2 and 3.
const SECOND_SOCKET: &str = "-n2 -c2 --gres=gpu:a100:2";

#[test]
#[ignore = "needs a guest for each Slurm configuration"]
fn steps_divide_the_jobs_cpus_and_gpus() {
    let job = SLURM.job("alice", SECOND_SOCKET);
    job.run("probe").prints(&["job@guest cpus=8-11 gpus=2,3"]);

    let inherited = job
        .run("steprun probe")
        .prints(&["0@guest cpus=8-9 gpus=2,3", "1@guest cpus=10-11 gpus=2,3"]);
    assert_eq!(inherited.stderr, "");
    job.run("steprun --gpus-per-task=1 probe")
        .prints(&["0@guest cpus=8-9 gpus=2", "1@guest cpus=10-11 gpus=3"]);
    job.run("steprun --gpu-bind=map_gpu:1,0 probe")
        .prints(&["0@guest cpus=8-9 gpus=3", "1@guest cpus=10-11 gpus=2"]);
    job.run("steprun -n1 -c4 --gres=none probe").prints(&["0@guest cpus=8-11 gpus="]);
    job.run("STEPRUN_GRES_INHERIT=none steprun -n1 probe").prints(&["0@guest cpus=8-9 gpus="]);
    job.run("steprun sh -c 'echo $SLURM_PROCID $SLURM_NTASKS $STEPRUN_JOB_ID'")
        .prints(&[&format!("0 2 {}", job.id), &format!("1 2 {}", job.id)]);

    job.run("steprun --gpu-bind=map_gpu:2,3 probe").is_refused(&["out of range"]);
    job.run("steprun --gres=gpu:3 probe").is_refused(&["--gres=gpu:3"]);
    job.run("steprun --gres=gpu:v100:1 probe").is_refused(&["v100"]);
    job.run("steprun -n3 probe").is_refused(&["the step needs", "CPUs", "and the job has"]);
    job.run("steprun -n1 --cpu-bind=map_cpu:0 probe").is_refused(&["CPU 0"]);
}

#[test]
#[ignore = "needs a guest for each Slurm configuration"]
fn the_shape_that_sbatch_was_given_reaches_a_bare_steprun() {
    let job = SLURM.job("alice", "-n2 --gpus-per-task=a100:1");
    job.run("probe").prints(&["job@guest cpus=8-9 gpus=2,3"]);
    job.run("steprun probe").prints(&["0@guest cpus=8 gpus=2", "1@guest cpus=9 gpus=3"]);
    drop(job);

    let job = SLURM.job("alice", "-n2 -c2 --hint=nomultithread --distribution=block:block");
    job.run("nproc").prints(&["8"]);
    job.run("steprun probe").prints(&["0@guest cpus=0,2 gpus=", "1@guest cpus=4,6 gpus="]);
}

#[test]
#[ignore = "needs a guest for each Slurm configuration"]
fn a_job_that_was_given_no_gpu_has_none() {
    let job = SLURM.job("alice", "-c2");
    job.run("probe devices").prints(&[if constrains_devices() { "" } else { "0,1,2,3" }]);
    job.run("steprun probe").prints(&["0@guest cpus=0-1 gpus="]);
    job.run("CUDA_VISIBLE_DEVICES=0 steprun probe").prints(&["0@guest cpus=0-1 gpus="]);
    job.run("steprun --gres=gpu:1 probe").is_refused(&["the job has no GPUs"]);
}

#[test]
#[ignore = "needs a guest for each Slurm configuration"]
fn two_jobs_share_a_node_and_keep_off_each_others_gpus() {
    let bob = neighbour();
    let alice = SLURM.job("alice", "-c2 --gres=gpu:v100:1");
    let step = format!("steprun -c2 --gres=gpu:1 {PROBE_AND_STAY}");
    let bobs = bob.start(&step);
    let alices = alice.start(&step);
    assert_eq!(bobs.lines(1), ["0@guest cpus=0-1 gpus=0"]);
    assert_eq!(alices.lines(1), ["0@guest cpus=2-3 gpus=1"]);

    alice.run("steprun --gpu-bind=map_gpu:0 probe").prints(&["0@guest cpus=2-3 gpus=1"]);
    alice.run("steprun --gpus=2 probe").is_refused(&["--gpus=2"]);
    bob.run("steprun --gpu-bind=map_gpu:1 probe").is_refused(&["out of range"]);
    alice.run("steprun taskset -c 0-15 probe").prints(&["0@guest cpus=2-3 gpus=1"]);
    // Some scripts always set `CUDA_VISIBLE_DEVICES=0`. Here device 0 is another job's GPU, unless
    // Slurm's device filter hides that GPU.
    let hard_coded =
        alice.run("CUDA_VISIBLE_DEVICES=0 steprun probe").prints(&["0@guest cpus=2-3 gpus=1"]);
    if constrains_devices() {
        alice.run("steprun probe devices").prints(&["1"]);
        alice.run("SLURM_JOB_GPUS=0 steprun probe").is_refused(&["SLURM_JOB_GPUS"]);
    } else {
        hard_coded.says(&["warning", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"]);
    }

    for (job, step) in [(&bob, bobs), (&alice, alices)] {
        job.run("touch leave");
        step.wait().succeeds();
    }
}

#[test]
#[ignore = "needs a guest for each Slurm configuration"]
fn steps_of_one_job_take_a_gpu_each_and_the_next_waits() {
    let job = SLURM.job("alice", SECOND_SOCKET);
    let step = format!("steprun -n1 -c2 --gres=gpu:1 {PROBE_AND_STAY}");
    let first = job.start(&step);
    assert_eq!(first.lines(1), ["0@guest cpus=8-9 gpus=2"]);
    let second = job.start(&step);
    assert_eq!(second.lines(1), ["0@guest cpus=10-11 gpus=3"]);
    let third = job.start("steprun -n1 -c4 --gres=gpu:2 probe");
    third.wait_until_it_says("waiting");
    job.run("touch leave");
    third.wait().prints(&["0@guest cpus=8-11 gpus=2,3"]);
}

#[test]
#[ignore = "needs a guest for each Slurm configuration"]
fn a_task_of_srun_has_only_that_steps_gpus() {
    let job = SLURM.job("alice", SECOND_SOCKET);
    let outer = job.start(&format!("srun -n1 --exact --gres=gpu:a100:1 --mem=32 {PROBE_AND_STAY}"));
    assert_eq!(outer.lines(1), ["job@guest cpus=8-9 gpus=2"]);
    job.run("srun -n1 --exact --gres=gpu:a100:1 --mem=32 steprun -n2 -c1 probe")
        .prints(&["0@guest cpus=10 gpus=3", "1@guest cpus=11 gpus=3"]);
    job.run("srun -n1 --exact --gres=none --mem=32 steprun probe")
        .prints(&["0@guest cpus=10-11 gpus="]);
    job.run("touch leave");
    outer.wait().succeeds();
}

/// On cgroup v2, a device filter attached beneath Slurm's overrides it, and so could allow what
/// Slurm denied.
#[test]
#[ignore = "needs a guest for each Slurm configuration"]
fn as_root_a_step_is_confined_within_slurms_own_limits() {
    let job = SLURM.job("root", SECOND_SOCKET);
    job.run("steprun -n1 probe devices").prints(&["2,3"]);
    job.run("steprun -n1 --gres=gpu:1 probe devices").prints(&["2"]);
    job.run("steprun -n1 --gres=none probe devices").prints(&[""]);
    job.run("steprun --gpus-per-task=1 --confine-devices=task probe")
        .prints(&["0@guest cpus=8-9 gpus=2", "1@guest cpus=10-11 gpus=3"]);
    // This config omits the node's two GPUs that are outside the job. steprun's own device filter
    // then has no rule for those GPUs, so only Slurm's filter can deny them.
    job.run("sed 1,8d /etc/steprun/config.toml >own.toml; echo {} >all.json").succeeds();
    job.run("env -i PATH=$PATH steprun --config own.toml --allocation all.json --gres=gpu:1 probe devices")
        .prints(&[if constrains_devices() { "2" } else { "0,1,2" }]);
    job.run("probe").prints(&["job@guest cpus=8-11 gpus=2,3"]);
}

#[test]
#[ignore = "needs a guest for each Slurm configuration"]
fn scancel_ends_every_task() {
    // When root runs a step, steprun makes cgroups for that step. `scancel` must still kill the
    // processes in those cgroups.
    for user in ["alice", "root"] {
        let job = SLURM.job(user, SECOND_SOCKET);
        assert_that_cancelling_ends_every_task(&job, "steprun -c2 --gpus-per-task=1", 2);
        Command::new("sinfo").args(["--noheader", "--format=%T"]).run().prints(&["idle"]);

        let next = SLURM.job(user, SECOND_SOCKET);
        next.run("steprun -n1 -c4 --gres=gpu:2 probe").prints(&["0@guest cpus=8-11 gpus=2,3"]);
    }
}

/// Submits `script`, in which each of `tasks` tasks runs `sh task`, and returns the job's id.
fn submit_and_start(site: &Site, options: &str, script: &str, tasks: usize) -> String {
    site.write(
        "task",
        "trap 'trap \"\" TERM USR1; sleep 2; echo >>saves; exit 0' TERM USR1\n\
         echo ready\nwhile :; do sleep 1; done",
    );
    site.write("script", format!("#!/bin/bash\n{script}\n"));
    site.write("out", "");
    site.write("saves", "");
    let mut submit = site.shell(&format!("sbatch --parsable -o out {options} script"));
    let id = submit.env_remove("STEPRUN_CONFIG").run().succeeds().stdout.trim().to_owned();
    eventually("the tasks start", || site.read("out").matches("ready").count() == tasks);
    id
}

/// Waits for the job's end, and returns how many of its tasks saved their work.
fn saved_by_the_end(site: &Site) -> usize {
    eventually("the job ends", || site.shell("squeue --noheader").run().stdout.is_empty());
    site.read("saves").len()
}

/// Slurm signals only the batch script's own process, and kills the job's other processes as soon
/// as the script has ended.
#[test]
#[ignore = "needs a guest for each Slurm configuration"]
fn each_of_the_manuals_scripts_gives_a_local_steps_tasks_notice_of_scancel() {
    let site = Site::new();
    let step = "steprun --local -n2 -c2 --gpus-per-task=1 sh task";
    let trapping = format!("trap 'kill $(jobs -p); wait' TERM\n{step} & wait");
    let through_srun = format!("srun -n1 -c4 {step}");
    for (script, flags) in [
        (&format!("exec {step}"), ""),
        (&format!("exec {step}"), "--batch -s USR1"),
        (&trapping, ""),
        (&format!("trap : USR1\n{step}"), "--full -s USR1"),
        (&through_srun, ""),
        (&through_srun, "-s USR1"),
    ] {
        let id = submit_and_start(&site, SECOND_SOCKET, script, 2);
        site.shell(&format!("scancel {flags} {id}")).run().succeeds();
        assert_eq!(saved_by_the_end(&site), 2, "{script}, {flags}: {}", site.read("out"));
    }
}

#[test]
#[ignore = "needs a guest for each Slurm configuration"]
fn signal_reaches_the_tasks_of_a_plain_script_before_the_jobs_time_is_up() {
    let site = Site::new();
    let script = "steprun --signal=USR1@585 sh task; echo status $?";
    submit_and_start(&site, &format!("-t 10 {SECOND_SOCKET}"), script, 2);
    assert_eq!(saved_by_the_end(&site), 2, "{}", site.read("out"));
    assert!(site.read("out").contains("status 0"), "{}", site.read("out"));
}

fn job_and_step_cgroups(site: &Site) -> String {
    site.shell("find /sys/fs/cgroup -name 'job_*' -o -name 'steprun*'").run().stdout
}

#[test]
#[ignore = "needs a guest for each Slurm configuration"]
fn scancel_of_roots_job_leaves_no_cgroup_and_no_process() {
    let site = Site::new();
    let step = "steprun -n1 -c1 --gres=gpu:1 sh task";
    let local = step.replace("steprun", "steprun --local");
    for (script, tasks, saved) in [
        (format!("{step} & {step} & wait"), 2, 2),
        (format!("{local} & {local} & wait"), 2, 0),
        (format!("srun -n1 bash -c '{step}; exit'"), 1, 0),
    ] {
        let id = submit_and_start(&site, SECOND_SOCKET, &script, tasks);
        assert!(job_and_step_cgroups(&site).contains("steprun-"));
        site.shell(&format!("scancel {id}")).run().succeeds();
        assert_eq!(saved_by_the_end(&site), saved, "{script}");
        eventually("our processes end", || site.shell("pgrep ^step").run().stdout.is_empty());
        assert_eq!(job_and_step_cgroups(&site), "", "{script}");
        site.shell("sinfo --noheader --format=%T").run().prints(&["idle"]);
    }
}
