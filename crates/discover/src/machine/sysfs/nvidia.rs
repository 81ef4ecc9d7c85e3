//! NVIDIA's GPUs, from the driver's procfs. Each MIG instance of a card that has any is a GPU.

use anyhow::{Context, Result, ensure};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::message::Notice;
use steprun_plan::node::{Device, Gpu, Part};

use super::{Effort, Found};
use crate::machine::driver::nvidia_procfs::{GPUS, has_numa_memory, information};
use crate::machine::driver::{self, Failure, Patience, Question};
use crate::machine::tree::{Tree, field};
use crate::machine::{access, nvml, one_line, pci};

const CAPABILITIES: &str = "proc/driver/nvidia/capabilities";
/// Those above are the driver's control devices.
const MAX_CARD_MINOR: u32 = 247;

pub fn driver_has_mig() -> bool {
    Tree::live().has(CAPABILITIES)
}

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
        let is_yes = |key| field(information, key) == Some("Yes");
        let minor = field(information, "Device Minor:").and_then(|minor| minor.parse().ok());
        spare_minors.retain(|&spare| Some(spare) != minor);
        found.accounted_for.push(address.clone());
        if is_yes("GPU Excluded:") || is_yes("Blacklisted:") {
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

/// These files can wake a card and wait for the driver's lock.
fn read_information(
    tree: &Tree,
    addresses: &[String],
    effort: Effort,
) -> Result<Vec<Result<String, Failure>>> {
    if !tree.live {
        return addresses.iter().map(|address| information(tree, address).map(Ok)).collect();
    }
    let patience = if effort == Effort::Quick { Patience::Brief } else { Patience::Full };
    driver::ask(&Vec::from_iter(addresses.iter().cloned().map(Question::Information)), patience)
}

fn card(address: String, device: Device, information: &str) -> Gpu {
    let (uuid, model) = (field(information, "GPU UUID:"), field(information, "Model:"));
    // Either alone is a sound card: one not yet initialised, or one newer than the driver.
    let is_lost = model == Some("Unknown") && uuid.is_some_and(|uuid| uuid.contains('?'));
    let is_known = |text: &&str| !text.contains('?') && !["", "Unknown"].contains(text);
    Gpu {
        pci: Some(address),
        uuid: uuid.filter(is_known).map(str::to_owned),
        devices: vec![device],
        fault: is_lost.then(|| "its driver knows neither its model nor its UUID".into()),
        ..Gpu::default()
    }
    .with_model(model.filter(is_known))
}

/// The filter must have the number of the file that tasks open, which may not have been made yet.
fn device(is_live: bool, minor: u32) -> Device {
    let file = std::path::PathBuf::from(format!("/dev/nvidia{minor}"));
    let found = is_live.then(|| nix::sys::stat::stat(&file).ok()).flatten();
    let number = found.filter(|it| it.st_mode & libc::S_IFMT == libc::S_IFCHR).map(|it| it.st_rdev);
    let number = number.filter(|&number| libc::minor(number) == minor);
    Device { file, major: number.map_or(Device::NVIDIA_MAJOR, |it| libc::major(it)), minor }
}

/// A `/dev/nvidiaN` that no card claims is an undescribed card's, or that of a card which a
/// container's procfs hides and CUDA still counts. No step is given either kind, so it does not
/// matter which file is whose.
fn account_for_files(
    tree: &Tree,
    minors: Vec<u32>,
    cards: &mut [Gpu],
    found: &mut Found,
) -> Result<()> {
    let undescribed: Vec<&mut Gpu> = cards.iter_mut().filter(|it| it.devices.is_empty()).collect();
    if undescribed.len() == minors.len() {
        undescribed
            .into_iter()
            .zip(minors)
            .for_each(|(card, it)| card.devices.push(device(tree.live, it)));
        return Ok(());
    }
    let hidden = |minor| Gpu {
        devices: vec![device(tree.live, minor)],
        fault: Some(Gpu::HIDDEN.into()),
        ..Gpu::default()
    };
    let mut hidden: Vec<Gpu> = minors.into_iter().map(hidden).collect();
    if hidden.is_empty() {
        return Ok(());
    }
    let mut on_bus = pci::gpus(tree, |address| !found.accounts_for(address))?;
    on_bus.retain(|gpu| gpu.driver.as_deref() == Some("nvidia"));
    // A host keeps the file of a card that has since gone to another driver.
    if on_bus.is_empty() && access::dev_is_the_hosts() {
        return Ok(());
    }
    // If some are denied, the bus does not say which of its cards CUDA counts.
    if on_bus.len() == hidden.len() && hidden.iter().all(access::opener()) {
        hidden.iter_mut().zip(&on_bus).for_each(|(gpu, it)| gpu.pci = Some(it.address.clone()));
    }
    found.accounted_for.extend(on_bus.into_iter().map(|gpu| gpu.address));
    found.unlisted.extend(hidden);
    Ok(())
}

/// The card's MIG instances, or else the card.
fn parts(tree: &Tree, mut card: Gpu) -> Result<Vec<Gpu>> {
    let Some(minor) = card.devices.first().map(|it| it.minor) else { return Ok(vec![card]) };
    let directory = format!("{CAPABILITIES}/gpu{minor}/mig");
    let gpu_instances = tree.numbered(&directory, "gi")?;
    if gpu_instances.is_empty() {
        return Ok(vec![card]);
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

fn capability_major(tree: &Tree) -> Result<u32> {
    let devices = tree.records("proc/devices")?.unwrap_or_default();
    let major =
        devices.lines().find_map(|line| line.strip_suffix(" nvidia-caps")?.trim().parse().ok());
    major.with_context(|| {
        format!("MIG is on, but {} lacks nvidia-caps", tree.path_of("proc/devices"))
    })
}

/// Under WSL2 and gVisor, which have the driver's devices and not its procfs.
fn find_by_nvml(tree: &Tree, found: &mut Found) {
    let signs = ["dev/nvidiactl", "dev/dxg"];
    let Some(sign) = signs.into_iter().find(|sign| tree.live && tree.has(sign)) else { return };
    match nvml::all_cards() {
        Ok(answers) => found.gpus.extend(answers.iter().flat_map(gpus_of)),
        Err(error) => found.notices.push(Notice::warning(format!(
            "/{sign} is there, but /proc/driver/nvidia lists no GPU, and NVML cannot either: {}; \
             to do without GPUs, set `gpu = []` in the config",
            one_line(format!("{error:#}"))
        ))),
    }
}

/// The card's MIG instances, or else the card.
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
    gpus.iter_mut().for_each(|gpu| nvml::learn(gpu, answer));
    gpus
}
