//! Discovers Intel's discrete GPUs from DRM. On a card with several tiles, each tile is a GPU.

use anyhow::Result;
use steprun_plan::node::{Gpu, Part, Vendor};

use super::Found;
use super::drm::{self, RenderNode};
use crate::machine::pci::{INTEL, intel_model};
use crate::machine::tree::Tree;

pub(super) fn find(tree: &Tree, found: &mut Found) -> Result<()> {
    if tree.live && !tree.has("sys/bus/pci/drivers/i915") && !tree.has("sys/bus/pci/drivers/xe") {
        return Ok(());
    }
    let mut integrated = Vec::new();
    for node in drm::render_nodes(tree)?.into_iter().filter(|node| node.ids.0 == INTEL) {
        let card = Gpu {
            vendor: Vendor::Intel,
            pci: Some(node.address.clone()),
            devices: vec![drm::device(node.minor)],
            ..Gpu::default()
        }
        .with_model(intel_model(node.ids.1));
        if card.is_intel_integrated() {
            integrated.push(card);
            continue;
        }
        match tiles(tree, &node)? {
            0 | 1 => found.gpus.push(card),
            count => found.gpus.extend((0..count).map(|tile| card.part(Part::Tile(tile)))),
        }
    }
    // Integrated graphics matters only beside a discrete Intel card, where it shifts the numbers
    // that Level Zero gives the cards.
    if found.gpus.iter().any(|gpu| gpu.vendor == Vendor::Intel) {
        found.unlisted.extend(integrated);
    }
    Ok(())
}

/// Counts the tiles of an Intel card. The `xe` and `i915` drivers list tiles in different places.
fn tiles(tree: &Tree, node: &RenderNode) -> Result<usize> {
    let directory = node.directory();
    if node.driver == "xe" {
        return Ok(tree.numbered(&directory, "tile")?.len());
    }
    match tree.numbered(&format!("{directory}/drm"), "card")?.first() {
        Some(card) => Ok(tree.numbered(&format!("{directory}/drm/card{card}/gt"), "gt")?.len()),
        None => Ok(1),
    }
}
