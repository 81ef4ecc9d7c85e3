//! Tests of the rules of a shared machine's queue: users take turns, short steps may overtake a
//! large step, `stepctl update --top` moves a step ahead, and the machine's config limits how long
//! steps run.

use std::fs::File;
use std::time::{Duration, SystemTime};

use support::{Run, Site, eventually, isolated};

use crate::background::{Step, finish_all, listed, states, step_files};
use crate::users::{ALICE, BOB, by, lab};

fn spawn<'a>(site: &'a Site, user: u32, name: &str, flags: &str) -> Step<'a> {
    Step::spawn(site, name, by(site, user, &format!("exec steprun {flags}")))
}

/// Ends `running`, and then each of `waiting` in turn. The test fails unless the steps start in that order.
fn run_in_order<'a>(
    site: &Site,
    mut running: Step<'a>,
    waiting: impl IntoIterator<Item = Step<'a>>,
) {
    for next in waiting {
        running.finish();
        running = next.started();
    }
    running.finish();
    assert_eq!(step_files(site), [""; 0]);
}

#[test]
#[ignore = "needs root"]
fn the_user_who_holds_the_fewest_gpus_goes_first() {
    let site = lab(3);
    let [a1, a2, a3] = ["a1", "a2", "a3"].map(|name| spawn(&site, ALICE, name, "-G1").started());
    let [a4, a5] = ["a4", "a5"].map(|name| spawn(&site, ALICE, name, "-G1").queued());
    let [b1, b2, b3] = ["b1", "b2", "b3"].map(|name| spawn(&site, BOB, name, "-G1").queued());
    assert!(!b1.errors().contains("ahead"), "{}", b1.errors());
    a1.finish();
    let b1 = b1.started();
    // When Alice's step `a2` ends, she and Bob hold one GPU each. Bob's waiting step wins the tie,
    // because the step that has just ended was Alice's.
    a2.finish();
    let b2 = b2.started();
    a3.finish();
    let a4 = a4.started();
    b1.finish();
    let a5 = a5.started();
    assert!(!b3.has_started());
    a4.finish();
    finish_all([b3.started(), b2, a5]);
}

#[test]
#[ignore = "needs root"]
fn users_of_one_gpu_alternate_and_each_users_steps_keep_their_order() {
    let site = lab(1);
    let a1 = spawn(&site, ALICE, "a1", "-G1").started();
    let [a2, a3, a4] = ["a2", "a3", "a4"].map(|name| spawn(&site, ALICE, name, "-G1").queued());
    let [b1, b2] = ["b1", "b2"].map(|name| spawn(&site, BOB, name, "-G1").queued());
    run_in_order(&site, a1, [b1, a2, b2, a3, a4]);
}

#[test]
#[ignore = "needs root"]
fn a_step_passes_a_large_step_if_it_ends_before_the_large_step_could_start() {
    let site = lab(2);
    let holder = spawn(&site, BOB, "holder", "-G1 --time=3h").started();
    let large = spawn(&site, ALICE, "large", "-G2").queued();
    for flags in ["", "--time=4h"] {
        let refused = by(&site, BOB, &format!("steprun -I -G1 {flags} true")).run();
        refused.is_refused(&["1 step waiting ahead", "a step with --time=17"]);
    }
    let long = spawn(&site, BOB, "long", "-G1 --time=4h").queued();
    by(&site, BOB, "steprun --dry-run -G1 --time=2h").run().succeeds();
    spawn(&site, BOB, "short", "-G1 --time=2h").started().finish();
    run_in_order(&site, holder, [large, long]);
}

#[test]
#[ignore = "needs root"]
fn behind_a_step_with_no_time_limit_only_steps_of_half_an_hour_pass() {
    let site = lab(2);
    let holder = spawn(&site, BOB, "holder", "-G1").started();
    let large = spawn(&site, ALICE, "large", "-G2").queued();
    let long = spawn(&site, BOB, "long", "-G1 --time=31").queued();
    assert!(long.errors().contains("--time=30 (minutes)"), "{}", long.errors());
    let short = spawn(&site, BOB, "short", "-G1 --time=30").started();
    let second = spawn(&site, BOB, "second", "-G1 --time=30").queued();
    short.finish();
    let second = second.started();
    // Once `holder` has ended, the waiting step `large` can start when the step `second` ends. So a
    // step that would end later than `second` may not overtake `large` in the queue.
    holder.finish();
    by(&site, BOB, "steprun -I -G1 --time=30 true").run().is_refused(&["waiting ahead"]);
    by(&site, BOB, "steprun -I -G1 --time=5 true").run().succeeds();
    run_in_order(&site, second, [large, long]);
}

#[test]
#[ignore = "needs root"]
fn a_users_long_running_step_does_not_starve_the_users_large_step() {
    let site = lab(3);
    let notebook = spawn(&site, ALICE, "notebook", "-G1").started();
    let bobs = spawn(&site, BOB, "bobs", "-G1").started();
    let large = spawn(&site, ALICE, "large", "-G2").queued();
    let next = spawn(&site, BOB, "next", "-G1").queued();
    // The modification times of the records of Alice's steps in the state directory are set back,
    // as if she had waited for two hours.
    for name in step_files(&site) {
        if (name.starts_with("node,0,") || name.starts_with("node,2,")) && !name.ends_with(".bell")
        {
            let record = File::open(site.path("state").join(name)).unwrap();
            record.set_modified(SystemTime::now() - Duration::from_secs(2 * 3600)).unwrap();
        }
    }
    bobs.finish();
    let large = large.started();
    assert!(!next.has_started());
    large.finish();
    next.started().finish();
    notebook.finish();
}

#[test]
#[ignore = "needs root"]
fn top_moves_a_step_ahead_of_its_users_others_and_for_root_ahead_of_all() {
    let site = lab(1);
    let holder = spawn(&site, ALICE, "holder", "-G1").started();
    let [b1, b2] = ["b1", "b2"].map(|name| spawn(&site, BOB, name, "-G1").queued());
    let [a1, a2, a3] = ["a1", "a2", "a3"].map(|name| spawn(&site, ALICE, name, "-G1").queued());
    by(&site, BOB, "stepctl update 5 --top").run().is_refused(&["step 5 is", "only they or root"]);
    by(&site, ALICE, "stepctl update holder --top").run().is_refused(&["step 0 is not waiting"]);
    by(&site, ALICE, "stepctl update a3 --top").run().succeeds().says(&["step 5 is number"]);
    assert_eq!(site.stepctl("update 4 --top --json").run().json()["position"], 1);
    run_in_order(&site, holder, [a2, b1, a3, b2, a1]);
}

#[test]
fn top_starts_a_step_at_once_if_only_its_users_other_steps_held_it_back() {
    let site = Site::new().with_gpus(2);
    let holder = Step::running(&site, "holder", "-G1");
    let large = Step::waiting(&site, "large", "-G2");
    let small = Step::waiting(&site, "small", "-G1");
    site.stepctl("update small --top").run().succeeds();
    small.started().finish();
    run_in_order(&site, holder, [large]);
}

#[test]
fn top_refuses_a_stopped_step_and_an_unknown_step() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let holder = Step::running(&site, "holder", "-G1");
        let waiter = Step::waiting(&site, "waiter", "-G1");
        waiter.signal(nix::sys::signal::SIGSTOP);
        eventually("it stops", || states(&site).contains("waiter:stopped"));
        site.stepctl("update waiter --top").run().is_refused(&["step 1 is stopped", "CONT"]);
        site.stepctl("update nobody --top").run().is_refused(&["no step \"nobody\""]);
        waiter.signal(nix::sys::signal::SIGCONT);
        run_in_order(&site, holder, [waiter]);
    });
}

#[test]
fn a_waiting_step_names_the_exported_variable_that_keeps_it_from_a_free_gpu() {
    let site = Site::new().with_gpus(2);
    let holder = Step::running(&site, "holder", "-G1");
    let mut steprun = site.steprun("-G1");
    steprun.env("CUDA_VISIBLE_DEVICES", "0");
    let waiter = Step::spawn(&site, "waiter", steprun).queued();
    eventually("it names the variable", || {
        waiter.errors().contains("the exported CUDA_VISIBLE_DEVICES limits this step to GPU 0")
    });
    run_in_order(&site, holder, [waiter]);
}

#[test]
fn the_sites_time_limits_bind_only_steps_that_hold_a_gpu_outside_a_job() {
    let site = Site::new().with_gpus(4).set("time.default", "'2h'").set("time.max", "'1d'");
    let default = Step::running(&site, "default", "-G1");
    assert!(default.errors().contains("ends after 2h (time.default"), "{}", default.errors());
    let asked = Step::running(&site, "asked", "-G1 --time=20h");
    let no_gpu = Step::running(&site, "no_gpu", "-c1 --gres=none");
    let hours_left: Vec<Option<u64>> = listed(&site)
        .iter()
        .map(|step| step["seconds_left"].as_u64().map(|seconds| seconds.div_ceil(3600)))
        .collect();
    assert_eq!(hours_left, [Some(2), Some(20), None]);

    for flags in ["--time=25h", "--time=unlimited", "--time=25h --dry-run"] {
        site.steprun(&format!("-G1 {flags} true")).run().is_refused(&["at most 1day", "time.max"]);
    }
    site.steprun("--gres=none --time=25h true").run().succeeds();
    site.write("job.json", r#"{"job": "7"}"#);
    site.steprun("--allocation job.json -G1 --time=25h true").run().succeeds();
    finish_all([default, asked, no_gpu]);
    site.set("time.max", "'soon'").steprun("true").run().is_refused(&["time.max", "such as 30m"]);
}

#[test]
fn the_sites_time_limit_ends_a_step_a_sweeps_item_and_a_rank() {
    isolated(|| {
        let site = Site::new().with_gpus(1).set("time.max", "'1s'");
        site.steprun("-G1 sleep 600").run().exits(124).says(&["time.max", "out of time"]);
        site.steprun("-G1 --array=1 sleep 600").run().says(&["out of time"]);
        let rank = crate::per_rank::rank(&site, "app", 0, "-G1");
        assert_eq!(Step::spawn(&site, "rank", rank).status(), None);
        eventually("the hold ends", || step_files(&site).is_empty());
    });
}

#[test]
fn top_moves_the_waiting_item_of_a_sweep() {
    let site = Site::new().with_gpus(1);
    let holder = Step::running(&site, "holder", "-G1");
    let waiter = Step::waiting(&site, "waiter", "-G1");
    let mut sweep = site.steprun("-Q -J grid -G1 --array=1-2 touch item{}").spawn().unwrap();
    eventually("an item waits", || site.stepctl("update grid --top").run().status == Some(0));
    holder.finish();
    let waiter = waiter.started();
    assert!(site.path("item1").exists() && !site.path("item2").exists());
    waiter.finish();
    assert!(sweep.wait().unwrap().success());
}
