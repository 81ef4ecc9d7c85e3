//! The inside of steprun's programs. `docs/architecture.md` is the map.
//!
//! The programs are the interface. The modules are public only for this package's own tests,
//! benchmarks and fuzzers, and change without notice.
#![doc(hidden)]

pub mod admit;
pub mod cli;
pub mod commands;
pub mod config;
pub mod confine;
pub mod containers;
pub mod detach;
pub mod environment;
pub mod exit;
pub mod facts;
pub mod gpu_state;
pub mod launch;
pub mod logger;
pub mod options;
pub mod outer;
pub mod parallel;
pub mod per_rank;
pub mod pmi;
pub mod relay;
pub mod report;
pub mod run;
pub mod slurm;
pub mod slurm_hooks;
pub mod starter;
pub mod step;
pub mod supervise;
pub mod sweep;
pub mod user;
