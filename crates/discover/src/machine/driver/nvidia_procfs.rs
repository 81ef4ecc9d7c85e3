//! Reads those files of NVIDIA's procfs that are needed both to discover GPUs and by the child
//! process that calls GPU drivers.

use anyhow::Result;

use crate::machine::tree::Tree;

pub const GPUS: &str = "proc/driver/nvidia/gpus";

/// Returns the text of a card's `information` file, which is empty if there is no such file.
pub fn information(tree: &Tree, address: &str) -> Result<String> {
    Ok(tree.text(&format!("{GPUS}/{address}/information"))?.unwrap_or_default())
}

/// Whether the card's memory is online as a NUMA node, as on Grace Hopper.
pub fn has_numa_memory(tree: &Tree, address: &str) -> bool {
    tree.has(&format!("{GPUS}/{address}/numa_status"))
}
