//! Which GPUs the step gets, and which of those each task gets.

mod check;
mod choice;
mod every_choice;
mod follow;
mod map_and_mask;
pub mod part;
pub mod ranking;
mod step;
mod tasks;

pub use self::check::check_gpu_binding;
pub use self::step::for_step;
pub use self::tasks::{Lots, devices, for_tasks, opened_by_rank, pair_with_cpus, splits};
use crate::node::NodeIndex;

fn sorted(gpus: &[NodeIndex]) -> Vec<NodeIndex> {
    let mut gpus = gpus.to_vec();
    gpus.sort_unstable();
    gpus
}
