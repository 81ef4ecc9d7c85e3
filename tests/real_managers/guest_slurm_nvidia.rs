//! Slurm numbers GPUs by their device files. Here those run against PCI order, in which CUDA counts.

use crate::slurm::{SLURM, constrains_devices, neighbour};

#[test]
#[ignore = "needs a guest with Slurm"]
fn tasks_get_the_devices_that_slurm_gave_the_job() {
    let (bob, alice) = (neighbour(), SLURM.job("alice", "-n2 -c2 --gres=gpu:a100:2"));
    alice.run("printenv SLURM_JOB_GPUS").prints(&["2,3"]);
    alice.run("probe devices").prints(&[if constrains_devices() { "3,2" } else { "3,2,1,0" }]);

    bob.run("steprun probe").prints(&["0@guest cpus=0-1 gpus=0"]);
    alice.run("steprun -n1 probe").prints(&["0@guest cpus=8-9 gpus=3,2"]);
    for ids in ["index", "uuid"] {
        alice
            .run(&format!("steprun --gpus-per-task=1 --gpu-ids={ids} probe"))
            .prints(&["0@guest cpus=8-9 gpus=3", "1@guest cpus=10-11 gpus=2"]);
    }
}
