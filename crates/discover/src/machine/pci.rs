//! The PCI bus: which devices are GPUs to compute on, and what it says of them whatever their driver.

use anyhow::Result;
use steprun_plan::message::{Notice, counted};
use steprun_plan::node::Vendor;
use steprun_plan::units::CpuSet;

use super::tree::{Tree, field};

pub const DEVICES: &str = "sys/bus/pci/devices";

/// With `numa_node = -1`, the kernel gives every CPU.
pub fn near_cpus(tree: &Tree, address: &str) -> Result<CpuSet> {
    let near = tree.cpus(&format!("{DEVICES}/{address}"), ["local_cpulist", "local_cpus"])?;
    Ok(near.unwrap_or_default())
}

pub struct BusGpu {
    pub vendor: Vendor,
    pub driver: Option<String>,
    pub address: String,
}

/// A warning for the GPUs on the bus that no compute driver accounts for.
pub fn stranded(tree: &Tree, is_known: impl Fn(&str) -> bool) -> Result<Vec<Notice>> {
    let mut gpus = gpus(tree, |address| !is_known(address))?;
    // These two keep a device for a virtual machine.
    gpus.retain(|gpu| !matches!(gpu.driver.as_deref(), Some("vfio-pci" | "pci-stub")));
    Ok(gpus.chunk_by(|a, b| (a.vendor, &a.driver) == (b.vendor, &b.driver)).map(warning).collect())
}

/// The GPUs at the addresses that are wanted, in order.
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
        let read = |file: &str| tree.text(&format!("{DEVICES}/{address}/{file}"));
        let id = |file: &str| read(file).map(|text| text.as_deref().and_then(hex).unwrap_or(0));
        if is_gpu_class(id("class")? >> 8)
            && let Some(vendor) = gpu_vendor(id("vendor")?, id("device")?)
        {
            let driver =
                read("uevent")?.and_then(|text| field(&text, "DRIVER=").map(str::to_owned));
            gpus.push(BusGpu { vendor, driver, address });
        }
    }
    Ok(gpus)
}

/// The `BUS:SLOT.FUNCTION` of each device with a GPU's ids, from one file in place of hundreds.
fn suspects(tree: &Tree) -> Result<Option<Vec<String>>> {
    let suspect = |line: &str| {
        let mut columns = line.split('\t').map(hex);
        let (place, ids) = (columns.next()??, columns.next()??);
        gpu_vendor(ids >> 16, ids & 0xffff).map(|_| format!(":{}", bus_address(place)))
    };
    let table = tree.records("proc/bus/pci/devices")?;
    Ok(table.map(|table| table.lines().filter_map(suspect).collect()))
}

/// `c1:00.0`, from the kernel's packed form.
pub fn bus_address(packed: u32) -> String {
    format!("{:02x}:{:02x}.{}", packed >> 8 & 0xff, packed >> 3 & 0x1f, packed & 7)
}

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
