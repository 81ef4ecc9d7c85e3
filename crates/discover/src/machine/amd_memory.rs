//! Reads the size and use of the memory that ROCm allocates in on an AMD GPU.

use super::pci::{DEVICES, gpu_vendor, hex};
use super::tree::Tree;

/// AMD's PCI vendor id.
pub const AMD: u32 = 0x1002;

/// Returns the PCI device id of the card at a PCI address.
pub fn device_id(tree: &Tree, address: &str) -> Option<u32> {
    hex(&tree.text(&format!("{DEVICES}/{address}/device")).ok()??)
}

/// Reads the `total` or `used` bytes of the memory in which ROCm allocates on the card at
/// `address`.
///
/// That is VRAM, but an APU's VRAM is only what the firmware has set aside, often 512M. Where the
/// system memory that an APU may map (GTT) is larger, the kernel gives ROCm that instead.
pub fn memory_figure(tree: &Tree, address: &str, figure: &str) -> Option<u64> {
    let is_apu = device_id(tree, address).is_some_and(|id| gpu_vendor(AMD, id).is_none());
    let uses_gtt = is_apu
        && pool_figure(tree, address, "gtt", "total") > pool_figure(tree, address, "vram", "total");
    pool_figure(tree, address, if uses_gtt { "gtt" } else { "vram" }, figure)
}

fn pool_figure(tree: &Tree, address: &str, pool: &str, figure: &str) -> Option<u64> {
    tree.number(&format!("{DEVICES}/{address}/mem_info_{pool}_{figure}"))
}
