//! Tests in one job on two Slurm nodes, `guest` and `second`. The job has different CPUs and GPUs
//! on each node.

use support::managers::{Job, assert_that_cancelling_ends_every_task};
use support::slurm::{SLURM, neighbour};

const ONE_GPU_EACH: [&str; 4] = [
    "0@guest cpus=8-9 gpus=2",
    "1@guest cpus=10-11 gpus=3",
    "2@second cpus=0-1 gpus=0",
    "3@second cpus=2-3 gpus=1",
];

/// Starts a job of two nodes while another user's job is on the first node. On that node, the new
/// job therefore lands on the second socket.
fn job(shape: &str) -> Job {
    let _neighbour = neighbour();
    SLURM.job("alice", &format!("-N2 --gres=gpu:2 {shape}"))
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn one_steprun_on_each_node_gives_global_ranks() {
    let job = job("--ntasks-per-node=1 -c4");
    let launch = "srun --ntasks-per-node=1 steprun -n2 -c2 --gpus-per-task=1";
    job.run(&format!("{launch} probe")).prints(&ONE_GPU_EACH);
    job.run(&format!("{launch} sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NTASKS'"))
        .prints(&["0 0 4", "1 1 4", "2 0 4", "3 1 4"]);
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn an_srun_line_works_with_one_word_changed() {
    let job = job("--ntasks-per-node=2 -c2");
    job.run("steprun -N2 -n4 -c2 --gpus-per-task=1 probe").prints(&ONE_GPU_EACH);
    job.run("steprun -N2 -n2 --gres=none probe")
        .prints(&["0@guest cpus=8-9 gpus=", "1@second cpus=0-1 gpus="]);

    job.run("steprun -N3 probe").is_refused(&["--nodes=3"]);
    job.run("steprun -N2 -n4 --gpu-bind=map_gpu:0,2 probe").is_refused(&["out of range"]);
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn a_step_of_one_node_stays_on_this_one() {
    let job = job("--ntasks-per-node=2 -c2");
    job.run("steprun -N1 -n2 --gpus-per-task=1 probe").prints(&ONE_GPU_EACH[..2]);
}

/// The job's task count overrides `--ntasks-per-node`, so `srun` starts steprun twice on each node.
#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn more_than_one_steprun_on_a_node_is_refused() {
    let job = job("--ntasks-per-node=2 -c2");
    job.run("srun --ntasks-per-node=1 steprun -n2 probe").is_refused(&["srun"]);
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn scancel_ends_the_tasks_on_both_nodes() {
    let job = job("--ntasks-per-node=2 -c2");
    assert_that_cancelling_ends_every_task(&job, "steprun -N2 -n4 --gpus-per-task=1", 4);
}
