//! Finds out what a step has to work with: the node's CPUs and GPUs ([`machine`]), and the share of
//! them that a resource manager gave the job ([`job`]).
//!
//! The sources are sysfs, procfs, the GPU drivers, exported topologies and the managers' variables.
//! The results are the plain values that the planner takes.

pub mod accounting;
pub mod cgroups;
mod fact;
pub mod flux_command;
pub mod gpu_runtime;
pub mod host_list;
pub mod input;
pub mod job;
pub mod machine;
pub mod processes;
pub mod refusal;
pub mod slurm_conf;
pub mod timed_command;
