//! Tests on real GPUs that `steprun-helper` confines an ordinary user's steps.

use std::os::unix::process::CommandExt;
use std::path::Path;

use serde_json::json;
use support::{NOBODY, Outcome, Run, Site, is_root, skip};

use super::{has_filter, site};
use crate::cards::{CARDS, uuids};

/// Runs a step as the user nobody. Its task unsets `CUDA_VISIBLE_DEVICES` and prints the GPUs that
/// it can still use.
fn probe_as_nobody(site: &Site, programs: &Path, flag: &str) -> Outcome {
    let mut step = site.command(programs.join("steprun"));
    step.args(["--allocation", "job.json", flag]);
    step.args(["/usr/bin/env", "-u", "CUDA_VISIBLE_DEVICES", "bin/probe"]);
    step.uid(NOBODY).gid(NOBODY).run()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_helper_keeps_a_users_task_from_other_cards() {
    let last = CARDS.last().unwrap();
    if !is_root() {
        return skip("the helper: only root can start it");
    }
    if !has_filter() {
        return;
    }
    let site = site("step").with_helper_socket();
    let programs = site.install_programs();
    site.shell("install \"$(command -v probe)\" bin && install -d -m 1777 state").run().succeeds();
    site.write("job.json", json!({"gpus": [last.uuid]}).to_string());
    // Without `steprun-helper` there is no device filter, so the task can use every card.
    probe_as_nobody(&site, &programs, "--gres=none").prints(&[&uuids(&*CARDS)]);

    let _helper = site.start_helper();
    probe_as_nobody(&site, &programs, "--gres=none").prints(&["none"]);
    probe_as_nobody(&site, &programs, "--gres=gpu:1").prints(&[&last.uuid]);
}
