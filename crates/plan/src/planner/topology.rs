//! The node as the planner walks it: cores in an order that keeps neighbours together, and how
//! far each CPU is from a GPU.

use super::transport::Cost;
use crate::node::Node;
use crate::policy::Cpu;
use crate::units::CpuSet;

pub struct Topology<'a> {
    node: &'a Node,
    pub cores: Vec<Core>,
    /// The level that flags call a socket: the caches', under `cpu.l3_as_socket`.
    pub socket_level: usize,
    /// By CPU number: its place in `cores`.
    core_of: Vec<usize>,
    /// By CPU number: its place in the node's `numa`.
    numa_of: Vec<Option<usize>>,
}

pub struct Core {
    pub threads: Vec<usize>,
    pub address: Address,
}

/// A core's socket, NUMA node, L3 cache and the core itself, each named by its first CPU.
pub type Address = [usize; 4];
const SOCKET: usize = 0;
pub const NUMA: usize = 1;
const L3: usize = 2;
pub const CORE: usize = 3;

impl<'a> Topology<'a> {
    pub fn of(node: &'a Node, policy: &Cpu) -> Self {
        let size = node.cores.iter().map(|core| core.words().len() * 64).max().unwrap_or(0);
        let table = |domains: &mut dyn Iterator<Item = (usize, &CpuSet)>| {
            let mut table = vec![None; size];
            for (name, domain) in domains {
                domain.iter().for_each(|cpu| table[cpu] = Some(name));
            }
            table
        };
        let by_first = |domain: &'a CpuSet| (domain.first().unwrap_or(0), domain);
        let levels = [
            table(&mut node.sockets.iter().map(by_first)),
            table(&mut node.numa.iter().map(|numa| by_first(&numa.cpus))),
            table(&mut node.l3.iter().map(by_first)),
        ];
        let core = |cpus: &CpuSet| {
            let first = cpus.first()?;
            let [socket, numa, l3] = levels.each_ref().map(|level| level[first].unwrap_or(0));
            Some(Core { threads: cpus.iter().collect(), address: [socket, numa, l3, first] })
        };
        let mut cores: Vec<Core> = node.cores.iter().filter_map(core).collect();
        cores.sort_by_key(|core| core.address);
        let mut core_of = vec![usize::MAX; size];
        for (place, core) in cores.iter().enumerate() {
            core.threads.iter().for_each(|&cpu| core_of[cpu] = place);
        }
        let numa_of = table(&mut node.numa.iter().map(|numa| &numa.cpus).enumerate());
        let socket_level = if policy.l3_as_socket && !node.l3.is_empty() {
            L3
        } else if policy.numa_as_socket && !node.numa.is_empty() {
            NUMA
        } else {
            SOCKET
        };
        Self { node, cores, socket_level, core_of, numa_of }
    }

    /// The place in `cores` of this CPU's core.
    pub fn core_of(&self, cpu: usize) -> usize {
        self.core_of.get(cpu).copied().unwrap_or(usize::MAX)
    }

    /// Orders sets of CPUs by where they begin. An empty set comes last.
    pub fn position(&self, cpus: &CpuSet) -> (usize, usize) {
        cpus.iter().map(|cpu| (self.core_of(cpu), cpu)).min().unwrap_or((usize::MAX, 0))
    }

    /// Every thread of the cores that `cpus` are in.
    pub fn whole_cores(&self, cpus: &CpuSet) -> CpuSet {
        let cores = cpus.iter().filter_map(|cpu| self.cores.get(self.core_of(cpu)));
        cores.flat_map(|core| core.threads.iter().copied()).collect()
    }

    /// The first `limit` of `cpus` in each core.
    pub fn first_threads(&self, cpus: &CpuSet, limit: usize) -> CpuSet {
        self.cores.iter().flat_map(|core| core.among(cpus).take(limit)).collect()
    }

    pub fn numa_ids(&self, cpus: &CpuSet) -> Vec<usize> {
        let places = cpus.iter().filter_map(|cpu| *self.numa_of.get(cpu)?);
        let mut ids: Vec<usize> = places.map(|place| self.node.numa[place].id).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    pub fn cores_by_socket(&self) -> impl Iterator<Item = &[Core]> {
        let level = self.socket_level;
        self.cores.chunk_by(move |one, next| one.address[..=level] == next.address[..=level])
    }

    /// A node that lists no sockets is one socket.
    pub fn sockets(&self) -> Vec<CpuSet> {
        let cpus = |cores: &[Core]| cores.iter().flat_map(|core| &core.threads).copied().collect();
        self.cores_by_socket().map(cpus).collect()
    }

    /// The sockets that some GPUs are on.
    pub fn sockets_in<'r>(&self, Reach([_, l3, _, sockets]): &'r Reach) -> &'r CpuSet {
        if self.socket_level == L3 { l3 } else { sockets }
    }

    /// srun's "locality domains", by id: the NUMA nodes, or the sockets where there are none.
    pub fn ldoms(&self) -> Vec<(usize, CpuSet)> {
        if self.node.numa.is_empty() {
            return self.sockets().into_iter().enumerate().collect();
        }
        self.node.numa.iter().map(|numa| (numa.id, numa.cpus.clone())).collect()
    }

    pub fn reach(&self, nearest: &CpuSet) -> Reach {
        let l3 = widened(nearest, &self.node.l3);
        let numa = &l3 | &widened(nearest, self.node.numa.iter().map(|numa| &numa.cpus));
        let socket = &numa | &widened(nearest, &self.node.sockets);
        Reach([nearest.clone(), l3, numa, socket])
    }
}

impl Core {
    pub fn among<'a>(&'a self, cpus: &'a CpuSet) -> impl Iterator<Item = usize> + 'a {
        self.threads.iter().copied().filter(|&cpu| cpus.contains(cpu))
    }
}

/// `cpus`, and all of each domain that has one of them.
pub fn widened<'a>(cpus: &'a CpuSet, domains: impl IntoIterator<Item = &'a CpuSet>) -> CpuSet {
    domains.into_iter().filter(|domain| domain.intersects(cpus)).chain([cpus]).collect()
}

/// Widening rings of CPUs around some GPUs: their nearest, then the same L3, NUMA node and socket.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reach(Rings<CpuSet>);

/// One for each ring, the innermost first.
pub type Rings<T> = [T; 4];

/// How many rings lie between a CPU and a GPU.
pub type Distance = u8;
pub const NEAREST: Distance = 0;
pub const SAME_NUMA: Distance = 2;
pub const REMOTE: Distance = 4;

impl Reach {
    pub fn rings(&self) -> &Rings<CpuSet> {
        &self.0
    }

    pub fn nearest(&self) -> &CpuSet {
        &self.0[0]
    }

    pub fn is_known(&self) -> bool {
        !self.nearest().is_empty()
    }

    pub fn distance(&self, cpu: usize) -> Distance {
        self.0.iter().take_while(|ring| !ring.contains(cpu)).count() as Distance
    }

    /// Of the nearest of `cpus`.
    pub fn distance_to(&self, cpus: &CpuSet) -> Distance {
        self.0.iter().take_while(|ring| !ring.intersects(cpus)).count() as Distance
    }
}

impl<'a> FromIterator<&'a Reach> for Reach {
    fn from_iter<I: IntoIterator<Item = &'a Reach>>(reaches: I) -> Self {
        let mut union = Self::default();
        for reach in reaches {
            union.0.iter_mut().zip(&reach.0).for_each(|(ours, theirs)| *ours |= theirs);
        }
        union
    }
}

/// What one CPU at this distance costs. One more CPU in an inner ring outweighs any number in the
/// outer rings, and the low 42 bits are left for breaking ties.
pub fn cost(distance: Distance) -> Cost {
    const BITS_PER_RING: u8 = 14;
    (0..distance).map(|ring| 1 << (42 + BITS_PER_RING * (REMOTE - ring))).sum()
}

/// More than the `cost` of all a node's CPUs together.
pub const ANY_DISTANCE: Cost = 1 << 112;
