//! Cuts a set of CPUs into slots, which are the units that tasks are given: single hardware
//! threads, or whole cores.

use crate::planner::topology::{Address, NUMA, Topology};
use crate::units::CpuSet;

/// How much of the node's CPUs one task takes.
#[derive(Clone, Copy)]
pub enum TaskSize {
    Threads(usize),
    Cores(usize),
    /// As many whole cores as it takes to have this many hardware threads.
    CoresFor(usize),
}

/// The smallest unit of CPUs that a task is given: one hardware thread or one core. On a node whose
/// cores differ in width, a slot can be several cores.
#[derive(Clone)]
pub struct Slot {
    /// The CPU numbers of this thread, core or group of cores. There is at least one.
    pub cpus: Vec<usize>,
    pub address: Address,
    /// How much other steps use this core or thread, where 0 means idle. The value starts at 0, and
    /// is filled in after [`cut`] has divided the CPUs into cores or threads.
    pub load: usize,
}

/// The cores or threads that a step can be laid out on, in topology order, and how many of them
/// each task takes.
pub struct Slots {
    pub all: Vec<Slot>,
    pub per_task: usize,
}

impl Slots {
    /// Returns the cores or threads that other steps use least, keeping enough for `tasks` tasks.
    /// Spare ones that are no busier than the last one needed are kept too, to leave a choice. With
    /// `is_exact` the spare ones are dropped, unless all those kept are equally busy.
    pub fn least_loaded(&self, tasks: usize, is_exact: bool) -> Self {
        let mut order: Vec<usize> = (0..self.all.len()).collect();
        order.sort_by_key(|&index| self.all[index].load);
        let needed = tasks * self.per_task;
        let least = self.all[order[0]].load;
        let most = self.all[order[needed - 1]].load;
        order.retain(|&index| self.all[index].load <= most);
        if is_exact && least < most {
            order.truncate(needed);
        }
        order.sort_unstable();
        Self { all: order.iter().map(|&index| self.all[index].clone()).collect(), ..*self }
    }
}

/// Cuts `cpus` into slots (the threads or cores that are handed out) for tasks of the given size.
/// Returns `None` if there are too few CPUs for `tasks` such tasks.
pub fn cut(topology: &Topology, cpus: &CpuSet, size: TaskSize, tasks: usize) -> Option<Slots> {
    let mut cores = Vec::new();
    for core in &topology.cores {
        let threads: Vec<usize> = core.threads_in(cpus).collect();
        if !threads.is_empty() {
            cores.push(Slot { cpus: threads, address: core.address, load: 0 });
        }
    }
    let slots = match size {
        TaskSize::Cores(count) => Slots { all: cores, per_task: count },
        TaskSize::Threads(count) => Slots { all: split_into_threads(&cores), per_task: count },
        TaskSize::CoresFor(threads) => cores_for(cores, threads, tasks)?,
    };
    if slots.per_task == 0 || slots.all.len() < slots.per_task * tasks {
        return None;
    }
    Some(slots)
}

fn split_into_threads(cores: &[Slot]) -> Vec<Slot> {
    let mut threads = Vec::new();
    for core in cores {
        threads.extend(core.cpus.iter().map(|&cpu| Slot { cpus: vec![cpu], ..*core }));
    }
    threads
}

/// Returns a division of `cores` that gives each of `tasks` tasks whole cores with at least
/// `threads` hardware threads. Returns `None` if there are no cores.
fn cores_for(cores: Vec<Slot>, threads: usize, tasks: usize) -> Option<Slots> {
    let cores_needed = cores.iter().map(|core| threads.div_ceil(core.cpus.len()));
    let fewest = cores_needed.clone().min()?;
    if Some(fewest) == cores_needed.max() {
        return Some(Slots { all: cores, per_task: fewest });
    }
    // The cores have different numbers of threads, so tasks need different numbers of cores. The
    // cores are joined into groups that each serve one task, and each group stays within one NUMA
    // node if that leaves enough groups.
    let mut all: Vec<Slot> =
        domains(&cores, NUMA).flat_map(|numa| join_cores(numa, threads)).collect();
    if all.len() < tasks {
        all = join_cores(&cores, threads);
    }
    Some(Slots { all, per_task: 1 })
}

/// Splits the cores or threads in `slots` into runs that share a socket, a NUMA node, a cache or a
/// core, as `level` says.
pub fn domains(slots: &[Slot], level: usize) -> impl Iterator<Item = &[Slot]> {
    slots.chunk_by(move |one, next| one.address[..=level] == next.address[..=level])
}

/// Joins consecutive cores into groups of at least `threads` hardware threads each. Cores that are
/// left over at the end are dropped.
fn join_cores(cores: &[Slot], threads: usize) -> Vec<Slot> {
    let mut slots: Vec<Slot> = Vec::new();
    for core in cores {
        match slots.last_mut() {
            Some(last) if last.cpus.len() < threads => last.cpus.extend(&core.cpus),
            _ => slots.push(core.clone()),
        }
    }
    slots.pop_if(|last| last.cpus.len() < threads);
    slots
}
