//! NVIDIA's GPUs, from the driver's procfs. Each MIG instance of a card that has any is a GPU.

use anyhow::{Context, Result, bail, ensure};

use super::Found;
use crate::limits::MAX_GPUS;
use crate::message::{Notice, Refusal};
use crate::node::tree::{Tree, field};
use crate::node::{Device, Gpu, Part, errand, nvml};

const GPUS: &str = "proc/driver/nvidia/gpus";
const CAPABILITIES: &str = "proc/driver/nvidia/capabilities";

pub(super) fn find(tree: &Tree, found: &mut Found) -> Result<()> {
    let mut addresses = tree.list(GPUS)?;
    if addresses.is_empty() {
        return Ok(());
    }
    addresses.sort();
    let read_all = || -> Result<Vec<_>> {
        addresses.iter().map(|it| tree.text(&format!("{GPUS}/{it}/information"))).collect()
    };
    // These files wake the GPU and take the driver's lock.
    let texts = if tree.live { errand::ask("NVIDIA's driver", read_all) } else { read_all() }?;
    for (address, text) in addresses.into_iter().zip(texts) {
        let text = text.unwrap_or_default();
        let is_yes = |key| field(&text, key) == Some("Yes");
        let minor = field(&text, "Device Minor:").and_then(|minor| minor.parse().ok());
        let silence = || format!("NVIDIA's driver lists GPU {address} but does not describe it");
        match minor {
            _ if is_yes("GPU Excluded:") || is_yes("Blacklisted:") => {
                found
                    .notices
                    .push(Notice::detail(format!("NVIDIA's driver excludes GPU {address}")));
            }
            Some(minor) => {
                let card = card(&address, minor, &text);
                let instances = instances(tree, &card, minor)?;
                found.gpus.extend(if instances.is_empty() { vec![card] } else { instances });
            }
            // If CUDA counted it and we did not, every later index would be wrong.
            None if tree.live => bail!(Refusal::new(silence()).remedy(
                "see `nvidia-smi` and `dmesg`; to run without GPUs, set `gpu = []` in the config"
            )),
            None => found.notices.push(Notice::warning(silence() + ", so it is left out")),
        }
        found.accounted_for.push(address);
    }
    Ok(())
}

fn card(address: &str, minor: u32, information: &str) -> Gpu {
    let file = format!("/dev/nvidia{minor}").into();
    let is_known = |text: &&str| !text.contains('?') && !["", "Unknown"].contains(text);
    Gpu {
        pci: Some(address.into()),
        uuid: field(information, "GPU UUID:").filter(is_known).map(str::to_owned),
        devices: vec![Device { file, major: Device::NVIDIA_MAJOR, minor }],
        ..Gpu::default()
    }
    .with_model(field(information, "Model:").filter(is_known))
}

fn instances(tree: &Tree, card: &Gpu, minor: u32) -> Result<Vec<Gpu>> {
    let directory = format!("{CAPABILITIES}/gpu{minor}/mig");
    let gpu_instances = tree.numbered(&directory, "gi")?;
    if gpu_instances.is_empty() {
        return Ok(Vec::new());
    }
    let major = capability_major(tree)?;
    let capability = |directory: &str| -> Result<Device> {
        let path = format!("{directory}/access");
        let minor =
            field(&tree.required(&path)?, "DeviceFileMinor:").and_then(|it| it.parse().ok());
        let minor: u32 = minor.with_context(|| format!("{} has no minor", tree.path_of(&path)))?;
        Ok(Device { file: format!("/dev/nvidia-caps/nvidia-cap{minor}").into(), major, minor })
    };
    let mut instances = Vec::new();
    for gi in gpu_instances {
        let directory = format!("{directory}/gi{gi}");
        for ci in tree.numbered(&directory, "ci")? {
            let mut instance = Gpu { uuid: None, kind: None, ..card.part(Part::Mig { gi, ci }) };
            instance
                .devices
                .extend([capability(&directory)?, capability(&format!("{directory}/ci{ci}"))?]);
            if tree.live
                && let Some(facts) = nvml::facts_of(&instance, "name this node's MIG instances")?
            {
                instance.kind = facts.name.rsplit_once(" MIG ").map(|(_, profile)| profile.into());
                instance.model = Some(facts.name.clone());
                instance.uuid = Some(facts.uuid.clone());
            }
            instances.push(instance);
            ensure!(instances.len() <= MAX_GPUS, "it has more than {MAX_GPUS} GPUs");
        }
    }
    Ok(instances)
}

fn capability_major(tree: &Tree) -> Result<u32> {
    let devices = tree.records("proc/devices")?.unwrap_or_default();
    let major =
        devices.lines().find_map(|line| line.strip_suffix(" nvidia-caps")?.trim().parse().ok());
    major.with_context(|| {
        format!("MIG is on, but {} lacks nvidia-caps", tree.path_of("proc/devices"))
    })
}
