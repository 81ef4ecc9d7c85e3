//! Tests of steprun with Slurm. The tests in `variables` and `stand_ins` run anywhere, and most of
//! the others run real jobs in a virtual machine.

mod comparison;
mod plugin;

/// Tests of how steprun reads a job and its defaults from the variables that Slurm sets.
mod variables {
    mod gpu_types;
    mod job;
    mod task_flags;
    mod tasks;
}

/// Tests of how steprun calls Slurm's commands, with scripts in place of `srun`, `scontrol` and
/// `sacct`.
mod stand_ins {
    mod sacct;
    mod sweeps;
    mod through_srun;
}

/// Tests of steprun in the batch scripts of real Slurm jobs.
mod jobs {
    mod accounting;
    mod confinement;
    mod logins;
    mod nvidia;
    mod one_node;
    mod parallel;
    mod sweeps;
    mod two_nodes;
}

/// Tests that in a real Slurm job, each step of steprun is also a step of Slurm.
mod steps {
    mod cluster;
    mod like_srun;
    mod own_rules;
}
