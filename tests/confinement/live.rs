//! Tests of `stepctl check --live`, which launches real steps and has their tasks try to break out.

use std::fs;

use support::cgroups::{Job, confined_site};
use support::{Outcome, Run, Site, StandInDriver, isolated};

#[track_caller]
fn assert_shows(outcome: &Outcome, lines: &[&str]) {
    for line in lines {
        assert!(
            outcome.stdout.contains(line),
            "no {line:?} in\n{}{}",
            outcome.stdout,
            outcome.stderr
        );
    }
}

fn uuid(gpu: usize) -> String {
    StandInDriver::uuid(gpu)
}

fn check_with_stand_in_driver(fault: &str) -> Outcome {
    let site = Site::new().discovering_gpus();
    StandInDriver { gpus: 3, fault, real_devices: false }.shell(&site, "stepctl check --live").run()
}

/// Returns the line in which `stepctl check --live` says that CUDA sees the given GPU.
fn cuda_sees(gpu: usize) -> String {
    format!("CUDA sees {} at 0000:0{}:00.0\n", uuid(gpu), gpu + 1)
}

#[test]
fn cuda_is_asked_which_gpu_each_task_sees() {
    isolated(|| {
        let outcome = check_with_stand_in_driver("").succeeds();
        let mapped = [
            format!("ok         task 0: {}", cuda_sees(2)),
            format!("ok         task 2: {}", cuda_sees(0)),
        ];
        assert_shows(
            &outcome,
            &["ok         CUDA sees no GPU", &cuda_sees(1), &mapped[0], &mapped[1]],
        );
        assert_shows(&outcome, &["advisory   can open GPUs 0,2 too"]);
    });
}

/// Whether `stepctl check --live` tries a step whose tasks get the GPUs in reverse order.
fn maps_backwards(site: &Site) -> bool {
    site.stepctl("check --live").run().succeeds().stdout.contains("backwards")
}

#[test]
fn intel_gpus_are_mapped_backwards_only_where_the_runtime_can_show_that() {
    let site = Site::new()
        .with_gpu("file = '/dev/zero'\nvendor = 'intel'")
        .with_gpu("file = '/dev/full'\nvendor = 'intel'");
    assert!(maps_backwards(&site));
    assert!(!maps_backwards(&site.set("gres.visible", "'step'")));
}

#[test]
fn an_allocation_without_live_is_not_ignored_in_silence() {
    Site::new().stepctl("check --allocation job.json").run().says(&["read only with --live"]);
}

#[test]
fn a_task_on_the_wrong_gpu_fails_the_check() {
    isolated(|| {
        let wrong =
            format!("CUDA sees {} at 0000:03:00.0, and should see GPU-{}", uuid(2), uuid(0));
        assert_shows(&check_with_stand_in_driver("backwards").exits(1), &[&wrong]);
        let broken = check_with_stand_in_driver("no-start").exits(1);
        assert_shows(&broken, &["FAILED     CUDA: cuInit returns 999"]);
    });
}

#[test]
fn what_could_not_be_asked_is_not_called_ok() {
    let found = Site::new().with_gpus(1).stepctl("check --live --json").run().json();
    let last = found["live"][1]["findings"].as_array().unwrap().last().unwrap();
    assert_eq!(found["live"][1]["step"], "a step on GPU 0");
    assert_eq!(last["verdict"], "unchecked");
}

#[test]
fn a_step_that_does_not_run_fails_the_check_with_its_message() {
    let site = Site::new().set("confine.cgroup_parent", "'/missing'");
    assert_shows(
        &site.stepctl("check --live").run().exits(1),
        &["it did not run", "steprun: error"],
    );
}

#[test]
#[ignore = "needs root"]
fn each_gpus_confinement_is_proved() {
    let job = Job::new();
    let site = confined_site(3).set("confine.devices", "'task'");
    let outcome = job.batch(&site, "stepctl check --live").run().succeeds();
    let mapped = ["task 0: opens GPU 2", "task 0: is denied GPUs 0-1"];
    assert_shows(&outcome, &["cannot leave CPU", "is denied GPUs 0-2", "is denied GPUs 0,2"]);
    assert_shows(&outcome, &mapped);
    job.assert_as_found();
}

#[test]
#[ignore = "needs root"]
fn a_launcher_that_does_not_confine_is_caught() {
    let job = Job::new();
    let site = confined_site(2);
    let programs = site.install_programs();
    fs::rename(programs.join("steprun"), programs.join("real")).unwrap();
    site.write("wrapper", "#!/bin/sh\nexec bin/real --confine-devices=none \"$@\"\n");
    let script = "install wrapper bin/steprun && bin/stepctl check --live";
    assert_shows(&job.batch(&site, script).run().exits(1), &["FAILED     can open GPU 1 too"]);
}
