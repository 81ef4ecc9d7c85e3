//! Deals CPUs to tasks like cards, in the block and cyclic orders of srun's `--distribution`.

use std::collections::VecDeque;

use super::slots::{self, Slot, Slots};
use crate::planner::topology::CORE;
use crate::request::DealOrder;
use crate::units::CpuSet;

/// An order in which to deal CPUs to tasks. A "domain" here is a socket or a NUMA node.
pub struct Dealing {
    /// The topology level of the domains that CPUs are dealt from: sockets, or NUMA nodes.
    pub level: usize,
    /// When to start taking CPUs from the next socket or NUMA node: once the current one is full,
    /// after each task, or after each CPU.
    pub domains: DealOrder,
    /// When to start taking CPUs from the next core of a socket or NUMA node: once the current core
    /// is full, after each task, or after each CPU.
    pub cores: DealOrder,
    /// The most tasks on each socket or NUMA node. If this limit is set, each task's CPUs stay
    /// within one socket or NUMA node.
    pub max_tasks: Option<usize>,
}

/// The CPUs of one socket or NUMA node that have not been dealt to a task yet.
struct Undealt<'a> {
    /// For each core, the CPUs that no task has been given yet. The core whose turn is next comes
    /// first.
    cores: VecDeque<&'a [Slot]>,
    slots_left: usize,
    tasks_started: usize,
}

impl Dealing {
    /// Returns a way to hand CPUs to tasks that uses `order` both across sockets or NUMA nodes and
    /// across cores, with no limit on the tasks in each socket or NUMA node.
    pub fn new(level: usize, order: DealOrder) -> Self {
        Self { level, domains: order, cores: order, max_tasks: None }
    }

    /// Returns the CPUs of each of `tasks` tasks, or `None` if the tasks do not fit.
    pub fn deal(&self, slots: &Slots, tasks: usize) -> Option<Vec<CpuSet>> {
        let mut domains = VecDeque::new();
        for domain in slots::domains(&slots.all, self.level) {
            let cores = slots::domains(domain, CORE).collect();
            domains.push_back(Undealt { cores, slots_left: domain.len(), tasks_started: 0 });
        }
        let mut dealt = Vec::with_capacity(tasks);
        for _ in 0..tasks {
            dealt.push(self.deal_one_task(&mut domains, slots.per_task)?);
        }
        Some(dealt)
    }

    /// Takes `size` threads or cores for one task. `domains` has the sockets or NUMA nodes in the
    /// order of their turns.
    fn deal_one_task(&self, domains: &mut VecDeque<Undealt>, size: usize) -> Option<CpuSet> {
        let mut order = self.domains;
        if let Some(most) = self.max_tasks {
            // Under a limit such as --ntasks-per-socket, each task stays within one socket or NUMA
            // node.
            domains.retain(|domain| domain.tasks_started < most && domain.slots_left >= size);
            if order == DealOrder::FullCyclic {
                order = DealOrder::Cyclic;
            }
        }
        if order == DealOrder::Cyclic
            && let Some(first_with_room) =
                domains.iter().position(|domain| domain.slots_left >= size)
        {
            domains.rotate_left(first_with_room);
        }
        domains.front_mut()?.tasks_started += 1;
        let mut cpus = CpuSet::new();
        for taken in 1..=size {
            let is_task_complete = taken == size;
            let mut domain = domains.pop_front()?;
            let (slot, rest_of_core) = domain.cores.pop_front()?.split_first()?;
            cpus.extend(slot.cpus.iter().copied());
            domain.slots_left -= 1;
            if !rest_of_core.is_empty() {
                put_back(&mut domain.cores, rest_of_core, self.cores, is_task_complete);
            }
            if domain.slots_left > 0 {
                put_back(domains, domain, order, is_task_complete);
            }
        }
        Some(cpus)
    }
}

/// Returns a core, socket or NUMA node to its queue after a CPU was taken from it: to the back if
/// `order` says that the next CPU comes from another core, socket or NUMA node, and otherwise to
/// the front.
fn put_back<T>(queue: &mut VecDeque<T>, item: T, order: DealOrder, is_task_complete: bool) {
    match order {
        DealOrder::FullCyclic => queue.push_back(item),
        DealOrder::Cyclic if is_task_complete => queue.push_back(item),
        DealOrder::Cyclic | DealOrder::Block => queue.push_front(item),
    }
}
