//! The system calls that no safe wrapper covers. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

pub mod affinity;
pub mod bpf;
pub mod descriptor;
pub mod entry;
pub mod gpu_runtime;
pub mod memory_policy;
pub mod nvml;
pub mod privilege;
pub mod process;
pub mod process_handle;
pub mod terminal;

// The unwinder, linked in. Loading it as libgcc_s costs a twentieth of a launch.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}
