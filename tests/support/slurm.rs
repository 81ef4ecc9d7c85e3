//! Submits real Slurm jobs in the tests' virtual machine, and provides the variables of made-up
//! Slurm jobs.

use crate::managers::{Job, Manager};

pub static SLURM: Manager = Manager {
    submit: "sbatch --parsable OPTIONS script",
    show: "squeue --noheader --jobs $1",
    cancel: "scancel $1",
};

/// Starts a job of another user, which takes the first core and the first GPU of the first node.
pub fn neighbour() -> Job {
    SLURM.job("bob", "--nodelist=guest -c2 --gres=gpu:v100:1")
}

/// Whether this guest's Slurm runs with `ConstrainDevices=yes`.
pub fn constrains_devices() -> bool {
    std::fs::read_to_string("/etc/slurm/cgroup.conf").unwrap().contains("ConstrainDevices=yes")
}

/// The variables of a batch script that has one CPU and no GPU, separated by semicolons.
pub const BATCH: &str = "SLURM_JOB_ID=12;SLURM_JOB_NODELIST=n[01-02];SLURMD_NODENAME=n02;\
    SLURM_JOB_NUM_NODES=1;SLURM_CPUS_ON_NODE=1;SLURM_TASK_PID=700;SLURM_PROCID=0;SLURM_NODEID=0";
/// The variables that Slurm adds for a job that has the node's GPUs 1 and 3.
pub const TWO_GPUS: &str = "SLURM_JOB_GPUS=1,3;SLURM_GPUS_ON_NODE=2;CUDA_VISIBLE_DEVICES=1,3;\
    ROCR_VISIBLE_DEVICES=1,3;GPU_DEVICE_ORDINAL=1,3;ZE_AFFINITY_MASK=1,3";

/// A batch script's variables, in a job of two nodes.
pub const SLURM_JOB: &str = "SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=2 SLURM_JOB_NODELIST=n[1-2] \
    SLURMD_NODENAME=n1 SLURM_NODEID=0 SLURM_PROCID=0 SLURM_LOCALID=0";

/// Returns the variables of task `rank` of an `srun` step, on the second of two nodes. `layout` has
/// the number of tasks on each node.
pub fn srun(rank: usize, local_rank: usize, layout: [usize; 2]) -> String {
    let [first, second] = layout;
    format!(
        "{SLURM_JOB} SLURMD_NODENAME=n2 SLURM_NODEID=1 SLURM_STEP_ID=3 SLURM_STEP_NODELIST=n[1-2] \
         SLURM_STEP_NUM_NODES=2 SLURM_STEP_NUM_TASKS={} SLURM_STEP_TASKS_PER_NODE={first},{second} \
         SLURM_PROCID={rank} SLURM_LOCALID={local_rank}",
        first + second
    )
}
