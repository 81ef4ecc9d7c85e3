//! Decides which GPUs a step gets ([`step`]), and which of those GPUs each task gets ([`tasks`]).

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
pub use self::tasks::{
    GpuGroups, device_numbers, for_tasks, groupings, opened_by_rank, pair_with_cpus,
};
use crate::node::NodeIndex;

fn sorted(gpus: &[NodeIndex]) -> Vec<NodeIndex> {
    let mut gpus = gpus.to_vec();
    gpus.sort_unstable();
    gpus
}
