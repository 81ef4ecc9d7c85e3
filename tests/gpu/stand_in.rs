//! Tests the GPU tests: they must pass on a sound stand-in for NVIDIA's driver, and fail on a
//! stand-in with a fault.

use support::{Outcome, Run, Site, StandInDriver, isolated, project};

/// Lays the programs out as `tests/gpu/build` does, runs the shell commands `setup`, and then runs
/// the GPU tests that match `filter`.
fn run_tests(driver: &StandInDriver<'_>, setup: &str, filter: &str) -> Outcome {
    let site = Site::new();
    site.install_programs();
    let pack =
        "for name in probe graphics; do cc -Wall -Werror -o bin/$name \"$0/$name.c\" -ldl; done
        cp \"$0/run\" \"$(command -v steprun-helper)\" bin; ln -s \"$1\" bin/tests";
    let paths = [project("tests/gpu"), std::env::current_exe().unwrap()];
    site.shell(pack).args(paths).run().succeeds();
    let as_user = if driver.real_devices { "" } else { "unshare --map-user=1000 --map-group=1000" };
    // The tests that make a PID namespace are left out, since their new /proc would lack the files
    // of the stand-in GPU driver.
    let run = format!("{as_user} bin/run . --skip=in_a_container {filter}");
    let outcome = driver.shell(&site, &format!("{setup}\n{run}")).run();
    assert!(site.path("capture.tar.gz").exists(), "{outcome:#?}");
    outcome
}

fn stand_in(gpus: usize, fault: &str) -> StandInDriver<'_> {
    StandInDriver { gpus, fault, real_devices: false }
}

/// Asserts that the GPU tests ran and exited with `status`, and that their last line starts with
/// `verdict`.
#[track_caller]
fn assert_ends(outcome: &Outcome, status: i32, verdict: &str) {
    let said = &outcome.stdout;
    let has_run = said.contains("gpu::discovery_agrees_with_nvml ... ok");
    let has_verdict = said.lines().last().unwrap().starts_with(verdict);
    assert!(outcome.status == Some(status) && has_run && has_verdict, "{said}{}", outcome.stderr);
}

/// Asserts that, for each prefix in `names`, a GPU test whose name has that prefix fails on this
/// stand-in driver.
#[track_caller]
fn assert_caught(driver: &StandInDriver<'_>, setup: &str, names: &[&str]) {
    let outcome = run_tests(driver, setup, &names.join(" ")).exits(1);
    for name in names {
        let start = format!("test gpu::{name}");
        let has_failed =
            outcome.stdout.lines().any(|line| line.starts_with(&start) && line.ends_with("FAILED"));
        assert!(has_failed, "{name}:\n{}", outcome.stdout);
    }
}

/// Returns shell commands that replace steprun by a wrapper that adds `flags` to every step.
fn launcher_that_adds(flags: &str) -> String {
    format!(
        "mv bin/steprun bin/real; printf '#!/bin/sh\\nexec real {flags} \"$@\"' >bin/steprun; chmod +x bin/steprun"
    )
}

#[test]
fn they_pass_with_one_gpu_and_with_several_and_say_what_they_skip() {
    isolated(|| {
        for gpus in [1, 3] {
            let outcome = run_tests(&stand_in(gpus, ""), "", "");
            assert_ends(&outcome, 3, "INCOMPLETE");
            let said = outcome.stdout;
            assert!(
                said.contains("skipped the device filter") && !said.contains("PASSED"),
                "{said}"
            );
            assert!(said.contains("that_drops_its_variable ... INCOMPLETE"), "{said}");
        }
    });
}

#[test]
fn all_fail_without_a_gpu_or_a_working_runtime() {
    isolated(|| {
        for (driver, setup, cause) in [
            (stand_in(0, ""), "", "NVML shows none"),
            (stand_in(1, ""), ": >libcuda.so.1", "libcuda.so.1"),
            (stand_in(1, ""), ": >libnvidia-ml.so.1", "need NVIDIA's driver"),
            (stand_in(1, "no-start"), "", "cuInit: error 999"),
            (stand_in(1, "bad-memory"), "", "does not hold what was written"),
        ] {
            let said = run_tests(&driver, setup, "").exits(1).stdout;
            assert!(said.contains(cause) && !said.contains("... ok"), "{said}");
        }
    });
}

#[test]
fn each_fails_on_the_fault_that_it_looks_for() {
    isolated(|| {
        let on_wrong_card = ["each_task", "a_task_sees", "a_nested", "the_live_check"];
        assert_caught(&stand_in(2, "backwards"), "", &on_wrong_card);
        assert_caught(&stand_in(1, "ignores-list"), "", &["a_step_with_no_gpu"]);
        assert_caught(&stand_in(2, "ignores-list"), "", &["uuids", "an_inherited", "a_held"]);
        assert_caught(&stand_in(1, "wrong-minor"), "", &["discovery"]);
        let unseen = ["the_report", "busy::a_notebook", "busy::a_rank", "busy::a_step_of_another"];
        assert_caught(&stand_in(1, "idle"), "", &unseen);
        assert_caught(&stand_in(1, ""), &launcher_that_adds("--overlap"), &["a_held"]);
    });
}

#[test]
#[ignore = "needs root and a C compiler"]
fn they_pass_under_the_device_filter_and_fail_if_it_stops_nothing() {
    isolated(|| {
        // The test of `stepctl check --live` is skipped, because it opens the GPUs' device files,
        // which have no real driver behind them here.
        let others = "gpu:: --skip=the_live_check";
        let outcome = run_tests(
            &StandInDriver { gpus: 3, fault: "", real_devices: true },
            "export STEPRUN_TEST_NO_SKIP=1",
            others,
        );
        assert_ends(&outcome, 0, "PASSED IN PART");
        assert_caught(
            &StandInDriver { gpus: 1, fault: "opens-all", real_devices: true },
            "",
            &["the_filter", "helper"],
        );
    });
}
