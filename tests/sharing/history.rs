//! Tests of the logs of ended steps that `stepctl usage` reads: what survives a reboot or a crash,
//! how large the logs grow, and who can read them.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};
use nix::unistd::geteuid;
use serde_json::{Value, json};
use support::{Run, Site, eventually, isolated};

use crate::background::Step;
use crate::state_directory::bare_site;
use crate::users::{ALICE, BOB, by};

/// A line of a usage log as release e4459ca wrote it. Never edit this text.
const LINE_OF_E4459CA: &str = r#"{"version":1,"step":"0","name":"train","uid":0,"started":1798220799,"waited_seconds":0.0,"seconds":0.006,"status":0,"tasks":1,"cpus":2,"held_cpus":false,"cpu_seconds":0.002,"memory_limit_bytes":null,"held_memory":false,"peak_memory_bytes":2043904,"oom_kills":null,"gpus":[{"index":0,"busy":null,"peak_memory_bytes":null}]}"#;

/// A line of a usage log as release 635651e wrote it. Never edit this text.
const LINE_OF_635651E: &str = r#"{"version":1,"step":"0","name":"train","command":"sleep 0.1","uid":0,"started":1798891873,"waited_seconds":0.002,"seconds":0.102,"status":0,"tasks":1,"cpus":2,"held_cpus":false,"cpu_seconds":0.001,"memory_limit_bytes":null,"held_memory":false,"peak_memory_bytes":4694016,"oom_kills":null,"met_memory_limit":null,"gpus":[{"index":0,"busy":null,"peak_memory_bytes":null,"part_bytes":8589934592}]}"#;

/// A script that prints everything that a user can learn from `stepctl` and from steprun's files.
const SNOOP: &str = "stepctl usage; stepctl usage --json; stepctl steps --json
    find /dev/shm /var/tmp -type f -exec cat {} + 2>/dev/null; true";

fn own_history(site: &Site, name: &str) -> PathBuf {
    site.history_folder(geteuid().as_raw()).join(name)
}

fn append_to_log(site: &Site, bytes: &[u8]) {
    let mut log = File::options().append(true).open(own_history(site, "node,usage")).unwrap();
    log.write_all(bytes).unwrap();
}

/// Kills a step's task and both of steprun's own processes for the step, before any of them can
/// react.
fn kill_whole(step: &Step) {
    let processes = [step.pid(), step.keeper(), step.task()];
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        for pid in processes {
            let _ = kill(pid, signal);
        }
    }
}

#[test]
fn usage_and_ids_survive_the_loss_of_the_state_directory() {
    let site = Site::new().with_gpus(1);
    site.steprun("-J before --gres=gpu:1 false").run().exits(1);
    fs::remove_dir_all(site.path("state")).unwrap();
    let step = &site.stepctl("usage --json").run().json()["steps"][0];
    assert_eq!(step["command"], "false");
    assert_eq!(step["status"], 1);
    site.steprun("printenv STEPRUN_STEP_ID").run().prints(&["100"]);
    site.steprun("printenv STEPRUN_STEP_ID").run().prints(&["101"]);
}

#[test]
fn no_id_comes_twice_after_a_whole_block_of_ids_was_used() {
    let site = Site::new();
    site.shell("mkdir -m 1777 state; steprun true").run().succeeds();
    let counter = site.path("state/node,steps.count");
    File::options().write(true).open(counter).unwrap().set_len(99).unwrap();
    for id in ["99", "100"] {
        site.steprun("printenv STEPRUN_STEP_ID").run().prints(&[id]);
    }
    fs::remove_dir_all(site.path("state")).unwrap();
    site.steprun("printenv STEPRUN_STEP_ID").run().prints(&["200"]);
}

#[test]
fn a_line_that_was_cut_short_spoils_no_other_line_and_is_reported() {
    let site = Site::new();
    site.steprun("true").run().succeeds();
    append_to_log(&site, b"\n{\"version\":1,\"st");
    site.steprun("true").run().succeeds();
    let usage = site.stepctl("usage --json").run().says(&["1 unreadable record"]).json();
    assert_eq!(usage["total"]["steps"], 2);
    assert_eq!(usage["complete"], false);
}

#[test]
fn the_zeros_that_a_crash_leaves_in_a_log_spoil_no_line() {
    let site = Site::new();
    site.steprun("true").run().succeeds();
    append_to_log(&site, &[0; 700]);
    site.steprun("true").run().succeeds();
    assert_eq!(site.stepctl("usage --json").run().json()["total"]["steps"], 2);
}

#[test]
fn a_usage_log_does_not_grow_without_end() {
    let site = Site::new();
    site.steprun("-J first true").run().succeeds();
    for name in ["second", "third"] {
        let log = File::options().write(true).open(own_history(&site, "node,usage")).unwrap();
        let length = log.metadata().unwrap().len();
        log.set_len(32 << 20).unwrap();
        site.steprun(&format!("-J {name} true")).run().succeeds();
        // The test padded the usage log to make steprun rotate it. Cut the padding off now, since
        // it would only make reading slow.
        log.set_len(length).unwrap();
    }
    let usage = site.stepctl("usage --json").run().says(&["oldest records were dropped"]).json();
    assert_eq!(usage["complete"], false);
    assert_eq!(usage["total"]["steps"], 2);
    assert_eq!(usage["steps"][0]["name"], "second");
}

#[test]
fn the_usage_logs_of_earlier_releases_are_read_whole_beside_new_records() {
    for line in [LINE_OF_E4459CA, LINE_OF_635651E] {
        let site = Site::new();
        site.steprun("-J new true").run().succeeds();
        let folder = format!("state/user-{}", geteuid());
        fs::create_dir_all(site.path(&folder)).unwrap();
        site.write(&format!("{folder}/node,usage"), format!("\n{line}"));
        let usage = site.stepctl("usage --json --name=train").run().json();
        let mut written: Value = serde_json::from_str(line).unwrap();
        written["uid"] = json!(geteuid().as_raw());
        for (key, value) in written.as_object().unwrap() {
            assert_eq!(&usage["steps"][0][key], value, "{key}");
        }
        assert_eq!(site.stepctl("usage --json").run().json()["total"]["steps"], 2);
    }
}

#[test]
fn a_step_of_a_job_that_is_killed_whole_leaves_a_record() {
    isolated(|| {
        let site = Site::new();
        site.write("job.json", r#"{"job": "7"}"#);
        let step = Step::running(&site, "doomed", "--allocation job.json");
        let mut usage = site.stepctl("usage --json --job 7");
        assert_eq!(usage.run().json()["steps"], json!([]));
        kill_whole(&step);
        eventually("the step's record appears", || usage.run().json()["total"]["steps"] == 1);
        let record = &usage.run().json()["steps"][0];
        assert_eq!(record["status"], 137);
        assert_eq!(record["ended_by"], "kill");
    });
}

#[test]
#[ignore = "needs root"]
fn only_the_owner_and_root_can_read_a_steps_command() {
    isolated(|| {
        let site = bare_site(1);
        site.install_programs();
        let steps = "umask 0; mkdir SECRET; cd SECRET; steprun -J fetch true --token=SECRET &&
            echo https://example.org/?signature=SECRET | steprun --each-line=- true {}";
        by(&site, ALICE, steps).run().succeeds();
        let seen = by(&site, BOB, SNOOP).run().succeeds().stdout;
        assert!(seen.contains("2 steps, 0 failed") && seen.contains("fetch"), "{seen}");
        assert!(!seen.contains("SECRET"), "{seen}");
        for reader in [ALICE, 0] {
            let usage = by(&site, reader, "stepctl usage --json").run().json();
            assert_eq!(usage["steps"][0]["command"], "true --token=SECRET");
        }
    });
}

#[test]
#[ignore = "needs root"]
fn the_open_logs_of_an_earlier_release_are_closed_by_their_owners_first_step() {
    isolated(|| {
        let site = bare_site(0);
        site.install_programs();
        site.write("line", LINE_OF_635651E.replace("sleep 0.1", "true SECRET"));
        let as_released = "folder=/dev/shm/steprun-$(id -u)/user-$(id -u); umask 022
            mkdir -p $folder; cp line $folder/node,usage; cp line $folder/job-7,usage";
        by(&site, ALICE, as_released).run().succeeds();
        let listed = by(&site, BOB, "stepctl usage").run().succeeds().stdout;
        assert!(listed.contains("1 step,") && !listed.contains("SECRET"), "{listed}");
        by(&site, ALICE, "steprun true").run().succeeds();
        assert!(!by(&site, BOB, SNOOP).run().succeeds().stdout.contains("SECRET"));
        assert!(by(&site, ALICE, "stepctl usage").run().stdout.contains("true SECRET"));
    });
}

#[test]
#[ignore = "needs root"]
fn ids_and_gpu_hours_of_all_users_survive_a_logout_and_a_reboot() {
    isolated(|| {
        let site = bare_site(1);
        site.install_programs();
        let print_id = "steprun --gres=gpu:1 printenv STEPRUN_STEP_ID";
        by(&site, ALICE, print_id).run().prints(&["0"]);
        site.shell(&format!("find /dev/shm -user {ALICE} -delete")).run().succeeds();
        by(&site, BOB, print_id).run().prints(&["100"]);
        site.shell("rm -r /dev/shm/*; install -d -m 1777 /run/steprun").run().succeeds();
        by(&site, ALICE, print_id).run().prints(&["200"]);

        let report =
            by(&site, BOB, "stepctl usage --local --since=7d --by-user --json").run().json();
        let mut runs = Vec::new();
        for user in report["users"].as_array().unwrap() {
            assert!(user["gpu_hours_held"].as_f64().unwrap() > 0.0, "{report}");
            runs.push(user["runs"].as_u64().unwrap());
        }
        runs.sort_unstable();
        assert_eq!(runs, [1, 2]);
    });
}

#[test]
#[ignore = "needs root"]
fn a_history_folder_that_another_user_has_planted_is_not_written() {
    isolated(|| {
        let site = bare_site(0);
        site.install_programs();
        let plant = format!("mkdir -m 777 /var/tmp/steprun-history-{ALICE}");
        by(&site, BOB, &plant).run().succeeds();
        by(&site, ALICE, "steprun true SECRET").run().succeeds();
        site.shell(&format!("ls /var/tmp/steprun-history-{ALICE}")).run().prints(&[]);
        assert!(by(&site, ALICE, "stepctl usage").run().stdout.contains("true SECRET"));
    });
}

#[test]
#[ignore = "needs root"]
fn usage_is_recorded_in_the_state_directory_if_var_tmp_is_read_only() {
    isolated(|| {
        let site = bare_site(0);
        site.shell("mount -t tmpfs -o ro sealed /var/tmp").run().succeeds();
        assert_eq!(site.steprun("true").run().succeeds().stderr, "");
        assert_eq!(site.stepctl("usage --json").run().json()["total"]["steps"], 1);
    });
}
