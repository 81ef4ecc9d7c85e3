//! An even share of the job's CPUs shrinks where tasks must be beside their GPUs, and one socket
//! has more of the GPUs than of the CPUs.

use super::arrange::{Layout, lay_out, off_socket};
use super::share::{self, Share};
use crate::node::NodeIndex;
use crate::plan::context::Context;
use crate::plan::gpus::are_closest;
use crate::plan::shape::{Binding, Shape};
use crate::request::value;
use crate::units::CpuSet;

/// `lay_out`, with the largest share that meets `enforce-binding`, or that leaves `closest` no
/// task to move to another GPU. For the second, the share is at most halved.
pub fn lay_out_beside(
    context: &Context,
    shape: &Shape,
    share: &Share,
    step_gpus: &[NodeIndex],
    lots: &[Vec<NodeIndex>],
    cpus: &CpuSet,
) -> Option<Layout> {
    let (tasks, follows_gpus) = lay_out(context, shape, share, lots, cpus)?;
    let least = match value(&shape.binding).filter(|_| follows_gpus) {
        Some(_) if off_socket(context, &tasks, lots).is_some() => 1,
        Some(Binding::Closest) if !are_closest(context, step_gpus, &tasks, lots) => {
            tasks[0].len().div_ceil(2)
        }
        _ => return Some((tasks, follows_gpus)),
    };

    let on_sockets = |share: &Share| {
        let is_on = |(cpus, lot): (&CpuSet, &Vec<NodeIndex>)| {
            let sockets = context.sockets_of(lot);
            sockets.is_empty() || cpus.is_subset(&sockets)
        };
        lay_out(context, shape, share, lots, cpus)
            .filter(|(tasks, _)| tasks.iter().zip(lots).all(is_on))
    };
    let shares = share::smaller(context, shape, share);
    let largest = shares.get(shares.partition_point(|share| on_sockets(share).is_none()));
    let smaller = largest.and_then(on_sockets).filter(|(tasks, _)| tasks[0].len() >= least);
    smaller.or(Some((tasks, follows_gpus)))
}
