//! Tests that a GPU is not given to a step while a process that belongs to no running step is using
//! that GPU.

use std::process::Command;

use serde_json::Value;
use support::{Run, Site, eventually, is_root, skip};

use super::{gpu_at, not_installed, site};
use crate::cards::{CARDS, Card};
use crate::occupant::Occupant;

const IN_USE: &str = "outside steprun";

fn card() -> &'static Card {
    &CARDS[0]
}

/// Returns the flags of a step that asks for the first GPU, and is refused if that GPU is not free
/// at once.
fn take_card(site: &Site) -> String {
    let node = site.stepctl("node --json").run().json();
    let gpus = node["gpus"].as_array().unwrap();
    let index = gpus.iter().position(|gpu| Some(gpu) == gpu_at(&node, &card().pci)).unwrap();
    format!("-I --gpu-list={index}")
}

/// Returns the first card's entry in `stepctl gpus --json`.
fn shown(site: &Site) -> Value {
    let all = site.stepctl("gpus --json").run().json();
    all["gpus"].as_array().unwrap().iter().find(|gpu| gpu["uuid"] == *card().uuid).unwrap().clone()
}

#[track_caller]
fn assert_is_in_use(site: &Site) {
    site.steprun(&format!("{} probe", take_card(site))).run().is_refused(&[IN_USE]);
    assert_ne!(shown(site)["state"], "free");
}

/// Waits until the first card is free, and runs a step on it. The driver frees a process's memory
/// only some time after the process has ended.
#[track_caller]
fn assert_becomes_free(site: &Site) {
    eventually("the card is free", || shown(site)["state"] == "free");
    site.steprun(&format!("{} probe", take_card(site))).run().prints(&[&card().uuid]);
}

fn unshared(site: &Site, script: &str) -> Command {
    let mut unshare = site.command("unshare");
    if !is_root() {
        unshare.arg("--map-current-user");
    }
    unshare.args(["--pid", "--fork", "--mount-proc", "sh", "-c", script]);
    unshare
}

/// Returns a command that runs `script` in a new PID namespace, as in a container. If the machine
/// does not allow that, reports a skip and returns `None`.
fn in_pid_namespace(site: &Site, script: &str) -> Option<Command> {
    let trial = unshared(site, "true").run();
    if trial.status != Some(0) {
        skip(&format!("a PID namespace: {}", trial.stderr.trim()));
        return None;
    }
    Some(unshared(site, script))
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_step_that_asked_for_no_gpu_and_uses_one_keeps_others_off_it() {
    let site = site("none");
    let mut bare_step = site.steprun("probe hold");
    let user = Occupant::start(bare_step.env("CUDA_VISIBLE_DEVICES", &card().uuid));
    assert_is_in_use(&site);
    drop(user);
    assert_becomes_free(&site);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_step_of_another_ledger_keeps_others_off_its_card() {
    let ours = site("none");
    let theirs = site("none");
    let user = Occupant::start(&mut theirs.steprun(&format!("{} probe hold", take_card(&theirs))));
    assert_is_in_use(&ours);
    drop(user);
    assert_becomes_free(&ours);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_notebook_does_not_get_the_card_that_it_uses_for_a_step_that_it_starts() {
    let site = site("none");
    let step = format!("env -u CUDA_VISIBLE_DEVICES steprun {} probe", take_card(&site));
    let mut notebook = site.command("probe");
    notebook.args(["run", &step]).env("CUDA_VISIBLE_DEVICES", &card().uuid);
    notebook.run().is_refused(&[IN_USE]);
}

/// Runs `steprun --per-rank` on the first card, as the only rank of Open MPI.
fn run_as_rank(site: &Site) -> support::Outcome {
    let mut rank = site.steprun(&format!("--per-rank {} probe", take_card(site)));
    for (name, value) in [("RANK", "0"), ("SIZE", "1"), ("LOCAL_RANK", "0"), ("LOCAL_SIZE", "1")] {
        rank.env(format!("OMPI_COMM_WORLD_{name}"), value);
    }
    rank.run()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_rank_does_not_get_a_card_that_an_outsider_uses() {
    let site = site("none");
    run_as_rank(&site).prints(&[&card().uuid]);
    let _outsider = Occupant::computing(&site, card());
    run_as_rank(&site).is_refused(&[IN_USE]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn in_a_container_a_card_is_in_use_though_its_user_cannot_be_seen() {
    let site = site("none");
    let step = format!("steprun {} probe", take_card(&site));
    let Some(mut container) = in_pid_namespace(&site, &step) else { return };
    container.run().prints(&[&card().uuid]);
    let _outsider = Occupant::computing(&site, card());
    container.run().is_refused(&[IN_USE]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn in_a_container_the_report_does_not_call_a_busy_card_unused() {
    let site = site("none");
    let step = format!("steprun --report {} probe 5 >&2 && stepctl usage --json", take_card(&site));
    let Some(mut container) = in_pid_namespace(&site, &step) else { return };
    let outcome = container.run();
    assert!(!outcome.stderr.contains("--gres=gpu:0"), "{outcome:#?}");
    let usage = outcome.json();
    let peak = usage["steps"][0]["gpus"][0]["peak_memory_bytes"].as_u64();
    assert!(peak.is_some_and(|bytes| bytes >= 1 << 30), "{usage}");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_large_graphics_program_keeps_steps_off_a_card_and_a_small_one_does_not() {
    let site = site("none");
    let desktop = match Occupant::drawing(&site, card(), 32) {
        Ok(desktop) => desktop,
        Err(why) => return not_installed(&format!("graphics programs: {why}")),
    };
    let listed = card().device.running_graphics_processes().unwrap();
    assert!(listed.iter().any(|process| process.pid == desktop.id()), "{listed:?}");
    assert_becomes_free(&site);
    let renderer = Occupant::drawing(&site, card(), 3072).unwrap();
    assert_is_in_use(&site);
    drop(renderer);
    assert_becomes_free(&site);
}
