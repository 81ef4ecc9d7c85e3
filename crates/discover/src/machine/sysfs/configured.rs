//! Makes the node's GPUs from the `[[gpu]]` entries of the config.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::{major, minor};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::message::Refusal;
use steprun_plan::node::{Device, Gpu, Vendor};

use crate::machine::GpuEntry;

/// Returns the GPUs that the config's `[[gpu]]` entries list, and the machine's real GPUs that the
/// entries leave out.
///
/// An entry that names a real GPU's device file takes its other facts from `discover`. The entries
/// alone are not enough, since their order need not be the order in which the vendor's runtime
/// counts.
pub fn gpus(
    entries: &[GpuEntry],
    discover: impl FnOnce() -> Result<Vec<Gpu>>,
) -> Result<(Vec<Gpu>, Vec<Gpu>)> {
    ensure!(entries.len() <= MAX_GPUS, "the config has more than {MAX_GPUS} [[gpu]] entries");
    let mut devices: Vec<Device> = Vec::new();
    for entry in entries {
        let device = device(entry).with_context(|| entry_name(entry))?;
        if let Some(twin) = devices.iter().find(|other| other.numbers() == device.numbers()) {
            let name = entry_name(entry);
            let cause = if twin.file == entry.file {
                format!("the config has {name} twice")
            } else {
                format!("{name} is the same device as {}", twin.file.display())
            };
            bail!(Refusal::bad_node(cause).remedy("list each GPU once"));
        }
        devices.push(device);
    }
    let mut unlisted = if devices.iter().any(may_be_real) { discover()? } else { Vec::new() };
    let real_majors: Vec<u32> =
        unlisted.iter().flat_map(|gpu| &gpu.devices).map(|it| it.major).collect();
    let mut gpus = Vec::new();
    for (entry, device) in entries.iter().zip(devices) {
        // The device file of a card with tiles or MIG instances stands for all of the card's tiles
        // or instances.
        let mut named: Vec<Gpu> = unlisted
            .extract_if(.., |gpu| gpu.devices.iter().any(|own| own.numbers() == device.numbers()))
            .collect();
        let is_real = !named.is_empty();
        if !is_real {
            ensure!(
                !real_majors.contains(&device.major),
                Refusal::bad_node(format!("{} is not the file of a GPU that its driver offers, or an earlier entry covers it", entry_name(entry))).remedy("name /dev/nvidiaN or /dev/dri/renderDN, as `stepctl node` does with no entries")
            );
            named.push(Gpu { devices: vec![device], ..Gpu::default() });
        }
        for gpu in named {
            gpus.push(amended(gpu, is_real, entry).with_context(|| entry_name(entry))?);
        }
    }
    Ok((gpus, unlisted))
}

/// Returns the words by which messages refer to a `[[gpu]]` entry of the config.
fn entry_name(entry: &GpuEntry) -> String {
    format!("[[gpu]] file {}", entry.file.display())
}

/// Whether the device file could belong to a GPU driver, so that asking the drivers for their GPUs
/// is worth its cost.
fn may_be_real(device: &Device) -> bool {
    [Device::NVIDIA_MAJOR, Device::DRM_MAJOR].contains(&device.major)
        || device.file.starts_with("/dev/nvidia-caps")
}

/// Looks up the device numbers of the file that a `[[gpu]]` entry of the config names.
fn device(entry: &GpuEntry) -> Result<Device> {
    let status = match fs::metadata(&entry.file) {
        Ok(status) => status,
        Err(error) => bail!(
            Refusal::bad_node(error.to_string())
                .remedy("correct the entry, or load the GPU's driver")
        ),
    };
    ensure!(
        status.file_type().is_char_device(),
        Refusal::bad_node("it is not a character device")
            .remedy("name the GPU's device file, such as /dev/nvidia0")
    );
    Ok(Device {
        file: entry.file.clone(),
        major: major(status.rdev()) as u32,
        minor: minor(status.rdev()) as u32,
    })
}

/// Overrides the facts about `gpu` with those that its `[[gpu]]` entry in the config states.
/// `is_real` says that a driver described the GPU.
fn amended(mut gpu: Gpu, is_real: bool, entry: &GpuEntry) -> Result<Gpu> {
    if let Some(name) = &entry.vendor {
        let vendor = Vendor::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(name));
        let vendor =
            vendor.with_context(|| format!("vendor {name:?} is not nvidia, amd or intel"))?;
        ensure!(!is_real || vendor == gpu.vendor, "it is {}'s, not {name}'s", gpu.vendor.name());
        gpu.vendor = vendor;
    }
    gpu.kind = entry.kind.clone().or(gpu.kind);
    gpu.memory = entry.memory.or(gpu.memory);
    gpu.cpus = entry.cpus.clone().unwrap_or(gpu.cpus);
    Ok(gpu)
}
