//! Which PCI devices are GPUs to compute on, and not a BMC, a display adapter or integrated graphics.

use super::Vendor;

pub const INTEL: u32 = 0x8086;

/// The vendor, if these ids could be such a GPU's. Its class must also be a GPU's.
pub fn gpu_vendor(vendor: u32, device: u32) -> Option<Vendor> {
    match (vendor, device) {
        (0x10de, _) => Some(Vendor::Nvidia),
        // Outside these are the graphics in Ryzen CPUs, and the ES1000 of old servers.
        (0x1002, 0x6000..0x9000) => Some(Vendor::Amd),
        // Ponte Vecchio, DG1, Alchemist and Battlemage.
        (INTEL, 0x0b60..=0x0bdf | 0x4905..=0x4909 | 0x5690..=0x56ff | 0xe200..=0xe2ff) => {
            Some(Vendor::Intel)
        }
        _ => None,
    }
}

/// `class` is the class and subclass: a display controller or a processing accelerator.
pub fn is_gpu_class(class: u32) -> bool {
    class >> 8 == 0x03 || class == 0x1200
}

/// Intel's drivers do not name the model.
pub fn intel_model(device: u32) -> Option<&'static str> {
    match device {
        0x0bd5 | 0x0bd6 => Some("Intel Data Center GPU Max 1550"),
        0x0bda => Some("Intel Data Center GPU Max 1100"),
        0x56c0 => Some("Intel Data Center GPU Flex 170"),
        0x56c1 => Some("Intel Data Center GPU Flex 140"),
        _ => None,
    }
}

/// A hexadecimal id, with or without `0x`.
pub fn hex(text: &str) -> Option<u32> {
    u32::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

/// `10de:1db1`.
pub fn id_pair(text: &str) -> Option<(u32, u32)> {
    let (vendor, device) = text.split_once(':')?;
    hex(vendor).zip(hex(device))
}
