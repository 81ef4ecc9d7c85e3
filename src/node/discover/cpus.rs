//! Cores, sockets, caches and NUMA nodes: one file for each, not for each CPU.

use anyhow::{Context, Result, ensure};

use crate::node::tree::{Tree, field};
use crate::node::{Node, Numa};
use crate::units::{Bytes, CpuSet};

const CPUS: &str = "sys/devices/system/cpu";
const ONLINE: &str = "sys/devices/system/cpu/online";
const NUMA_NODES: &str = "sys/devices/system/node";

const CORE: [&str; 2] = ["thread_siblings_list", "thread_siblings"];
const SOCKET: [&str; 2] = ["core_siblings_list", "core_siblings"];
const CACHE: [&str; 2] = ["shared_cpu_list", "shared_cpu_map"];
const NUMA: [&str; 2] = ["cpulist", "cpumap"];

/// The online CPUs, each standing as a core.
pub fn outline(root: &Tree) -> Result<Node> {
    let online = root.cpu_list(ONLINE)?.with_context(|| {
        let remedy =
            if root.live { "mount sysfs" } else { "name the directory that holds sys and proc" };
        format!("{}\n{remedy}", root.missing(if root.has(CPUS) { ONLINE } else { CPUS }))
    })?;
    ensure!(!online.is_empty(), "{} lists no CPU", root.path_of(ONLINE));
    Ok(Node { cores: singly(&online).collect(), is_outline: true, ..Node::default() })
}

/// Reads the sockets and NUMA nodes, and the cores and caches of the CPUs that are `wanted`.
pub fn fill_in(root: &Tree, node: &mut Node, wanted: &CpuSet) -> Result<()> {
    let tree = root.directory(CPUS)?.with_context(|| root.missing(CPUS))?;
    let online = node.cpus();
    node.cores = cores(&tree, &online, wanted)?;
    node.cores.extend(singly(&(&online - &node.cpus())));
    node.sockets = groups(&online, &online, |cpu| siblings(&tree, cpu, SOCKET).map(Some))?;
    node.l3 = l3(&tree, &online, wanted)?;
    (node.numa, node.memory_only_numa) = numa(root, &online)?;
    node.is_outline = false;
    Ok(())
}

/// How many cores have one of `cpus`.
pub fn count_cores(root: &Tree, cpus: &CpuSet) -> Result<usize> {
    let tree = root.directory(CPUS)?.with_context(|| root.missing(CPUS))?;
    Ok(cores(&tree, cpus, cpus)?.len())
}

fn singly(cpus: &CpuSet) -> impl Iterator<Item = CpuSet> {
    cpus.iter().map(|cpu| CpuSet::from_iter([cpu]))
}

/// Asks for the group of each CPU that is `wanted` and not yet in one.
fn groups(
    online: &CpuSet,
    wanted: &CpuSet,
    mut group_of: impl FnMut(usize) -> Result<Option<CpuSet>>,
) -> Result<Vec<CpuSet>> {
    let (mut groups, mut seen) = (Vec::new(), CpuSet::new());
    for cpu in wanted.iter() {
        if !seen.contains(cpu)
            && let Some(group) = group_of(cpu)?
        {
            seen |= &group;
            groups.push(&group & online);
        }
    }
    Ok(groups)
}

fn siblings(tree: &Tree, cpu: usize, files: [&str; 2]) -> Result<CpuSet> {
    let directory = format!("cpu{cpu}/topology");
    let path = || tree.path_of(&format!("{directory}/{}", files[0]));
    let group = tree.cpus(&directory, files)?.with_context(|| path() + " is missing")?;
    ensure!(group.contains(cpu), "{} does not list CPU {cpu} itself", path());
    Ok(group)
}

fn cores(tree: &Tree, online: &CpuSet, wanted: &CpuSet) -> Result<Vec<CpuSet>> {
    let Some(first) = wanted.first() else { return Ok(Vec::new()) };
    let first_core = siblings(tree, first, CORE)?;
    // A kernel whose scheduler was built without SMT says 0 too, hence the look at one core.
    let single_threaded = first_core.len() == 1
        && wanted.len() > 2
        && tree.text("smt/active")?.is_some_and(|active| active == "0");
    groups(online, wanted, |cpu| match cpu {
        _ if cpu == first => Ok(Some(first_core.clone())),
        _ if single_threaded => Ok(Some(CpuSet::from_iter([cpu]))),
        _ => siblings(tree, cpu, CORE).map(Some),
    })
}

fn l3(tree: &Tree, online: &CpuSet, wanted: &CpuSet) -> Result<Vec<CpuSet>> {
    let Some(first) = online.first() else { return Ok(Vec::new()) };
    // It follows L1d, L1i and L2, unless L1 is unified or L2 is split.
    for index in [3, 2, 4] {
        if tree.text(&format!("cpu{first}/cache/index{index}/level"))?.is_some_and(|it| it == "3") {
            return groups(online, wanted, |cpu| {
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
pub fn memory_without_cpus(root: &Tree, online: &CpuSet) -> Result<Bytes> {
    let mut kibibytes = 0u64;
    for id in numa(root, online)?.1 {
        let text = root.text(&format!("{NUMA_NODES}/node{id}/meminfo"))?.unwrap_or_default();
        let total = field(&text, &format!("Node {id} MemTotal:"));
        let total = total.and_then(|total| total.strip_suffix(" kB")?.parse().ok());
        kibibytes = kibibytes.saturating_add(total.unwrap_or(0));
    }
    Ok(Bytes::mebibytes(kibibytes >> 10))
}

/// The nodes that have CPUs, and the ids of the others. A kernel without NUMA has neither.
fn numa(root: &Tree, online: &CpuSet) -> Result<(Vec<Numa>, Vec<usize>)> {
    let ids = match root.cpu_list(&format!("{NUMA_NODES}/online"))? {
        Some(ids) => ids.iter().collect(),
        None => {
            root.numbered(NUMA_NODES, "node")?.into_iter().map(|id| id as usize).collect::<Vec<_>>()
        }
    };
    let (mut nodes, mut unplaced) = (Vec::new(), online.clone());
    for &id in &ids {
        // Those that remain hold only memory, and a GPU's can be dozens.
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
