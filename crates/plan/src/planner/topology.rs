//! Arranges a node's CPUs for the planner: sorts the cores so that neighbours stay together, and
//! measures how far each CPU is from a GPU.

use super::transport::Cost;
use crate::node::Node;
use crate::policy::Cpu;
use crate::units::CpuSet;

/// A node's cores, sorted by socket, NUMA node and L3 cache, with tables to look CPUs up in.
pub struct Topology<'a> {
    node: &'a Node,
    pub cores: Vec<Core>,
    /// The level of the CPU topology, as an index into an [`Address`], that counts as a socket for
    /// flags such as `--ntasks-per-socket`. The site's config can make it the L3 cache or the NUMA
    /// node.
    pub socket_level: usize,
    /// For each CPU number, the position of that CPU's core in `cores`.
    core_of: Vec<usize>,
    /// For each CPU number, the position of that CPU's NUMA node in the node's `numa` list.
    numa_of: Vec<Option<usize>>,
}

/// A physical core: the CPU numbers of its hardware threads, and where it is in the node.
pub struct Core {
    pub threads: Vec<usize>,
    pub address: Address,
}

/// Where a core is: its socket, its NUMA node, its L3 cache and the core itself, each identified by
/// its first CPU. [`SOCKET`], [`NUMA`], [`L3`] and [`CORE`] are the levels, which index the array.
pub type Address = [usize; 4];
const SOCKET: usize = 0;
pub const NUMA: usize = 1;
const L3: usize = 2;
pub const CORE: usize = 3;

impl<'a> Topology<'a> {
    pub fn of(node: &'a Node, policy: &Cpu) -> Self {
        let size = node.cores.iter().map(|core| core.words().len() * 64).max().unwrap_or(0);
        let socket_of = first_cpu_of_domain(size, node.sockets.iter());
        let numa_start_of = first_cpu_of_domain(size, node.numa.iter().map(|numa| &numa.cpus));
        let l3_of = first_cpu_of_domain(size, node.l3.iter());
        let mut cores = Vec::with_capacity(node.cores.len());
        for cpus in &node.cores {
            let Some(first) = cpus.first() else { continue };
            let address = [socket_of[first], numa_start_of[first], l3_of[first], first];
            cores.push(Core { threads: cpus.iter().collect(), address });
        }
        cores.sort_by_key(|core| core.address);

        let mut core_of = vec![usize::MAX; size];
        for (position, core) in cores.iter().enumerate() {
            for &cpu in &core.threads {
                core_of[cpu] = position;
            }
        }
        let mut numa_of = vec![None; size];
        for (position, numa) in node.numa.iter().enumerate() {
            for cpu in numa.cpus.iter() {
                numa_of[cpu] = Some(position);
            }
        }
        let socket_level = if policy.l3_as_socket && !node.l3.is_empty() {
            L3
        } else if policy.numa_as_socket && !node.numa.is_empty() {
            NUMA
        } else {
            SOCKET
        };
        Self { node, cores, socket_level, core_of, numa_of }
    }

    /// Returns the position in `cores` of the core that has this CPU, or `usize::MAX` if no core
    /// has.
    pub fn core_of(&self, cpu: usize) -> usize {
        self.core_of.get(cpu).copied().unwrap_or(usize::MAX)
    }

    /// Returns a key that sorts sets of CPUs by where they begin in the order of the cores. An
    /// empty set sorts last.
    pub fn position(&self, cpus: &CpuSet) -> (usize, usize) {
        cpus.iter().map(|cpu| (self.core_of(cpu), cpu)).min().unwrap_or((usize::MAX, 0))
    }

    /// Returns every hardware thread of each core that has one of `cpus`.
    pub fn whole_cores(&self, cpus: &CpuSet) -> CpuSet {
        let cores = cpus.iter().filter_map(|cpu| self.cores.get(self.core_of(cpu)));
        cores.flat_map(|core| core.threads.iter().copied()).collect()
    }

    /// Returns `cpus`, keeping at most the first `limit` hardware threads of each core.
    pub fn first_threads(&self, cpus: &CpuSet, limit: usize) -> CpuSet {
        self.cores.iter().flat_map(|core| core.threads_in(cpus).take(limit)).collect()
    }

    /// Returns the ids of the NUMA nodes that `cpus` are in, in ascending order.
    pub fn numa_ids(&self, cpus: &CpuSet) -> Vec<usize> {
        let positions = cpus.iter().filter_map(|cpu| *self.numa_of.get(cpu)?);
        let mut ids: Vec<usize> = positions.map(|position| self.node.numa[position].id).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// Returns the cores of each socket, one socket at a time.
    pub fn cores_by_socket(&self) -> impl Iterator<Item = &[Core]> {
        let level = self.socket_level;
        self.cores.chunk_by(move |one, next| one.address[..=level] == next.address[..=level])
    }

    /// Returns the CPUs of each socket. A node that lists no sockets counts as one socket.
    pub fn sockets(&self) -> Vec<CpuSet> {
        self.cores_by_socket()
            .map(|cores| cores.iter().flat_map(|core| &core.threads).copied().collect())
            .collect()
    }

    /// Given the CPUs near some GPUs, returns all the CPUs of the sockets that those GPUs are on.
    pub fn sockets_in<'r>(&self, near: &'r NearCpus) -> &'r CpuSet {
        let [_, l3, _, sockets] = near.rings();
        if self.socket_level == L3 { l3 } else { sockets }
    }

    /// Returns the id and the CPUs of each of srun's "locality domains". These are the NUMA nodes
    /// or, on a node that lists none, the sockets.
    pub fn ldoms(&self) -> Vec<(usize, CpuSet)> {
        if self.node.numa.is_empty() {
            return self.sockets().into_iter().enumerate().collect();
        }
        self.node.numa.iter().map(|numa| (numa.id, numa.cpus.clone())).collect()
    }

    /// Given a GPU's nearest CPUs, returns four ever wider sets of CPUs around that GPU: those
    /// CPUs, and the CPUs of their L3 caches, NUMA nodes and sockets.
    pub fn near_cpus(&self, nearest: &CpuSet) -> NearCpus {
        let l3 = widened(nearest, &self.node.l3);
        let numa = &l3 | &widened(nearest, self.node.numa.iter().map(|numa| &numa.cpus));
        let socket = &numa | &widened(nearest, &self.node.sockets);
        NearCpus([nearest.clone(), l3, numa, socket])
    }
}

/// Returns a table of `size` entries that gives, for each CPU, the first CPU of its socket, NUMA
/// node or cache among `domains`. A CPU that is in none of them gets 0.
fn first_cpu_of_domain<'a>(size: usize, domains: impl Iterator<Item = &'a CpuSet>) -> Vec<usize> {
    let mut table = vec![0; size];
    for domain in domains {
        let first = domain.first().unwrap_or(0);
        for cpu in domain.iter() {
            table[cpu] = first;
        }
    }
    table
}

impl Core {
    /// Returns this core's hardware threads that are in `cpus`.
    pub fn threads_in<'a>(&'a self, cpus: &'a CpuSet) -> impl Iterator<Item = usize> + 'a {
        self.threads.iter().copied().filter(|&cpu| cpus.contains(cpu))
    }
}

/// Returns `cpus` together with all the CPUs of every socket, NUMA node or cache in `domains` that
/// overlaps `cpus`.
pub fn widened<'a>(cpus: &'a CpuSet, domains: impl IntoIterator<Item = &'a CpuSet>) -> CpuSet {
    domains.into_iter().filter(|domain| domain.intersects(cpus)).chain([cpus]).collect()
}

/// The CPUs around one or more GPUs, in four widening rings: the GPUs' nearest CPUs, and then the
/// CPUs in the same L3 cache, NUMA node and socket. Each ring includes the rings inside it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NearCpus(Rings<CpuSet>);

/// A value for each ring of CPUs around a GPU (nearest, L3 cache, NUMA node, socket), the innermost
/// first.
pub type Rings<T> = [T; 4];

/// How far a CPU is from a GPU, from 0 for one of the GPU's nearest CPUs to 4 for a CPU on another
/// socket. In between, 1 means the same L3 cache, 2 the same NUMA node, and 3 the same socket.
pub type Distance = u8;
pub const NEAREST: Distance = 0;
pub const SAME_NUMA: Distance = 2;
pub const REMOTE: Distance = 4;

impl NearCpus {
    pub fn rings(&self) -> &Rings<CpuSet> {
        &self.0
    }

    pub fn nearest(&self) -> &CpuSet {
        &self.0[0]
    }

    /// Whether the node's description says which CPUs the GPUs are near.
    pub fn is_known(&self) -> bool {
        !self.nearest().is_empty()
    }

    pub fn distance(&self, cpu: usize) -> Distance {
        self.0.iter().take_while(|ring| !ring.contains(cpu)).count() as Distance
    }

    /// Returns the distance from the GPUs to whichever of `cpus` is nearest to them.
    pub fn distance_to(&self, cpus: &CpuSet) -> Distance {
        self.0.iter().take_while(|ring| !ring.intersects(cpus)).count() as Distance
    }
}

/// Unites the CPUs near several GPUs, separately for each degree of nearness: nearest CPUs, L3
/// cache, NUMA node and socket.
impl<'a> FromIterator<&'a NearCpus> for NearCpus {
    fn from_iter<I: IntoIterator<Item = &'a NearCpus>>(gpus: I) -> Self {
        let mut union = Self::default();
        for near in gpus {
            for (ring, cpus) in union.0.iter_mut().zip(&near.0) {
                *ring |= cpus;
            }
        }
        union
    }
}

/// Returns the cost of giving a task one CPU at this distance from its GPUs. Getting one more CPU
/// within a given distance of the GPUs outweighs any gain at greater distances. The low 42 bits of
/// a cost are left free for breaking ties.
pub fn cost(distance: Distance) -> Cost {
    const BITS_PER_RING: u8 = 14;
    (0..distance).map(|ring| 1 << (42 + BITS_PER_RING * (REMOTE - ring))).sum()
}

/// A cost of placing a task that outweighs any distance between CPUs and GPUs: it is greater than
/// the distance [`cost`] of all of a node's CPUs together.
pub const ANY_DISTANCE: Cost = 1 << 112;
