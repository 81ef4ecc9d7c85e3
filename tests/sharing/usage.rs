//! `--report` and `stepctl usage`.

use std::fs::File;
use std::io::Write;

use nix::unistd::geteuid;
use serde_json::{Value, json};

use crate::background::Step;
use crate::support::{Run, Site};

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
