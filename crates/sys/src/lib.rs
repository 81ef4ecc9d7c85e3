//! The system calls of steprun that no safe wrapper covers.
#![allow(unsafe_code)]

pub mod bpf;
#[cfg(feature = "launch")]
pub mod descriptor;
pub mod fork;
#[cfg(feature = "launch")]
pub mod placement;
#[cfg(feature = "launch")]
pub mod process;
#[cfg(feature = "launch")]
pub mod sender;
#[cfg(feature = "launch")]
pub mod terminal;
