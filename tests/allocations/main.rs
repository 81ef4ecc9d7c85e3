//! Tests of where a job's CPUs, GPUs and defaults are read from, and of what tasks are told about
//! them.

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
