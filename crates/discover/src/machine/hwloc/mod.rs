//! Reads a node from hwloc's XML export (`lstopo --of xml`), in format versions 1, 2 and 3.

mod gpus;
mod nics;
mod xml;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use steprun_plan::limits::MAX_CPUS;
use steprun_plan::message::Refusal;
use steprun_plan::node::{Node, Numa};
use steprun_plan::units::{Bytes, CpuSet};

use self::gpus::Gpus;
use self::nics::Nics;
use self::xml::{Element, Item};

pub fn read(text: &str) -> Result<Node> {
    let mut export = Export::default();
    xml::walk(text, |item, open| match item {
        Item::Enter(element) if open.is_empty() => check_root(element),
        Item::Enter(element) => export.enter(element, open),
        Item::Text(text) => export.gpus.matrix_text(text, open),
    })?;
    export.node()
}

fn check_root(root: &Element) -> Result<()> {
    ensure!(
        root.name == "topology",
        Refusal::bad_node(format!("it is XML of <{}>, not hwloc's", root.name))
            .remedy("write one with `lstopo --of xml`")
    );
    match root.get("version").unwrap_or("1").split('.').next() {
        Some("1" | "2" | "3") => Ok(()),
        _ => bail!(
            Refusal::bad_node("steprun reads versions 1 to 3 of hwloc's format")
                .remedy("export it as version 2")
        ),
    }
}

/// The parts of a node that have been seen so far in an hwloc export.
#[derive(Default)]
struct Export {
    node: Node,
    /// The online CPUs, which hwloc calls processing units (PUs).
    threads: CpuSet,
    gpus: Gpus,
    nics: Nics,
    numa_ids: BTreeSet<usize>,
}

impl Export {
    fn enter(&mut self, element: &Element, open: &[Element]) -> Result<()> {
        match element.name.as_str() {
            "object" => self.object(element)?,
            "info" if element.get("name") == Some("HostName") => {
                self.node.name = element.get("value").map(str::to_owned);
            }
            _ => {}
        }
        self.nics.enter(element, open)?;
        self.gpus.enter(element, open)
    }

    fn object(&mut self, object: &Element) -> Result<()> {
        let list = match object.kind() {
            "PU" => return self.thread(object),
            "NUMANode" | "Node" => return self.numa_node(object),
            "Core" => &mut self.node.cores,
            "Package" | "Socket" => &mut self.node.sockets,
            "L3Cache" => &mut self.node.l3,
            "Cache" if object.get("depth") == Some("3") => &mut self.node.l3,
            _ => return Ok(()),
        };
        ensure!(list.len() < MAX_CPUS, "it has more than {MAX_CPUS} of {}", object.kind());
        list.push(cpus_of(object)?);
        Ok(())
    }

    fn thread(&mut self, object: &Element) -> Result<()> {
        // Version 1 of hwloc's format lists offline CPUs too.
        let online = object.get("online_cpuset").map(bitmap).transpose()?;
        let cpu = cpus_of(object)?;
        if online.is_none_or(|online| online.intersects(&cpu)) {
            self.threads |= &cpu;
        }
        Ok(())
    }

    fn numa_node(&mut self, object: &Element) -> Result<()> {
        let id = object.get("os_index").and_then(|id| id.parse().ok());
        let id = id.context("a NUMANode has no os_index")?;
        ensure!(id < MAX_CPUS, "NUMA node {id} is past the limit of {MAX_CPUS}");
        ensure!(self.numa_ids.insert(id), "NUMA node {id} is listed twice");
        if object.get("subtype") == Some("GPUMemory") {
            return Ok(());
        }
        self.node.numa.push(Numa { id, cpus: cpus_of(object)? });
        if let Some(bytes) = object.get("local_memory").and_then(|it| it.parse::<u64>().ok()) {
            let total = self.node.memory.get_or_insert_default();
            total.0 = total.0.saturating_add(bytes);
        }
        Ok(())
    }

    /// Assembles the node once the whole of hwloc's XML export has been read.
    fn node(self) -> Result<Node> {
        let Self { mut node, threads, gpus, nics, mut numa_ids } = self;
        ensure!(!threads.is_empty(), "it has no CPUs (objects of type PU)");
        for sets in [&mut node.cores, &mut node.sockets, &mut node.l3] {
            for set in sets.iter_mut() {
                *set = &*set & &threads;
            }
            sets.retain(|set| !set.is_empty());
        }
        let coreless = &threads - &node.cpus();
        node.cores.extend(coreless.iter().map(|cpu| CpuSet::from_iter([cpu])));
        // For a NUMA node that has only memory, hwloc lists the nearby CPUs. Each CPU really
        // belongs to the smallest NUMA node that lists it.
        node.numa.sort_by_cached_key(|numa| (numa.cpus.len(), numa.id));
        let mut unplaced = threads.clone();
        for numa in &mut node.numa {
            numa.cpus = &numa.cpus & &unplaced;
            unplaced -= &numa.cpus;
        }
        node.numa.retain(|numa| !numa.cpus.is_empty());
        for numa in &node.numa {
            numa_ids.remove(&numa.id);
        }
        node.memory_only_numa = Vec::from_iter(numa_ids);
        node.memory = node.memory.map(|total| Bytes::mebibytes(total.0 >> 20));
        node.gpus = gpus.finish(&threads)?;
        node.nics = nics.finish(&node);
        Ok(node)
    }
}

fn cpus_of(object: &Element) -> Result<CpuSet> {
    bitmap(object.get("cpuset").with_context(|| format!("a {} has no cpuset", object.kind()))?)
}

/// Parses a set of CPUs in hwloc's notation: 32-bit hexadecimal words with the most significant
/// first. A word of zero may be left empty, as in `0x1,,0xff`.
pub fn bitmap(text: &str) -> Result<CpuSet> {
    let mut words = Vec::new();
    for (place, half) in text.rsplit(',').enumerate() {
        let bits = match half {
            "" => 0,
            _ => super::pci::hex(half).with_context(|| format!("{text:?} is not a cpuset"))?,
        };
        if bits != 0 {
            ensure!(place < MAX_CPUS / 32, "a cpuset is past the limit of {MAX_CPUS} CPUs");
            words.resize(place / 2 + 1, 0);
            words[place / 2] |= u64::from(bits) << (place % 2 * 32);
        }
    }
    Ok(CpuSet::from_words(words))
}
