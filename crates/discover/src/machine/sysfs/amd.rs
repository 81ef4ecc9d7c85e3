//! AMD's GPUs, from the topology of KFD, the driver that ROCm uses. ROCm counts in KFD's order.

use std::io;

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::{Gpu, NodeIndex, Part, Vendor};
use steprun_plan::units::Bytes;

use super::{Found, drm};
use crate::machine::amd_memory::{AMD, device_id, memory_figure};
use crate::machine::forbidden_file;
use crate::machine::pci::{DEVICES, bus_address, gpu_vendor};
use crate::machine::tree::{Tree, field};

const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
const KFD_DEVICE: &str = "/dev/kfd";
/// The PCI device ids of the APUs that ROCm supports: Strix Point and Strix Halo.
const COMPUTE_APUS: [u32; 2] = [0x150e, 0x1586];
const XGMI_LINK: u64 = 11;
/// KFD's weight for one hop over XGMI.
const DIRECT_WEIGHT: u64 = 15;

/// One of KFD's GPUs, and its PCI device id.
type Entry = (Gpu, u32);

pub(super) fn find(tree: &Tree, found: &mut Found) -> Result<()> {
    // KFD's number for each of its GPUs, ascending. It does not describe those denied to us.
    let (mut numbers, mut gpus) = (Vec::new(), Vec::new());
    for number in tree.numbered(NODES, "")? {
        let path = format!("{NODES}/{number}/properties");
        match unless_denied(tree.required(&path))? {
            None => {}
            Some(text) if property(&text, "simd_count") == Some(0) => continue,
            Some(text) => {
                gpus.push(described(tree, number, &text).with_context(|| tree.path_of(&path))?);
            }
        }
        numbers.push(number as usize);
        ensure!(numbers.len() <= MAX_GPUS, "KFD lists more than {MAX_GPUS} GPUs");
    }
    let mut gpus = match gpus.len() < numbers.len() {
        true => with_denied(tree, gpus, &numbers)?,
        false => numbered_partitions(gpus),
    };
    let fault = if tree.live && !gpus.is_empty() { why_rocm_cannot_start(&gpus) } else { None };
    // Some drivers give every partition its card's id.
    let uuids: Vec<_> = gpus.iter().filter_map(|(gpu, _)| gpu.uuid.clone()).collect();
    for (gpu, _) in &mut gpus {
        gpu.uuid.take_if(|uuid| uuids.iter().filter(|other| *other == uuid).count() > 1);
        gpu.fault.clone_from(&fault);
    }
    for (mut gpu, device_id) in gpus {
        if gpu_vendor(AMD, device_id).is_some() {
            found.gpus.push(gpu);
            continue;
        }
        let address = gpu.pci.as_deref().unwrap_or_default();
        gpu.memory = memory_figure(tree, address, "total").filter(|&size| size > 0).map(Bytes);
        found.unlisted.push(gpu);
    }
    Ok(())
}

/// On a machine with no other GPU, makes an APU that is built to compute the node's GPU. For any
/// other integrated graphics, says that it is hidden and how to get it.
pub(super) fn offer_integrated_graphics(tree: &Tree, found: &mut Found) {
    let Some(place) = found.unlisted.iter().position(|gpu| gpu.vendor == Vendor::Amd) else {
        return;
    };
    let gpu = &found.unlisted[place];
    let address = gpu.pci.as_deref().unwrap_or_default();
    let hidden = format!("AMD's integrated graphics ({address}) is hidden from tasks");
    if !device_id(tree, address).is_some_and(|id| COMPUTE_APUS.contains(&id)) {
        let remedy = "to compute on it, list its render node in a [[gpu]] entry of the config";
        found.notices.push(Notice::detail(format!("{hidden}; {remedy}")));
    } else if let Some(fault) = &gpu.fault {
        // As a faulty GPU it would refuse every step on a laptop that was never set up for ROCm.
        found.notices.push(Notice::note(format!("{hidden}: {fault}")));
    } else {
        found.gpus.push(found.unlisted.remove(place));
    }
}

/// ROCr passes over a render node that is missing or that a cgroup denies, but not one whose mode
/// keeps it out.
fn why_rocm_cannot_start(gpus: &[Entry]) -> Option<String> {
    if let Err(errno) = access(KFD_DEVICE, AccessFlags::R_OK | AccessFlags::W_OK) {
        return Some(format!("ROCm needs {KFD_DEVICE}: {}", errno.desc()));
    }
    let file = gpus.iter().find_map(|(gpu, _)| forbidden_file(gpu))?;
    Some(format!("ROCm does not start while the mode of {} keeps this user out", file.display()))
}

fn unless_denied<T>(result: Result<T>) -> Result<Option<T>> {
    let is_denial = |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied;
    match result {
        Err(error) if error.downcast_ref().is_some_and(is_denial) => Ok(None),
        result => result.map(Some),
    }
}

fn property(text: &str, name: &str) -> Option<u64> {
    field(text, &format!("{name} "))?.parse().ok()
}

fn described(tree: &Tree, number: u32, text: &str) -> Result<Entry> {
    let required = |name| {
        let value = property(text, name).and_then(|value| u32::try_from(value).ok());
        value.with_context(|| format!("it has no {name}"))
    };
    let (domain, location) = (property(text, "domain").unwrap_or(0), required("location_id")?);
    let mut address = format!("{domain:04x}:{}", bus_address(location));
    // A partition's number is written over the PCI function.
    let is_partition = location & 7 != 0 && !tree.has(&format!("{DEVICES}/{address}/drm"));
    if is_partition {
        address = format!("{domain:04x}:{}", bus_address(location & !7));
    }
    let mut gpu = card(tree, address, required("drm_render_minor")?);
    gpu.order = Some(number as usize);
    gpu.part = is_partition.then_some(Part::Partition(location as usize & 7));
    gpu.uuid = property(text, "unique_id").filter(|&id| id != 0).map(|id| format!("GPU-{id:016x}"));
    let target = property(text, "gfx_target_version").filter(|&version| version != 0);
    let target = target.map(|it| format!("gfx{}{:x}{:x}", it / 10_000, it / 100 % 100, it % 100));
    gpu.kind = gpu.kind.or(target);
    Ok((gpu, required("device_id")?))
}

fn card(tree: &Tree, address: String, render_minor: u32) -> Gpu {
    // Only cards with an inventory chip have a name, and reading it fails while they are suspended.
    let model = tree.text(&format!("{DEVICES}/{address}/product_name")).ok().flatten();
    let devices = vec![drm::device(render_minor)];
    Gpu { vendor: Vendor::Amd, pci: Some(address), devices, ..Gpu::default() }
        .with_model(model.as_deref().filter(|model| !model.is_empty()))
}

/// KFD lists the partitions of a card together.
fn numbered_partitions(mut gpus: Vec<Entry>) -> Vec<Entry> {
    for card in gpus.chunk_by_mut(|a, b| a.0.pci == b.0.pci).filter(|card| card.len() > 1) {
        for (number, (gpu, _)) in card.iter_mut().enumerate() {
            gpu.part = Some(Part::Partition(number));
        }
    }
    gpus
}

/// KFD will not describe a GPU that our cgroup denies. DRM still lists its card, so that every
/// job on the node gives each GPU the same node index.
fn with_denied(tree: &Tree, mut described: Vec<Entry>, numbers: &[usize]) -> Result<Vec<Entry>> {
    let mut cards = drm::render_nodes(tree)?;
    cards.retain(|card| card.driver == "amdgpu");
    let mut gpus = Vec::new();
    for (node, count) in cards.iter().zip(partition_counts(tree, &cards, numbers.len())?) {
        for place in 0..count {
            let part = (count > 1).then_some(Part::Partition(place));
            let is_this = |(gpu, _): &mut Entry| {
                gpu.pci.as_ref() == Some(&node.address)
                    && gpu.part.unwrap_or(Part::Partition(0)) == Part::Partition(place)
            };
            let (gpu, id) = described.extract_if(.., is_this).next().unwrap_or_else(|| {
                let mut gpu = card(tree, node.address.clone(), node.minor);
                // The card's render node is its first partition's.
                gpu.devices.retain(|_| place == 0);
                (Gpu { denied: true, ..gpu }, node.ids.1)
            });
            gpus.push((Gpu { part, ..gpu }, id));
        }
    }
    gpus.extend(described);
    // Both KFD and DRM number the cards as they are probed.
    let agrees = |((gpu, _), &number): (&Entry, &usize)| gpu.order.is_none_or(|it| it == number);
    if gpus.len() == numbers.len() && gpus.iter().zip(numbers).all(agrees) {
        gpus.iter_mut().zip(numbers).for_each(|((gpu, _), &number)| gpu.order = Some(number));
    }
    Ok(gpus)
}

/// How many of KFD's `total` GPUs are on each card.
fn partition_counts(tree: &Tree, cards: &[drm::RenderNode], total: usize) -> Result<Vec<usize>> {
    let mode = |card: &drm::RenderNode| {
        tree.text(&format!("{}/current_compute_partition", card.directory())).ok().flatten()
    };
    let modes: Vec<Option<String>> = cards.iter().map(mode).collect();
    // CPX has a partition for each die, of which models differ in number.
    let count = |mode: &Option<String>| match mode.as_deref() {
        None => modes.iter().any(Option::is_some).then_some(1),
        Some(mode) => {
            ["SPX", "DPX", "TPX", "QPX"].iter().position(|it| *it == mode).map(|it| it + 1)
        }
    };
    let counts: Vec<Option<usize>> = modes.iter().map(count).collect();
    let left = total.saturating_sub(counts.iter().flatten().sum());
    let uncounted = counts.iter().filter(|count| count.is_none()).count();
    let each = left.div_ceil(uncounted.max(1)).max(1);
    ensure!(
        each * uncounted == left || each == 1,
        Refusal::bad_node(format!(
            "KFD lists {total} GPUs on {} cards, and our cgroup hides which is on which",
            cards.len()
        ))
        .remedy("partition every card alike")
    );
    Ok(counts.into_iter().map(|count| count.unwrap_or(each)).collect())
}

/// Fills in the direct XGMI links of `gpus`, which are in their final order.
pub fn link(tree: &Tree, gpus: &mut [Gpu]) -> Result<()> {
    let numbers: Vec<_> =
        gpus.iter().map(|gpu| gpu.order.filter(|_| gpu.vendor == Vendor::Amd)).collect();
    for (gpu, number) in gpus.iter_mut().zip(&numbers) {
        let Some(number) = number else { continue };
        let directory = format!("{NODES}/{number}/io_links");
        for link in tree.numbered(&directory, "")? {
            let text = unless_denied(tree.required(&format!("{directory}/{link}/properties")))?;
            let value = |name| property(text.as_ref()?, name);
            if value("type") == Some(XGMI_LINK)
                && value("weight").is_some_and(|weight| weight <= DIRECT_WEIGHT)
                && let Some(to) = value("node_to").map(|to| to as usize).filter(|to| to != number)
            {
                gpu.links.extend(numbers.iter().position(|&it| it == Some(to)).map(NodeIndex));
            }
        }
        gpu.links.sort_unstable();
        gpu.links.dedup();
    }
    Ok(())
}
