//! Discovers AMD's GPUs from the topology of KFD, the kernel driver that ROCm uses. ROCm numbers
//! GPUs in KFD's order.

use std::io;

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::{Gpu, NodeIndex, Part, Vendor};
use steprun_plan::units::Bytes;

use super::{Found, drm};
use crate::machine::amd_memory::{AMD, device_id, memory_figure};
use crate::machine::pci::{DEVICES, bus_address, gpu_vendor};
use crate::machine::tree::{Tree, field};
use crate::machine::{forbidden_file, forget_shared_uuids};

const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
const KFD_DEVICE: &str = "/dev/kfd";
/// The PCI device ids of the APUs that ROCm supports: Strix Point and Strix Halo.
const COMPUTE_APUS: [u32; 2] = [0x150e, 0x1586];
/// The `type` that KFD gives an XGMI link between two GPUs.
const XGMI_LINK: u64 = 11;
/// KFD's weight for one hop over XGMI.
const DIRECT_WEIGHT: u64 = 15;

/// A GPU that KFD lists, with its PCI device id.
type KfdGpu = (Gpu, u32);

/// Adds AMD's GPUs to `found`. Integrated graphics is added to `found.unlisted`, the GPUs that
/// tasks are not given.
pub(super) fn find(tree: &Tree, found: &mut Found) -> Result<()> {
    // `numbers` gets each GPU's node number in KFD, AMD's compute driver, in ascending order.
    // `gpus` lacks the GPUs that this process's cgroup denies, since KFD will not describe those.
    let mut numbers = Vec::new();
    let mut gpus = Vec::new();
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
    let mut gpus = if gpus.len() < numbers.len() {
        with_denied(tree, gpus, &numbers)?
    } else {
        numbered_partitions(gpus)
    };
    let fault = if tree.live && !gpus.is_empty() { why_rocm_cannot_start(&gpus) } else { None };
    // Some drivers give every partition of a card the card's own UUID.
    forget_shared_uuids(gpus.iter_mut().map(|(gpu, _)| gpu).collect());
    for (mut gpu, device_id) in gpus {
        gpu.fault.clone_from(&fault);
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

/// Decides whether tasks get AMD's integrated graphics, on a machine with no other GPU. An APU that
/// ROCm supports becomes the node's GPU. Any other stays hidden, with a notice that says how to use
/// it.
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
        // AMD's integrated GPU, which ROCm cannot use here, stays hidden from tasks. If it were
        // listed as a faulty GPU, every step would be refused on a laptop that was never set up for
        // ROCm.
        found.notices.push(Notice::note(format!("{hidden}: {fault}")));
    } else {
        found.gpus.push(found.unlisted.remove(place));
    }
}

/// Returns why ROCm would fail to start for this user, if it would. ROCm skips a render node that
/// is missing or that a cgroup denies, but fails altogether if a render node's mode keeps the user
/// out.
fn why_rocm_cannot_start(gpus: &[KfdGpu]) -> Option<String> {
    if let Err(errno) = access(KFD_DEVICE, AccessFlags::R_OK | AccessFlags::W_OK) {
        return Some(format!("ROCm needs {KFD_DEVICE}: {}", errno.desc()));
    }
    let file = gpus.iter().find_map(|(gpu, _)| forbidden_file(gpu))?;
    Some(format!("ROCm does not start while the mode of {} keeps this user out", file.display()))
}

/// Turns a "permission denied" error into `None`.
fn unless_denied<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error)
            if error.downcast_ref().map(io::Error::kind)
                == Some(io::ErrorKind::PermissionDenied) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Returns a number from the text of one of KFD's `properties` files.
fn property(text: &str, name: &str) -> Option<u64> {
    field(text, &format!("{name} "))?.parse().ok()
}

fn required_property(text: &str, name: &str) -> Result<u32> {
    let value = property(text, name).and_then(|value| u32::try_from(value).ok());
    value.with_context(|| format!("it has no {name}"))
}

/// Makes a GPU from the `properties` text of the KFD topology node with this number.
fn described(tree: &Tree, number: u32, text: &str) -> Result<KfdGpu> {
    let domain = property(text, "domain").unwrap_or(0);
    let location = required_property(text, "location_id")?;
    let mut address = format!("{domain:04x}:{}", bus_address(location));
    // For a partition of a card, KFD reports the partition's number in place of the PCI function.
    let is_partition = location & 7 != 0 && !tree.has(&format!("{DEVICES}/{address}/drm"));
    if is_partition {
        address = format!("{domain:04x}:{}", bus_address(location & !7));
    }
    let mut gpu = card(tree, address, required_property(text, "drm_render_minor")?);
    gpu.order = Some(number as usize);
    if is_partition {
        gpu.part = Some(Part::Partition(location as usize & 7));
    }
    gpu.uuid = property(text, "unique_id").filter(|&id| id != 0).map(|id| format!("GPU-{id:016x}"));
    let target = property(text, "gfx_target_version").filter(|&version| version != 0);
    let target = target.map(|it| format!("gfx{}{:x}{:x}", it / 10_000, it / 100 % 100, it % 100));
    gpu.kind = gpu.kind.or(target);
    Ok((gpu, required_property(text, "device_id")?))
}

fn card(tree: &Tree, address: String, render_minor: u32) -> Gpu {
    // Only a card with an inventory chip has a product name, and reading the name fails while the
    // card is suspended.
    let model = tree.text(&format!("{DEVICES}/{address}/product_name")).ok().flatten();
    let devices = vec![drm::device(render_minor)];
    Gpu { vendor: Vendor::Amd, pci: Some(address), devices, ..Gpu::default() }
        .with_model(model.as_deref().filter(|model| !model.is_empty()))
}

/// Numbers the partitions of each card that has several. KFD lists a card's partitions one after
/// another.
fn numbered_partitions(mut gpus: Vec<KfdGpu>) -> Vec<KfdGpu> {
    for card in gpus.chunk_by_mut(|a, b| a.0.pci == b.0.pci).filter(|card| card.len() > 1) {
        for (number, (gpu, _)) in card.iter_mut().enumerate() {
            gpu.part = Some(Part::Partition(number));
        }
    }
    gpus
}

/// Adds the GPUs that this process's cgroup denies to those that KFD has described. KFD will not
/// describe a denied GPU, but DRM still lists its card. With the denied GPUs included, every job on
/// the node gives each GPU the same index.
fn with_denied(tree: &Tree, mut described: Vec<KfdGpu>, numbers: &[usize]) -> Result<Vec<KfdGpu>> {
    let mut cards = drm::render_nodes(tree)?;
    cards.retain(|card| card.driver == "amdgpu");
    let mut gpus = Vec::new();
    for (node, count) in cards.iter().zip(partition_counts(tree, &cards, numbers.len())?) {
        for place in 0..count {
            let part = if count > 1 { Some(Part::Partition(place)) } else { None };
            let position = described.iter().position(|(gpu, _)| {
                gpu.pci.as_ref() == Some(&node.address)
                    && gpu.part.unwrap_or(Part::Partition(0)) == Part::Partition(place)
            });
            let (gpu, id) = match position {
                Some(position) => described.remove(position),
                None => {
                    let mut gpu = card(tree, node.address.clone(), node.minor);
                    // On an AMD card that is split into partitions, the card's render node belongs
                    // to its first partition only.
                    if place > 0 {
                        gpu.devices.clear();
                    }
                    (Gpu { denied: true, ..gpu }, node.ids.1)
                }
            };
            gpus.push((Gpu { part, ..gpu }, id));
        }
    }
    gpus.extend(described);
    // KFD, AMD's compute driver, gives no facts about a GPU that this process's cgroup denies, but
    // DRM still lists its card. Both number cards in the order of probing. So if the two orders
    // agree for the other GPUs, a denied GPU's KFD number follows from its position in DRM's order.
    let orders_agree = gpus
        .iter()
        .zip(numbers)
        .all(|((gpu, _), &number)| gpu.order.is_none_or(|order| order == number));
    if gpus.len() == numbers.len() && orders_agree {
        for ((gpu, _), &number) in gpus.iter_mut().zip(numbers) {
            gpu.order = Some(number);
        }
    }
    Ok(gpus)
}

/// Works out how many of KFD's `total` GPUs are on each card, from the cards' partition modes.
fn partition_counts(tree: &Tree, cards: &[drm::RenderNode], total: usize) -> Result<Vec<usize>> {
    let modes: Vec<Option<String>> = cards.iter().map(|card| partition_mode(tree, card)).collect();
    let has_any_mode = modes.iter().any(Option::is_some);
    let mut counts = Vec::new();
    for mode in &modes {
        counts.push(match mode.as_deref() {
            None if has_any_mode => Some(1),
            Some("SPX") => Some(1),
            Some("DPX") => Some(2),
            Some("TPX") => Some(3),
            Some("QPX") => Some(4),
            // An AMD card in CPX mode has a partition for each die, and models differ in their
            // number of dies. Cards whose number of partitions is unknown are assumed to have equal
            // shares of those GPUs in the driver's list that the other cards do not account for.
            _ => None,
        });
    }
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

/// Fills in the direct XGMI links between AMD's GPUs. Links are recorded as positions in `gpus`, so
/// `gpus` must already be in its final order.
pub fn link(tree: &Tree, gpus: &mut [Gpu]) -> Result<()> {
    let numbers: Vec<_> =
        gpus.iter().map(|gpu| if gpu.vendor == Vendor::Amd { gpu.order } else { None }).collect();
    for (gpu, number) in gpus.iter_mut().zip(&numbers) {
        let Some(number) = number else { continue };
        let directory = format!("{NODES}/{number}/io_links");
        for link in tree.numbered(&directory, "")? {
            let text = unless_denied(tree.required(&format!("{directory}/{link}/properties")))?;
            let Some(text) = text else { continue };
            if property(&text, "type") == Some(XGMI_LINK)
                && property(&text, "weight").is_some_and(|weight| weight <= DIRECT_WEIGHT)
                && let Some(to) =
                    property(&text, "node_to").map(|to| to as usize).filter(|to| to != number)
            {
                gpu.links.extend(numbers.iter().position(|&it| it == Some(to)).map(NodeIndex));
            }
        }
        gpu.links.sort_unstable();
        gpu.links.dedup();
    }
    Ok(())
}

fn partition_mode(tree: &Tree, card: &drm::RenderNode) -> Option<String> {
    tree.text(&format!("{}/current_compute_partition", card.directory())).ok()?
}
