//! Network cards, and which GPUs each is nearest to on the PCI bus.

use anyhow::Result;
use steprun_plan::node::{Nic, Node, pci_address};

use super::pci;
use super::tree::Tree;

/// The bridges above a device, from the host's down.
pub type Bridges = Vec<String>;

/// In the order of their names. `bridges_of` takes a GPU's PCI address.
pub fn beside_gpus(
    mut cards: Vec<(Nic, Bridges)>,
    node: &Node,
    bridges_of: impl Fn(&str) -> Option<Bridges>,
) -> Vec<Nic> {
    cards.sort_by_cached_key(|(nic, _)| (nic.name.len(), nic.name.clone()));
    let (mut nics, bridges): (Vec<Nic>, Vec<Bridges>) = cards.into_iter().unzip();
    // A card of another fabric must not displace the nearest card that a task can be given.
    let fastest = Nic::on_fastest_fabric(&nics);
    let usable: Vec<usize> = (0..nics.len()).filter(|&at| fastest.contains(&&nics[at])).collect();
    for gpu in node.gpu_indices().filter(|_| !usable.is_empty()) {
        let above = node[gpu].pci.as_deref().and_then(&bridges_of).unwrap_or_default();
        let shared = |at: usize| above.iter().zip(&bridges[at]).take_while(|(a, b)| a == b).count();
        let most = usable.iter().map(|&at| shared(at)).max().unwrap_or(0);
        for &at in &usable {
            if most > 0 && shared(at) == most {
                nics[at].gpus.push(gpu);
            }
        }
    }
    let online = node.cpus();
    nics.into_iter().map(|nic| Nic { cpus: &nic.cpus & &online, ..nic }).collect()
}

/// It leaves out a card whose ports are all down, which a task could not use.
pub fn in_sysfs(tree: &Tree, node: &Node) -> Result<Vec<Nic>> {
    let mut cards = Vec::new();
    for class in ["sys/class/infiniband", "sys/class/cxi"] {
        for name in tree.list(class)? {
            let path = format!("{class}/{name}");
            let ports = tree.numbered(&format!("{path}/ports"), "")?;
            let is_up = |port: &&u32| {
                let state = tree.text(&format!("{path}/ports/{port}/state"));
                state.ok().flatten().is_some_and(|state| state.ends_with("ACTIVE"))
            };
            let port = ports.iter().filter(is_up).min().copied();
            let Some((address, bridges)) = tree.link(&path).and_then(|link| place(&link)) else {
                continue;
            };
            if port.is_some() || ports.is_empty() {
                let of_port = |file| tree.text(&format!("{path}/ports/{}/{file}", port?)).ok()?;
                let nic = Nic {
                    name,
                    port: port.filter(|&port| port != 1),
                    link_layer: of_port("link_layer"),
                    gbps: of_port("rate").as_deref().and_then(whole_gbps),
                    cpus: pci::near_cpus(tree, &address)?,
                    gpus: Vec::new(),
                };
                cards.push((nic, bridges));
            }
        }
    }
    let bridges_of = |gpu: &str| Some(place(&tree.link(&format!("sys/bus/pci/devices/{gpu}"))?)?.1);
    Ok(beside_gpus(cards, node, bridges_of))
}

/// The PCI device in a path such as `../../devices/pci0000:48/0000:48:01.0/0000:4d:00.0/net/ib0`.
fn place(path: &str) -> Option<(String, Bridges)> {
    let parts = path.split('/').skip_while(|part| !part.starts_with("pci"));
    let on_bus = parts.take_while(|part| part.starts_with("pci") || pci_address(part).is_some());
    let mut bridges = Vec::from_iter(on_bus.map(str::to_owned));
    Some((pci_address(&bridges.pop()?)?, bridges))
}

/// Reads a port's `rate`, such as `400 Gb/sec (4X NDR)` or `2.5 Gb/sec (1X SDR)`.
fn whole_gbps(rate: &str) -> Option<u32> {
    rate.split([' ', '.']).next()?.parse().ok()
}
