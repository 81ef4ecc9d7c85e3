//! Cuts CPUs into the pieces that tasks are given: threads, or whole cores.

use crate::plan::topology::{Address, NUMA, Topology};
use crate::units::CpuSet;

/// What one task takes.
#[derive(Clone, Copy)]
pub enum Size {
    Threads(usize),
    Cores(usize),
    /// As many whole cores as have this many threads.
    CoresFor(usize),
}

pub struct Slot {
    /// Not empty.
    pub cpus: Vec<usize>,
    pub address: Address,
}

/// In the topology's order.
pub struct Slots {
    pub all: Vec<Slot>,
    pub per_task: usize,
}

/// `None` if `cpus` are too few for `tasks` of this size.
pub fn cut(topology: &Topology, cpus: &CpuSet, size: Size, tasks: usize) -> Option<Slots> {
    let cores = || {
        let cores = topology.cores.iter();
        let slots =
            cores.map(|core| Slot { cpus: core.among(cpus).collect(), address: core.address });
        slots.filter(|slot| !slot.cpus.is_empty())
    };
    let (all, per_task): (Vec<Slot>, usize) = match size {
        Size::Cores(count) => (cores().collect(), count),
        Size::Threads(count) => {
            let threads = |Slot { cpus, address }| {
                cpus.into_iter().map(move |cpu| Slot { cpus: vec![cpu], address })
            };
            (cores().flat_map(threads).collect(), count)
        }
        Size::CoresFor(threads) => {
            let all: Vec<Slot> = cores().collect();
            let counts = || all.iter().map(|core| threads.div_ceil(core.cpus.len()));
            match (counts().min()?, counts().max()?) {
                (least, most) if least == most => (all, most),
                _ => {
                    let apart = joined(&all, threads, true);
                    (if apart.len() >= tasks { apart } else { joined(&all, threads, false) }, 1)
                }
            }
        }
    };
    (per_task > 0 && all.len() >= per_task * tasks).then_some(Slots { all, per_task })
}

/// Where cores differ in width, tasks need different numbers of them: each slot is then the run of
/// cores that one task needs.
fn joined(cores: &[Slot], threads: usize, within_numa: bool) -> Vec<Slot> {
    let mut slots = Vec::new();
    for domain in
        cores.chunk_by(|one, next| !within_numa || one.address[..=NUMA] == next.address[..=NUMA])
    {
        let mut open: Option<Slot> = None;
        for core in domain {
            open.get_or_insert(Slot { cpus: Vec::new(), address: core.address })
                .cpus
                .extend(&core.cpus);
            slots.extend(open.take_if(|slot| slot.cpus.len() >= threads));
        }
    }
    slots
}
