//! Tests on a recording of the kernel's files and NVML's answers, which `tests/gpu/run` saved on a
//! machine with one H100, under driver 580.
//!
//! The recording's host name and GPU UUID were replaced. Its mounts, its cgroup and `stepctl.txt`
//! were left out.

use serde_json::{Value, json};
use support::{Run, Site, StandInDriver, isolated, project};

/// Unpacks the recording of a machine with one H100, and returns what NVML said of that card.
fn unpack(site: &Site) -> Value {
    site.command("tar").arg("-xzf").arg(project("tests/gpu/h100.tar.gz")).run().succeeds();
    let mut figures: Value = serde_json::from_str(&site.read("capture/driver.json")).unwrap();
    figures["first_card"].take()
}

#[test]
fn the_kernels_files_give_the_card_that_nvml_gave() {
    let site = Site::new();
    let card = unpack(&site);
    let node = site.stepctl("node --json --topology capture").run().json();
    assert_eq!(node["sockets"], json!(["0-15"]));
    let [gpu] = &node["gpus"].as_array().unwrap()[..] else { panic!("{node}") };
    assert_eq!(gpu["uuid"], card["uuid"]);
    assert_eq!(gpu["pci"], card["pci"]);
    assert_eq!(gpu["model"], "NVIDIA H100 80GB HBM3");
    assert_eq!(gpu["type"], "h100");
    assert_eq!(gpu["devices"], json!([{"file": "/dev/nvidia0", "major": 195, "minor": 0}]));
    assert_eq!(gpu["fault"], Value::Null);
}

/// Returns shell commands that make the stand-in driver show the processes and the memory use
/// recorded in `view`.
fn replay(view: &Value) -> String {
    let mut uses = Vec::new();
    for (list, kind) in [("compute_processes", "C"), ("graphics_processes", "G")] {
        for process in view[list].as_array().unwrap() {
            uses.push((process["bytes"].as_u64().unwrap(), kind));
        }
    }
    let listed: u64 = uses.iter().map(|(bytes, _)| bytes).sum();
    uses.push((view["used_bytes"].as_u64().unwrap() - listed, "unlisted"));
    let mut script = String::new();
    for (bytes, kind) in uses {
        script += &format!("sleep 600 >&- 2>&- & echo {bytes} {kind} >/dev/shm/use0.$!\n");
    }
    script
}

#[test]
fn nvmls_figures_make_the_card_busy_only_under_the_cuda_program() {
    isolated(|| {
        for (view, state) in [
            ("idle", "free"),
            ("with_a_small_graphics_program", "free"),
            ("with_a_cuda_program", "outsider"),
        ] {
            let site = Site::new().discovering_gpus();
            let view = &unpack(&site)[view];
            let driver = StandInDriver { gpus: 1, fault: "", real_devices: false };
            let shown = driver.shell(&site, &(replay(view) + "stepctl gpus --json")).run().json();
            assert_eq!(shown["gpus"][0]["state"], state, "{view}");
            assert_eq!(shown["gpus"][0]["used_memory_bytes"], view["used_bytes"]);
        }
    });
}
