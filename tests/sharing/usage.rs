//! `--report` and `stepctl usage`.

use std::fs::File;
use std::io::Write;

use nix::sys::signal::{Signal, kill};
use nix::unistd::geteuid;
use serde_json::{Value, json};

use crate::background::Step;
use crate::support::{Run, Site, eventually, isolated};

#[test]
fn the_report_shows_what_could_not_be_measured_as_unknown() {
    let site = Site::new().with_gpus(1);
    let outcome = site.steprun("--report -J demo --gres=gpu:1 echo out").run().prints(&["out"]);
    outcome.says(&["step 0 (demo)", "efficiency", "GPU 0   busy unknown, peak memory unknown"]);
    let usage = site.stepctl("usage --json").run().json();
    let unknown = json!([{"index": 0, "busy": null, "peak_memory_bytes": null}]);
    assert_eq!((&usage["steps"][0]["gpus"], &usage["total"]["gpu_busy"]), (&unknown, &Value::Null));
}

#[test]
fn the_report_advises_a_step_that_asked_for_far_too_much() {
    let outcome = Site::new().steprun("--report --mem=1G true").run().succeeds();
    outcome.says(&["had 1G", "asked for 1G, used ", "try --mem=100M"]);
}

#[test]
fn the_config_turns_the_report_on_for_all() {
    assert_eq!(Site::new().steprun("true").run().succeeds().stderr, "");
    Site::new().set("report", "true").steprun("true").run().says(&["ended with status 0"]);
}

#[test]
fn cpu_time_and_peak_memory_are_those_of_the_tasks() {
    let site = Site::new();
    let work = "dd if=/dev/zero of=/dev/null bs=64M count=8 2> /dev/null";
    site.script("", work).run().succeeds();
    site.steprun("sleep 0.2").run().succeeds();
    let usage = site.stepctl("usage --json").run().json();
    let figure = |step: usize, key: &str| usage["steps"][step][key].as_f64().unwrap();
    assert!(figure(0, "peak_memory_bytes") >= f64::from(64 << 20), "{usage}");
    assert!(figure(1, "peak_memory_bytes") < f64::from(64 << 20), "{usage}");
    assert!(figure(0, "cpu_seconds") > 0.0 && figure(1, "seconds") >= 0.2, "{usage}");
}

#[test]
fn usage_sums_one_jobs_steps_even_after_it_has_ended() {
    let site = Site::new().with_gpus(1);
    site.write("job.json", r#"{"job": "4711"}"#);
    site.stepctl("usage --job 4711").run().prints(&["job 4711: no step has finished"]);
    let holder = Step::running(&site, "holder", "--allocation job.json --gres=gpu:1");
    let waiter = Step::waiting(&site, "waiter", "--allocation job.json --gres=gpu:1");
    site.script("--allocation job.json -J outer", "steprun true; exit 3").run().exits(3);
    site.steprun("-J outside true").run().succeeds();
    holder.finish();
    waiter.started().finish();

    let usage = site.stepctl("usage --json --allocation job.json").run().json();
    assert_eq!(usage, site.stepctl("usage --json --job 4711").run().json());
    assert_eq!((&usage["total"]["steps"], &usage["total"]["failed_steps"]), (&json!(3), &json!(1)));
    let steps = usage["steps"].as_array().unwrap();
    let step = |id: &str| steps.iter().find(|step| step["step"] == id).unwrap();
    assert_eq!((&step("2")["status"], &step("2.0")["name"]), (&json!(3), &json!("true")));
    assert!(step("1")["waited_seconds"].as_f64().unwrap() > 0.0, "{usage}");

    let text = site.stepctl("usage --job 4711").run().succeeds().stdout;
    assert!(text.starts_with("job 4711: 3 steps, 1 failed\n"), "{text}");
    assert!(text.contains("waiter") && !text.contains("outside"), "{text}");
}

#[test]
fn a_line_cut_short_spoils_no_other_and_is_owned_up_to() {
    let site = Site::new();
    site.steprun("true").run().succeeds();
    let log = site.path(&format!("state/user-{}/node,usage", geteuid()));
    File::options().append(true).open(log).unwrap().write_all(b"\n{\"version\":1,\"st").unwrap();
    site.steprun("true").run().succeeds();
    let usage = site.stepctl("usage --json").run().says(&["1 unreadable record"]).json();
    assert_eq!((&usage["total"]["steps"], &usage["complete"]), (&json!(2), &json!(false)));
}

#[test]
fn cpu_time_leaves_out_what_the_shell_ran_before_it_became_steprun() {
    let site = Site::new();
    let script = "sh -c 'ulimit -t 1; while :; do :; done'; exec steprun true";
    site.shell(script).run().succeeds();
    let usage = site.stepctl("usage --json").run().json();
    assert!(usage["steps"][0]["cpu_seconds"].as_f64().unwrap() < 0.9, "{usage}");
}

#[test]
fn a_step_whose_program_cannot_run_is_recorded() {
    let site = Site::new();
    site.shell("echo '#!/gone' >task; chmod +x task; steprun ./task").run().exits(126);
    assert_eq!(site.stepctl("usage --json").run().json()["steps"][0]["status"], 126);
}

#[test]
fn time_that_is_held_is_summed_apart_and_a_part_counts_as_its_share() {
    // Each command, and the GPUs that it has and holds while its innermost step runs.
    for (words, had, held) in [
        ("sleep 0.1", 4.0, 0.0),
        ("--gres=gpu:2 sleep 0.1", 2.0, 2.0),
        ("--gres=gpu:0.25 sleep 0.1", 0.25, 0.25),
        ("steprun --gres=gpu:1 sleep 0.1", 4.0, 1.0),
    ] {
        let site = Site::new().with_gpus(4).of_16g_each();
        site.steprun(words).run().succeeds();
        let usage = site.stepctl("usage --json").run().json();
        let seconds = |step: &Value| step["seconds"].as_f64().unwrap();
        let steps = usage["steps"].as_array().unwrap();
        let expected = [had * seconds(&steps[0]), held * seconds(steps.last().unwrap())];
        for (key, expected) in ["gpu_seconds_had", "gpu_seconds_held"].iter().zip(expected) {
            let total = usage["total"][key].as_f64();
            assert!(total.is_some_and(|it| (it - expected).abs() < 0.002), "{key} of {usage}");
        }
    }
}

#[test]
fn what_a_holder_shares_out_is_held_once() {
    let site = Site::new().with_gpus(2);
    site.steprun("-c1 --gres=gpu:1 steprun -c1 --gres=gpu:1 sleep 0.1").run().succeeds();
    let total = &site.stepctl("usage --json").run().json()["total"];
    assert_eq!(total["gpu_seconds_held"], total["seconds"]);
    assert_eq!(total["cpu_seconds_held"], total["cpu_seconds_had"]);
}

#[test]
fn a_step_of_a_job_that_is_killed_whole_leaves_a_record() {
    isolated(|| {
        let site = Site::new();
        site.write("job.json", r#"{"job": "7"}"#);
        let step = Step::running(&site, "doomed", "--allocation job.json");
        let usage = || site.stepctl("usage --json --job 7").run().json();
        assert_eq!(usage()["steps"], json!([]));
        let processes = [step.pid(), step.keeper(), step.task()];
        for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
            processes.iter().for_each(|&pid| kill(pid, signal).unwrap_or(()));
        }
        eventually("its record appears", || usage()["total"]["steps"] == 1);
        let record = &usage()["steps"][0];
        assert_eq!((&record["status"], &record["ended_by"]), (&json!(137), &json!("kill")));
    });
}

mod root {
    use super::*;
    use crate::state_directory::bare_site;
    use crate::users::{ALICE, BOB, by};

    /// Whatever Bob can get out of `stepctl` and of the state directories.
    const SNOOP: &str = "stepctl usage; stepctl usage --json; stepctl steps --json
        find /dev/shm /var/tmp -type f -exec cat {} + 2>/dev/null; true";

    #[test]
    #[ignore = "needs root"]
    fn only_the_owner_and_root_can_read_a_steps_command() {
        isolated(|| {
            let site = bare_site(1);
            site.install_programs();
            let steps = "umask 0; steprun -J fetch true --token=SECRET &&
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
    fn the_open_logs_of_an_earlier_release_are_closed_by_their_owners_next_step() {
        isolated(|| {
            let site = bare_site(0);
            site.install_programs();
            let as_released = "steprun true SECRET; cd /dev/shm/steprun-*/user-* || exit
                rm -f ./*public*; cp node,usage job-7,usage; chmod 644 ./*usage";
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
    fn no_user_gets_an_earlier_id_after_a_logout_or_a_reboot() {
        isolated(|| {
            let site = bare_site(0);
            site.install_programs();
            let id_of = |user| by(&site, user, "steprun printenv STEPRUN_STEP_ID").run();
            id_of(ALICE).prints(&["0"]);
            site.shell(&format!("find /dev/shm -user {ALICE} -delete")).run().succeeds();
            id_of(BOB).prints(&["1"]);
            site.shell("rm -r /dev/shm/*; install -d -m 1777 /run/steprun").run().succeeds();
            id_of(ALICE).prints(&["2"]);
        });
    }
}

#[test]
fn the_report_advises_on_the_job_unless_the_step_is_likely_one_of_several() {
    let site = Site::new().with_gpus(2);
    site.write("job.json", r#"{"job": "7", "memory": "380M"}"#);
    let report = |flags: &str| {
        site.steprun(&format!("--report --allocation job.json {flags} true")).run().succeeds()
    };
    report("").says(&["had the job's 380M", "the job had 380M a node", "ask for 100M"]);
    for flags in ["--gres=gpu:1", "--array=1", "--mem=20M"] {
        let said = report(flags).stderr;
        assert!(said.contains("ended with status 0") && !said.contains("the job"), "{said}");
    }
}
