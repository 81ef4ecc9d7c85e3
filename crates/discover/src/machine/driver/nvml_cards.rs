//! Starts NVML, and reads the facts about a card that do not change while it runs programs. This
//! module runs only in the child process that steprun forks to call GPU drivers.

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};
use steprun_plan::node::{Part, pci_address};

use super::DriverFailure;

/// How many NVLink numbers are tried on each card. No card has this many links.
const MAX_LINKS: u32 = 64;

/// What NVML says of one NVIDIA card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub pci: Option<String>,
    /// The N of the card's `/dev/nvidiaN`. Under WSL2 a card has no such file.
    pub minor: Option<u32>,
    pub uuid: String,
    pub name: String,
    /// The PCI addresses of the GPUs and switches at the far ends of the card's NVLinks.
    pub peers: Vec<String>,
    /// Whether MIG mode is on. `None` if the card does not support MIG.
    pub is_in_mig_mode: Option<bool>,
    /// The card's MIG instances that this process can open.
    pub instances: Vec<Instance>,
    /// Whether persistence mode is on. `None` if the card has no such mode, as under WSL2.
    pub is_persistent: Option<bool>,
    /// The memory that programs can use, in bytes.
    pub size: Option<u64>,
}

/// What NVML says of one MIG instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub part: Part,
    pub uuid: String,
    /// The instance's name, which ends in its MIG profile, as in `NVIDIA A100-SXM4-40GB MIG
    /// 1g.5gb`.
    pub name: String,
}

/// Loads and initialises NVML.
pub fn start() -> Result<Nvml, DriverFailure> {
    Nvml::init().map_err(|error| match error {
        NvmlError::LibloadingError(_) => DriverFailure::NoLibrary,
        NvmlError::LibRmVersionMismatch => DriverFailure::NotStarted {
            cause:
                "NVML did not start: the library and the kernel module are of different versions"
                    .into(),
            remedy: "reload the driver, or reboot".into(),
        },
        error => DriverFailure::NotStarted {
            cause: format!("NVML did not start: {error}"),
            remedy: "see `nvidia-smi` and `dmesg`".into(),
        },
    })
}

/// Turns an error that NVML gave for one card into a message for the user.
pub fn failure(error: NvmlError) -> DriverFailure {
    DriverFailure::Error(match error {
        NvmlError::NotFound => {
            "NVML does not list it, as when a card fails to start; see `dmesg`".into()
        }
        error => format!("NVML says: {error}"),
    })
}

/// Returns how many bytes of memory programs can use on a card or a MIG instance.
pub fn size(device: &Device<'_>) -> Option<u64> {
    match device.memory_info() {
        // The driver reserves some of the GPU's memory for itself.
        Ok(memory) => Some(memory.total.saturating_sub(memory.reserved)).filter(|&size| size > 0),
        // A GPU with no memory of its own, such as DGX Spark's GB10, uses the system's.
        Err(NvmlError::NotSupported) => Some(nix::sys::sysinfo::sysinfo().ok()?.ram_total()),
        Err(_) => None,
    }
}

/// Returns the card at the address `pci`, followed by those of its MIG instances that this process
/// may see.
pub fn devices_at<'a>(
    nvml: &'a Nvml,
    pci: &str,
) -> Result<Vec<(Option<Part>, Device<'a>)>, NvmlError> {
    nvml.device_by_pci_bus_id(pci).and_then(with_instances)
}

fn with_instances(card: Device<'_>) -> Result<Vec<(Option<Part>, Device<'_>)>, NvmlError> {
    let mut devices = Vec::new();
    // A driver that is older than MIG does not have the call that counts instances.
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

/// Reads the facts about a card. Returns `None` if NVML does not let this process see the card.
pub fn describe(handle: Result<Device<'_>, NvmlError>) -> Result<Option<Card>, DriverFailure> {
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

/// Returns the PCI address at the far end of each of the card's active NVLinks.
fn peers(card: &Device<'_>) -> Vec<String> {
    let mut addresses = Vec::new();
    for number in 0..MAX_LINKS {
        let link = card.link_wrapper_for(number);
        if matches!(link.is_active(), Ok(true))
            && let Ok(remote) = link.remote_pci_info()
        {
            // An NVSwitch that the host cannot see has an address of all ones, which is kept as
            // NVML spells it.
            addresses.push(pci_address(&remote.bus_id).unwrap_or(remote.bus_id));
        }
    }
    addresses
}

/// The ids of a MIG device's GPU instance and compute instance.
#[expect(unsafe_code, reason = "nvml-wrapper lacks these calls")]
fn instance_ids(device: &Device<'_>) -> Result<(u32, u32), NvmlError> {
    let library = device.nvml().lib();
    let gpu_instance = nvml_sym(library.nvmlDeviceGetGpuInstanceId.as_ref())?;
    let compute_instance = nvml_sym(library.nvmlDeviceGetComputeInstanceId.as_ref())?;
    let mut gi = 0;
    let mut ci = 0;
    // SAFETY: the handle is valid while `device` borrows the library, and each call writes one
    // unsigned int.
    unsafe {
        nvml_try(gpu_instance(device.handle(), &mut gi))?;
        nvml_try(compute_instance(device.handle(), &mut ci))?;
    }
    Ok((gi, ci))
}
