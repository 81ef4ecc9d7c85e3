//! Finds the node's network cards, and the GPUs that each card is nearest to on the PCI bus.

use anyhow::Result;
use steprun_plan::node::{Nic, Node, pci_address};

use super::pci;
use super::tree::Tree;

/// The PCI bridges above a device, starting with the host bridge.
pub type Bridges = Vec<String>;

/// Assigns each GPU to the network cards that share the most PCI bridges with it, and returns the
/// cards sorted by name. `bridges_of` returns the bridges above the GPU at a PCI address.
pub fn beside_gpus(
    mut cards: Vec<(Nic, Bridges)>,
    node: &Node,
    bridges_of: impl Fn(&str) -> Option<Bridges>,
) -> Vec<Nic> {
    cards.sort_by_cached_key(|(nic, _)| (nic.name.len(), nic.name.clone()));
    let (mut nics, bridges): (Vec<Nic>, Vec<Bridges>) = cards.into_iter().unzip();
    // Tasks are given only network cards of the fastest fabric. So each GPU is paired with the
    // nearest of those cards, even if a card of another fabric is nearer.
    let fastest = Nic::on_fastest_fabric(&nics);
    let usable: Vec<usize> = (0..nics.len()).filter(|&at| fastest.contains(&&nics[at])).collect();
    for gpu in node.gpu_indices() {
        if usable.is_empty() {
            break;
        }
        let above = node[gpu].pci.as_deref().and_then(&bridges_of).unwrap_or_default();
        let most = usable.iter().map(|&at| shared_bridges(&above, &bridges[at])).max().unwrap_or(0);
        for &at in &usable {
            if most > 0 && shared_bridges(&above, &bridges[at]) == most {
                nics[at].gpus.push(gpu);
            }
        }
    }
    let online = node.cpus();
    nics.into_iter().map(|nic| Nic { cpus: &nic.cpus & &online, ..nic }).collect()
}

/// Counts the bridges that two devices have in common, from the host bridge down.
fn shared_bridges(first: &Bridges, second: &Bridges) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}

/// Returns the InfiniBand, RoCE and Slingshot cards that sysfs lists and that a task could use.
pub fn in_sysfs(tree: &Tree, node: &Node) -> Result<Vec<Nic>> {
    let mut cards = Vec::new();
    for class in ["sys/class/infiniband", "sys/class/cxi"] {
        for name in tree.list(class)? {
            cards.extend(read_card(tree, class, name)?);
        }
    }
    Ok(beside_gpus(cards, node, |address| {
        let (_, bridges) = pci_device_in(&tree.link(&format!("{}/{address}", pci::DEVICES))?)?;
        Some(bridges)
    }))
}

/// Reads one network card. Returns `None` if the card is not on the PCI bus, or if all its ports
/// are down.
fn read_card(tree: &Tree, class: &str, name: String) -> Result<Option<(Nic, Bridges)>> {
    let path = format!("{class}/{name}");
    let ports = tree.numbered(&format!("{path}/ports"), "")?;
    let Some((address, bridges)) = tree.link(&path).and_then(|link| pci_device_in(&link)) else {
        return Ok(None);
    };
    let mut nic = Nic { name, ..Nic::default() };
    if !ports.is_empty() {
        let active = ports.into_iter().find(|&port| {
            port_file(tree, &path, port, "state").is_some_and(|state| state.ends_with("ACTIVE"))
        });
        let Some(port) = active else { return Ok(None) };
        nic.port = if port == 1 { None } else { Some(port) };
        nic.link_layer = port_file(tree, &path, port, "link_layer");
        nic.gbps = port_file(tree, &path, port, "rate").as_deref().and_then(whole_gbps);
    }
    nic.cpus = pci::near_cpus(tree, &address)?;
    Ok(Some((nic, bridges)))
}

fn port_file(tree: &Tree, card: &str, port: u32, file: &str) -> Option<String> {
    tree.text(&format!("{card}/ports/{port}/{file}")).ok()?
}

/// Returns the address of the last PCI device in a sysfs path, and the bridges above that device. A
/// path looks like `../../devices/pci0000:48/0000:48:01.0/0000:4d:00.0/net/ib0`.
fn pci_device_in(path: &str) -> Option<(String, Bridges)> {
    let parts = path.split('/').skip_while(|part| !part.starts_with("pci"));
    let on_bus = parts.take_while(|part| part.starts_with("pci") || pci_address(part).is_some());
    let mut bridges = Vec::from_iter(on_bus.map(str::to_owned));
    Some((pci_address(&bridges.pop()?)?, bridges))
}

/// Reads a port's `rate`, such as `400 Gb/sec (4X NDR)` or `2.5 Gb/sec (1X SDR)`.
fn whole_gbps(rate: &str) -> Option<u32> {
    rate.split([' ', '.']).next()?.parse().ok()
}
