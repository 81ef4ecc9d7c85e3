//! The node from sysfs and procfs. This is on every launch's path, so it reads little.

pub mod amd;
mod configured;
pub mod cpus;
mod drm;
mod intel;
mod nvidia;
pub mod pci;

use anyhow::{Context, Result};

use super::tree::{Tree, field};
use super::{Gpu, Node, Vendor, access};
use crate::config::GpuEntry;
use crate::message::Notice;
use crate::units::{Bytes, CpuSet};

/// What the GPU drivers report.
#[derive(Default)]
struct Found {
    gpus: Vec<Gpu>,
    /// Integrated graphics that a compute runtime counts.
    integrated: Vec<Gpu>,
    /// PCI addresses that a driver knows, even if it offers no GPU there.
    accounted_for: Vec<String>,
    notices: Vec<Notice>,
}

impl Found {
    fn accounts_for(&self, address: &str) -> bool {
        let offered = self.gpus.iter().filter_map(|gpu| gpu.pci.as_ref());
        offered.chain(&self.accounted_for).any(|known| known == address)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// As `Launch`, but the CPUs are only listed.
    Outline,
    /// The PCI bus is searched for GPUs without a driver only if the drivers have none.
    Launch,
    Survey,
}

pub fn node(tree: &Tree, configured: Option<&[GpuEntry]>, effort: Effort) -> Result<Node> {
    let mut node = cpus::outline(tree)?;
    (node.name, node.memory) = if tree.live { live_facts()? } else { recorded_facts(tree)? };
    node.live = tree.live;
    let online = node.cpus();
    if effort != Effort::Outline {
        cpus::fill_in(tree, &mut node, &online)?;
    }
    if configured.is_some_and(<[_]>::is_empty) {
        node.unlisted = one_for_each_driver(tree);
    } else if let Some(entries) = configured {
        (node.gpus, node.unlisted) = configured::gpus(entries, || {
            drivers(tree, &online).map(|found| [found.gpus, found.integrated].concat())
        })?;
    } else {
        let mut found = drivers(tree, &online)?;
        if found.gpus.is_empty() || effort == Effort::Survey {
            found.notices.extend(pci::stranded(tree, |address| found.accounts_for(address))?);
        }
        (node.gpus, node.unlisted, node.notices) = (found.gpus, found.integrated, found.notices);
    }
    // Beside MIG instances, whole GPUs too can only be named by UUID.
    if node.gpus.iter().any(Gpu::is_mig) {
        node.learn_uuids()?;
    }
    if tree.live {
        node.unlisted.retain(access::opener());
    } else {
        amd::link(tree, &mut node.gpus)?;
    }
    node.checked().context(if configured.is_some() { "the [[gpu]] entries" } else { "sysfs" })
}

fn drivers(tree: &Tree, online: &CpuSet) -> Result<Found> {
    let mut found = Found::default();
    for find in [nvidia::find, amd::find, intel::find] {
        find(tree, &mut found)?;
    }
    found.gpus.sort_by(|a, b| a.bus_order().cmp(&b.bus_order()));
    for card in found.gpus.chunk_by_mut(|a, b| a.pci == b.pci) {
        let near = &pci::near_cpus(tree, card[0].pci.as_deref().unwrap_or_default())? & online;
        card.iter_mut().for_each(|gpu| gpu.cpus = near.clone());
    }
    Ok(found)
}

/// Under `gpu = []` no driver is asked, as it may be hung, but its GPUs must still be hidden.
fn one_for_each_driver(tree: &Tree) -> Vec<Gpu> {
    let signs = [
        (Vendor::Nvidia, "proc/driver/nvidia"),
        (Vendor::Amd, "sys/class/kfd"),
        (Vendor::Intel, "sys/bus/pci/drivers/i915"),
        (Vendor::Intel, "sys/bus/pci/drivers/xe"),
    ];
    let loaded = signs.into_iter().filter(|(_, path)| tree.has(path));
    loaded.map(|(vendor, _)| Gpu { vendor, ..Gpu::default() }).collect()
}

fn live_facts() -> Result<(Option<String>, Option<Bytes>)> {
    let name = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    Ok((Some(name), Some(Bytes::mebibytes(nix::sys::sysinfo::sysinfo()?.ram_total() >> 20))))
}

fn recorded_facts(tree: &Tree) -> Result<(Option<String>, Option<Bytes>)> {
    let value = |path, key| -> Result<Option<String>> {
        Ok(tree.text(path)?.and_then(|text| field(&text, key).map(str::to_owned)))
    };
    let name = value("proc/sys/kernel/hostname", "")?;
    let name = name.or(value("proc/hwloc-nofile-info", "HostName:")?);
    let kibibytes = value("proc/meminfo", "MemTotal:")?
        .and_then(|total| total.strip_suffix(" kB")?.parse::<u64>().ok());
    Ok((name, kibibytes.map(|count| Bytes::mebibytes(count >> 10))))
}
