//! GPUs from the config's `[[gpu]]` entries.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::{major, minor};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::message::Refusal;
use steprun_plan::node::{Device, Gpu, Vendor};

use crate::machine::GpuEntry;

/// The listed GPUs, and the real ones that are left out.
///
/// An entry that names a real GPU takes the rest of its facts from `discover`: the order of the
/// entries is not the order in which the vendor's runtime counts.
pub fn gpus(
    entries: &[GpuEntry],
    discover: impl FnOnce() -> Result<Vec<Gpu>>,
) -> Result<(Vec<Gpu>, Vec<Gpu>)> {
    ensure!(entries.len() <= MAX_GPUS, "the config has more than {MAX_GPUS} [[gpu]] entries");
    let place = |entry: &GpuEntry| format!("[[gpu]] file {}", entry.file.display());
    let mut devices: Vec<Device> = Vec::new();
    for entry in entries {
        let device = device(entry).with_context(|| place(entry))?;
        if let Some(twin) = devices.iter().find(|other| other.numbers() == device.numbers()) {
            bail!(
                Refusal::bad_node(format!(
                    "{} is the same device as {}",
                    place(entry),
                    twin.file.display()
                ))
                .remedy("list each GPU once")
            );
        }
        devices.push(device);
    }
    let may_be_real = |device: &Device| {
        [Device::NVIDIA_MAJOR, Device::DRM_MAJOR].contains(&device.major)
            || device.file.starts_with("/dev/nvidia-caps")
    };
    let mut unlisted = if devices.iter().any(may_be_real) { discover()? } else { Vec::new() };
    let real_majors: Vec<u32> =
        unlisted.iter().flat_map(|gpu| &gpu.devices).map(|it| it.major).collect();
    let mut gpus = Vec::new();
    for (entry, device) in entries.iter().zip(devices) {
        // The file of a card with tiles or MIG instances stands for each of them.
        let has_device =
            |gpu: &mut Gpu| gpu.devices.iter().any(|it| it.numbers() == device.numbers());
        let mut named: Vec<Gpu> = unlisted.extract_if(.., has_device).collect();
        let is_real = !named.is_empty();
        if !is_real {
            ensure!(
                !real_majors.contains(&device.major),
                Refusal::bad_node(format!("{} is not the file of a GPU that its driver offers, or an earlier entry covers it", place(entry))).remedy("name /dev/nvidiaN or /dev/dri/renderDN, as `stepctl node` does with no entries")
            );
            named.push(Gpu { devices: vec![device], ..Gpu::default() });
        }
        for gpu in named {
            gpus.push(amended(gpu, is_real, entry).with_context(|| place(entry))?);
        }
    }
    Ok((gpus, unlisted))
}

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
    let (major, minor) = (major(status.rdev()) as u32, minor(status.rdev()) as u32);
    Ok(Device { file: entry.file.clone(), major, minor })
}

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
