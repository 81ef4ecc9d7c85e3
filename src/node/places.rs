//! Which of a node's sockets, caches or NUMA nodes a CPU is in, without a search.

use std::collections::HashMap;

use crate::units::CpuSet;

pub struct Places(HashMap<usize, usize>);

impl Places {
    pub fn of<'a>(disjoint: impl IntoIterator<Item = &'a CpuSet>) -> Self {
        let sets = disjoint.into_iter().enumerate();
        Self(sets.flat_map(|(place, set)| set.iter().map(move |cpu| (cpu, place))).collect())
    }

    /// The place of the set that has the first of `cpus`.
    pub fn first_of(&self, cpus: &CpuSet) -> Option<usize> {
        self.0.get(&cpus.first()?).copied()
    }
}
