//! What only NVML knows of NVIDIA's GPUs. Starting it can take seconds, so it is asked only when
//! the answer is needed, at most once, and from a child process.

use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use super::names::pci_address;
use super::{Gpu, Part, errand};
use crate::message::Refusal;
use crate::sys::nvml::instance_ids;

/// More than any GPU has; NVML refuses the first number past a GPU's last.
const MAX_LINKS: u32 = 64;

/// A card or a MIG instance. NVML shows only those that this process can open.
#[derive(Serialize, Deserialize)]
pub struct Facts {
    pci: String,
    part: Option<Part>,
    pub uuid: String,
    /// For a MIG instance, it ends in the profile: `NVIDIA A100-SXM4-40GB MIG 1g.5gb`.
    pub name: String,
    /// The addresses of the GPUs and switches at the far ends of its NVLinks.
    pub peers: Vec<String>,
    pub is_in_mig_mode: bool,
}

/// `purpose` completes "NVML is needed to".
pub fn facts_of(gpu: &Gpu, purpose: &str) -> Result<Option<&'static Facts>, Refusal> {
    static ANSWER: OnceLock<Result<Vec<Facts>, String>> = OnceLock::new();
    let ask = || errand::ask("NVIDIA's driver", survey).map_err(|error| format!("{error:#}"));
    match ANSWER.get_or_init(ask) {
        Ok(all) => {
            Ok(all.iter().find(|it| Some(&it.pci) == gpu.pci.as_ref() && it.part == gpu.part))
        }
        Err(cause) => {
            let refusal = Refusal::new(format!("NVML is needed to {purpose}"));
            Err(cause.lines().fold(refusal, Refusal::detail))
        }
    }
}

pub fn start() -> Result<Nvml> {
    Nvml::init().map_err(|error| match error {
        NvmlError::LibloadingError(_) => {
            anyhow!("libnvidia-ml.so.1 cannot be loaded\ninstall the driver's libraries")
        }
        NvmlError::LibRmVersionMismatch => anyhow!(
            "the library and the kernel module are of different versions\nreload the driver, or reboot"
        ),
        error => anyhow!("it did not start: {error}\nsee `nvidia-smi` and `dmesg`"),
    })
}

/// The card at `pci`, then its MIG instances, as far as this process may see them.
pub fn devices_at<'a>(
    nvml: &'a Nvml,
    pci: &str,
) -> Result<Vec<(Option<Part>, Device<'a>)>, NvmlError> {
    nvml.device_by_pci_bus_id(pci).and_then(with_instances)
}

fn with_instances(card: Device<'_>) -> Result<Vec<(Option<Part>, Device<'_>)>, NvmlError> {
    let mut devices = Vec::new();
    // A driver older than MIG lacks the call.
    for slot in 0..card.mig_device_count().unwrap_or(0) {
        match card.mig_device_by_index(slot) {
            Ok(instance) => {
                let (gi, ci) = instance_ids(&instance)?;
                devices.push((Some(Part::Mig { gi, ci }), instance));
            }
            Err(NvmlError::NotFound | NvmlError::NotSupported | NvmlError::NoPermission) => {}
            Err(error) => return Err(error),
        }
    }
    devices.insert(0, (None, card));
    Ok(devices)
}

fn survey() -> Result<Vec<Facts>> {
    let nvml = start()?;
    let mut all = Vec::new();
    for index in 0..nvml.device_count().context("it cannot count the GPUs")? {
        match nvml.device_by_index(index).and_then(describe) {
            Ok(facts) => all.extend(facts),
            Err(NvmlError::NoPermission) => {}
            Err(error) => {
                return Err(anyhow!("its GPU {index}: {error}\nsee `nvidia-smi` and `dmesg`"));
            }
        }
    }
    Ok(all)
}

fn describe(card: Device<'_>) -> Result<Vec<Facts>, NvmlError> {
    let pci = pci_address(&card.pci_info()?.bus_id).unwrap_or_default();
    let is_in_mig_mode = card.mig_mode().is_ok_and(|mode| mode.current != 0);
    let describe = |(part, device): (Option<Part>, Device<'_>)| {
        let peers = if part.is_none() { peers(&device) } else { Vec::new() };
        let (uuid, name) = (device.uuid()?, device.name()?);
        Ok(Facts { pci: pci.clone(), part, uuid, name, peers, is_in_mig_mode })
    };
    with_instances(card)?.into_iter().map(describe).collect()
}

fn peers(card: &Device<'_>) -> Vec<String> {
    let links = (0..MAX_LINKS).map(|number| card.link_wrapper_for(number));
    let active = links.filter(|link| matches!(link.is_active(), Ok(true)));
    // A switch that the host cannot see has an address of all ones.
    let address = |bus_id: String| pci_address(&bus_id).unwrap_or(bus_id);
    active.filter_map(|link| link.remote_pci_info().ok()).map(|it| address(it.bus_id)).collect()
}
