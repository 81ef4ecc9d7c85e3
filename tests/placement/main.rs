//! Tests of which CPUs, GPUs and memory each task gets, as `steprun --dry-run` shows it on nodes
//! that `--topology` files describe.

mod bad_input;
mod beside_others;
mod cases;
mod cpu_binding;
mod cpu_choice;
mod cpu_counts;
mod defaults;
mod field;
mod gpu_binding;
mod gpu_choice;
mod gpu_counts;
mod gpu_following;
mod gpu_ranking;
mod gpus_with_cpus;
mod job;
mod memory;
mod recorded;
mod warnings;
