//! Slurm's commands, and the guest's own choices.

use crate::job::{Job, Manager};

pub static SLURM: Manager = Manager {
    submit: "sbatch --parsable OPTIONS script",
    show: "squeue --noheader --jobs $1",
    cancel: "scancel $1",
};

/// Another user's job, which has the first core and the first GPU of the first node.
pub fn neighbour() -> Job {
    SLURM.job("bob", "--nodelist=guest -c2 --gres=gpu:v100:1")
}

pub fn constrains_devices() -> bool {
    std::fs::read_to_string("/etc/slurm/cgroup.conf").unwrap().contains("ConstrainDevices=yes")
}
