//! What the programs print for people and for other programs.
#![forbid(unsafe_code)]

mod columns;
pub mod job_usage;
pub mod picture;
pub mod plan;
pub mod status;
pub mod steps;
pub mod usage;
