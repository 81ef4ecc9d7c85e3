//! Finds the compute GPUs on the PCI bus, whether or not a driver is loaded for them.

use anyhow::Result;
use steprun_plan::message::{Notice, counted};
use steprun_plan::node::Vendor;
use steprun_plan::units::CpuSet;

use super::tree::{Tree, field};

pub const DEVICES: &str = "sys/bus/pci/devices";

/// Returns the CPUs that are local to the PCI device at `address`. For a device with `numa_node =
/// -1`, the kernel gives every CPU.
pub fn near_cpus(tree: &Tree, address: &str) -> Result<CpuSet> {
    let near = tree.cpus(&format!("{DEVICES}/{address}"), ["local_cpulist", "local_cpus"])?;
    Ok(near.unwrap_or_default())
}

/// A GPU as the PCI bus shows it, with the name of the kernel driver that is bound to it.
pub struct BusGpu {
    pub vendor: Vendor,
    pub driver: Option<String>,
    pub address: String,
}

/// Returns warnings about the GPUs that are on the PCI bus but that no compute driver offers.
/// `is_known` says whether a driver has accounted for the GPU at an address.
pub fn stranded(tree: &Tree, is_known: impl Fn(&str) -> bool) -> Result<Vec<Notice>> {
    let mut gpus = gpus(tree, |address| !is_known(address))?;
    // The drivers vfio-pci and pci-stub reserve a device for a virtual machine on purpose.
    gpus.retain(|gpu| !matches!(gpu.driver.as_deref(), Some("vfio-pci" | "pci-stub")));
    Ok(gpus.chunk_by(|a, b| (a.vendor, &a.driver) == (b.vendor, &b.driver)).map(warning).collect())
}

/// Returns the GPUs on the PCI bus whose addresses pass `is_wanted`, sorted by address.
pub fn gpus(tree: &Tree, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<BusGpu>> {
    let suspects = suspects(tree)?;
    if suspects.as_ref().is_some_and(Vec::is_empty) {
        return Ok(Vec::new());
    }
    let mut addresses = tree.list(DEVICES)?;
    addresses.retain(|address| {
        is_wanted(address)
            && suspects.as_ref().is_none_or(|all| all.iter().any(|it| address.ends_with(it)))
    });
    addresses.sort();
    let mut gpus = Vec::new();
    for address in addresses {
        if is_gpu_class(hex_file(tree, &address, "class")? >> 8)
            && let Some(vendor) =
                gpu_vendor(hex_file(tree, &address, "vendor")?, hex_file(tree, &address, "device")?)
        {
            let driver = tree
                .text(&format!("{DEVICES}/{address}/uevent"))?
                .and_then(|text| field(&text, "DRIVER=").map(str::to_owned));
            gpus.push(BusGpu { vendor, driver, address });
        }
    }
    Ok(gpus)
}

/// Reads a hexadecimal id from a PCI device's sysfs directory. A missing id is 0.
fn hex_file(tree: &Tree, address: &str, file: &str) -> Result<u32> {
    let text = tree.text(&format!("{DEVICES}/{address}/{file}"))?;
    Ok(text.as_deref().and_then(hex).unwrap_or(0))
}

/// Returns the `:BUS:SLOT.FUNCTION` of each device whose ids could be a GPU's, or `None` if there
/// is no `/proc/bus/pci/devices`. Reading that one file saves reading hundreds in sysfs.
fn suspects(tree: &Tree) -> Result<Option<Vec<String>>> {
    let Some(table) = tree.records("proc/bus/pci/devices")? else { return Ok(None) };
    let mut suspects = Vec::new();
    for line in table.lines() {
        let mut columns = line.split('\t').map(hex);
        if let Some(location) = columns.next().flatten()
            && let Some(ids) = columns.next().flatten()
            && gpu_vendor(ids >> 16, ids & 0xffff).is_some()
        {
            suspects.push(format!(":{}", bus_address(location)));
        }
    }
    Ok(Some(suspects))
}

/// Spells the bus, slot and function that the kernel packs into one number, as in `c1:00.0`.
pub fn bus_address(packed: u32) -> String {
    format!("{:02x}:{:02x}.{}", packed >> 8 & 0xff, packed >> 3 & 0x1f, packed & 7)
}

/// Returns the warning about unusable GPUs that all have the same vendor and kernel driver.
fn warning(alike: &[BusGpu]) -> Notice {
    let BusGpu { vendor, driver, address: first } = &alike[0];
    let gpus = counted(alike.len(), &format!("{} GPU", vendor.name()));
    let more = if alike.len() > 1 { ", ..." } else { "" };
    let cause = match driver {
        Some(driver) => format!("the {driver} driver offers no compute device"),
        None => "no driver is loaded".into(),
    };
    Notice::warning(format!(
        "{gpus} ({first}{more}) cannot be used: {cause}; load {}'s driver, or set `gpu = []` in the config",
        vendor.name()
    ))
}

/// Intel's PCI vendor id.
pub const INTEL: u32 = 0x8086;

/// Returns the GPU vendor, if these PCI vendor and device ids could be those of a GPU to compute
/// on. The caller must still check the device's class with [`is_gpu_class`].
pub fn gpu_vendor(vendor: u32, device: u32) -> Option<Vendor> {
    match (vendor, device) {
        (0x10de, _) => Some(Vendor::Nvidia),
        // AMD's device ids outside this range are the graphics in Ryzen CPUs, and the ES1000
        // display chip of old servers.
        (0x1002, 0x6000..0x9000) => Some(Vendor::Amd),
        // The ranges are Intel's discrete GPUs: Ponte Vecchio, DG1, Alchemist and Battlemage.
        (INTEL, 0x0b60..=0x0bdf | 0x4905..=0x4909 | 0x5690..=0x56ff | 0xe200..=0xe2ff) => {
            Some(Vendor::Intel)
        }
        _ => None,
    }
}

/// Whether a PCI class and subclass are those of a display controller or a processing accelerator.
pub fn is_gpu_class(class: u32) -> bool {
    class >> 8 == 0x03 || class == 0x1200
}

/// Returns the model name for the PCI device id of an Intel GPU. Intel's drivers do not report the
/// model.
pub fn intel_model(device: u32) -> Option<&'static str> {
    match device {
        0x0bd5 | 0x0bd6 => Some("Intel Data Center GPU Max 1550"),
        0x0bda => Some("Intel Data Center GPU Max 1100"),
        0x56c0 => Some("Intel Data Center GPU Flex 170"),
        0x56c1 => Some("Intel Data Center GPU Flex 140"),
        _ => None,
    }
}

/// Parses a hexadecimal number, with or without `0x`.
pub fn hex(text: &str) -> Option<u32> {
    u32::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

/// Parses a PCI vendor and device id, as in `10de:1db1`.
pub fn id_pair(text: &str) -> Option<(u32, u32)> {
    let (vendor, device) = text.split_once(':')?;
    hex(vendor).zip(hex(device))
}
