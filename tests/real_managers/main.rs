//! Batch jobs under real resource managers run steprun. `tests/guest/tests` provides the managers.

#[path = "../support/mod.rs"]
mod support;

mod guest_accounting;
mod guest_each_slurm;
mod guest_gridengine;
mod guest_htcondor;
mod guest_slurm_nvidia;
mod guest_slurm_two_nodes;
mod job;
mod slurm;
mod sweeps;
