//! Cores, sockets, caches and NUMA nodes: one file for each, not for each CPU.

use anyhow::{Context, Result, ensure};

use crate::node::tree::Tree;
use crate::node::{Node, Numa};
use crate::units::CpuSet;

const CPUS: &str = "sys/devices/system/cpu";
const NUMA_NODES: &str = "sys/devices/system/node";

const CORE: [&str; 2] = ["thread_siblings_list", "thread_siblings"];
const SOCKET: [&str; 2] = ["core_siblings_list", "core_siblings"];
const CACHE: [&str; 2] = ["shared_cpu_list", "shared_cpu_map"];
const NUMA: [&str; 2] = ["cpulist", "cpumap"];

pub fn layout(root: &Tree) -> Result<Node> {
    let tree = root.directory(CPUS)?.with_context(|| {
        let remedy =
            if root.live { "mount sysfs" } else { "name the directory that holds sys and proc" };
        format!("{}\n{remedy}", root.missing(CPUS))
    })?;
    let online = tree.cpu_list("online")?.with_context(|| tree.missing("online"))?;
    let first = online.first().with_context(|| tree.path_of("online lists no CPU"))?;
    Ok(Node {
        cores: cores(&tree, &online, first)?,
        sockets: groups(&online, |cpu| siblings(&tree, cpu, SOCKET).map(Some))?,
        l3: l3(&tree, &online, first)?,
        numa: numa(root, &online)?,
        ..Node::default()
    })
}

/// Asks for the group of each CPU that is not yet in one.
fn groups(
    online: &CpuSet,
    mut group_of: impl FnMut(usize) -> Result<Option<CpuSet>>,
) -> Result<Vec<CpuSet>> {
    let (mut groups, mut seen) = (Vec::new(), CpuSet::new());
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

fn siblings(tree: &Tree, cpu: usize, files: [&str; 2]) -> Result<CpuSet> {
    let directory = format!("cpu{cpu}/topology");
    let path = || tree.path_of(&format!("{directory}/{}", files[0]));
    let group = tree.cpus(&directory, files)?.with_context(|| path() + " is missing")?;
    ensure!(group.contains(cpu), "{} does not list CPU {cpu} itself", path());
    Ok(group)
}

fn cores(tree: &Tree, online: &CpuSet, first: usize) -> Result<Vec<CpuSet>> {
    let first_core = siblings(tree, first, CORE)?;
    // A kernel whose scheduler was built without SMT says 0 too, hence the look at one core.
    let single_threaded = first_core.len() == 1
        && online.len() > 2
        && tree.text("smt/active")?.is_some_and(|active| active == "0");
    groups(online, |cpu| match cpu {
        _ if cpu == first => Ok(Some(first_core.clone())),
        _ if single_threaded => Ok(Some(CpuSet::from_iter([cpu]))),
        _ => siblings(tree, cpu, CORE).map(Some),
    })
}

fn l3(tree: &Tree, online: &CpuSet, first: usize) -> Result<Vec<CpuSet>> {
    // It follows L1d, L1i and L2, unless L1 is unified or L2 is split.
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

/// The nodes that have CPUs. A kernel without NUMA has none.
fn numa(root: &Tree, online: &CpuSet) -> Result<Vec<Numa>> {
    let ids = match root.cpu_list(&format!("{NUMA_NODES}/online"))? {
        Some(ids) => ids.iter().collect(),
        None => {
            root.numbered(NUMA_NODES, "node")?.into_iter().map(|id| id as usize).collect::<Vec<_>>()
        }
    };
    let (mut nodes, mut unplaced) = (Vec::new(), online.clone());
    for id in ids {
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
    Ok(nodes)
}
