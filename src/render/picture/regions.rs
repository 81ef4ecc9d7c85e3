//! Sorts the node's cores and GPUs into the regions that the picture draws as boxes.

use steprun_discover::machine::CpuGroups;
use steprun_plan::node::{Node, NodeIndex, Numa};
use steprun_plan::units::CpuSet;

/// The picture does not separate L3 caches that all have fewer cores than this. POWER processors
/// have an L3 cache for every one or two cores, and rules between those caches would only clutter.
const FEWEST_CORES_IN_A_DRAWN_CACHE: usize = 4;

/// The contents of one box of the picture: a NUMA node, or a socket on a node without NUMA.
pub struct Region<'a> {
    pub title: String,
    pub caches: Vec<CacheGroup<'a>>,
}

/// The cores that share one L3 cache, and the GPUs that are drawn beside those cores.
pub struct CacheGroup<'a> {
    pub cores: Vec<&'a CpuSet>,
    pub gpus: Vec<NodeIndex>,
}

/// Returns a region for each NUMA node, or for each socket if the node has no NUMA nodes. The
/// regions have no GPUs until [`place_gpus`] is called.
pub fn of(node: &Node) -> Vec<Region<'_>> {
    let sockets = CpuGroups::of(&node.sockets);
    let caches = CpuGroups::of(&node.l3);
    let numa = CpuGroups::of(node.numa.iter().map(|numa| &numa.cpus));
    let areas = if node.numa.is_empty() { &sockets } else { &numa };
    let mut regions = Vec::new();
    for cores in grouped(node.cores.iter().collect(), areas) {
        let title = title(node, areas.first_of(cores[0]), &sockets);
        regions.push(Region { title, caches: cache_groups(cores, &caches) });
    }
    regions
}

/// The title of a region. `area` is the position of the region's NUMA node in `node.numa`, or of
/// its socket on a node without NUMA, or `None` for cores that are in no NUMA node or socket.
fn title(node: &Node, area: Option<usize>, sockets: &CpuGroups) -> String {
    match area {
        None if node.numa.is_empty() && node.sockets.is_empty() => "cores".into(),
        None => "other cores".into(),
        Some(socket) if node.numa.is_empty() => format!("socket {socket}"),
        Some(position) => {
            let Numa { id, cpus } = &node.numa[position];
            match sockets.first_of(cpus) {
                Some(socket) if node.sockets.len() > 1 && cpus.is_subset(&node.sockets[socket]) => {
                    format!("NUMA {id}, socket {socket}")
                }
                _ => format!("NUMA {id}"),
            }
        }
    }
}

/// Groups cores by the socket, cache or NUMA node that `places` puts each core in. The cores that
/// are in none of the places make up the last group.
fn grouped<'a>(mut cores: Vec<&'a CpuSet>, places: &CpuGroups) -> Vec<Vec<&'a CpuSet>> {
    cores.sort_by_cached_key(|core| places.first_of(core).unwrap_or(usize::MAX));
    let groups = cores.chunk_by(|core, next| places.first_of(core) == places.first_of(next));
    groups.map(<[_]>::to_vec).collect()
}

fn cache_groups<'a>(cores: Vec<&'a CpuSet>, caches: &CpuGroups) -> Vec<CacheGroup<'a>> {
    let mut groups = grouped(cores.clone(), caches);
    if groups.iter().all(|group| group.len() < FEWEST_CORES_IN_A_DRAWN_CACHE) {
        groups = vec![cores];
    }
    groups.into_iter().map(|cores| CacheGroup { cores, gpus: Vec::new() }).collect()
}

/// Puts each GPU in the cache group of the first core that the GPU is near. Returns the GPUs that
/// belong in no region, because they are equally near the cores of several regions.
pub fn place_gpus(node: &Node, regions: &mut [Region<'_>]) -> Vec<NodeIndex> {
    let all_cpus = node.cpus();
    let has_one_region = regions.len() == 1;
    let mut groups: Vec<&mut CacheGroup> =
        regions.iter_mut().flat_map(|region| &mut region.caches).collect();
    let group_cpus: Vec<CpuSet> =
        groups.iter().map(|group| group.cores.iter().copied().collect()).collect();
    let places = CpuGroups::of(&group_cpus);
    let mut unplaced = Vec::new();
    for gpu in node.gpu_indices() {
        let near = if node[gpu].cpus.is_empty() { &all_cpus } else { &node[gpu].cpus };
        match places.first_of(near) {
            Some(group) if has_one_region || *near != all_cpus => groups[group].gpus.push(gpu),
            _ => unplaced.push(gpu),
        }
    }
    unplaced
}
