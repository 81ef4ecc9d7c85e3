//! Starting real tasks: what they get, what is refused, and that a refusal leaves nothing.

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
