//! The table of GPUs that `stepctl node` prints beneath the node's picture.

use steprun_plan::message::{printable, ranges};
use steprun_plan::node::{Node, NodeIndex};

use super::boxes::clipped;
use super::screen_width;
use crate::render::table::columns_within;

const HEADER: [&str; 7] = ["GPU", "VENDOR", "TYPE", "PCI", "NEAR CPUS", "LINKED TO", "DEVICE"];

/// The most characters of a cell that the table of GPUs in `stepctl node` shows. A list of CPUs can
/// be far longer.
const WIDEST_CELL: usize = 30;

/// Returns a blank line and the table of the node's GPUs, or nothing if the node has no GPUs.
pub fn gpu_table(node: &Node) -> String {
    if node.gpus.is_empty() {
        return String::new();
    }
    let rows = node.gpu_indices().map(|index| row(node, index));
    format!("\n{}", columns_within(Some(screen_width() as u16), HEADER, rows))
}

fn row(node: &Node, index: NodeIndex) -> [String; 7] {
    let gpu = &node[index];
    let device = gpu.devices.last().map(|device| device.file.display().to_string());
    let cells = [
        index.to_string(),
        gpu.vendor.name().into(),
        gpu.kind.clone().unwrap_or_default(),
        gpu.address().unwrap_or_default(),
        gpu.cpus.to_string(),
        ranges(gpu.links.iter().map(|peer| peer.0)),
        device.unwrap_or_default(),
    ];
    cells.map(|cell| clipped(&printable(&cell), WIDEST_CELL))
}
