//! Tests of the real programs on a machine whose GPU drivers are stand-ins: made-up files in /sys
//! and /proc, and the NVML library that is built from nvml.c.

use serde_json::json;
use support::{Outcome, Run, Site, isolated};

use crate::column;
use crate::machine::{Machine, information_of};

pub const UNKNOWN_UUID: &str = "GPU-????????-????-????-????-????????????";
pub const SHOW: &str = "printenv CUDA_VISIBLE_DEVICES";

/// Runs `test` on a machine with the four NVIDIA GPUs of the stand-in NVML. Their minor numbers are
/// in the reverse of PCI order.
pub fn on_nvidia(test: impl FnOnce(&Machine)) {
    isolated(|| {
        let machine = Machine::new(1, 1, 1);
        (1..=4).for_each(|bus| machine.nvidia(bus, 4 - u32::from(bus), UNKNOWN_UUID, "0-8191"));
        machine.install_nvml();
        // The search for other programs on the GPUs would start NVML. It is turned off so that
        // tests can count how often NVML starts for other reasons.
        machine.configure("gres.outsiders = 'ignore'");
        test(&machine);
    });
}

#[test]
fn a_launch_that_ignores_outsiders_does_not_start_nvml() {
    on_nvidia(|machine| {
        machine.live(&format!("steprun {SHOW}")).run().prints(&["0,1,2,3"]);
        machine.live(&format!("steprun --gres=gpu:1 {SHOW}")).run().prints(&["0"]);
        machine.live(&format!("steprun --gres=gpu:4 {SHOW}")).run().prints(&["0,1,2,3"]);
        machine.live(&format!("steprun --gres=none {SHOW}")).run().prints(&[""]);
        assert_eq!(machine.nvml_starts(), 0);
    });
}

#[test]
fn nvml_gives_the_uuids_and_links_that_procfs_lacks() {
    on_nvidia(|machine| {
        let node = machine.live("stepctl node --json").run().json();
        assert_eq!(column(&node, "uuid"), json!(["GPU-10", "GPU-20", "GPU-30", "GPU-40"]));
        assert_eq!(column(&node, "links"), json!([[2], [3], [0], [1]]));
        assert_eq!(machine.nvml_starts(), 1, "once for all of those, and for the sizes");
        let node = machine.live("NVML_SWITCHED=1 NVML_DENIED=2 stepctl node --json").run().json();
        assert_eq!(column(&node, "uuid"), json!(["GPU-10", null, "GPU-30", "GPU-40"]));
        assert_eq!(column(&node, "links"), json!([[2, 3], null, [0, 3], [0, 2]]));
    });
}

#[test]
fn a_step_that_takes_some_gpus_gets_linked_ones() {
    on_nvidia(|machine| {
        let without =
            machine.live(&format!("NVML_FAULT=mismatch steprun --gres=gpu:2 {SHOW}")).run();
        without.prints(&["0,1"]).says(&["warning: going on without the links"]);
        machine.live(&format!("steprun --gres=gpu:2 {SHOW}")).run().prints(&["0,2"]);
    });
}

#[test]
fn uuids_are_written_and_read_and_nvml_stays_out_of_the_launcher() {
    on_nvidia(|machine| {
        machine
            .live(&format!("steprun --gpu-ids=uuid --gres=gpu:1 {SHOW}"))
            .run()
            .prints(&["GPU-10"]);
        machine.live(&format!("CUDA_VISIBLE_DEVICES=GPU-3 steprun {SHOW}")).run().prints(&["2"]);
        let look = "steprun --gpu-ids=uuid sh -c 'grep -c libc /proc/$PPID/maps >&2; grep -c nvidia-ml /proc/$PPID/maps; true'";
        machine.live(look).run().prints(&["0"]);
        assert_eq!(machine.nvml_starts(), 1);
    });
}

#[test]
fn mig_instances_are_typed_gpus_named_by_uuid() {
    on_nvidia(|machine| {
        machine.mig(3, 1, 12);
        machine.mig(3, 5, 48);
        let node = machine.live("NVML_MIG=1 stepctl node --json").run().json();
        assert_eq!(column(&node, "type"), json!(["3g.20gb", "2g.10gb", "a100", "a100", "a100"]));
        let devices = json!([
            {"file": "/dev/nvidia3", "major": 195, "minor": 3},
            {"file": "/dev/nvidia-caps/nvidia-cap48", "major": 511, "minor": 48},
            {"file": "/dev/nvidia-caps/nvidia-cap49", "major": 511, "minor": 49},
        ]);
        assert_eq!(node["gpus"][1]["devices"], devices);
        machine
            .live(&format!("NVML_MIG=1 steprun --gres=gpu:2g.10gb:1 {SHOW}"))
            .run()
            .prints(&["MIG-1-5"]);
        machine
            .live(&format!("NVML_MIG=1 steprun --gres=gpu:a100:1 {SHOW}"))
            .run()
            .prints(&["GPU-20"]);
        for (given, seen) in [
            ("MIG-1-5", "MIG-1-5"),
            ("MIG-GPU-10/5/0", "MIG-1-5"),
            ("MIG-GPU-1/5/0", "MIG-1-5"),
            ("GPU-10", "MIG-1-1"),
        ] {
            let step = format!("NVML_MIG=1 CUDA_VISIBLE_DEVICES={given} steprun {SHOW}");
            machine.live(&step).run().prints(&[seen]);
        }
        machine.live("NVML_FAULT=mismatch steprun true").run().is_refused(&["NVML is needed"]);
        machine.live("NVML_FAULT=mismatch steprun --gres=none true").run().succeeds();
    });
}

#[test]
fn links_are_asked_for_once_in_a_boot() {
    on_nvidia(|machine| {
        let step = format!("steprun --gres=gpu:2 {SHOW}");
        (0..3).for_each(|_| drop(machine.live(&step).run().prints(&["0,2"])));
        assert_eq!(machine.nvml_starts(), 1);
        machine.site.write("boot", "another boot");
        let rebooted =
            format!("mount --no-mtab --bind boot /proc/sys/kernel/random/boot_id; {step}");
        machine.live(&rebooted).run().prints(&["0,2"]);
        assert_eq!(machine.nvml_starts(), 2);
    });
}

/// Plants false answers in steprun's cache of NVML's answers, and runs the shell command `disown`,
/// which may tamper with the cache file. Returns whether a step then believes the file.
fn planted_answers_are_believed(machine: &Machine, disown: &str) -> bool {
    let step = format!("steprun --gpu-ids=uuid --gres=gpu:1 {SHOW}");
    let plant = format!("sed -i s/GPU-10/GPU-false/ state/.nvml-0; cd state; {disown}; cd ..");
    machine.live(&format!("{step} >/dev/null; {plant}; {step}")).run().succeeds().stdout
        != "GPU-10\n"
}

#[test]
fn kept_answers_that_another_user_could_have_written_are_not_believed() {
    on_nvidia(|machine| {
        for disown in ["chmod 666 .nvml-0", "ln .nvml-0 .a", "mv .nvml-0 .b; ln -s .b .nvml-0"] {
            assert!(!planted_answers_are_believed(machine, disown), "{disown}");
        }
        assert!(planted_answers_are_believed(machine, "true"));
    });
}

#[test]
#[ignore = "needs root and a C compiler"]
fn root_does_not_believe_the_answers_that_a_user_left() {
    crate::drivers::on_nvidia(|machine| {
        assert!(!crate::drivers::planted_answers_are_believed(machine, "chown 1000 .nvml-0"));
    });
}

fn seen_with_one_gpu(machine: &Machine, before: &str, flags: &str) -> Outcome {
    machine.live(&format!("{before} steprun --gres=gpu:1 {flags} {SHOW}")).run()
}

#[test]
fn mps_clients_are_given_uuids() {
    on_nvidia(|machine| {
        seen_with_one_gpu(machine, "CUDA_MPS_PIPE_DIRECTORY=pipes", "").prints(&["GPU-10"]);
        seen_with_one_gpu(machine, "", "--export=ALL,CUDA_MPS_PIPE_DIRECTORY=pipes")
            .prints(&["GPU-10"]);
        seen_with_one_gpu(machine, "CUDA_MPS_PIPE_DIRECTORY=pipes", "--gpu-ids=index")
            .prints(&["0"]);
        // `steprun` and `stepctl` are copied into the working directory, which stays reachable when
        // the test mounts a new /tmp. That mount might hide the originals in the checkout.
        machine.site.install_programs();
        let daemon = "PATH=bin:$PATH; mount --no-mtab -t tmpfs tmp /tmp; mkdir /tmp/nvidia-mps; \
            touch /tmp/nvidia-mps/control; STEPRUN_CONFIG=config.toml LD_LIBRARY_PATH=/proc/self/cwd";
        seen_with_one_gpu(machine, daemon, "").prints(&["GPU-10"]);
    });
}

fn step_with_nvml_fault(machine: &Machine, setting: &str, fault: &str, count: usize) -> Outcome {
    let step = format!("{setting} NVML_FAULT={fault} steprun --gres=gpu:{count} {SHOW}");
    machine.live(&step).run()
}

#[test]
fn with_no_procfs_nvml_finds_the_gpus() {
    isolated(|| {
        for (device, setting) in [("dev/dxg", "NVML_WSL=1"), ("dev/nvidiactl", "")] {
            let machine = Machine::new(1, 1, 1);
            machine.write(device, "");
            machine.install_nvml();
            step_with_nvml_fault(&machine, setting, "", 4).prints(&["0,1,2,3"]);
            step_with_nvml_fault(&machine, setting, "lost", 3).prints(&["GPU-10,GPU-30,GPU-40"]);
            step_with_nvml_fault(&machine, setting, "mismatch", 1)
                .is_refused(&[&format!("/{device} is there"), "different versions"]);
            step_with_nvml_fault(&machine, setting, "mismatch", 0).prints(&[""]);
        }
    });
}

fn step_that_needs_nvml(machine: &Machine, setting: &str) -> Outcome {
    machine.live(&format!("{setting} steprun --gpu-ids=uuid {SHOW}")).run()
}

#[test]
fn a_broken_or_hung_nvml_is_a_clear_refusal_where_it_is_needed() {
    on_nvidia(|machine| {
        step_that_needs_nvml(machine, "NVML_FAULT=mismatch")
            .is_refused(&["NVML is needed", "different versions"]);
        step_that_needs_nvml(machine, "NVML_FAULT=crash").is_refused(&["crashed"]);
        step_that_needs_nvml(machine, "NVML_FAULT=hang STEPRUN_DRIVER_TIMEOUT=3")
            .is_refused(&["did not answer in 3 s"]);
        step_that_needs_nvml(machine, "STEPRUN_DRIVER_TIMEOUT=soon")
            .is_refused(&["not a number of seconds"]);
        for pid in machine.site.read("nvml.log").lines() {
            assert!(!std::path::Path::new("/proc").join(pid).exists(), "{pid} was left behind");
        }
        machine
            .live("NVML_FAULT=crash stepctl node")
            .run()
            .succeeds()
            .says(&["warning", "crashed"]);
        machine.site.write("libnvidia-ml.so.1", "not a library");
        step_that_needs_nvml(machine, "").is_refused(&["libnvidia-ml.so.1 cannot be loaded"]);
    });
}

#[test]
fn a_config_with_no_gpus_hides_the_real_ones_without_asking_their_driver() {
    on_nvidia(|machine| {
        machine.write(&information_of(2), "");
        machine.site.write("config.toml", machine.site.read("config.toml") + "gpu = []\n");
        machine.live(&format!("CUDA_VISIBLE_DEVICES=1 steprun {SHOW}")).run().prints(&[""]);
    });
}

#[test]
fn a_container_has_only_the_gpus_whose_files_it_was_given() {
    on_nvidia(|machine| {
        ["dev/nvidia3", "dev/nvidia1"].iter().for_each(|file| machine.remove(file));
        machine.live(&format!("steprun {SHOW} STEPRUN_GPUS")).run().prints(&["0,1", "1,3"]);
    });
}

#[test]
fn a_launch_warns_of_gpus_that_have_no_driver() {
    isolated(|| {
        let machine = Machine::new(1, 1, 1);
        machine.pci(1, 0x0302, "10de:20b0", "", "0");
        machine
            .live("steprun true")
            .run()
            .succeeds()
            .says(&["1 NVIDIA GPU", "no driver is loaded"]);
        machine.live("steprun --gres=gpu:1 true").run().is_refused(&["no driver is loaded"]);
    });
}

#[test]
fn amd_and_intel_tasks_get_their_runtimes_indices() {
    isolated(|| {
        let machine = Machine::new(1, 1, 1);
        machine.amd(1, 9, 128, "0");
        machine.amd(2, 8, 129, "0");
        machine.drm(10, "8086:56c0", "i915", 130, "0");
        let show = "printenv ROCR_VISIBLE_DEVICES ZE_AFFINITY_MASK";
        machine.live(&format!("steprun --gres=gpu:gfx90a:1 {show}")).run().prints(&["1", "10000"]);
        machine.live(&format!("steprun --gres=gpu:flex170:1 {show}")).run().prints(&["", "0"]);
    });
}

/// Runs a step that lasts until steprun's sampler of GPU usage has made `count` readings, and
/// returns the step's usage report.
fn report(machine: &Machine, setting: &str, count: usize) -> String {
    machine.site.write("samples", "");
    let wait = format!("until [ $(wc -l <samples) -ge {count} ]; do sleep 0.05; done");
    let step = format!("{setting} NVML_SAMPLES=$PWD/samples steprun --report sh -c '{wait}'");
    machine.live(&step).run().succeeds().stderr
}

#[test]
fn the_report_has_each_gpus_use_and_peak_or_says_that_it_is_unknown() {
    on_nvidia(|machine| {
        machine.mig(3, 1, 12);
        let amd = machine.amd(1, 9, 128, "0");
        machine.write(&format!("{amd}/gpu_busy_percent"), "55");
        machine.write(&format!("{amd}/mem_info_vram_used"), "2147483648");
        machine.drm(10, "8086:56c0", "i915", 129, "0");
        // steprun's sampler of GPU usage reads each GPU once a round. After nine readings the
        // sampler is in its third round, so it has sent two complete rounds for the usage report.
        let report = report(machine, "NVML_MIG=1", 9);
        for line in [
            "GPU 0   busy unknown, peak memory 3G",
            "GPU 2   busy 60%, peak memory 3G",
            "GPU 4   busy 55%, peak memory 2G",
            "GPU 5   busy unknown, peak memory unknown",
        ] {
            assert!(report.contains(line), "no {line:?} in {report}");
        }
    });
}

#[test]
fn a_driver_that_hangs_during_a_step_does_not_hang_the_step() {
    on_nvidia(|machine| {
        let report = report(machine, "NVML_FAULT=hang-sampling", 1);
        assert!(report.contains("GPU 0   busy unknown, peak memory unknown"), "{report}");
        let sampler = machine.site.read("samples");
        assert!(!std::path::Path::new("/proc").join(sampler.trim()).exists());
    });
}

#[test]
fn rocm_5_with_no_gpu_to_open_testifies_to_none() {
    let site = Site::new();
    site.write("hip.c", "int hipInit() { return 101; } int hipGetDeviceCount() { return 101; }");
    site.shell("cc -shared -fPIC -o libamdhip64.so.5 hip.c").run().succeeds();
    let task = "LD_LIBRARY_PATH=$PWD STEPRUN_LOCAL_RANK=0 ROCR_VISIBLE_DEVICES=";
    let probed = site.shell(&format!("{task} stepctl check --probe-task")).run().json();
    assert_eq!(probed["answers"], json!([["amd", {"Ok": []}]]));
}

fn immediate_step(machine: &Machine, flags: &str) -> Outcome {
    machine.live(&format!("steprun -I {flags} printenv STEPRUN_GPUS")).run()
}

#[test]
fn an_outsider_on_an_amd_gpu_is_found_through_sysfs() {
    isolated(|| {
        let machine = Machine::new(1, 1, 1);
        for gpu in [1, 2] {
            let card = machine.amd(gpu, gpu as u8, 127 + gpu, "0-8191");
            machine.write(&format!("{card}/mem_info_vram_total"), "17179869184");
            machine.write(
                &format!("sys/class/kfd/kfd/topology/nodes/{gpu}/gpu_id"),
                &format!("{gpu}00"),
            );
        }
        machine.write("sys/class/kfd/kfd/proc/4000000/vram_100", "10737418240");
        machine.write("sys/class/kfd/kfd/proc/4000000/vram_200", "0");
        immediate_step(&machine, "--gres=gpu:1").prints(&["1"]);
        immediate_step(&machine, "--gpu-memory=6G").prints(&["0"]);
        immediate_step(&machine, "--gpu-memory=7G").prints(&["1"]);
        immediate_step(&machine, "--gres=gpu:2").is_refused(&["process 4000000"]);
    });
}

#[test]
fn in_a_container_the_hosts_process_ids_from_kfd_are_not_taken_for_ours() {
    isolated(|| {
        let machine = Machine::new(1, 1, 1);
        let card = machine.amd(1, 1, 128, "0-8191");
        machine.write(&format!("{card}/mem_info_vram_used"), "2147483648");
        machine.write("sys/class/kfd/kfd/topology/nodes/1/gpu_id", "100");
        // AMD's KFD driver lists the step's process under its PID on the host. The test makes that
        // PID equal to its own, which in the step's PID namespace names an unrelated process.
        let host_id = std::process::id();
        machine.write(&format!("sys/class/kfd/kfd/proc/{host_id}/vram_100"), "2147483648");
        // The GPU's `gpu_busy_percent` file is a FIFO, so the task, which writes values to that
        // file, lasts until steprun's sampler of GPU usage has read them.
        let load = machine.path(&format!("{card}/gpu_busy_percent"));
        nix::unistd::mkfifo(&load, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let task = format!("for sample in 1 2 3; do echo 55 >{}; sleep 0.5; done", load.display());
        let report = machine.live(&format!("steprun --report sh -c '{task}'")).run().succeeds();
        report.says(&["busy 55%, peak memory 2G"]);
    });
}
