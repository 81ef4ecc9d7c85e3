//! Tests of AMD's GPUs: what ROCm needs of a node, and which of ROCm's variables a task gets.

use serde_json::json;
use support::{Outcome, Run, isolated};

use crate::column;
use crate::machine::{KFD, Machine};

const SHOW: &str = "sh -c 'echo ${ROCR_VISIBLE_DEVICES-unset} ${HIP_VISIBLE_DEVICES-unset}'";

fn on_two_cards(test: impl FnOnce(&Machine)) {
    isolated(|| {
        let machine = Machine::new(1, 1, 1);
        machine.amd(1, 9, 128, "0-8191");
        machine.amd(2, 8, 129, "0-8191");
        test(&machine);
    });
}

#[track_caller]
fn assert_gpu_steps_are_refused(machine: &Machine, file: &str) {
    unprivileged_step(machine, "").is_refused(&[file, "--gres=none"]);
    unprivileged_step(machine, "--gres=gpu:1").is_refused(&[file]);
    unprivileged_step(machine, "--gres=none").succeeds();
}

fn unprivileged_step(machine: &Machine, flags: &str) -> Outcome {
    machine.live_without_privilege(&format!("steprun {flags} true")).run()
}

#[test]
fn a_step_in_which_rocm_could_not_start_is_refused_by_the_files_name() {
    on_two_cards(|machine| {
        machine.set_mode("dev/dri/renderD128", 0o000);
        assert_gpu_steps_are_refused(machine, "/dev/dri/renderD128");
        machine.remove("dev/dri/renderD128");
        unprivileged_step(machine, "--gres=gpu:1").succeeds();
        machine.set_mode("dev/kfd", 0o000);
        assert_gpu_steps_are_refused(machine, "/dev/kfd");
        machine.remove("dev/kfd");
        assert_gpu_steps_are_refused(machine, "/dev/kfd");
    });
}

#[test]
fn the_config_chooses_which_variable_names_the_gpus() {
    on_two_cards(|machine| {
        let config = machine.site.read("config.toml");
        for (choice, seen) in [("both", "1 0"), ("rocr", "1 unset"), ("hip", "unset 1")] {
            machine.site.write("config.toml", &config);
            machine.configure(&format!("gres.amd_variables = '{choice}'"));
            let inherited = "ROCR_VISIBLE_DEVICES=0,1 HIP_VISIBLE_DEVICES=0,1";
            for steps in ["steprun --gres=gpu:1", "steprun --gres=gpu:1 steprun"] {
                machine.live(&format!("{inherited} {steps} {SHOW}")).run().prints(&[seen]);
            }
        }
    });
}

#[test]
fn cards_in_different_partition_modes_work_under_a_device_cgroup() {
    isolated(|| {
        let machine = Machine::new(1, 1, 1);
        // KFD's nodes 1 to 6 are the first card's partitions, 7 the second card, 8 and 9 the third's.
        let cards = [(1, 0x26, 128, "CPX", 6), (7, 0x05, 136, "SPX", 1), (8, 0x45, 144, "DPX", 2)];
        for (first, bus, render, mode, count) in cards {
            let directory = machine.amd(first, bus, render, "0-8191");
            machine.write(&format!("{directory}/current_compute_partition"), mode);
            for part in 1..count {
                machine.kfd(first + part, bus, part, 0x7408, render + part);
                machine.write(&format!("dev/dri/renderD{}", render + part), "");
            }
        }
        let whole = machine.live("stepctl node --json").run().json();
        for (own, index) in [(4, "4"), (7, "0"), (8, "7")] {
            // Unreadable files stand in for a device cgroup, since AMD's KFD driver refuses to
            // describe a GPU that the reading process's cgroup denies.
            for node in 1..=9 {
                machine.set_mode(
                    &format!("{KFD}/{node}/properties"),
                    if node == own { 0o444 } else { 0 },
                );
            }
            let node = machine.live_without_privilege("stepctl node --json").run().json();
            for key in ["pci", "part", "order"] {
                assert_eq!(column(&node, key), column(&whole, key), "{key}");
            }
            let job = format!("SLURM_JOB_ID=1 SLURM_JOB_GPUS={} ROCR_VISIBLE_DEVICES=0", own - 1);
            let step = format!("{job} steprun --local printenv STEPRUN_GPUS ROCR_VISIBLE_DEVICES");
            let outcome = machine.live_without_privilege(&step).run().prints(&[index, "0"]);
            assert_eq!(outcome.stderr, "");
        }
        assert_eq!(column(&whole, "part")[0], json!(null));
    });
}

/// Makes a machine whose only GPU is an APU with this PCI device id, and with this much VRAM and
/// GTT (system memory that the APU may map), in MiB.
fn with_apu(device: u32, vram: u64, gtt: u64) -> Machine {
    let machine = Machine::new(1, 1, 1);
    machine.kfd(1, 0xc5, 0, device, 128);
    let directory = machine.drm(0xc5, &format!("1002:{device:04x}"), "amdgpu", 128, "0-8191");
    for (file, mebibytes) in
        [("vram_total", vram), ("gtt_total", gtt), ("vram_used", 150), ("gtt_used", 20)]
    {
        machine.write(&format!("{directory}/mem_info_{file}"), &(mebibytes << 20).to_string());
    }
    machine
}

const STRIX_HALO: u32 = 0x1586;

#[test]
fn strix_halo_is_a_gpu_with_the_memory_that_it_can_use() {
    isolated(|| {
        let machine = with_apu(STRIX_HALO, 512, 96 << 10);
        assert_eq!(column(&machine.recorded().json(), "memory"), json!(["96G"]));
        for flags in ["", "--gres=gpu:1", "--gpu-memory=60G"] {
            machine.live(&format!("steprun {flags} {SHOW}")).run().prints(&["0 0"]);
        }
        // An APU's firmware may set most of the memory aside as VRAM. steprun must then report that
        // VRAM as the GPU's memory.
        let machine = with_apu(STRIX_HALO, 64 << 10, 32 << 10);
        assert_eq!(column(&machine.recorded().json(), "memory"), json!(["64G"]));
    });
}

#[test]
fn integrated_graphics_that_is_not_offered_is_not_hidden_in_silence() {
    isolated(|| {
        let machine = with_apu(STRIX_HALO, 512, 96 << 10);
        machine.remove("dev/kfd");
        let outcome = machine.live("steprun true").run();
        outcome.succeeds().says(&["0000:c5:00.0) is hidden from tasks", "/dev/kfd"]);
        let desktop_cpu = with_apu(0x164e, 512, 32 << 10);
        let outcome = desktop_cpu.live("steprun -v true").run();
        outcome.succeeds().says(&["is hidden from tasks", "[[gpu]]"]);
    });
}

#[test]
fn an_apu_is_left_out_beside_a_card_even_if_that_has_no_driver() {
    let machine = with_apu(STRIX_HALO, 512, 96 << 10);
    machine.pci(1, 0x0300, "10de:2684", "", "0");
    assert_eq!(machine.recorded().json()["gpus"], json!([]));
    machine.nvidia(1, 0, "GPU-1", "0");
    assert_eq!(column(&machine.recorded().json(), "vendor"), json!(["nvidia"]));
}

#[test]
#[ignore = "needs root"]
fn an_apu_in_a_gpu_entry_has_the_memory_that_it_can_use() {
    isolated(|| {
        let machine = with_apu(STRIX_HALO, 512, 96 << 10);
        let config = machine.site.read("config.toml");
        machine.site.write("config.toml", config + "\n[[gpu]]\nfile = '/dev/dri/renderD128'\n");
        let script = "rm /dev/dri/renderD128; mknod /dev/dri/renderD128 c 226 128
            steprun --gpu-memory=60G printenv STEPRUN_GPUS";
        machine.live(script).run().prints(&["0"]);
    });
}
