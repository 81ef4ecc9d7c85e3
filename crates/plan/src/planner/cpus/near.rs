//! The default layout: each task as near its GPUs as the whole step allows, and compact.
//!
//! Tasks with the same needs form a group, and neighbouring slots that every group likes equally
//! form a stretch. The transport solver says how much of each stretch a group gets, so its work
//! depends on the node's structure and not on the number of tasks.

use std::collections::BTreeMap;
use std::ops::Range;

use super::slots::{self, Slot, Slots};
use crate::node::NodeIndex;
use crate::planner::context::Context;
use crate::planner::topology::{ANY_DISTANCE, CORE, Reach, cost};
use crate::planner::transport::{self, Cost};
use crate::units::CpuSet;

/// Where the tasks of a group would like to be.
#[derive(PartialEq)]
struct Preference {
    reserved: CpuSet,
    reach: Reach,
    enforced: Option<CpuSet>,
}

impl Preference {
    /// Leaving the enforced CPUs outweighs any load, and load outweighs any distance.
    fn cost(&self, slot: &Slot) -> Cost {
        const MAX_LOAD: usize = 1023;
        // The reserve is one more ring, inside the nearest.
        let distance = |&cpu: &usize| {
            if self.reserved.contains(cpu) { 0 } else { 1 + self.reach.distance(cpu) }
        };
        let is_off = |cpus: &CpuSet| slot.cpus.iter().any(|&cpu| !cpus.contains(cpu));
        let load = if self.enforced.as_ref().is_some_and(is_off) { MAX_LOAD + 1 } else { 0 }
            + slot.load.min(MAX_LOAD);
        load as Cost * ANY_DISTANCE + cost(slot.cpus.iter().map(distance).min().unwrap_or(0))
    }
}

/// The CPUs of each task. Tasks past `seats` share the CPUs again, in rounds. `enforced` gives the
/// CPUs that a task with some GPUs must keep to.
pub fn place(
    context: &Context,
    slots: &Slots,
    task_gpus: &[Vec<NodeIndex>],
    seats: usize,
    enforced: impl Fn(&[NodeIndex]) -> Option<CpuSet>,
) -> Vec<CpuSet> {
    let (preferences, group_of) = groups(task_gpus, |gpus| Preference {
        reserved: context.reserved_for(gpus),
        reach: context.reach_of_all(gpus),
        enforced: enforced(gpus),
    });
    let stretches = stretches(&slots.all, &preferences);
    let mut ranks: Vec<usize> = (0..task_gpus.len()).collect();
    if preferences.len() > 1 {
        // Every round gets its part of every group.
        ranks.sort_by_key(|&rank| group_of[rank]);
        let rounds = ranks.len().div_ceil(seats);
        ranks = (0..rounds)
            .flat_map(|round| ranks.iter().copied().skip(round).step_by(rounds))
            .collect();
    }
    let mut tasks = vec![CpuSet::new(); ranks.len()];
    let mut solved: BTreeMap<Vec<usize>, Vec<CpuSet>> = BTreeMap::new();
    for round in ranks.chunks(seats) {
        let members = round.iter().map(|&rank| group_of[rank]).collect();
        let placed = solved
            .entry(members)
            .or_insert_with_key(|members| solve(slots, &stretches, members, turn(context)));
        round.iter().zip(placed).for_each(|(&rank, cpus)| tasks[rank].clone_from(cpus));
    }
    tasks
}

/// Jobs that have a count of CPUs and no set may not share a ledger, as in containers. So that they
/// do not all start at the first CPU, consecutive jobs take turns by the numbers in their ids.
fn turn(context: &Context) -> usize {
    let id = context.allocation.job.as_deref().filter(|_| context.allocation.cpu_count.is_some());
    let numbers = id.unwrap_or_default().split(|c: char| !c.is_ascii_digit());
    numbers.filter_map(|digits| digits.parse().ok()).fold(0, usize::wrapping_add)
}

/// The distinct preferences, and which each task has.
fn groups(
    task_gpus: &[Vec<NodeIndex>],
    preference_of: impl Fn(&[NodeIndex]) -> Preference,
) -> (Vec<Preference>, Vec<usize>) {
    let mut preferences: Vec<Preference> = Vec::new();
    let mut known: BTreeMap<&[NodeIndex], usize> = BTreeMap::new();
    let mut group_of = Vec::with_capacity(task_gpus.len());
    for gpus in task_gpus {
        group_of.push(*known.entry(gpus).or_insert_with(|| {
            let preference = preference_of(gpus);
            preferences.iter().position(|other| *other == preference).unwrap_or_else(|| {
                preferences.push(preference);
                preferences.len() - 1
            })
        }));
    }
    (preferences, group_of)
}

struct Stretch {
    slots: Range<usize>,
    /// Of one slot, to each group.
    costs: Vec<Cost>,
}

fn stretches(slots: &[Slot], preferences: &[Preference]) -> Vec<Stretch> {
    let mut stretches: Vec<Stretch> = Vec::new();
    for (at, slot) in slots.iter().enumerate() {
        let costs: Vec<Cost> = preferences.iter().map(|preference| preference.cost(slot)).collect();
        match stretches.last_mut() {
            Some(last) if last.costs == costs => last.slots.end += 1,
            _ => stretches.push(Stretch { slots: at..at + 1, costs }),
        }
    }
    stretches
}

/// Disjoint CPUs for tasks of these groups.
fn solve(slots: &Slots, stretches: &[Stretch], group_of: &[usize], turn: usize) -> Vec<CpuSet> {
    let mut members = vec![Vec::new(); stretches[0].costs.len()];
    group_of.iter().enumerate().for_each(|(task, &group)| members[group].push(task));
    let demands: Vec<usize> = members.iter().map(|tasks| tasks.len() * slots.per_task).collect();
    let supplies: Vec<usize> = stretches.iter().map(|stretch| stretch.slots.len()).collect();
    // Among equally near stretches, those beside a group's best keep it in one piece.
    let best = |group: usize| (0..stretches.len()).min_by_key(|&at| stretches[at].costs[group]);
    let homes: Vec<usize> = (0..members.len()).filter_map(best).collect();
    let shares = transport::solve(&demands, &supplies, |group, at| {
        stretches[at].costs[group] + at.abs_diff(homes[group]).pow(2) as Cost
    });

    // For each stretch, the tasks that have slots in it and how many.
    let mut pieces: Vec<Vec<(usize, usize)>> = vec![Vec::new(); stretches.len()];
    let mut order: Vec<usize> = (0..members.len()).collect();
    order.sort_by_key(|&group| homes[group]);
    for group in order {
        let mut given = 0;
        for &(at, amount) in &shares[group] {
            let end = given + amount;
            while given < end {
                let size = (slots.per_task - given % slots.per_task).min(end - given);
                pieces[at].push((members[group][given / slots.per_task], size));
                given += size;
            }
        }
    }

    let mut tasks = vec![CpuSet::new(); group_of.len()];
    for (stretch, pieces) in stretches.iter().zip(pieces).filter(|(_, pieces)| !pieces.is_empty()) {
        let needed: usize = pieces.iter().map(|&(_, size)| size).sum();
        let skipped = turn % (stretch.slots.len() / needed) * needed;
        let slots = &slots.all[stretch.slots.clone()][skipped..];
        for (&(task, size), start) in pieces.iter().zip(starts(slots, &pieces)) {
            let cpus = slots[start..start + size].iter().flat_map(|slot| &slot.cpus);
            cpus.for_each(|&cpu| tasks[task].insert(cpu));
        }
    }
    tasks
}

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
