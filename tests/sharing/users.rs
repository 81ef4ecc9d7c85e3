//! Tests of several users who share a machine that has no resource manager.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use support::{Outcome, Run, Site, isolated};

use crate::background::{Step, finish_all, listed, states, step_files};
use crate::orphans::orphan;
use crate::state_directory::{bare_site, shared_site};

pub const ALICE: u32 = 61001;
pub const BOB: u32 = 61002;

/// Returns a command that runs the shell `script` as user `uid`, with umask 077. Arguments that the caller
/// adds are appended to the script's last command.
pub fn by(site: &Site, uid: u32, script: &str) -> Command {
    let mut command = site.shell(&format!("umask 077; {script} \"$@\""));
    let path = format!("{}:/usr/bin:/bin", site.path("bin").display());
    command.arg("sh").env("PATH", path).uid(uid).gid(uid);
    command
}

/// Returns a test fixture with a shared state directory, and with programs that any user can run.
pub fn lab(gpus: usize) -> Site {
    let site = shared_site(gpus);
    site.install_programs();
    site
}

#[test]
#[ignore = "needs root"]
fn two_users_share_the_node() {
    share(lab(2));
}

#[test]
#[ignore = "needs root"]
fn two_users_share_the_node_with_nothing_installed() {
    isolated(|| share(bare_lab(2)));
}

/// Returns a test fixture with no installed state directory, and with programs that any user can
/// run.
fn bare_lab(gpus: usize) -> Site {
    let site = bare_site(gpus);
    site.install_programs();
    site
}

#[test]
#[ignore = "needs root"]
fn a_hold_stands_when_its_users_files_are_removed_at_logout() {
    isolated(|| {
        let site = bare_lab(2);
        let alices =
            Step::spawn(&site, "alices", by(&site, ALICE, "exec steprun --gres=gpu:1")).started();
        site.shell(&format!(
            "find /dev/shm -user {ALICE} -delete; mount -o remount,hidepid=2 /proc"
        ))
        .run()
        .succeeds();
        by(&site, BOB, "steprun --gres=gpu:1 printenv STEPRUN_GPUS").run().prints(&["1"]);
        by(&site, BOB, "steprun -I --gres=gpu:2 true").run().is_refused(&["held by step 0"]);
        alices.finish();
        by(&site, BOB, "steprun -I --gres=gpu:2 true").run().succeeds();
    });
}

fn bobs_gpu_step(site: &Site, flags: &str) -> Outcome {
    by(site, BOB, &format!("steprun {flags} --gres=gpu:1 true")).run()
}

#[test]
#[ignore = "needs root"]
fn another_users_killed_step_holds_until_its_last_process_is_seen_to_end() {
    isolated(|| {
        let site = bare_lab(1);
        let daemon = orphan(&site, by(&site, ALICE, "exec steprun --gres=gpu:1"));
        bobs_gpu_step(&site, "-I").is_refused(&[&format!("end: {daemon}")]);
        site.shell("mount -o remount,hidepid=2 /proc").run().succeeds();
        bobs_gpu_step(&site, "-I").is_refused(&["cannot be seen from here"]);
        site.shell("mount -o remount,hidepid=0 /proc").run().succeeds();
        kill(daemon, Signal::SIGKILL).unwrap();
        bobs_gpu_step(&site, "").succeeds();
    });
}

#[test]
#[ignore = "needs root"]
fn a_step_in_a_user_namespace_queues_with_the_rest() {
    isolated(|| {
        for set_up in ["true", "install -d -m 1777 /run/steprun"] {
            let site = bare_lab(1);
            site.shell(set_up).run().succeeds();
            let roots = Step::running(&site, "roots", "--gres=gpu:1");
            let contained = by(&site, ALICE, "exec unshare -Ur steprun --gres=gpu:1");
            let contained = Step::spawn(&site, "contained", contained).queued();
            roots.finish();
            let contained = contained.started();
            assert_eq!(listed(&site)[0]["uid"], ALICE);
            by(&site, BOB, "steprun -I --gres=gpu:1 true").run().is_refused(&["held by step 1"]);
            contained.finish();
        }
    });
}

fn spawn_gpu_step<'a>(site: &'a Site, uid: u32, name: &str) -> Step<'a> {
    Step::spawn(site, name, by(site, uid, "exec steprun --gres=gpu:1"))
}

/// Asserts that two users' steps never get the same GPU, wait in one queue, and are listed for both
/// users.
fn share(site: Site) {
    let alices = spawn_gpu_step(&site, ALICE, "alices").started();
    let inheriting = by(&site, BOB, "steprun printenv STEPRUN_GPUS").run();
    inheriting.prints(&["1"]).says(&["other user"]);
    let bobs = spawn_gpu_step(&site, BOB, "bobs").started();
    assert_eq!([alices.id(), alices.gpus(), bobs.id(), bobs.gpus()], ["0", "0", "2", "1"]);

    let next = spawn_gpu_step(&site, BOB, "next").queued();
    let seen = by(&site, ALICE, "stepctl steps --json").run().json();
    assert_eq!([0, 1, 2].map(|at| seen["steps"][at]["uid"].clone()), [ALICE, BOB, BOB]);
    alices.finish();
    let next = next.started();
    assert_eq!(next.gpus(), "0");
    finish_all([bobs, next]);
    assert_eq!(by(&site, ALICE, "stepctl usage --json").run().json()["total"]["steps"], 4);
}

#[test]
#[ignore = "needs root"]
fn a_step_that_sees_only_some_gpus_agrees_with_the_other_steps_on_whose_turn_it_is() {
    let site = lab(2);
    // Like a container that was given one GPU, this config lacks the last of the machine's GPUs.
    let config = site.read("config.toml");
    site.write("container.toml", config.rsplit_once("[[gpu]]").unwrap().0);
    let roots = Step::running(&site, "roots", "-G1");
    let unseen = Step::spawn(&site, "unseen", by(&site, ALICE, "exec steprun -G1")).started();
    let second = Step::spawn(&site, "second", by(&site, ALICE, "exec steprun -G1")).queued();
    let contained = by(&site, BOB, "STEPRUN_CONFIG=container.toml exec steprun -G1");
    let contained = Step::spawn(&site, "contained", contained).queued();
    roots.finish();
    contained.started().finish();
    finish_all([second.started(), unseen]);
}

#[test]
#[ignore = "needs root"]
fn no_user_can_free_spoil_or_signal_anothers_step() {
    isolated(|| {
        let site = lab(1);
        let alices = Step::spawn(&site, "alices", by(&site, ALICE, "exec steprun --gres=gpu:1"));
        let alices = alices.started();
        let vandalism = "for file in state/* state/*/*; do
            chmod 666 $file; true > $file; mv $file state/moved; rm -rf $file; done; true";
        by(&site, BOB, vandalism).run().succeeds();
        by(&site, BOB, "stepctl signal 0").run().is_refused(&["step 0", "not permitted"]);
        by(&site, BOB, "stepctl signal alices").run().is_refused(&["no step"]);
        by(&site, BOB, "steprun -I --gres=gpu:1 true").run().is_refused(&["held by step 0"]);
        site.stepctl("signal 0").run().succeeds();
        assert_eq!(alices.status(), Some(143));
    });
}

#[test]
#[ignore = "needs root"]
fn a_managers_job_is_not_held_up_by_another_user_who_claims_to_be_in_it() {
    let site = lab(0);
    let cpus = steprun_discover::job::affinity().unwrap().len();
    let job = format!("SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE={cpus} exec steprun -I -c{cpus}");
    let bobs = Step::spawn(&site, "bobs", by(&site, BOB, &job)).started();
    by(&site, ALICE, &job).arg("true").run().succeeds();
    by(&site, BOB, &job).arg("true").run().is_refused(&["held by step 0"]);
    site.shell("rm state/*.holds").run().succeeds();
    by(&site, ALICE, &job).arg("true").run().succeeds();
    by(&site, BOB, &job).arg("true").run().is_refused(&["held by step"]);
    bobs.finish();
}

#[test]
#[ignore = "needs root"]
fn a_step_that_root_runs_for_a_user_is_that_users() {
    let site = lab(1).set("confine.required", "false");
    let user = format!(r#"{{"uid": {ALICE}, "gid": {ALICE}, "groups": []}}"#);
    site.write("job.json", format!(r#"{{"user": {user}}}"#));
    let mut steprun = site.steprun("--allocation job.json --gres=gpu:1 -D");
    steprun.arg(site.path(""));
    let managed = Step::spawn(&site, "managed", steprun).started();
    assert_eq!(listed(&site)[0]["uid"], ALICE);
    let bobs = Step::spawn(&site, "bobs", by(&site, BOB, "exec steprun --gres=gpu:1")).queued();
    managed.finish();
    bobs.started().finish();
    let usage = by(&site, ALICE, "stepctl usage --json").run().json();
    assert_eq!([0, 1].map(|at| usage["steps"][at]["uid"].clone()), [ALICE, BOB]);
    assert_eq!((states(&site), step_files(&site)), (String::new(), Vec::new()));
}
