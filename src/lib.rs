//! The library behind `steprun`, `stepctl` and `steprun-starter`. `docs/architecture.md` describes
//! its modules.
//!
//! The programs are the interface. The modules are public only for this package's own tests,
//! benchmarks and fuzzers, and change without notice.
#![doc(hidden)]

pub mod cli;
pub mod config;
pub mod containers;
pub mod exec;
pub mod exit;
pub mod modes;
pub mod multinode;
pub mod render;
pub mod slurm;
pub mod spec;
pub mod step;
