//! Cuts CPUs into the pieces that tasks are given: threads, or whole cores.

use crate::planner::topology::{Address, NUMA, Topology};
use crate::units::CpuSet;

/// What one task takes.
#[derive(Clone, Copy)]
pub enum Size {
    Threads(usize),
    Cores(usize),
    /// As many whole cores as have this many threads.
    CoresFor(usize),
}

#[derive(Clone)]
pub struct Slot {
    /// Not empty.
    pub cpus: Vec<usize>,
    pub address: Address,
    /// How much other steps use it. It is 0 as cut.
    pub load: usize,
}

/// In the topology's order.
pub struct Slots {
    pub all: Vec<Slot>,
    pub per_task: usize,
}

impl Slots {
    /// The least loaded slots that are enough for `tasks`. All that are as loaded as the last are
    /// kept, unless `is_exact` and some are less so.
    pub fn least_loaded(&self, tasks: usize, is_exact: bool) -> Self {
        let mut order: Vec<usize> = (0..self.all.len()).collect();
        order.sort_by_key(|&at| self.all[at].load);
        let needed = tasks * self.per_task;
        let [least, most] = [0, needed - 1].map(|place| self.all[order[place]].load);
        order.retain(|&at| self.all[at].load <= most);
        if is_exact && least < most {
            order.truncate(needed);
        }
        order.sort_unstable();
        Self { all: order.iter().map(|&at| self.all[at].clone()).collect(), ..*self }
    }
}

/// `None` if `cpus` are too few for `tasks` of this size.
pub fn cut(topology: &Topology, cpus: &CpuSet, size: Size, tasks: usize) -> Option<Slots> {
    let cores = || {
        let cores = topology.cores.iter();
        let slots = cores.map(|core| Slot {
            cpus: core.among(cpus).collect(),
            address: core.address,
            load: 0,
        });
        slots.filter(|slot| !slot.cpus.is_empty())
    };
    let (all, per_task): (Vec<Slot>, usize) = match size {
        Size::Cores(count) => (cores().collect(), count),
        Size::Threads(count) => {
            let threads = |Slot { cpus, address, load }| {
                cpus.into_iter().map(move |cpu| Slot { cpus: vec![cpu], address, load })
            };
            (cores().flat_map(threads).collect(), count)
        }
        Size::CoresFor(threads) => {
            let all: Vec<Slot> = cores().collect();
            let counts = || all.iter().map(|core| threads.div_ceil(core.cpus.len()));
            match (counts().min()?, counts().max()?) {
                (least, most) if least == most => (all, most),
                _ => {
                    let within = |numa| joined(numa, threads);
                    let apart: Vec<Slot> = domains(&all, NUMA).flat_map(within).collect();
                    (if apart.len() >= tasks { apart } else { joined(&all, threads) }, 1)
                }
            }
        }
    };
    (per_task > 0 && all.len() >= per_task * tasks).then_some(Slots { all, per_task })
}

/// The runs of slots that share a socket, a NUMA node, a cache or a core.
pub fn domains(slots: &[Slot], level: usize) -> impl Iterator<Item = &[Slot]> {
    slots.chunk_by(move |one, next| one.address[..=level] == next.address[..=level])
}

/// Where cores differ in width, tasks need different numbers of them: each slot is then the run of
/// cores that one task needs.
fn joined(cores: &[Slot], threads: usize) -> Vec<Slot> {
    let (mut slots, mut open) = (Vec::new(), None);
    for core in cores {
        let slot = open.get_or_insert(Slot { cpus: Vec::new(), ..*core });
        slot.cpus.extend(&core.cpus);
        slots.extend(open.take_if(|slot| slot.cpus.len() >= threads));
    }
    slots
}
