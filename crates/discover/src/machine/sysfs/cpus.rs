//! Reads the node's cores, sockets, L3 caches and NUMA nodes from sysfs. To keep a launch fast, one
//! file is read for each such group of CPUs, not one for each CPU.

use anyhow::{Context, Result, ensure};
use steprun_plan::message::Refusal;
use steprun_plan::node::{Node, Numa};
use steprun_plan::units::{Bytes, CpuSet};

use crate::machine::tree::{Tree, field};

const CPUS: &str = "sys/devices/system/cpu";
const ONLINE: &str = "sys/devices/system/cpu/online";
const NUMA_NODES: &str = "sys/devices/system/node";

// Each pair names the file that has a set of CPUs as a list, and the file that has it as a mask.
const CORE: [&str; 2] = ["thread_siblings_list", "thread_siblings"];
const SOCKET: [&str; 2] = ["core_siblings_list", "core_siblings"];
const CACHE: [&str; 2] = ["shared_cpu_list", "shared_cpu_map"];
const NUMA: [&str; 2] = ["cpulist", "cpumap"];

/// Returns a node with its CPU topology filled in, but not its name, memory or GPUs.
pub fn layout(root: &Tree) -> Result<Node> {
    let online = root.cpu_list(ONLINE)?.ok_or_else(|| {
        let remedy =
            if root.live { "mount sysfs" } else { "name the directory that holds sys and proc" };
        Refusal::bad_node(root.missing(if root.has(CPUS) { ONLINE } else { CPUS })).remedy(remedy)
    })?;
    ensure!(!online.is_empty(), "{} lists no CPU", root.path_of(ONLINE));
    let tree = root.directory(CPUS)?.with_context(|| root.missing(CPUS))?;
    let cores = groups(&online, |cpu| siblings(&tree, cpu, CORE).map(Some))?;
    let sockets = groups(&online, |cpu| siblings(&tree, cpu, SOCKET).map(Some))?;
    let l3 = l3(&tree, &online)?;
    let (numa, memory_only_numa) = numa(root, &online)?;
    Ok(Node { cores, sockets, l3, numa, memory_only_numa, live: root.live, ..Node::default() })
}

/// Divides the online CPUs into groups, such as cores or sockets. `group_of` is called only for a
/// CPU that is in none of the groups found so far.
fn groups(
    online: &CpuSet,
    mut group_of: impl FnMut(usize) -> Result<Option<CpuSet>>,
) -> Result<Vec<CpuSet>> {
    let mut groups = Vec::new();
    let mut seen = CpuSet::new();
    for cpu in online.iter() {
        if !seen.contains(cpu)
            && let Some(group) = group_of(cpu)?
        {
            seen |= &group;
            groups.push(&group & online);
        }
    }
    Ok(groups)
}

/// Returns the CPUs that share a core or a socket with `cpu`, as `files` lists them.
fn siblings(tree: &Tree, cpu: usize, files: [&str; 2]) -> Result<CpuSet> {
    let directory = format!("cpu{cpu}/topology");
    let [list, _] = files;
    let group = tree
        .cpus(&directory, files)?
        .with_context(|| tree.missing(&format!("{directory}/{list}")))?;
    ensure!(
        group.contains(cpu),
        "{}/{list} does not list CPU {cpu} itself",
        tree.path_of(&directory)
    );
    Ok(group)
}

fn l3(tree: &Tree, online: &CpuSet) -> Result<Vec<CpuSet>> {
    let Some(first) = online.first() else { return Ok(Vec::new()) };
    // The L3 cache usually has index 3, after L1d, L1i and L2. It has index 2 if L1 is unified, and
    // index 4 if L2 is split.
    for index in [3, 2, 4] {
        if tree.text(&format!("cpu{first}/cache/index{index}/level"))?.is_some_and(|it| it == "3") {
            return groups(online, |cpu| {
                let group = tree.cpus(&format!("cpu{cpu}/cache/index{index}"), CACHE)?;
                // The low-power cores of a hybrid CPU have caches, but no L3.
                let caches = format!("cpu{cpu}/cache");
                ensure!(group.is_some() || tree.has(&caches), tree.missing(&caches));
                Ok(group.filter(|group| group.contains(cpu)))
            });
        }
    }
    Ok(Vec::new())
}

/// The memory of the NUMA nodes that have no CPU.
pub fn memory_without_cpus(root: &Tree, node: &Node) -> Result<Bytes> {
    let mut kibibytes = 0u64;
    for id in &node.memory_only_numa {
        let text = root.text(&format!("{NUMA_NODES}/node{id}/meminfo"))?.unwrap_or_default();
        let total = field(&text, &format!("Node {id} MemTotal:"));
        let total = total.and_then(|total| total.strip_suffix(" kB")?.parse().ok());
        kibibytes = kibibytes.saturating_add(total.unwrap_or(0));
    }
    Ok(Bytes::mebibytes(kibibytes >> 10))
}

/// Returns the NUMA nodes that have CPUs, and the ids of those that have only memory. On a kernel
/// without NUMA, both lists are empty.
fn numa(root: &Tree, online: &CpuSet) -> Result<(Vec<Numa>, Vec<usize>)> {
    let ids = match root.cpu_list(&format!("{NUMA_NODES}/online"))? {
        Some(ids) => ids.iter().collect(),
        None => {
            root.numbered(NUMA_NODES, "node")?.into_iter().map(|id| id as usize).collect::<Vec<_>>()
        }
    };
    let mut nodes = Vec::new();
    let mut unplaced = online.clone();
    for &id in &ids {
        // Once every CPU has its NUMA node, the remaining nodes have only memory and need not be
        // read. GPUs can add dozens of such nodes.
        if unplaced.is_empty() {
            break;
        }
        let directory = format!("{NUMA_NODES}/node{id}");
        let listed = root.cpus(&directory, NUMA)?;
        let listed = listed.with_context(|| root.missing(&format!("{directory}/cpulist")))?;
        // With emulated NUMA, several nodes list the same CPUs.
        let cpus = &listed & &unplaced;
        unplaced -= &cpus;
        if !cpus.is_empty() {
            nodes.push(Numa { id, cpus });
        }
    }
    let others = ids.into_iter().filter(|&id| nodes.iter().all(|numa| numa.id != id)).collect();
    Ok((nodes, others))
}
