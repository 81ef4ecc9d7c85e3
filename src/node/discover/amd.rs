//! AMD's GPUs, from the topology of KFD, the driver that ROCm uses. ROCm counts in KFD's order.

use std::io;

use anyhow::{Context, Result, ensure};

use super::pci::{DEVICES, bus_address};
use super::{Found, drm};
use crate::limits::MAX_GPUS;
use crate::node::pci_ids::gpu_vendor;
use crate::node::tree::{Tree, field};
use crate::node::{Gpu, NodeIndex, Part, Vendor};

const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
const AMD: u32 = 0x1002;
const XGMI_LINK: u64 = 11;
/// KFD's weight for one hop over XGMI.
const DIRECT_WEIGHT: u64 = 15;

pub(super) fn find(tree: &Tree, found: &mut Found) -> Result<()> {
    // One for each of KFD's GPUs, in its order, with the PCI device id. `None` is denied to us.
    let mut nodes: Vec<Option<(Gpu, u32)>> = Vec::new();
    for number in tree.numbered(NODES, "")? {
        let path = format!("{NODES}/{number}/properties");
        match unless_denied(tree.required(&path))? {
            None => nodes.push(None),
            Some(text) if property(&text, "simd_count") == Some(0) => {}
            Some(text) => nodes
                .push(Some(described(tree, number, &text).with_context(|| tree.path_of(&path))?)),
        }
        ensure!(nodes.len() <= MAX_GPUS, "KFD lists more than {MAX_GPUS} GPUs");
    }
    let mut gpus = if nodes.iter().any(Option::is_none) {
        with_denied(tree, nodes)?
    } else {
        numbered_partitions(nodes.into_iter().flatten().collect())
    };
    // Some drivers give every partition its card's id.
    let uuids: Vec<_> = gpus.iter().filter_map(|(gpu, _)| gpu.uuid.clone()).collect();
    for (gpu, _) in &mut gpus {
        gpu.uuid.take_if(|uuid| uuids.iter().filter(|other| *other == uuid).count() > 1);
    }
    for (gpu, device_id) in gpus {
        let is_discrete = gpu_vendor(AMD, device_id).is_some();
        if is_discrete { &mut found.gpus } else { &mut found.integrated }.push(gpu);
    }
    Ok(())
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

fn described(tree: &Tree, number: u32, text: &str) -> Result<(Gpu, u32)> {
    let required = |name| {
        let value = property(text, name).and_then(|value| u32::try_from(value).ok());
        value.with_context(|| format!("it has no {name}"))
    };
    let (domain, location) = (property(text, "domain").unwrap_or(0), required("location_id")?);
    let mut address = format!("{domain:04x}:{}", bus_address(location));
    // A partition's number is written over the PCI function.
    if location & 7 != 0 && !tree.has(&format!("{DEVICES}/{address}/drm")) {
        address = format!("{domain:04x}:{}", bus_address(location & !7));
    }
    let mut gpu = card(tree, address, required("drm_render_minor")?);
    gpu.order = Some(number as usize);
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
fn numbered_partitions(mut gpus: Vec<(Gpu, u32)>) -> Vec<(Gpu, u32)> {
    for card in gpus.chunk_by_mut(|a, b| a.0.pci == b.0.pci).filter(|card| card.len() > 1) {
        for (number, (gpu, _)) in card.iter_mut().enumerate() {
            gpu.part = Some(Part::Partition(number));
        }
    }
    gpus
}

/// KFD will not describe a GPU that our cgroup denies. DRM still lists its card, so that every
/// job on the node gives each GPU the same node index.
fn with_denied(tree: &Tree, nodes: Vec<Option<(Gpu, u32)>>) -> Result<Vec<(Gpu, u32)>> {
    let mut cards = drm::render_nodes(tree)?;
    cards.retain(|card| card.driver == "amdgpu");
    let per_card = nodes.len().div_ceil(cards.len().max(1));
    ensure!(
        per_card * cards.len() == nodes.len() || per_card == 1,
        "KFD lists {} GPUs on {} cards, and our cgroup hides which is on which\n\
         partition every card alike",
        nodes.len(),
        cards.len()
    );
    let part = |place: usize| (per_card > 1).then_some(Part::Partition(place % per_card));
    let mut gpus = Vec::new();
    for (place, node) in nodes.into_iter().enumerate() {
        gpus.extend(node.map(|(gpu, id)| (Gpu { part: part(place), ..gpu }, id)));
    }
    for node in cards {
        for place in 0..per_card {
            let is_this =
                |gpu: &Gpu| gpu.pci.as_ref() == Some(&node.address) && gpu.part == part(place);
            if !gpus.iter().any(|(gpu, _)| is_this(gpu)) {
                let mut gpu = card(tree, node.address.clone(), node.minor);
                // The card's render node is its first partition's.
                gpu.devices.retain(|_| place == 0);
                gpus.push((Gpu { part: part(place), denied: true, ..gpu }, node.ids.1));
            }
        }
    }
    Ok(gpus)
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
