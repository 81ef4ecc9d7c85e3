//! The system calls that steprun needs and that neither the standard library nor `nix` wraps safely.
//!
//! The code that runs as root uses only [`bpf`] and [`fork`]. The other modules are behind the
//! feature `launch`, which that code does not ask for.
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
pub mod terminal;
