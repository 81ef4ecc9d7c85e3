//! In a Slurm job, a step of steprun is a step of Slurm. These run real jobs on the guest's two
//! nodes, with accounting, on cgroup v1 and v2.

#[path = "../support/mod.rs"]
mod support;

mod guest_steps {
    mod cluster;
    mod like_srun;
    mod own_rules;
}
