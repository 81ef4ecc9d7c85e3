//! Tests that steprun copes with the files and running steps of earlier releases, which outlast an
//! upgrade. Never edit the samples of old files that are stored here.

use std::fs;
use std::process::Command;

use support::{Run, Site, isolated, project, write_locked};

use crate::background::{Step, states};
use crate::state_directory::{bare_site, locked};

const RECORD_1: &str = r#"{"version":1,"file":"node,0,13889545126904,1.holds","name":"train","uid":0,"since":1798220799,"tasks":1,"claim":{"cpus":"","gpus":["char-1:5"],"memory":"0"},"uses":{"cpus":"0-1","gpus":["char-1:5"],"memory":"0"}}"#;
const USAGE_1: &str = r#"{"version":1,"step":"0","name":"train","uid":0,"started":1798220799,"waited_seconds":0.0,"seconds":0.006,"status":0,"tasks":1,"cpus":2,"held_cpus":false,"cpu_seconds":0.002,"memory_limit_bytes":null,"held_memory":false,"peak_memory_bytes":2043904,"oom_kills":null,"gpus":[{"index":0,"busy":null,"peak_memory_bytes":null}]}"#;

#[test]
fn a_step_of_the_first_release_keeps_its_gpu() {
    let site = Site::new().with_gpus(2);
    site.steprun("true").run().succeeds();
    let _running = locked(&site, "node,0,13889545126904,1.holds", RECORD_1);
    site.steprun("--gres=gpu:1 printenv STEPRUN_GPUS").run().prints(&["1"]);
}

#[test]
#[ignore = "needs root"]
fn the_first_releases_single_user_directory_is_read() {
    isolated(|| {
        let site = bare_site(2);
        site.shell("install -d -m 700 /dev/shm/steprun-0 /dev/shm/steprun-0/user-0")
            .run()
            .succeeds();
        let record = std::path::Path::new("/dev/shm/steprun-0/node,0,13889545126904,1.holds");
        fs::write(record, RECORD_1).unwrap();
        fs::write("/dev/shm/steprun-0/user-0/node,usage", USAGE_1).unwrap();
        let _running = write_locked(record);
        site.steprun("--gres=gpu:1 printenv STEPRUN_GPUS STEPRUN_STEP_ID")
            .run()
            .prints(&["1", "1"]);
        assert_eq!(states(&site), "train:running");
        assert_eq!(site.stepctl("usage --json").run().json()["total"]["steps"], 2);
    });
}

/// The commit of the latest release, whose steps may still be running after an upgrade.
const LAST_RELEASE: &str = "635651e";

#[test]
#[ignore = "needs the git history and minutes"]
fn steps_of_the_last_release_and_of_this_one_queue_together() {
    let build = format!(
        "mkdir -p target/last-release && git archive {LAST_RELEASE} | tar -xC target/last-release &&
         cd target/last-release && cargo build --quiet --locked --bins --target-dir target"
    );
    Command::new("sh").args(["-c", &build]).current_dir(project("")).run().succeeds();
    let site = Site::new().with_gpus(1);
    old(&site, "-J ended true").run().succeeds();
    let first = Step::spawn(&site, "first", old(&site, "--gres=gpu:1")).started();
    let second = Step::waiting(&site, "second", "--gres=gpu:1");
    let third = Step::spawn(&site, "third", old(&site, "--gres=gpu:1")).queued();
    assert_eq!(states(&site), "first:running second:waiting third:waiting");
    assert_eq!(site.stepctl("usage --json").run().json()["steps"][0]["name"], "ended");
    first.finish();
    let second = second.started();
    assert_eq!(states(&site), "second:running third:waiting");
    second.finish();
    third.started().finish();
    old(&site, "--gres=gpu:1 steprun -I --gres=gpu:1 printenv STEPRUN_GPUS").run().prints(&["0"]);
}

/// Returns a command that runs the last release's `steprun` with `words`.
fn old(site: &Site, words: &str) -> Command {
    let mut steprun = site.command(project("target/last-release/target/debug/steprun"));
    steprun.args(words.split(' '));
    steprun
}
