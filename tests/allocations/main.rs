//! Where the job's CPUs, GPUs and defaults come from, and what tasks are told of them.

extern crate support;

mod containers;
mod file;
mod managers;
mod nested;
mod outside_jobs;

use steprun_plan::units::CpuSet;
use support::slurm;
use support::variables::{WithVariables, four_gpus, host, job, visible};

fn our_cpus() -> CpuSet {
    steprun_discover::job::affinity().unwrap()
}

fn first_cpu() -> usize {
    our_cpus().first().unwrap()
}
