//! Starts and supervises the processes of an admitted step.

pub mod commands;
pub mod environment;
pub mod launch;
pub mod relay;
pub mod run;
pub mod supervise;
