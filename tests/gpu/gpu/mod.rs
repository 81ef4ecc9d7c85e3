//! The tests that need a real GPU. Most tasks run `probe`, which prints the UUIDs of the cards that
//! it could use.

mod busy;
mod helper;
mod torch;

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use support::{NOBODY, Outcome, Run, Site, eventually, skip};

use crate::capture;
use crate::cards::{CARDS, Card, uuids};

/// Returns a test fixture in which steprun discovers the machine's GPUs, with `confine.devices` set
/// to `scope`.
fn site(scope: &str) -> Site {
    Site::new().discovering_gpus().set("confine.devices", &format!("'{scope}'"))
}

/// Whether steprun can make a cgroup device filter on this machine. If not, the calling test is
/// reported as incomplete.
fn has_filter() -> bool {
    let found = site("step").stepctl("check --json").run().stdout;
    let devices = &serde_json::from_str::<Value>(&found).unwrap()["confinement"]["devices"];
    if devices["state"] != "enforced" {
        skip(&format!("the device filter: {}", devices["reason"].as_str().unwrap()));
    }
    devices["state"] == "enforced"
}

/// Reports a test as incomplete because optional software, such as PyTorch, is not installed.
/// Unlike `skip`, this never fails the test.
fn not_installed(what: &str) {
    // Rust's test harness hides `eprintln!` in a passing test, but not a direct write to stderr.
    std::io::stderr().write_all(format!("skipped {what}\n").as_bytes()).unwrap();
}

/// Runs `test` without a device filter and, if this machine allows one, also with a filter around
/// the step and with a filter around each task.
fn each_site(test: impl Fn(&Site)) {
    let scopes = if has_filter() { &["none", "step", "task"][..] } else { &["none"] };
    for scope in scopes {
        println!("with confine.devices = {scope}");
        test(&site(scope));
    }
}

fn in_job_of(site: &Site, card: &Card, words: &str) -> Outcome {
    site.write("job.json", json!({"gpus": [card.uuid]}).to_string());
    site.steprun(&format!("--allocation job.json {words}")).run()
}

/// Runs a step with one task for each card, bound in reverse order. A task that merely took the
/// first GPU, or the GPU of its rank, would then be caught.
fn mapped_backwards(site: &Site, words: &str) -> Outcome {
    let count = CARDS.len();
    let map: Vec<String> = (0..count).rev().map(|gpu| gpu.to_string()).collect();
    let flags = format!("-l -O -n{count} --gres=gpu:{count} --gpu-bind=map_gpu:{}", map.join(","));
    site.steprun(&format!("{flags} {words}")).run()
}

#[track_caller]
fn assert_ranks_see(outcome: Outcome, each: impl Iterator<Item = String>) {
    let outcome = outcome.succeeds();
    let mut seen: Vec<&str> = outcome.stdout.lines().map(str::trim_start).collect();
    seen.sort_by_key(|line| line.split(':').next().unwrap().parse::<usize>().ok());
    let expected: Vec<_> = each.enumerate().map(|(rank, line)| format!("{rank}: {line}")).collect();
    assert_eq!(seen, expected, "{outcome:#?}");
}

fn backwards() -> impl Iterator<Item = String> {
    CARDS.iter().rev().map(|card| card.uuid.clone())
}

#[track_caller]
fn save_capture(site: &Site, archive: &Path) {
    site.command("tar").arg("-czf").arg(archive).arg("capture").run().succeeds();
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_saved_capture_describes_this_machine() {
    let site = site("none");
    let archive = std::env::var_os("STEPRUN_TEST_CAPTURE");
    // The copy of this machine's /sys and /proc files is archived more than once. The first archive
    // has procfs as it is before NVML wakes the GPUs, and remains if NVML then fails.
    let archive = archive.map_or(site.path("capture.tar.gz"), Into::into);
    capture::copy_kernel_files(&site, &site.path("capture"));
    save_capture(&site, &archive);
    site.write("capture/nvml.txt", capture::nvml_answers());
    save_capture(&site, &archive);
    site.write("capture/driver.json", format!("{:#}\n", capture::driver_figures(&site)));
    site.shell("{ stepctl node --json; stepctl check; } >capture/stepctl.txt 2>&1").run();
    save_capture(&site, &archive);

    site.shell("rm -r capture && tar -xzf \"$0\"").arg(&archive).run().succeeds();
    let live = site.stepctl("node --json").run().json();
    let recorded = site.stepctl("node --json --topology capture").run().json();
    for key in ["name", "cores", "sockets", "l3", "numa"] {
        assert_eq!(recorded[key], live[key], "{key}");
    }
    // A recording of the kernel's files has only the GPUs that procfs lists. Under gVisor and WSL2
    // there are GPUs that only NVML lists.
    for Card { uuid, pci, .. } in &*CARDS {
        let is_in_procfs = std::fs::exists(format!("/proc/driver/nvidia/gpus/{pci}")).unwrap();
        assert_eq!(gpu_at(&recorded, pci).is_some(), is_in_procfs, "{pci} in {recorded}");
        assert!(site.read("capture/nvml.txt").contains(uuid));
    }
    let figures: Value = serde_json::from_str(&site.read("capture/driver.json")).unwrap();
    assert!(figures["seconds_to_start_nvml"].as_f64().unwrap() > 0.0);
    let cuda = &figures["first_card"]["with_a_cuda_program"];
    assert!(cuda["used_bytes"].as_u64().unwrap() >= 2 << 30, "{figures:#}");
}

/// Returns the first card's index, if `stepctl gpus` shows a process outside steprun on that card.
fn index_if_outsider_is_seen(site: &Site) -> Option<String> {
    let shown = site.stepctl("gpus --json").run().json();
    let mut gpus = shown["gpus"].as_array().unwrap().iter();
    let gpu = gpus.find(|gpu| gpu["uuid"] == *CARDS[0].uuid && gpu["state"] == "outsider")?;
    Some(gpu["index"].to_string())
}

fn gpu_at<'a>(node: &'a Value, pci: &str) -> Option<&'a Value> {
    node["gpus"].as_array().unwrap().iter().find(|gpu| gpu["pci"] == pci)
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn discovery_agrees_with_nvml() {
    let node = site("none").stepctl("node --json").run().json();
    for Card { uuid, pci, device } in &*CARDS {
        let gpu = gpu_at(&node, pci).unwrap_or_else(|| panic!("no {pci} in {node}"));
        assert_eq!(gpu["uuid"], *uuid);
        assert_eq!(gpu["model"], device.name().unwrap());
        assert_eq!(gpu["devices"][0]["minor"], json!(device.minor_number().ok()));
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn each_task_sees_its_own_card() {
    each_site(|site| {
        site.steprun("probe").run().prints(&[&uuids(&*CARDS)]);
        for card in &*CARDS {
            in_job_of(site, card, "--gres=gpu:1 probe").prints(&[&card.uuid]);
        }
        assert_ranks_see(mapped_backwards(site, "probe"), backwards());
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_task_sees_the_steps_cards_in_the_order_of_the_ranks() {
    let all = CARDS.iter().map(|_| uuids(CARDS.iter().rev()));
    assert_ranks_see(mapped_backwards(&site("none"), "--gpu-visible=step probe"), all);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_step_with_no_gpu_sees_none() {
    each_site(|site| {
        for flags in ["--gres=none", "--gres-inherit=none", "--gres=none --gpu-ids=uuid"] {
            in_job_of(site, &CARDS[0], &format!("{flags} probe")).prints(&["none"]);
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn uuids_name_the_same_cards() {
    each_site(|site| {
        for task in ["printenv CUDA_VISIBLE_DEVICES", "probe"] {
            let words = format!("--gpu-ids=uuid {task}");
            assert_ranks_see(mapped_backwards(site, &words), backwards());
        }
    });
}

/// Runs the command with `CUDA_VISIBLE_DEVICES` set to `list`, counted in PCI order.
fn with_list(mut command: Command, list: &str) -> Outcome {
    command.env("CUDA_DEVICE_ORDER", "PCI_BUS_ID").env("CUDA_VISIBLE_DEVICES", list).run()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn an_inherited_list_means_what_it_means_to_cuda() {
    let last = CARDS.len() - 1;
    let reversed = uuids(CARDS.iter().rev());
    let index = last.to_string();
    let uuid = &CARDS[last].uuid;
    let cut_short = format!("{last},-1,0");
    let lists = [&index, uuid, &uuid[..12], &reversed, &cut_short, "", "-1"];
    let alone = lists.map(|list| with_list(site("none").command("probe"), list).succeeds().stdout);
    assert_eq!(alone[1].trim(), uuid);
    each_site(|site| {
        for (list, alone) in lists.iter().zip(&alone) {
            println!("with CUDA_VISIBLE_DEVICES={list}");
            with_list(site.steprun("probe"), list).prints(&[alone.trim()]);
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_nested_step_sees_its_tasks_card() {
    each_site(|site| {
        assert_ranks_see(mapped_backwards(site, "steprun --gres=gpu:1 probe"), backwards());
        let last = CARDS.last().unwrap();
        in_job_of(site, last, "--gres=gpu:1 steprun probe").prints(&[&last.uuid]);
        in_job_of(site, last, "--gres=gpu:1 steprun --gres=none probe").prints(&["none"]);
    });
}

/// Starts a step that holds one GPU, prints the GPU's UUID and then waits for a line of input.
fn start_holder(site: &Site) -> Child {
    let mut step = site.script("--gres=gpu:1", "probe && read -r line");
    step.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
}

fn card_of(step: &mut Child) -> String {
    BufReader::new(step.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
}

fn end(mut step: Child) {
    writeln!(step.stdin.take().unwrap()).unwrap();
    assert!(step.wait().unwrap().success());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_held_card_goes_to_no_other_step_until_it_is_free() {
    let site = site("none");
    let mut holders: Vec<Child> = CARDS.iter().map(|_| start_holder(&site)).collect();
    let mut held: Vec<String> = holders.iter_mut().map(card_of).collect();
    let freed = held.last().unwrap().clone();
    held.sort_by_key(|uuid| CARDS.iter().position(|card| card.uuid == *uuid));
    assert_eq!(held.join(","), uuids(&*CARDS));

    site.steprun("-I --gres=gpu:1 probe").run().is_refused(&["held"]);
    let mut waiter = start_holder(&site);
    eventually("a step waits", || site.stepctl("steps").run().stdout.contains("waiting"));
    end(holders.pop().unwrap());
    assert_eq!(card_of(&mut waiter), freed);
    for step in holders.into_iter().chain([waiter]) {
        end(step);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_filter_hides_other_cards_from_a_task_that_drops_its_variable() {
    const ESCAPE: &str = "env -u CUDA_VISIBLE_DEVICES probe";
    let last = CARDS.last().unwrap();
    in_job_of(&site("none"), last, &format!("--gres=none {ESCAPE}")).prints(&[&uuids(&*CARDS)]);
    if !has_filter() {
        return;
    }
    in_job_of(&site("step"), last, &format!("--gres=none {ESCAPE}")).prints(&["none"]);
    in_job_of(&site("step"), last, &format!("--gres=gpu:1 {ESCAPE}")).prints(&[&last.uuid]);
    assert_ranks_see(mapped_backwards(&site("task"), ESCAPE), backwards());

    let site = site("step");
    site.shell("install \"$(command -v probe)\" probe").run().succeeds();
    let libraries = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let user = json!({"uid": NOBODY, "gid": NOBODY, "cwd": site.path(""), "env": {"LD_LIBRARY_PATH": libraries}});
    site.write("job.json", json!({"gpus": [last.uuid], "user": user}).to_string());
    for (flag, seen) in [("--gres=gpu:1", last.uuid.as_str()), ("--gres=none", "none")] {
        let task = "/usr/bin/env -u CUDA_VISIBLE_DEVICES ./probe";
        site.steprun(&format!("--allocation job.json {flag} {task}")).run().prints(&[seen]);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_report_has_the_memory_that_the_task_used() {
    let site = site("none");
    let last = CARDS.last().unwrap();
    // If NVML reports the PIDs of another PID namespace, steprun reports the whole card's memory,
    // so allow for the memory that was in use before the step.
    let before = last.device.memory_info().unwrap().used;
    let outcome = in_job_of(&site, last, "--report --gres=gpu:1 probe 5").prints(&[&last.uuid]);
    let line = outcome.stderr.lines().find(|line| line.starts_with("  GPU "));
    assert!(line.is_some_and(|line| !line.contains("unknown")), "{outcome:#?}");
    let usage = site.stepctl("usage --json --allocation job.json").run().json();
    let peak = usage["steps"][0]["gpus"][0]["peak_memory_bytes"].as_u64().unwrap();
    // The test program `probe` allocates 1 GiB of GPU memory, and its CUDA context takes some more.
    assert!((1 << 30..(4 << 30) + before).contains(&peak), "{before} before {usage}");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_step_waits_for_an_outsider_and_a_part_fits_beside_it() {
    let site = site("none");
    let mut by_hand = site.command("probe");
    let mut by_hand =
        by_hand.arg("120").env("CUDA_VISIBLE_DEVICES", &CARDS[0].uuid).spawn().unwrap();
    eventually("the outsider is seen", || index_if_outsider_is_seen(&site).is_some());
    let list = format!("--gpu-list={}", index_if_outsider_is_seen(&site).unwrap());
    site.steprun(&format!("-I {list} probe")).run().is_refused(&["used outside steprun"]);
    site.steprun(&format!("-I {list} --gpu-memory=3G probe")).run().prints(&[&CARDS[0].uuid]);
    let mut waiter = site.steprun(&format!("{list} probe")).stdout(Stdio::null()).spawn().unwrap();
    eventually("a step waits", || site.stepctl("steps").run().stdout.contains("waiting"));
    by_hand.kill().and(by_hand.wait()).unwrap();
    assert!(waiter.wait().unwrap().success());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn parts_share_a_card_and_a_step_past_its_part_is_ended() {
    let site = site("none");
    let both = "touch at{}; probe 3; until [ -e at1 -a -e at2 ]; do sleep 0.1; done";
    let said = site.script("--array=1-2 -t1 --gpu-memory=3G", both).run().succeeds();
    assert!(matches!(said.sorted_lines()[..], [one, other] if one == other), "{said:?}");
    site.steprun("--gpu-memory=512M probe 20").run().exits(137).says(&["its part is 512M"]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_live_check_passes_and_names_each_card() {
    let scope = if has_filter() { "step" } else { "none" };
    let outcome = site(scope).stepctl("check --live").run().succeeds();
    for card in &*CARDS {
        let sees = format!("ok         CUDA sees {} at {}", &card.uuid[4..], card.pci);
        assert!(outcome.stdout.contains(&sees), "no {sees:?} in {outcome:#?}");
    }
}
