//! Discovers NVIDIA's GPUs from `/proc/driver/nvidia`. On a card with MIG instances, each instance
//! is a GPU.

use anyhow::{Context, Result, ensure};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::message::Notice;
use steprun_plan::node::{Device, Gpu, Part};

use super::{Effort, Found};
use crate::machine::driver::nvidia_procfs::{GPUS, has_numa_memory, information};
use crate::machine::driver::{self, DriverFailure, Patience, Question};
use crate::machine::tree::{Tree, field};
use crate::machine::{access, nvml, one_line, pci};

const CAPABILITIES: &str = "proc/driver/nvidia/capabilities";
/// The highest minor number of a card's device file. Higher numbers belong to the driver's control
/// devices.
const MAX_CARD_MINOR: u32 = 247;

pub fn driver_has_mig() -> bool {
    Tree::live().has(CAPABILITIES)
}

/// Adds NVIDIA's GPUs to `found`. A card that the driver lists but cannot describe is added with a
/// fault, so that the other GPUs keep their indices.
pub(super) fn find(tree: &Tree, effort: Effort, found: &mut Found) -> Result<()> {
    let mut addresses = tree.list(GPUS)?;
    if addresses.is_empty() {
        find_by_nvml(tree, found);
        return Ok(());
    }
    addresses.sort();
    found.has_gpu_numa_nodes = has_numa_memory(tree, &addresses[0]);
    let texts = read_information(tree, &addresses, effort)?;
    found.has_late_gpus = effort == Effort::Quick && texts.iter().any(Result::is_err);
    let mut spare_minors = if tree.live { tree.numbered("dev", "nvidia")? } else { Vec::new() };
    spare_minors.retain(|&minor| minor <= MAX_CARD_MINOR);
    let mut cards = Vec::new();
    for (address, text) in addresses.into_iter().zip(texts) {
        let information = text.as_deref().unwrap_or_default();
        let minor = field(information, "Device Minor:").and_then(|minor| minor.parse().ok());
        spare_minors.retain(|&spare| Some(spare) != minor);
        found.accounted_for.push(address.clone());
        if ["GPU Excluded:", "Blacklisted:"]
            .iter()
            .any(|key| field(information, key) == Some("Yes"))
        {
            found.notices.push(Notice::detail(format!("NVIDIA's driver excludes GPU {address}")));
        } else if let Some(minor) = minor {
            cards.push(card(address, device(tree.live, minor), information));
        } else if tree.live {
            let fault = text.err().map_or("NVIDIA's driver does not describe it".into(), one_line);
            cards.push(Gpu { pci: Some(address), fault: Some(fault), ..Gpu::default() });
        } else {
            found.notices.push(Notice::warning(format!(
                "NVIDIA's driver lists GPU {address} but does not describe it, so it is left out"
            )));
        }
    }
    account_for_files(tree, spare_minors, &mut cards, found)?;
    for card in cards {
        found.gpus.extend(parts(tree, card)?);
    }
    Ok(())
}

/// Reads each card's `information` file. Reading such a file can wake the card and wait for the
/// driver's lock, so on a live machine a child process reads it, with a timeout.
fn read_information(
    tree: &Tree,
    addresses: &[String],
    effort: Effort,
) -> Result<Vec<Result<String, DriverFailure>>> {
    if !tree.live {
        return addresses.iter().map(|address| information(tree, address).map(Ok)).collect();
    }
    let patience = if effort == Effort::Quick { Patience::Brief } else { Patience::Full };
    let questions: Vec<_> = addresses.iter().cloned().map(Question::Information).collect();
    Ok(driver::ask(&questions, patience)?)
}

/// Makes a GPU from the text of a card's `information` file.
fn card(address: String, device: Device, information: &str) -> Gpu {
    let uuid = field(information, "GPU UUID:");
    let model = field(information, "Model:");
    // A healthy GPU lacks its UUID until it is initialised, and lacks its model if it is newer than
    // the driver. Only a GPU that lacks both counts as lost by the driver.
    let is_lost = model == Some("Unknown") && uuid.is_some_and(|uuid| uuid.contains('?'));
    Gpu {
        pci: Some(address),
        uuid: uuid.filter(|uuid| is_known(uuid)).map(str::to_owned),
        devices: vec![device],
        fault: if is_lost {
            Some("its driver knows neither its model nor its UUID".into())
        } else {
            None
        },
        ..Gpu::default()
    }
    .with_model(model.filter(|model| is_known(model)))
}

/// Whether a value in a card's `information` file is real, and not the driver's filler.
fn is_known(value: &str) -> bool {
    !value.contains('?') && !["", "Unknown"].contains(&value)
}

/// Describes `/dev/nvidiaN`. A device filter needs the major number of the file that tasks really
/// open, so that is read from the file. If the file has not been created yet, NVIDIA's usual major
/// number is assumed.
fn device(is_live: bool, minor: u32) -> Device {
    let file = std::path::PathBuf::from(format!("/dev/nvidia{minor}"));
    let mut major = Device::NVIDIA_MAJOR;
    if is_live
        && let Ok(status) = nix::sys::stat::stat(&file)
        && status.st_mode & libc::S_IFMT == libc::S_IFCHR
        && libc::minor(status.st_rdev) == minor
    {
        major = libc::major(status.st_rdev);
    }
    Device { file, major, minor }
}

/// Finds a GPU card for each `/dev/nvidiaN` file that matches no card in procfs. `minors` gives the
/// files by their numbers N.
///
/// Such a file belongs to a card that the driver did not describe, or to a card that a container's
/// procfs hides but that CUDA still counts. No step is given either kind of card, so it does not
/// matter which file is matched to which card.
fn account_for_files(
    tree: &Tree,
    minors: Vec<u32>,
    cards: &mut [Gpu],
    found: &mut Found,
) -> Result<()> {
    let undescribed: Vec<&mut Gpu> = cards.iter_mut().filter(|it| it.devices.is_empty()).collect();
    if undescribed.len() == minors.len() {
        for (card, minor) in undescribed.into_iter().zip(minors) {
            card.devices.push(device(tree.live, minor));
        }
        return Ok(());
    }
    let mut hidden = Vec::new();
    for minor in minors {
        hidden.push(Gpu {
            devices: vec![device(tree.live, minor)],
            fault: Some(Gpu::HIDDEN.into()),
            ..Gpu::default()
        });
    }
    if hidden.is_empty() {
        return Ok(());
    }
    let mut on_bus = pci::gpus(tree, |address| !found.accounts_for(address))?;
    on_bus.retain(|gpu| gpu.driver.as_deref() == Some("nvidia"));
    // On a host, the device file of a card stays behind after the card has gone to another driver.
    // Such a file is no hidden GPU.
    if on_bus.is_empty() && access::dev_is_the_hosts() {
        return Ok(());
    }
    // A container's procfs can hide some NVIDIA cards. The hidden cards' device files are matched
    // to addresses on the PCI bus only if this process can open all those files. Otherwise it is
    // unknown which of the cards on the bus CUDA counts.
    let access = access::Access::default();
    if on_bus.len() == hidden.len() && hidden.iter().all(|gpu| access.can_open(gpu)) {
        for (gpu, card) in hidden.iter_mut().zip(&on_bus) {
            gpu.pci = Some(card.address.clone());
        }
    }
    found.accounted_for.extend(on_bus.into_iter().map(|gpu| gpu.address));
    found.unlisted.extend(hidden);
    Ok(())
}

/// Returns a GPU for each of the card's MIG instances, or the card itself if it has no instance.
fn parts(tree: &Tree, mut card: Gpu) -> Result<Vec<Gpu>> {
    let Some(minor) = card.devices.first().map(|it| it.minor) else { return Ok(vec![card]) };
    let directory = format!("{CAPABILITIES}/gpu{minor}/mig");
    let gpu_instances = tree.numbered(&directory, "gi")?;
    if gpu_instances.is_empty() {
        return Ok(vec![card]);
    }
    let major = capability_major(tree)?;
    let mut instances = Vec::new();
    for gi in gpu_instances {
        let directory = format!("{directory}/gi{gi}");
        for ci in tree.numbered(&directory, "ci")? {
            let mut instance = Gpu { uuid: None, kind: None, ..card.part(Part::Mig { gi, ci }) };
            instance.devices.extend([
                capability(tree, major, &directory)?,
                capability(tree, major, &format!("{directory}/ci{ci}"))?,
            ]);
            instances.push(instance);
            ensure!(instances.len() <= MAX_GPUS, "it has more than {MAX_GPUS} GPUs");
        }
    }
    if instances.is_empty() {
        card.fault.get_or_insert(Gpu::NO_INSTANCE.into());
        instances.push(card);
    }
    Ok(instances)
}

/// Returns the file in `/dev/nvidia-caps` that grants access to the MIG GPU instance or compute
/// instance whose procfs directory is given.
fn capability(tree: &Tree, major: u32, directory: &str) -> Result<Device> {
    let path = format!("{directory}/access");
    let minor =
        field(&tree.required(&path)?, "DeviceFileMinor:").and_then(|text| text.parse().ok());
    let minor: u32 = minor.with_context(|| format!("{} has no minor", tree.path_of(&path)))?;
    Ok(Device { file: format!("/dev/nvidia-caps/nvidia-cap{minor}").into(), major, minor })
}

/// Returns the major number of the files in `/dev/nvidia-caps`, which the kernel assigns at boot.
fn capability_major(tree: &Tree) -> Result<u32> {
    let devices = tree.records("proc/devices")?.unwrap_or_default();
    let major =
        devices.lines().find_map(|line| line.strip_suffix(" nvidia-caps")?.trim().parse().ok());
    major.with_context(|| {
        format!("MIG is on, but {} lacks nvidia-caps", tree.path_of("proc/devices"))
    })
}

/// Discovers the GPUs through NVML. This is for WSL2 and gVisor, which have NVIDIA's device files
/// but no `/proc/driver/nvidia`.
fn find_by_nvml(tree: &Tree, found: &mut Found) {
    let signs = ["dev/nvidiactl", "dev/dxg"];
    let Some(sign) = signs.into_iter().find(|sign| tree.live && tree.has(sign)) else { return };
    match nvml::all_cards() {
        Ok(answers) => found.gpus.extend(answers.iter().flat_map(gpus_of)),
        Err(error) => found.notices.push(Notice::warning(format!(
            "/{sign} is there, but /proc/driver/nvidia lists no GPU, and NVML cannot either: {}; \
             to do without GPUs, set `gpu = []` in the config",
            error
        ))),
    }
}

/// Returns a GPU for each MIG instance in NVML's answer about a card, or one GPU for the whole
/// card.
fn gpus_of(answer: &nvml::Answer) -> Vec<Gpu> {
    let mut gpus = vec![Gpu::default()];
    if let Ok(card) = answer {
        let device =
            card.minor.map(|minor| device(true, minor)).filter(|device| device.file.exists());
        let whole =
            Gpu { pci: card.pci.clone(), devices: Vec::from_iter(device), ..Gpu::default() }
                .with_model(Some(&card.name));
        gpus = card.instances.iter().map(|instance| whole.part(instance.part)).collect();
        if gpus.is_empty() {
            gpus.push(whole);
        }
    }
    for gpu in &mut gpus {
        nvml::learn(gpu, answer);
    }
    gpus
}
