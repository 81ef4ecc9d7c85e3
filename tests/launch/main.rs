//! Tests of starting real tasks: what the tasks get, which launches are refused, and that a refused
//! launch leaves nothing behind.

mod binding;
mod config;
mod environment;
mod failures;
mod files;
mod flags;
mod help;
mod hooks;
mod input;
mod labels;
mod multi_prog;
mod srun_manual;
