//! The inside of the `steprun` and `stepctl` programs.
//!
//! The programs are the interface. The modules are public only for this package's own tests,
//! benchmarks and fuzzers, and change without notice. `docs/architecture.md` is the map.
#![doc(hidden)]

pub mod exit;
pub mod input;
pub mod limits;
pub mod message;
pub mod sys;
pub mod units;

pub mod allocation;
pub mod config;
pub mod node;
pub mod request;

pub mod plan;

pub mod confine;
pub mod environment;
pub mod hold;
pub mod launch;
pub mod outer;
pub mod pmi;
pub mod relay;
pub mod report;
pub mod supervise;

pub mod cli;
pub mod step;
