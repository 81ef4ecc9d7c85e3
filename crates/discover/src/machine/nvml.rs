//! What only NVML knows of NVIDIA's cards. Starting it can take seconds, so it is asked only when
//! the answer is needed, and through the driver process.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::node::{Gpu, Part, pci_address};

use super::driver::{self, Failure, Patience, Question};
use super::nvml_cache;

/// More than any GPU has; NVML refuses the first number past a GPU's last.
const MAX_LINKS: u32 = 64;
/// MIG mode can be turned on at any time, and in persistence mode asking again is cheap.
const MIG_MODE_LIFETIME: Duration = Duration::from_secs(60);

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

/// A card, or what is wrong with it.
pub type Answer = Result<Card, Failure>;

/// NVML's answers, by PCI address.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answers {
    /// Where they are kept for later launches.
    pub cache_directory: Option<PathBuf>,
    known: OnceLock<Result<BTreeMap<String, Answer>, String>>,
}

impl Answers {
    /// Only the first call asks. The error is why NVML answers for no card.
    pub(super) fn about(
        &self,
        addresses: impl FnOnce() -> Vec<String>,
    ) -> Result<&BTreeMap<String, Answer>, &String> {
        let ask = || self.ask(addresses()).map_err(|error| format!("{error:#}"));
        self.known.get_or_init(ask).as_ref()
    }

    fn ask(&self, mut addresses: Vec<String>) -> Result<BTreeMap<String, Answer>> {
        let directory = self.cache_directory.as_deref();
        let (mut cards, age): (BTreeMap<String, Card>, _) =
            directory.and_then(nvml_cache::read).unwrap_or_default();
        cards.retain(|_, it| {
            age <= MIG_MODE_LIFETIME
                || it.is_persistent != Some(true)
                || it.is_in_mig_mode.is_none()
        });
        let mut known: BTreeMap<_, _> =
            cards.into_iter().map(|(pci, card)| (pci, Ok(card))).collect();
        addresses.retain(|address| !known.contains_key(address));
        if addresses.is_empty() {
            return Ok(known);
        }
        // By address, so that no other card is initialised, and a lost one is known by its own.
        let answers = describe_all(addresses.iter().cloned().map(Question::CardByAddress))?;
        let answers = addresses.into_iter().zip(answers);
        let learnt = answers.filter_map(|(address, answer)| Some((address, answer.transpose()?)));
        let learnt: Vec<(String, Answer)> = learnt.collect();
        let has_news = learnt.iter().any(|(_, answer)| to_keep(answer).is_some());
        known.extend(learnt);
        if let Some(directory) = directory.filter(|_| has_news) {
            let cards = known.iter().filter_map(|(pci, answer)| Some((pci, to_keep(answer)?)));
            nvml_cache::write(directory, cards.collect::<BTreeMap<_, _>>());
        }
        Ok(known)
    }
}

/// A fault or a MIG mode is asked about each time, so that its end is seen at once.
fn to_keep(answer: &Answer) -> Option<&Card> {
    answer.as_ref().ok().filter(|card| card.is_in_mig_mode != Some(true))
}

/// Every card that this process can open, in NVML's order.
pub fn all_cards() -> Result<Vec<Answer>> {
    let count = driver::ask::<u32>(&[Question::CardCount], Patience::Full)?.remove(0)?;
    ensure!(count as usize <= MAX_GPUS, "the driver counts more than {MAX_GPUS} GPUs");
    let answers = describe_all((0..count).map(Question::CardByIndex))?;
    Ok(answers.into_iter().filter_map(Result::transpose).collect())
}

/// Fails as a whole if NVML does not start, since that says nothing about any one card.
fn describe_all(
    cards: impl Iterator<Item = Question>,
) -> Result<Vec<Result<Option<Card>, Failure>>> {
    let questions: Vec<Question> = [Question::StartNvml].into_iter().chain(cards).collect();
    let mut answers = driver::ask(&questions, Patience::Full)?;
    answers.remove(0)?;
    Ok(answers)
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

/// Puts what NVML said of its card into `gpu`.
pub fn learn(gpu: &mut Gpu, answer: &Answer) {
    match (answer, gpu.part) {
        (Err(fault), _) => gpu.fault = Some(super::one_line(fault)),
        (Ok(card), None) => {
            gpu.uuid.get_or_insert_with(|| card.uuid.clone());
            gpu.fault = (card.is_in_mig_mode == Some(true)).then(|| Gpu::NO_INSTANCE.into());
        }
        (Ok(card), Some(part)) => {
            let Some(instance) = card.instances.iter().find(|it| it.part == part) else {
                return;
            };
            gpu.kind = instance.name.rsplit_once(" MIG ").map(|(_, profile)| profile.into());
            gpu.model = Some(instance.name.clone());
            gpu.uuid = Some(instance.uuid.clone());
        }
    }
}
