//! NVIDIA's GPUs, from the driver's procfs.

use anyhow::{Context, Result};

use super::Found;
use crate::node::tree::{Tree, field};
use crate::node::{Device, Gpu};

const GPUS: &str = "proc/driver/nvidia/gpus";

pub fn find(tree: &Tree, found: &mut Found) -> Result<()> {
    for address in tree.list(GPUS)? {
        let text = tree.required(&format!("{GPUS}/{address}/information"))?;
        let minor: u32 = field(&text, "Device Minor:").context("no minor")?.parse()?;
        let file = format!("/dev/nvidia{minor}").into();
        let gpu = Gpu {
            pci: Some(address),
            uuid: field(&text, "GPU UUID:").filter(|it| !it.contains('?')).map(str::to_owned),
            devices: vec![Device { file, major: Device::NVIDIA_MAJOR, minor }],
            ..Gpu::default()
        };
        found.gpus.push(gpu.with_model(field(&text, "Model:")));
    }
    Ok(())
}
