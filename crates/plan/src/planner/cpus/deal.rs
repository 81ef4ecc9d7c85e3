//! `--distribution`: deals CPUs over sockets and cores in srun's orders, like cards.

use std::collections::VecDeque;

use super::slots::{self, Slot, Slots};
use crate::planner::topology::CORE;
use crate::request::DealOrder;
use crate::units::CpuSet;

pub struct Dealing {
    /// The level of the domains: sockets, or NUMA nodes.
    pub level: usize,
    pub domains: DealOrder,
    pub cores: DealOrder,
    /// The most tasks in a domain. With a limit, no task straddles two.
    pub most: Option<usize>,
}

/// What is left of a socket or NUMA node. The core whose turn it is comes first.
struct Domain<'a> {
    cores: VecDeque<&'a [Slot]>,
    slots: usize,
    tasks: usize,
}

impl Dealing {
    pub fn deal(&self, slots: &Slots, tasks: usize) -> Option<Vec<CpuSet>> {
        let mut domains: VecDeque<Domain> = slots::domains(&slots.all, self.level)
            .map(|slots| Domain {
                cores: slots::domains(slots, CORE).collect(),
                slots: slots.len(),
                tasks: 0,
            })
            .collect();
        (0..tasks).map(|_| self.one_task(&mut domains, slots.per_task)).collect()
    }

    fn one_task(&self, domains: &mut VecDeque<Domain>, size: usize) -> Option<CpuSet> {
        let order = match (self.most, self.domains) {
            (Some(_), DealOrder::FullCyclic) => DealOrder::Cyclic,
            (_, order) => order,
        };
        if let Some(most) = self.most {
            domains.retain(|domain| domain.tasks < most && domain.slots >= size);
        }
        if order == DealOrder::Cyclic {
            domains
                .rotate_left(domains.iter().position(|domain| domain.slots >= size).unwrap_or(0));
        }
        domains.front_mut()?.tasks += 1;
        let mut cpus = CpuSet::new();
        for taken in 1..=size {
            let moves_on = |order| {
                order == DealOrder::FullCyclic || (order == DealOrder::Cyclic && taken == size)
            };
            let mut domain = domains.pop_front()?;
            let (slot, rest) = domain.cores.pop_front()?.split_first()?;
            slot.cpus.iter().for_each(|&cpu| cpus.insert(cpu));
            domain.slots -= 1;
            if !rest.is_empty() {
                put_back(&mut domain.cores, rest, moves_on(self.cores));
            }
            if domain.slots > 0 {
                put_back(domains, domain, moves_on(order));
            }
        }
        Some(cpus)
    }
}

fn put_back<T>(queue: &mut VecDeque<T>, item: T, last: bool) {
    if last { queue.push_back(item) } else { queue.push_front(item) }
}
