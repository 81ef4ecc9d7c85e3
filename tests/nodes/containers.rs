//! Tests of containers that have the device files of GPUs which belong to other containers.

use support::{Outcome, Run, isolated};

use crate::drivers::SHOW;
use crate::machine::Machine;

const POD: &str = "KUBERNETES_SERVICE_HOST=cluster";

fn on_eight_gpus(test: impl FnOnce(&Machine)) {
    isolated(|| {
        let machine = Machine::new(1, 1, 1);
        (0..8)
            .for_each(|gpu| machine.nvidia(gpu + 1, gpu.into(), &format!("GPU-{gpu}a"), "0-8191"));
        test(&machine);
    });
}

fn keep_only_gpu_5(machine: &Machine, path_of: impl Fn(u8) -> String) {
    (0..8).filter(|&gpu| gpu != 5).for_each(|gpu| machine.remove(&path_of(gpu)));
}

fn in_procfs(gpu: u8) -> String {
    format!("proc/driver/nvidia/gpus/0000:{:02x}:00.0", gpu + 1)
}

fn seen(machine: &Machine, setting: &str, flags: &str) -> Outcome {
    machine.live(&format!("{setting} steprun {flags} {SHOW}")).run()
}

fn slurm_job_with_gpu(gpu: usize) -> String {
    format!("SLURM_JOB_ID=1 SLURM_CPUS_ON_NODE=1 SLURM_JOB_GPUS={gpu}")
}

fn seen_with_index(machine: &Machine, index: usize) -> Outcome {
    seen(machine, &format!("CUDA_VISIBLE_DEVICES={index}"), "-G1")
}

#[test]
fn a_gpu_that_procfs_lists_among_others_that_open_is_named_by_uuid() {
    on_eight_gpus(|machine| {
        keep_only_gpu_5(machine, in_procfs);
        for has_bus in [true, false] {
            for setting in ["", "CUDA_VISIBLE_DEVICES=GPU-5a", &slurm_job_with_gpu(5)] {
                seen(machine, setting, "").prints(&["GPU-5a"]);
            }
            seen(machine, "", "--gres=gpu:1 steprun").prints(&["GPU-5a"]);
            seen(machine, &slurm_job_with_gpu(0), "")
                .is_refused(&["GPU 0 cannot be shown to be one"]);
            if has_bus {
                seen_with_index(machine, 5).prints(&["GPU-5a"]);
                seen_with_index(machine, 0).is_refused(&["has no GPUs"]);
                machine.remove("sys/bus");
            } else {
                seen_with_index(machine, 0).is_refused(&["does not say which GPUs"]);
            }
        }
    });
}

#[test]
fn a_container_that_has_only_its_own_files_keeps_indices() {
    on_eight_gpus(|machine| {
        keep_only_gpu_5(machine, in_procfs);
        keep_only_gpu_5(machine, |gpu| format!("dev/nvidia{gpu}"));
        seen(machine, "", "").prints(&["0"]);
    });
}

fn seen_in_a_pod(machine: &Machine, list: &str) -> Outcome {
    seen(machine, &format!("{POD} NVIDIA_VISIBLE_DEVICES={list}"), "")
}

#[test]
fn a_pod_has_the_gpus_that_cdi_names() {
    on_eight_gpus(|machine| {
        seen_in_a_pod(machine, "nvidia.com/gpu=5").prints(&["5"]);
        seen_in_a_pod(machine, "nvidia.com/gpu=1,k8s.device-plugin.nvidia.com/gpu=3")
            .prints(&["1,3"]);
        seen_in_a_pod(machine, "nvidia.com/gpu=GPU-6a").prints(&["6"]);
        let mounted = "/var/run/nvidia-container-devices";
        let mounts = format!(
            "mount --no-mtab -t tmpfs run /var/run; mkdir {mounted}; touch {mounted}/GPU-2a;"
        );
        seen(machine, &format!("{mounts} {POD} NVIDIA_VISIBLE_DEVICES={mounted}"), "")
            .prints(&["2"]);
    });
}

#[test]
fn with_void_a_pod_has_only_what_can_be_shown_to_be_its_own() {
    on_eight_gpus(|machine| {
        let void = format!("{POD} NVIDIA_VISIBLE_DEVICES=void");
        seen(machine, &void, "").prints(&[""]).says(&["this pod is privileged"]);
        let unprivileged = machine.live_without_privilege(&format!("{void} steprun {SHOW}")).run();
        unprivileged.prints(&["0,1,2,3,4,5,6,7"]);
        machine.remove("dev/nvidia0");
        seen(machine, &void, "").prints(&["0,1,2,3,4,5,6"]);
        keep_only_gpu_5(machine, in_procfs);
        seen(machine, &void, "").prints(&["GPU-5a"]);
    });
}
