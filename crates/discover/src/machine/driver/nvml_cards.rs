//! Starting NVML, and what it says of a card that stays the same. Only the driver process calls this.

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};
use steprun_plan::node::{Part, pci_address};

use super::Failure;

/// More than any GPU has; NVML refuses the first number past a GPU's last.
const MAX_LINKS: u32 = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub pci: Option<String>,
    /// WSL2 has none.
    pub minor: Option<u32>,
    pub uuid: String,
    pub name: String,
    /// The addresses of the GPUs and switches at the far ends of its NVLinks.
    pub peers: Vec<String>,
    /// `None` if it has no such mode.
    pub is_in_mig_mode: Option<bool>,
    /// Those that this process can open.
    pub instances: Vec<Instance>,
    /// `None` if it has no persistence mode, as under WSL2.
    pub is_persistent: Option<bool>,
    /// The memory that programs can use, in bytes.
    pub size: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub part: Part,
    pub uuid: String,
    /// It ends in the profile: `NVIDIA A100-SXM4-40GB MIG 1g.5gb`.
    pub name: String,
}

pub fn start() -> Result<Nvml, Failure> {
    Nvml::init().map_err(|error| match error {
        NvmlError::LibloadingError(_) => Failure::NoLibrary,
        NvmlError::LibRmVersionMismatch => Failure::Error(
            "NVML did not start: the library and the kernel module are of different versions\n\
             reload the driver, or reboot"
                .into(),
        ),
        error => {
            Failure::Error(format!("NVML did not start: {error}\nsee `nvidia-smi` and `dmesg`"))
        }
    })
}

/// Words an error that NVML gave for one card.
pub fn failure(error: NvmlError) -> Failure {
    Failure::Error(match error {
        NvmlError::NotFound => {
            "NVML does not list it, as when a card fails to start; see `dmesg`".into()
        }
        error => format!("NVML says: {error}"),
    })
}

/// Returns how many bytes of memory programs can use on a card or a MIG instance.
pub fn size(device: &Device<'_>) -> Option<u64> {
    match device.memory_info() {
        // The driver keeps some for itself.
        Ok(memory) => Some(memory.total.saturating_sub(memory.reserved)).filter(|&size| size > 0),
        // A GPU with no memory of its own, such as DGX Spark's GB10, uses the system's.
        Err(NvmlError::NotSupported) => Some(nix::sys::sysinfo::sysinfo().ok()?.ram_total()),
        Err(_) => None,
    }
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

/// `None` if NVML keeps the card from this process.
pub fn describe(handle: Result<Device<'_>, NvmlError>) -> Result<Option<Card>, Failure> {
    match handle.and_then(card) {
        Ok(card) => Ok(Some(card)),
        Err(NvmlError::NoPermission | NvmlError::InvalidArg) => Ok(None),
        Err(error) => Err(failure(error)),
    }
}

fn card(device: Device<'_>) -> Result<Card, NvmlError> {
    let mut card = Card {
        pci: device.pci_info().ok().and_then(|pci| pci_address(&pci.bus_id)),
        minor: device.minor_number().ok(),
        uuid: device.uuid()?,
        name: device.name()?,
        peers: peers(&device),
        is_in_mig_mode: device.mig_mode().ok().map(|mode| mode.current != 0),
        instances: Vec::new(),
        is_persistent: device.is_in_persistent_mode().ok(),
        size: size(&device),
    };
    for (part, device) in with_instances(device)? {
        let Some(part) = part else { continue };
        card.instances.push(Instance { part, uuid: device.uuid()?, name: device.name()? });
    }
    Ok(card)
}

fn peers(card: &Device<'_>) -> Vec<String> {
    let links = (0..MAX_LINKS).map(|number| card.link_wrapper_for(number));
    let active = links.filter(|link| matches!(link.is_active(), Ok(true)));
    // A switch that the host cannot see has an address of all ones.
    let address = |bus_id: String| pci_address(&bus_id).unwrap_or(bus_id);
    active.filter_map(|link| link.remote_pci_info().ok()).map(|it| address(it.bus_id)).collect()
}

/// The ids of a MIG device's GPU instance and compute instance.
#[expect(unsafe_code, reason = "nvml-wrapper lacks these calls")]
fn instance_ids(device: &Device<'_>) -> Result<(u32, u32), NvmlError> {
    let library = device.nvml().lib();
    let gpu_instance = nvml_sym(library.nvmlDeviceGetGpuInstanceId.as_ref())?;
    let compute_instance = nvml_sym(library.nvmlDeviceGetComputeInstanceId.as_ref())?;
    let (mut gi, mut ci) = (0, 0);
    // SAFETY: the handle is valid while `device` borrows the library, and each call writes one
    // unsigned int.
    unsafe {
        nvml_try(gpu_instance(device.handle(), &mut gi))?;
        nvml_try(compute_instance(device.handle(), &mut ci))?;
    }
    Ok((gi, ci))
}
