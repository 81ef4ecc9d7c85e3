//! Tests of `steprun-starter` as the `starter_method` of a real Grid Engine. There is no prolog, so
//! Grid Engine only counts GPUs and does not choose them.

use support::managers::{Manager, assert_that_cancelling_ends_every_task};
use support::packages::{assert_no_cgroup_is_left, install, shell};
use support::{Site, eventually};

static GRID_ENGINE: Manager =
    Manager { submit: "qsub -terse -cwd OPTIONS script", show: "qstat -j $1", cancel: "qdel $1" };

fn with_starter(keys: &str) {
    let hook = "qconf -mattr queue starter_method /usr/bin/steprun-starter all.q
        qconf -mattr queue prolog NONE all.q; qconf -mattr queue epilog NONE all.q";
    install(hook, keys);
}

#[test]
#[ignore = "needs a guest with the starter under Grid Engine"]
fn two_users_jobs_get_gpus_and_cpus_of_their_own_and_can_reach_no_others() {
    with_starter("gres.inherit = 'require'");
    let bob = GRID_ENGINE.job("bob", "-pe smp 2 -l gpu=1");
    let alice = GRID_ENGINE.job("alice", "-pe smp 4 -l gpu=2 -v CUDA_VISIBLE_DEVICES=0");
    let none = GRID_ENGINE.job("bob", "-pe smp 2");
    bob.run("probe; probe devices").prints(&["job@guest cpus=0-1 gpus=0", "0"]);
    alice.run("probe; probe devices").prints(&["job@guest cpus=8-11 gpus=2,3", "2,3"]);
    alice.run("taskset -c 0-15 probe").prints(&["job@guest cpus=8-11 gpus=2,3"]);
    none.run("probe; probe devices").prints(&["job@guest cpus=2-3 gpus=", ""]);
    alice
        .run("steprun -n2 --gpus-per-task=1 probe")
        .prints(&["0@guest cpus=8-9 gpus=2", "1@guest cpus=10-11 gpus=3"]);
    assert!(shell("stepctl check").stdout.contains("installed    gridengine"));
}

#[test]
#[ignore = "needs a guest with the starter under Grid Engine"]
fn qdel_leaves_no_process_no_cgroup_and_no_hold() {
    with_starter("");
    let job = GRID_ENGINE.job("alice", "-pe smp 4 -l gpu=4");
    assert_that_cancelling_ends_every_task(&job, "steprun -n2 --gpus-per-task=1", 2);
    assert_no_cgroup_is_left();
    eventually("the keeper ends", || shell("pgrep stepkeeper || :").stdout.is_empty());
    GRID_ENGINE.job("bob", "-l gpu=4").run("probe devices").prints(&["0,1,2,3"]);
}

/// Submits a job as alice. Returns what `qsub` printed, and the job's output.
fn qsub(site: &Site, words: &str) -> (String, String) {
    let qsub = "runuser -u alice -- qsub -N job -cwd -o out -j y";
    let said = shell(&format!("cd {:?}; rm -f out; {qsub} {words}; echo $?", site.path("")));
    (said.stdout, site.read("out"))
}

#[test]
#[ignore = "needs a guest with the starter under Grid Engine"]
fn a_job_has_its_shell_words_and_status_and_a_failed_start_is_the_error_state() {
    with_starter("");
    let site = Site::new();
    site.write("script", "shopt login_shell | xargs; printf '[%s]' \"$@\"; exit 7");
    let (said, out) = qsub(&site, "-sync y script 'a b' -n || echo status $?");
    assert!(said.contains("status 7") && out.ends_with("login_shell on\n[a b][-n]"), "{said}{out}");
    assert!(qsub(&site, "-sync y -b y 'echo $((2 + 3));' echo six").1.ends_with("5\nsix\n"));
    let qrsh = "runuser -u alice -- qrsh -now n -l gpu=1 -v QRSH_WRAPPER=/usr/bin/steprun-starter";
    shell(&format!("cd /; {qrsh} 'true </dev/gpu0 && echo own; cat /dev/gpu1 2>&- || echo no'"))
        .prints(&["own", "no"]);

    with_starter("gres = 7");
    qsub(&site, "script");
    eventually("the job is in error", || shell("qstat -u alice").stdout.contains("Eqw"));
    assert!(site.read("out").contains("steprun-starter: error: "), "{}", site.read("out"));
    shell("qdel -u alice");
}
