//! The node from sysfs and procfs. This is on every launch's path, so it reads little.

mod configured;
mod cpus;
mod nvidia;
mod pci;

use anyhow::{Context, Result};

use super::tree::{Tree, field};
use super::{Gpu, Node, access};
use crate::config::GpuEntry;
use crate::message::Notice;
use crate::units::{Bytes, CpuSet};

/// What the GPU drivers report.
#[derive(Default)]
struct Found {
    gpus: Vec<Gpu>,
    /// Integrated graphics that a compute runtime counts.
    integrated: Vec<Gpu>,
    notices: Vec<Notice>,
}

pub fn node(tree: &Tree, configured: Option<&[GpuEntry]>) -> Result<Node> {
    let mut node = cpus::layout(tree)?;
    (node.name, node.memory) = if tree.live { live_facts()? } else { recorded_facts(tree)? };
    node.live = tree.live;
    let online = node.cpus();
    if let Some(entries) = configured {
        (node.gpus, node.unlisted) = configured::gpus(entries, || {
            drivers(tree, &online).map(|found| [found.gpus, found.integrated].concat())
        })?;
    } else {
        let found = drivers(tree, &online)?;
        (node.gpus, node.unlisted, node.notices) = (found.gpus, found.integrated, found.notices);
    }
    if tree.live {
        node.unlisted.retain(access::opener());
    }
    node.checked().context(if configured.is_some() { "the [[gpu]] entries" } else { "sysfs" })
}

fn drivers(tree: &Tree, online: &CpuSet) -> Result<Found> {
    let mut found = Found::default();
    nvidia::find(tree, &mut found)?;
    found.gpus.sort_by(|a, b| a.bus_order().cmp(&b.bus_order()));
    for card in found.gpus.chunk_by_mut(|a, b| a.pci == b.pci) {
        let near = &pci::near_cpus(tree, card[0].pci.as_deref().unwrap_or_default())? & online;
        card.iter_mut().for_each(|gpu| gpu.cpus = near.clone());
    }
    Ok(found)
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
