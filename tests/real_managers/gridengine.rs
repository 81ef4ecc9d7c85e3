//! Tests in jobs of a real Grid Engine, which binds CPUs if asked, and leaves the choice of GPUs to
//! the administrator's prolog.

use support::managers::{Manager, PROBE_AND_STAY, assert_that_cancelling_ends_every_task};

static GRID_ENGINE: Manager =
    Manager { submit: "qsub -terse -cwd OPTIONS script", show: "qstat -j $1", cancel: "qdel $1" };

#[test]
#[ignore = "needs a guest with Grid Engine"]
fn two_jobs_share_a_node_and_keep_off_each_others_gpus() {
    let bob = GRID_ENGINE.job("bob", "-pe smp 2 -binding linear:1 -l gpu=1");
    let alice = GRID_ENGINE.job("alice", "-pe smp 4 -binding linear:2:1,0 -l gpu=2");
    alice.run("probe").prints(&["job@guest cpus=10-13 gpus=1,2"]);

    let bobs = bob.start(&format!("steprun -n1 --gres=gpu:1 {PROBE_AND_STAY}"));
    assert_eq!(bobs.lines(1), ["0@guest cpus=0-1 gpus=0"]);
    alice
        .run("steprun -n2 --gpu-bind=map_gpu:0,1 probe")
        .prints(&["0@guest cpus=10-11 gpus=1", "1@guest cpus=12-13 gpus=2"]);
    alice.run("steprun -n1 printenv STEPRUN_JOB_ID").prints(&[&alice.id]);
    alice.run("steprun -n1 --gres=gpu:3 probe").is_refused(&["--gres=gpu:3"]);
    alice.run("steprun -n1 -c5 probe").is_refused(&["the step needs", "CPUs", "and the job has"]);
    bob.run("touch leave");
    bobs.wait().succeeds();
}

#[test]
#[ignore = "needs a guest with Grid Engine"]
fn a_binding_that_is_only_in_the_environment_is_carried_out() {
    let job = GRID_ENGINE.job("alice", "-pe smp 4 -binding env linear:2:1,0 -l gpu=1");
    job.run("printenv SGE_BINDING").prints(&["10 11 12 13"]);
    job.run("probe").prints(&["job@guest cpus=0-15 gpus=0"]);
    job.run("steprun -n2 probe")
        .prints(&["0@guest cpus=10-11 gpus=0", "1@guest cpus=12-13 gpus=0"]);
}

#[test]
#[ignore = "needs a guest with Grid Engine"]
fn an_unbound_job_keeps_to_its_slots_and_has_no_gpu() {
    let job = GRID_ENGINE.job("alice", "-pe smp 4");
    job.run("probe").prints(&["job@guest cpus=0-15 gpus=0,1,2,3"]);
    job.run("steprun -n1 nproc").prints(&["4"]).says(&["not this job's alone"]);
    job.run("steprun -n1 printenv CUDA_VISIBLE_DEVICES").prints(&[""]);
    job.run("steprun -n1 -c5 probe").is_refused(&["the step needs", "CPUs", "and the job has"]);
    job.run("steprun -n1 --gres=gpu:1 probe").is_refused(&["the job has no GPUs"]);
}

#[test]
#[ignore = "needs a guest with Grid Engine"]
fn qdel_ends_every_task() {
    let job = GRID_ENGINE.job("alice", "-pe smp 4 -binding linear:2 -l gpu=2");
    assert_that_cancelling_ends_every_task(&job, "steprun -n2 --gpus-per-task=1", 2);
}
