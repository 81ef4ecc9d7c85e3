//! Tests in jobs of a real HTCondor, which names GPUs by short UUIDs. In the tests' virtual
//! machine, the GPUs' minor numbers are in the reverse of PCI order.

use support::managers::{Manager, PROBE_AND_STAY, assert_that_cancelling_ends_every_task};

static HTCONDOR: Manager = Manager {
    submit: "condor_submit -terse /dev/null executable=script request_memory=128 OPTIONS -queue 1",
    show: "condor_status -direct guest -constraint \"JobId == \\\"$1.0\\\"\" -af Name",
    cancel: "condor_rm $1",
};

#[test]
#[ignore = "needs a guest with HTCondor"]
fn two_jobs_share_a_node_and_keep_off_each_others_gpus() {
    let bob = HTCONDOR.job("bob", "request_cpus=2 request_gpus=1");
    let alice = HTCONDOR.job("alice", "request_cpus=4 request_gpus=2");
    alice.run("probe").prints(&["job@guest cpus=2-5 gpus=1,2"]);

    let bobs = bob.start(&format!("steprun --gres=gpu:1 {PROBE_AND_STAY}"));
    assert_eq!(bobs.lines(1), ["0@guest cpus=0-1 gpus=0"]);
    alice.run("steprun probe").prints(&["0@guest cpus=2-5 gpus=1,2"]);
    alice
        .run("steprun -n2 --gpus-per-task=1 probe")
        .prints(&["0@guest cpus=2-3 gpus=2", "1@guest cpus=4-5 gpus=1"]);
    alice.run("steprun printenv STEPRUN_JOB_ID").prints(&[&format!("{}.0", alice.id)]);
    alice.run("steprun --gres=gpu:3 probe").is_refused(&["--gres=gpu:3"]);
    alice.run("steprun -c5 probe").is_refused(&["the step needs", "CPUs", "and the job has"]);
    bob.run("touch leave");
    bobs.wait().succeeds();
}

#[test]
#[ignore = "needs a guest with HTCondor"]
fn a_job_that_was_given_no_gpu_has_none() {
    let job = HTCONDOR.job("alice", "request_cpus=2");
    job.run("probe devices").prints(&["3,2,1,0"]);
    job.run("steprun probe").prints(&["0@guest cpus=0-1 gpus="]);
    job.run("steprun --gres=gpu:1 probe").is_refused(&["the job has no GPUs"]);
}

#[test]
#[ignore = "needs a guest with HTCondor"]
fn condor_rm_ends_every_task() {
    let job = HTCONDOR.job("alice", "request_cpus=4 request_gpus=2 job_max_vacate_time=5");
    assert_that_cancelling_ends_every_task(&job, "steprun -n2 --gpus-per-task=1", 2);
}
