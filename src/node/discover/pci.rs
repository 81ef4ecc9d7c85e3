//! What the PCI bus says of a GPU, whatever its driver.

use anyhow::Result;

use crate::node::tree::Tree;
use crate::units::CpuSet;

pub const DEVICES: &str = "sys/bus/pci/devices";

/// With `numa_node = -1`, the kernel gives every CPU.
pub fn near_cpus(tree: &Tree, address: &str) -> Result<CpuSet> {
    let near = tree.cpus(&format!("{DEVICES}/{address}"), ["local_cpulist", "local_cpus"])?;
    Ok(near.unwrap_or_default())
}
