//! Sorts a node's GPUs into classes of about equal memory.

use std::collections::BTreeSet;

use crate::node::Node;

/// Returns each GPU's size class, indexed by node index. A GPU's class is the number of distinctly
/// larger memory sizes on the node, so the largest GPUs are in class 0. A GPU of unknown size is in
/// class 0 too.
///
/// Sizes within an eighth of each other share a class. ECC, or a driver's own reserve, takes a few
/// percent of a card's memory, and that is no reason to split a linked pair of cards.
pub fn size_classes(node: &Node) -> Vec<usize> {
    let sizes: BTreeSet<u64> = node.gpus.iter().filter_map(|gpu| Some(gpu.memory?.0)).collect();
    let mut smallest_of_class: Vec<u64> = Vec::new();
    for &size in sizes.iter().rev() {
        if smallest_of_class.last().is_none_or(|&smallest| size < smallest) {
            smallest_of_class.push(size - size / 8);
        }
    }
    let mut classes = Vec::with_capacity(node.gpus.len());
    for gpu in &node.gpus {
        let size = gpu.memory.map_or(u64::MAX, |size| size.0);
        classes.push(smallest_of_class.partition_point(|&smallest| size < smallest));
    }
    classes
}
