//! Reads sysfs, the GPU drivers, exports and the resource managers' variables into the planner's values.

pub mod accounting;
pub mod brackets;
pub mod flux_command;
pub mod gpu_runtime;
pub mod input;
pub mod job;
pub mod machine;
pub mod processes;
pub mod refusal;
pub mod slurm_conf;
pub mod timed_command;
