//! The list of GPUs beneath a node's picture.

use steprun_plan::message::{printable, ranges};
use steprun_plan::node::{Node, NodeIndex};

use super::boxes::{WIDTH, clipped, width};

const HEADINGS: [&str; 7] = ["GPU", "VENDOR", "TYPE", "PCI", "NEAR CPUS", "LINKED TO", "DEVICE"];
const WIDEST_CELL: usize = 30;

/// A blank line and the table, or nothing if there are no GPUs. A column that is empty is left out.
pub fn gpu_table(node: &Node) -> String {
    if node.gpus.is_empty() {
        return String::new();
    }
    let rows: Vec<[String; 7]> = node.gpu_indices().map(|index| row(node, index)).collect();
    let mut lines = vec![String::new(); 1 + rows.len()];
    for (column, heading) in HEADINGS.into_iter().enumerate() {
        let cells: Vec<String> =
            rows.iter().map(|row| clipped(&row[column], WIDEST_CELL)).collect();
        let Some(widest) = cells.iter().map(|cell| width(cell)).max().filter(|&it| it > 0) else {
            continue;
        };
        let room = widest.max(heading.len()) + 2;
        for (line, cell) in lines.iter_mut().zip([heading.to_owned()].into_iter().chain(cells)) {
            *line += &format!("{cell:room$}");
        }
    }
    lines.iter().fold("\n".into(), |table, line| table + &clipped(line.trim_end(), WIDTH) + "\n")
}

fn row(node: &Node, index: NodeIndex) -> [String; 7] {
    let gpu = &node[index];
    let device = gpu.devices.last().map(|device| printable(&device.file.to_string_lossy()));
    [
        index.to_string(),
        gpu.vendor.name().into(),
        gpu.kind.clone().unwrap_or_default(),
        gpu.address().unwrap_or_default(),
        gpu.cpus.to_string(),
        ranges(gpu.links.iter().map(|peer| peer.0)),
        device.unwrap_or_default(),
    ]
}
