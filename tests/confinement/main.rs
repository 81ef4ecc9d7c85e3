//! The real programs under real cgroups. The tasks try to break out.

#[path = "../support/mod.rs"]
mod support;

mod job;
mod running;

mod cases;
mod check;
mod cleanup;
mod cpus;
mod devices;
mod live;
mod memory;
mod old_kernels;
mod parents;
mod slurm;
mod users;
