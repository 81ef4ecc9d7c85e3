//! Tests that a GPU which cannot be used affects only the steps that need that GPU.

use std::time::{Duration, SystemTime};

use nix::sys::stat::Mode;
use serde_json::json;
use support::{Outcome, Run};

use crate::column;
use crate::drivers::{SHOW, UNKNOWN_UUID, on_nvidia};
use crate::machine::{Machine, information_of};

fn seen(machine: &Machine, setting: &str, flags: &str) -> Outcome {
    machine.live(&format!("{setting} steprun {flags} {SHOW}")).run()
}

fn in_job_of(gpus: &str) -> String {
    format!("SLURM_JOB_ID=1 SLURM_CPUS_ON_NODE=1 SLURM_JOB_GPUS={gpus} CUDA_VISIBLE_DEVICES={gpus}")
}

fn seen_in_job(machine: &Machine, setting: &str, gpus: &str, flags: &str) -> Outcome {
    seen(machine, &format!("{setting} {}", in_job_of(gpus)), flags)
}

/// Checks a machine on which the variable `setting` gives GPU 0 a fault. Steps that need GPU 0 must
/// be refused with `cause`, and other steps must run.
fn only_steps_that_need_gpu_0_are_affected(machine: &Machine, setting: &str, cause: &str) {
    let said = ["GPU 0 cannot be used", cause];
    seen(machine, setting, "--gres=gpu:1").prints(&["GPU-20"]).says(&said);
    seen(machine, setting, "").prints(&["GPU-20,GPU-30,GPU-40"]).says(&said);
    seen(machine, setting, "--gres=gpu:4").is_refused(&said);
    seen_in_job(machine, setting, "0", "--gres=gpu:1").is_refused(&said);
    seen_in_job(machine, setting, "0,1", "").is_refused(&said).says(&["--gres=gpu:1"]);
    seen_in_job(machine, setting, "0,1", "--gres=gpu:1").prints(&["GPU-20"]);
    seen_in_job(machine, setting, "0", "--gres=none").prints(&[""]);
    assert!(!seen_in_job(machine, setting, "2", "").prints(&["GPU-30"]).stderr.contains("GPU 0"));
    let node = machine.live(&format!("{setting} stepctl node --json")).run().says(&said).json();
    assert_eq!(column(&node, "pci")[0], "0000:01:00.0");
}

#[test]
fn a_gpu_that_fell_off_the_bus_is_given_to_no_step() {
    on_nvidia(|machine| {
        let lost = format!("Model: \t Unknown\nGPU UUID: \t {UNKNOWN_UUID}\nDevice Minor: \t 3");
        machine.write(&information_of(1), &lost);
        only_steps_that_need_gpu_0_are_affected(machine, "", "neither its model nor its UUID");
    });
}

#[test]
fn a_gpu_that_procfs_does_not_describe_is_given_to_no_step() {
    on_nvidia(|machine| {
        machine.write(&information_of(1), "");
        only_steps_that_need_gpu_0_are_affected(machine, "", "does not describe it");
        let node = machine.live("stepctl node --json").run().json();
        assert_eq!(node["gpus"][0]["devices"][0]["minor"], 3, "a filter can still deny it");
    });
}

#[test]
fn a_gpu_whose_procfs_hangs_is_given_to_no_step() {
    on_nvidia(|machine| {
        machine.remove(&information_of(1));
        nix::unistd::mkfifo(&machine.path(&information_of(1)), Mode::S_IRWXU).unwrap();
        // Steps that do not need the hung GPU wait for it only a thirtieth of
        // `STEPRUN_DRIVER_TIMEOUT`. If a step waited the full 90 seconds, `timeout` would end it
        // and the test would fail.
        let patient = "STEPRUN_DRIVER_TIMEOUT=90 timeout 60";
        seen(machine, patient, "--gres=none").prints(&[""]);
        seen(machine, patient, "--gres=gpu:1").prints(&["GPU-20"]);
        let job = format!("STEPRUN_DRIVER_TIMEOUT=2 {}", in_job_of("0"));
        seen(machine, &job, "").is_refused(&["GPU 0 cannot be used", "did not answer in 2 s"]);
    });
}

#[test]
fn a_step_that_needs_a_slow_gpu_waits_for_it() {
    on_nvidia(|machine| {
        let path = machine.path(&information_of(1));
        std::fs::rename(&path, machine.site.path("information")).unwrap();
        nix::unistd::mkfifo(&path, Mode::S_IRWXU).unwrap();
        // The first process to read the GPU's `information` file in procfs hangs, because the file
        // is a FIFO. The real file then takes the FIFO's place, so steprun's second try succeeds.
        let slow = format!(
            "(exec 3>{0}; mv information {0}; sleep 600) >/dev/null 2>&1 &",
            path.display()
        );
        seen(machine, &slow, "").prints(&["0,1,2,3"]);
    });
}

#[test]
fn a_gpu_that_nvml_has_lost_does_not_spoil_its_other_answers() {
    on_nvidia(|machine| {
        for (fault, cause) in [("lost", "fell off the bus"), ("stuck", "may be hung")] {
            let setting = format!("NVML_FAULT={fault} STEPRUN_DRIVER_TIMEOUT=3");
            let pair = seen(machine, &setting, "--gres=gpu:2");
            pair.prints(&["GPU-10,GPU-30"]).says(&["GPU 1 cannot be used", cause]);
        }
        let node = machine.live("NVML_FAULT=lost stepctl node --json").run().json();
        assert_eq!(column(&node, "uuid"), json!(["GPU-10", null, "GPU-30", "GPU-40"]));
        seen(machine, "", "--gpu-ids=uuid").prints(&["GPU-10,GPU-20,GPU-30,GPU-40"]);
    });
}

#[test]
fn a_card_in_mig_mode_with_no_instance_is_given_to_no_step() {
    on_nvidia(|machine| {
        machine.write("proc/driver/nvidia/capabilities/mig/config", "DeviceFileMinor: 1");
        only_steps_that_need_gpu_0_are_affected(machine, "NVML_MIG=empty", "MIG mode");
        seen(machine, "", "--gres=gpu:1").prints(&["0"]);
        let starts = machine.nvml_starts();
        seen(machine, "", "--gres=gpu:1").prints(&["0"]);
        assert_eq!(machine.nvml_starts(), starts);
    });
}

#[test]
fn mig_mode_that_is_turned_on_later_is_found() {
    on_nvidia(|machine| {
        machine.write("proc/driver/nvidia/capabilities/mig/config", "DeviceFileMinor: 1");
        seen(machine, "NVML_PERSISTENT=1", "--gres=gpu:1").prints(&["0"]);
        let answers = std::fs::File::open(machine.site.path("state/.nvml-0")).unwrap();
        answers.set_modified(SystemTime::now() - Duration::from_secs(120)).unwrap();
        seen(machine, "NVML_MIG=empty", "--gres=gpu:1").prints(&["GPU-20"]);
    });
}

#[test]
fn a_gpu_instance_with_no_compute_instance_is_not_a_whole_card() {
    on_nvidia(|machine| {
        machine.mig(3, 1, 12);
        machine.remove("proc/driver/nvidia/capabilities/gpu3/mig/gi1/ci0");
        seen(machine, "", "--gres=gpu:1").prints(&["GPU-20"]).says(&["has no instance"]);
    });
}

#[test]
fn a_hold_stands_whatever_becomes_of_the_other_gpus() {
    on_nvidia(|machine| {
        let sick = machine.path(&information_of(1));
        let script = format!(
            "mkfifo running over
             steprun --gpu-list=1 sh -c 'echo >running; cat over' & cat running >/dev/null
             : >{}; steprun --gres=gpu:1 {SHOW} || :; : >over; wait",
            sick.display()
        );
        machine.live(&script).run().prints(&["GPU-30"]);
    });
}
