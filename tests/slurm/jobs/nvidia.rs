//! Tests in a virtual machine where Slurm and CUDA number the GPUs in opposite orders. Slurm
//! numbers GPUs by their device files, and CUDA counts them in PCI order.

use support::slurm::{SLURM, constrains_devices, neighbour};

/// With no device filter, a job uses the cards that CUDA finds under the GPU numbers that Slurm
/// gave it, and not the device files that Slurm means. steprun must read those numbers as CUDA
/// does, or its steps would land on other jobs' GPUs.
#[test]
#[ignore = "needs a guest with Slurm's NVIDIA detection"]
fn tasks_get_the_devices_that_the_job_would_use_without_steprun() {
    let bob = neighbour();
    let alice = SLURM.job("alice", "-n2 -c2 --gres=gpu:a100:2");
    alice.run("printenv SLURM_JOB_GPUS").prints(&["2,3"]);
    let (bobs, first, second) = if constrains_devices() { (0, 3, 2) } else { (3, 1, 0) };
    bob.run("probe").prints(&[&format!("job@guest cpus=0-1 gpus={bobs}")]);
    alice.run("probe").prints(&[&format!("job@guest cpus=8-11 gpus={first},{second}")]);

    bob.run("steprun probe").prints(&[&format!("0@guest cpus=0-1 gpus={bobs}")]);
    alice.run("steprun -n1 probe").prints(&[&format!("0@guest cpus=8-9 gpus={first},{second}")]);
    for ids in ["index", "uuid"] {
        alice.run(&format!("steprun --gpus-per-task=1 --gpu-ids={ids} probe")).prints(&[
            &format!("0@guest cpus=8-9 gpus={first}"),
            &format!("1@guest cpus=10-11 gpus={second}"),
        ]);
    }
}

/// In this guest the driver calls every card a V100, while Slurm gives two of them the type `a100`.
#[test]
#[ignore = "needs a guest with Slurm's NVIDIA detection"]
fn slurms_names_for_the_jobs_gpus_are_types_too() {
    let count = "sh -c 'echo $SLURM_STEP_GPUS'";
    let job = SLURM.job("alice", "-n1 --gpus-per-task=a100:1");
    job.run(&format!("steprun {count}")).prints(&["2"]);
    drop(job);

    let job = SLURM.job("alice", "-n1 --gres=gpu:v100:1,gpu:a100:1");
    job.run(&format!("steprun --gres=gpu:a100:1 {count}")).prints(&["2"]);
    job.run("steprun --gres=gpu:a100:2 true").is_refused(&["1 a100 (or v100)"]);
    // Hide gres.conf, to imitate a cluster with `AutoDetect`, where that file names no GPU.
    let without_gres_conf = "cp /etc/slurm/slurm.conf .; SLURM_CONF=$PWD/slurm.conf";
    job.run(&format!("{without_gres_conf} steprun --local --gres=gpu:a100:1 {count}"))
        .prints(&["2"]);
}
