//! Tests of `steprun-starter` as HTCondor's `USER_JOB_WRAPPER`.

use support::eventually;
use support::managers::{Manager, assert_that_cancelling_ends_every_task};
use support::packages::{assert_no_cgroup_is_left, install, shell};

static HTCONDOR: Manager = Manager {
    submit: "condor_submit -terse /dev/null executable=script request_memory=128 OPTIONS -queue 1",
    show: "condor_status -direct guest -constraint \"JobId == \\\"$1.0\\\"\" -af Name",
    cancel: "condor_rm $1",
};

fn with_starter(keys: &str) {
    install(
        "echo USER_JOB_WRAPPER = /usr/bin/steprun-starter >/etc/condor/config.d/steprun.conf",
        keys,
    );
}

#[test]
#[ignore = "needs a guest with the starter under HTCondor"]
fn two_users_jobs_can_open_only_their_own_gpus_and_condor_rm_leaves_nothing() {
    with_starter("");
    let bob = HTCONDOR.job("bob", "request_cpus=2 request_gpus=1");
    let alice = HTCONDOR.job("alice", "request_cpus=4 request_gpus=2 job_max_vacate_time=5");
    let none = HTCONDOR.job("bob", "request_cpus=2");
    bob.run("probe; probe devices").prints(&["job@guest cpus=0-1 gpus=0", "0"]);
    alice.run("probe; probe devices").prints(&["job@guest cpus=2-5 gpus=1,2", "2,1"]);
    none.run("probe devices").prints(&[""]);
    alice
        .run("steprun -n2 --gpus-per-task=1 probe")
        .prints(&["0@guest cpus=2-3 gpus=2", "1@guest cpus=4-5 gpus=1"]);
    assert!(shell("stepctl check").stdout.contains("installed    htcondor"));

    assert_that_cancelling_ends_every_task(&alice, "steprun -n2 --gpus-per-task=1", 2);
    drop((alice, bob, none));
    assert_no_cgroup_is_left();
}

fn job_log() -> String {
    std::fs::read_to_string("/tmp/log").unwrap()
}

#[test]
#[ignore = "needs a guest with the starter under HTCondor"]
fn a_failed_start_is_not_the_jobs_own_end() {
    with_starter("gres = 7");
    let submit = "condor_submit -terse /dev/null executable=/bin/true log=/tmp/log -queue 1";
    shell(&format!("cd /tmp; runuser -u alice -- {submit}"));
    eventually("HTCondor logs the cause", || job_log().contains("steprun-starter: "));
    assert!(
        job_log().contains("/etc/steprun/config.toml") && !job_log().contains("Job terminated")
    );
    shell("condor_rm alice");
}
