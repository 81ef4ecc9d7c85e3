//! The system calls that no safe wrapper covers. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

pub mod affinity;
pub mod bpf;
pub mod process_handle;
pub mod gpu_runtime;
