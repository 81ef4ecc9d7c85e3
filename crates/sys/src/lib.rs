//! The system calls that steprun needs and that neither the standard library nor `nix` wraps safely.
//!
//! `steprun-helper` uses only [`bpf`] and [`fork`]. The other modules are behind the feature
//! `launch`, which the helper does not ask for.
#![allow(unsafe_code)]

pub mod bpf;
#[cfg(feature = "launch")]
pub mod descriptor;
#[cfg(feature = "launch")]
pub mod directory_watch;
pub mod fork;
#[cfg(feature = "launch")]
pub mod placement;
#[cfg(feature = "launch")]
pub mod process;
#[cfg(feature = "launch")]
pub mod sender;
#[cfg(feature = "launch")]
pub mod shared_memory;
#[cfg(feature = "launch")]
pub mod startup;
#[cfg(feature = "launch")]
pub mod terminal;
