//! Tests that the ranks which a launcher such as `mpirun` starts with `steprun --per-rank` reserve
//! resources and wait for them as one step.

use std::process::Command;

use support::{Run, Site, eventually, isolated};

use crate::background::{Step, finish_all, listed, states, step_files};

/// Returns a `steprun --per-rank` command with the variables that Open MPI's `mpirun` gives to rank `rank` of
/// two ranks. `launch` is the launch's PMIx namespace.
pub fn rank(site: &Site, launch: &str, rank: usize, flags: &str) -> Command {
    // `shift` drops the -n1 that `Step::spawn` adds, because --per-rank does not take that flag.
    let mut steprun = site.shell(&format!("shift; exec steprun --per-rank -O {flags} \"$@\""));
    steprun.arg("sh").env("PMIX_NAMESPACE", launch);
    for (name, value) in [("RANK", rank), ("SIZE", 2), ("LOCAL_RANK", rank), ("LOCAL_SIZE", 2)] {
        steprun.env(format!("OMPI_COMM_WORLD_{name}"), value.to_string());
    }
    steprun
}

fn ranks<'a>(site: &'a Site, launch: &str) -> [Step<'a>; 2] {
    [0, 1].map(|number| {
        Step::spawn(
            site,
            &format!("{launch}{number}"),
            rank(site, launch, number, "--gpus-per-task=1"),
        )
    })
}

#[test]
fn ranks_take_free_gpus_and_hold_them_until_the_last_has_ended() {
    let site = Site::new().with_gpus(3);
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    let [first, second] = ranks(&site, "app").map(Step::started);
    assert_eq!([first.gpus(), second.gpus()], ["1", "2"]);
    assert_eq!(listed(&site).len(), 2);
    first.finish();
    let waiter = Step::waiting(&site, "waiter", "--gres=gpu:1");
    second.finish();
    waiter.started().finish();
    holder.finish();
    eventually("nothing is left", || step_files(&site).is_empty());
}

#[test]
fn a_late_rank_has_the_place_and_the_plan_of_the_first() {
    let site = Site::new().with_gpus(3);
    let holders = ["a", "b", "c"].map(|name| Step::running(&site, name, "--gres=gpu:1"));
    let first = Step::spawn(&site, "first", rank(&site, "app", 0, "--gpus-per-task=1")).queued();
    let between = Step::waiting(&site, "between", "--gres=gpu:3");
    let [a, b, c] = holders;
    finish_all([b, c]);
    let first = first.started();
    a.finish();
    let second = Step::spawn(&site, "second", rank(&site, "app", 1, "--gpus-per-task=1")).started();
    assert_eq!([first.gpus(), second.gpus()], ["1", "2"]);
    finish_all([first, second]);
    between.started().finish();
}

fn has_begun(ranks: &[Step; 2]) -> bool {
    ranks.iter().any(Step::has_started)
}

#[test]
fn launches_that_start_together_take_turns_whole() {
    let site = Site::new().with_gpus(3);
    let mut launches = Vec::from(["a", "b", "c", "d"].map(|launch| ranks(&site, launch)));
    while !launches.is_empty() {
        eventually("a launch begins", || launches.iter().any(has_begun));
        let ranks =
            launches.remove(launches.iter().position(has_begun).unwrap()).map(Step::started);
        assert!(ranks[0].gpus() != ranks[1].gpus() && !launches.iter().any(has_begun));
        finish_all(ranks);
    }
}

#[test]
fn a_rank_can_refuse_to_wait_and_all_can_be_signalled() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        let running = ranks(&site, "app").map(Step::started);
        let mut impatient = rank(&site, "other", 0, "-I --gpus-per-task=1");
        impatient.args(["-n1", "true"]).run().is_refused(&["GPUs 0-1 (held by step "]);
        site.stepctl("signal").arg(listed(&site)[0]["id"].as_str().unwrap()).run().succeeds();
        assert_eq!(running.map(Step::status), [None; 2]);
        eventually("the hold ends", || states(&site).is_empty());
    });
}

#[test]
fn a_step_inside_a_rank_does_not_wait_for_the_other_ranks() {
    let site = Site::new().with_gpus(2);
    let first = Step::spawn(&site, "first", rank(&site, "app", 0, "--gpus-per-task=1")).started();
    let mut second = rank(&site, "app", 1, "--gpus-per-task=1");
    second
        .args("-n1 steprun -I --gres=gpu:1 printenv STEPRUN_GPUS".split(' '))
        .run()
        .prints(&["1"]);
    first.finish();
}
