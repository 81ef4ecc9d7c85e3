//! Lays tasks' pieces along some slots, so that none straddles a boundary where there is room.

use super::slots::{self, Slot};
use crate::plan::topology::CORE;

/// Where each piece, a task and a size, begins. Spare slots are skipped to keep pieces within the
/// smallest kind of domain that there is room for.
pub fn starts(slots: &[Slot], pieces: &[(usize, usize)]) -> Vec<usize> {
    let levels: Vec<Domains> = (0..=CORE).map(|level| Domains::of(slots, level)).collect();
    let aligned_to = |levels: &[Domains]| {
        let mut at = 0;
        let start = |&(_, size): &(usize, usize)| {
            if let Some(domains) = levels.iter().rev().find(|domains| domains.suit(size)) {
                while *domains.ends.get(at)? < at + size {
                    at = domains.ends[at];
                }
            }
            at += size;
            (at <= slots.len()).then_some(at - size)
        };
        pieces.iter().map(start).collect::<Option<Vec<usize>>>()
    };
    let mut attempts = (0..=levels.len()).rev();
    attempts.find_map(|depth| aligned_to(&levels[..depth])).expect("the pieces fit end to end")
}

/// The sockets, NUMA nodes, caches or cores that some slots fall into.
struct Domains {
    level: usize,
    /// For each slot, where its domain ends.
    ends: Vec<usize>,
    longest: usize,
}

impl Domains {
    fn of(slots: &[Slot], level: usize) -> Self {
        let mut domains = Self { level, ends: Vec::with_capacity(slots.len()), longest: 0 };
        for run in slots::domains(slots, level) {
            let end = domains.ends.len() + run.len();
            domains.ends.resize(end, end);
            domains.longest = domains.longest.max(run.len());
        }
        domains
    }

    /// One core is filled before the next, so only a piece of just its size looks for a whole one.
    fn suit(&self, size: usize) -> bool {
        if self.level == CORE { size == self.longest } else { size <= self.longest }
    }
}
