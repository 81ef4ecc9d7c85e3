//! Which GPUs the step gets, and which of those each task gets.

mod choice;
mod follow;
mod map_and_mask;
mod step;
mod tasks;

pub use step::for_step;
pub use tasks::{for_tasks, pair_with_cpus};

use crate::node::Gpu;

/// Whether `gpu` is of the type that a count names.
fn is_of_kind(gpu: &Gpu, kind: Option<&str>) -> bool {
    kind.is_none_or(|kind| gpu.kind.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(kind)))
}
