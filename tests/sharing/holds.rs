//! Tests of which resources a step reserves, and of which other steps must wait for those
//! resources.

use serde_json::json;
use steprun_plan::units::CpuSet;
use support::{Run, Site};

use crate::background::{Step, finish_all, listed, step_files};

fn all_cpus() -> CpuSet {
    steprun_discover::job::affinity().unwrap()
}

#[test]
fn steps_that_ask_get_gpus_of_their_own_and_the_next_waits() {
    let site = Site::new().with_gpus(2);
    let first = Step::running(&site, "first", "--gres=gpu:1");
    let second = Step::running(&site, "second", "--gres=gpu:1");
    assert_eq!((first.gpus(), second.gpus()), ("0".into(), "1".into()));
    let third = Step::waiting(&site, "third", "--gres=gpu:1");
    assert_eq!(
        third.errors(),
        "steprun: step 2 is waiting for 1 of GPUs 0-1 (held by steps 0, 1)\n"
    );
    second.finish();
    let third = third.started();
    assert_eq!(third.gpus(), "1");
    third.finish();
    first.finish();
    assert_eq!(step_files(&site), [""; 0]);
}

#[test]
fn cpus_are_held_and_waited_for() {
    let site = Site::new();
    let holder = Step::running(&site, "holder", &format!("-c{}", all_cpus().len()));
    let waiter = Step::waiting(&site, "waiter", "-c1");
    assert!(
        waiter.errors().contains(&format!("{} (held by step 0)", all_cpus())),
        "{}",
        waiter.errors()
    );
    holder.finish();
    waiter.started().finish();
}

#[test]
fn memory_is_held_and_waited_for() {
    let site = Site::new();
    site.write("job.json", r#"{"job": "7", "memory": "300M"}"#);
    let big = Step::running(&site, "big", "--allocation job.json --mem=200M");
    let small = Step::running(&site, "small", "--allocation job.json --mem=100M");
    let waiter = Step::waiting(&site, "waiter", "--allocation job.json --mem=150M");
    assert!(waiter.errors().contains("150M of memory"), "{}", waiter.errors());
    small.finish();
    assert!(!waiter.has_started());
    big.finish();
    waiter.started().finish();
}

#[test]
fn a_waiter_takes_everything_at_once_or_nothing() {
    let site = Site::new().with_gpus(1);
    let every_cpu = format!("-c{}", all_cpus().len());
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    let waiter = Step::waiting(&site, "waiter", &format!("--gres=gpu:1 {every_cpu}"));
    site.steprun(&format!("-I {every_cpu} --gres=none true")).run().succeeds();
    holder.finish();
    waiter.started().finish();
}

#[test]
fn a_request_that_can_never_fit_fails_at_once_and_takes_no_id() {
    let site = Site::new().with_gpus(2);
    let holder = Step::running(&site, "holder", "--gres=gpu:2");
    site.steprun("--gres=gpu:3 true").run().is_refused(&["needs 3 GPUs", "machine has 2"]);
    site.steprun(&format!("--gres=gpu:1 -c{} true", all_cpus().len() + 1))
        .run()
        .is_refused(&["CPUs (1 task with --cpus-per-task"]);
    site.steprun("printenv STEPRUN_STEP_ID").run().prints(&["1"]);
    holder.finish();
}

#[test]
fn immediate_gives_up_and_says_what_is_in_the_way() {
    let site = Site::new().with_gpus(1);
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    site.steprun("-I --gres=gpu:1 echo").run().is_refused(&["at once", "GPU 0", "held by step 0"]);
    site.steprun("--immediate=1 --gres=gpu:1 echo").run().is_refused(&["within 1 s", "GPU 0"]);
    assert_eq!(listed(&site).len(), 1);
    let patient = Step::waiting(&site, "patient", "--immediate=600 --gres=gpu:1");
    holder.finish();
    patient.started().finish();
}

#[test]
fn overlap_neither_waits_nor_holds() {
    let site = Site::new().with_gpus(1);
    let overlapping = Step::running(&site, "overlapping", "--overlap --gres=gpu:1");
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    site.steprun("-I --overlap --gres=gpu:1 printenv STEPRUN_GPUS").run().prints(&["0"]);
    overlapping.finish();
    holder.finish();
}

#[test]
fn exact_and_exclusive_hold_cpus_that_were_not_asked_for() {
    for flag in ["--exact", "--exclusive"] {
        let site = Site::new().set("cpu.unit", "'thread'");
        let cpu = all_cpus().first().unwrap();
        site.write("job.json", format!(r#"{{"job": "7", "cpus": "{cpu}"}}"#));
        let flags = format!("--allocation job.json {flag}");
        let holder = Step::running(&site, "holder", &flags);
        assert_eq!(holder.cpus(), cpu.to_string());
        site.steprun(&format!("{flags} -I true")).run().is_refused(&[&format!("CPU {cpu}")]);
        site.steprun("--allocation job.json -I true").run().succeeds();
        holder.finish();
    }
}

#[test]
fn an_inheriting_step_never_waits_and_is_told_what_is_held() {
    let site = Site::new().with_gpus(2);
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    let waiter = Step::waiting(&site, "waiter", "--gres=gpu:2");
    site.steprun("printenv CUDA_VISIBLE_DEVICES").run().prints(&["0,1"]).says(&["GPU 0"]);
    holder.finish();
    waiter.started().finish();
}

#[test]
fn a_dry_run_plans_around_holds_and_leaves_no_trace() {
    let site = Site::new().with_gpus(2);
    site.steprun("--dry-run --gres=gpu:1").run().succeeds();
    assert!(!site.path("state").exists());
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    let plan = site.steprun("--dry-run --json --gres=gpu:1").run().json();
    assert_eq!(plan["step"]["gpus"], json!([1]));
    holder.finish();
}

#[test]
fn each_job_has_its_own_holds_and_ids() {
    let site = Site::new().with_gpus(1);
    site.write("a.json", r#"{"job": "a,1 é"}"#);
    site.write("b.json", r#"{"job": "b"}"#);
    let holder = Step::running(&site, "holder", "--allocation a.json --gres=gpu:1");
    site.steprun("--allocation b.json -I --gres=gpu:1 printenv STEPRUN_STEP_ID")
        .run()
        .prints(&["0"]);
    site.steprun("--allocation a.json -I --gres=gpu:1 true").run().is_refused(&["GPU 0"]);
    site.steprun("--allocation a.json -Q printenv STEPRUN_STEP_ID").run().prints(&["1"]);
    holder.finish();
}

#[test]
fn steps_started_together_get_every_id_once() {
    let script = "for i in $(seq 40); do steprun printenv STEPRUN_STEP_ID & done; wait";
    let ids: Vec<String> = (0..40).map(|id| id.to_string()).collect();
    Site::new().shell(script).run().prints(&ids.iter().map(String::as_str).collect::<Vec<_>>());
}

#[test]
fn a_waiter_is_told_how_much_it_waits_for_and_who_holds_each_kind() {
    let site = Site::new().with_gpus(2).set("cpu.unit", "'thread'");
    let cpus = all_cpus();
    let has_gpus = Step::running(&site, "has_gpus", "--gres=gpu:2");
    let has_cpus = Step::running(&site, "has_cpus", &format!("--gres=none -c{}", cpus.len()));
    let waiter = Step::waiting(&site, "waiter", "--gres=gpu:1 -c1");
    let one_cpu = if cpus.len() == 1 { format!("CPU {cpus}") } else { format!("1 of CPUs {cpus}") };
    let awaited = format!("1 of GPUs 0-1 (held by step 0) and {one_cpu} (held by step 1)");
    assert_eq!(waiter.errors(), format!("steprun: step 2 is waiting for {awaited}\n"));
    let table = site.stepctl("steps").run().stdout;
    assert!(
        table.contains(&format!("waits for 1 of GPUs 0-1, {one_cpu} (held by steps 0, 1)")),
        "{table}"
    );
    finish_all([has_gpus, has_cpus]);
    waiter.started().finish();
}

#[test]
fn stepctl_shows_who_holds_and_who_waits() {
    let site = Site::new().with_gpus(2);
    assert!(listed(&site).is_empty());
    assert!(!site.path("state").exists());
    let holder = Step::running(&site, "train", "--gres=gpu:1");
    let sharer = Step::running(&site, "watch", "--gres=none");
    let waiter = Step::waiting(&site, "next", "--gres=gpu:2");

    let steps = listed(&site);
    assert_eq!(steps[0]["holds"], json!({"cpus": "", "gpus": [0], "memory_bytes": 0}));
    assert_eq!(steps[0]["pid"], holder.pid().as_raw());
    assert_eq!(steps[1]["uses"]["cpus"], all_cpus().to_string());
    assert_eq!((&steps[2]["id"], &steps[2]["waits_for"]["gpus"]), (&json!("2"), &json!([0, 1])));

    let table = site.stepctl("steps").run().succeeds().stdout;
    let rows = [
        ["STEP", "STATE", "RESOURCES"],
        ["0     train", "running", "holds GPU 0"],
        ["1     watch", "running", "shares CPU"],
        ["2     next", "waiting", "waits for GPUs 0-1"],
    ];
    assert_eq!(table.lines().count(), rows.len(), "{table}");
    for (line, words) in table.lines().zip(rows) {
        assert!(words.iter().all(|word| line.contains(word)), "{table}");
    }
    finish_all([holder, sharer]);
    waiter.started().finish();
}

#[test]
fn a_steps_name_cannot_drive_the_terminal() {
    let site = Site::new();
    let name = "a\nb\x1b[2J";
    let table = site.steprun("--report -J").args([name, "stepctl", "steps"]).run().succeeds();
    let sums = site.stepctl("usage").run().succeeds();
    for text in [table.stdout, table.stderr, sums.stdout] {
        assert!(text.contains(r"a\nb\u{1b}[2J"), "{text}");
    }
}
