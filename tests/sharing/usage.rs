//! Tests of the figures that `steprun --report` and `stepctl usage` print.

use serde_json::{Value, json};
use support::{Run, Site};

use crate::background::Step;

/// Finds a step in the output of `stepctl usage --json`.
fn step_with_id<'a>(usage: &'a Value, id: &str) -> &'a Value {
    usage["steps"].as_array().unwrap().iter().find(|step| step["step"] == id).unwrap()
}

/// Returns the wall time of a step in the output of `stepctl usage --json`.
fn seconds(step: &Value) -> f64 {
    step["seconds"].as_f64().unwrap()
}

#[test]
fn the_report_shows_what_could_not_be_measured_as_unknown() {
    let site = Site::new().with_gpus(1);
    let outcome = site.steprun("--report -J demo --gres=gpu:1 echo out").run().prints(&["out"]);
    outcome.says(&["step 0 (demo)", "efficiency", "GPU 0   busy unknown, peak memory unknown"]);
    let usage = site.stepctl("usage --json").run().json();
    let unknown = json!([{"index": 0, "busy": null, "peak_memory_bytes": null}]);
    assert_eq!(usage["steps"][0]["gpus"], unknown);
    assert_eq!(usage["total"]["gpu_busy"], Value::Null);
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
    let worker = &usage["steps"][0];
    let sleeper = &usage["steps"][1];
    assert!(worker["peak_memory_bytes"].as_u64().unwrap() >= 64 << 20, "{usage}");
    assert!(worker["cpu_seconds"].as_f64().unwrap() > 0.0, "{usage}");
    assert!(sleeper["peak_memory_bytes"].as_u64().unwrap() < 64 << 20, "{usage}");
    assert!(seconds(sleeper) >= 0.2, "{usage}");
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
    assert_eq!(usage["total"]["steps"], 3);
    assert_eq!(usage["total"]["failed_steps"], 1);
    assert_eq!(step_with_id(&usage, "2")["status"], 3);
    assert_eq!(step_with_id(&usage, "2.0")["name"], "true");
    assert!(step_with_id(&usage, "1")["waited_seconds"].as_f64().unwrap() > 0.0, "{usage}");

    let text = site.stepctl("usage --job 4711").run().succeeds().stdout;
    assert!(text.starts_with("job 4711: 3 steps, 1 failed\n"), "{text}");
    assert!(text.contains("waiter") && !text.contains("outside"), "{text}");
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
    // Each row has steprun's arguments, how many GPUs the step can use, and how many GPUs it or a
    // step nested in it reserves.
    for (words, had, held) in [
        ("sleep 0.1", 4.0, 0.0),
        ("--gres=gpu:2 sleep 0.1", 2.0, 2.0),
        ("--gres=gpu:0.25 sleep 0.1", 0.25, 0.25),
        ("steprun --gres=gpu:1 sleep 0.1", 4.0, 1.0),
    ] {
        let site = Site::new().with_gpus(4).of_16g_each();
        site.steprun(words).run().succeeds();
        let usage = site.stepctl("usage --json").run().json();
        let steps = usage["steps"].as_array().unwrap();
        let expected = [had * seconds(&steps[0]), held * seconds(steps.last().unwrap())];
        for (key, expected) in ["gpu_seconds_had", "gpu_seconds_held"].iter().zip(expected) {
            let total = usage["total"][key].as_f64();
            assert!(
                total.is_some_and(|total| (total - expected).abs() < 0.002),
                "{key} of {usage}"
            );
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
fn the_report_advises_on_the_job_unless_the_step_is_likely_one_of_several() {
    let site = Site::new().with_gpus(2);
    site.write("job.json", r#"{"job": "7", "memory": "380M"}"#);
    let alone = site.steprun("--report --allocation job.json true").run().succeeds();
    alone.says(&["had the job's 380M", "the job had 380M a node", "ask for 100M"]);
    for flags in ["--gres=gpu:1", "--array=1", "--mem=20M"] {
        let mut step = site.steprun(&format!("--report --allocation job.json {flags} true"));
        let said = step.run().succeeds().stderr;
        assert!(said.contains("ended with status 0") && !said.contains("the job"), "{said}");
    }
}

#[test]
fn the_report_speaks_of_a_job_only_inside_a_job() {
    let site = Site::new().with_gpus(2);
    site.write("no-job.json", r#"{"memory": "1G"}"#);
    site.write("job.json", r#"{"job": "7", "memory": "1G"}"#);
    for flags in ["", "--allocation no-job.json"] {
        let report = site.steprun(&format!("--report {flags} true")).run().says(&["memory"]).stderr;
        assert!(!report.contains("the job"), "{report}");
    }
    site.steprun("--report --allocation job.json true").run().says(&["had the job's 1G"]);
}
