//! The default layout of tasks, which puts each task as near its GPUs as the whole step allows, and
//! keeps each task's CPUs together.
//!
//! Tasks that prefer the same CPUs form a group. Neighbouring slots (cores or threads) that cost
//! every group the same form a stretch. The transportation solver decides how much of each stretch
//! each group gets, so its work depends on the node's structure and not on the number of tasks.

use std::collections::BTreeMap;
use std::ops::Range;

use super::slots::{self, Slot, Slots};
use crate::node::NodeIndex;
use crate::planner::context::Context;
use crate::planner::topology::{ANY_DISTANCE, CORE, Distance, NearCpus, cost};
use crate::planner::transport::{self, Cost};
use crate::units::CpuSet;

/// Which CPUs a task prefers, given its GPUs.
#[derive(PartialEq)]
struct Preference {
    /// The CPUs that `cpu.reserve_per_gpu` sets aside for the task's GPUs.
    reserved: CpuSet,
    near: NearCpus,
    /// The CPUs that `--gres-flags=enforce-binding` keeps the task on, if that flag applies.
    enforced: Option<CpuSet>,
}

impl Preference {
    /// Returns the cost of giving a task this core or thread. Breaking `enforce-binding` outweighs
    /// any load from other steps, and load outweighs any distance from the task's GPUs.
    fn cost(&self, slot: &Slot) -> Cost {
        const MAX_LOAD: usize = 1023;
        let mut load = slot.load.min(MAX_LOAD);
        if let Some(enforced) = &self.enforced
            && slot.cpus.iter().any(|&cpu| !enforced.contains(cpu))
        {
            load += MAX_LOAD + 1;
        }
        let distance = slot.cpus.iter().map(|&cpu| self.distance(cpu)).min().unwrap_or(0);
        load as Cost * ANY_DISTANCE + cost(distance)
    }

    /// Returns a CPU's distance from the task's GPUs. CPUs that are reserved for those GPUs count
    /// as nearer than any other.
    fn distance(&self, cpu: usize) -> Distance {
        if self.reserved.contains(cpu) { 0 } else { 1 + self.near.distance(cpu) }
    }
}

/// Returns the CPUs of each task, as near to the task's GPUs as can be.
///
/// The slots have room for `disjoint_tasks` tasks. If there are more tasks, they use the same CPUs
/// again, in rounds. Given a task's GPUs, `enforced` returns the CPUs that the task must keep to.
pub fn place(
    context: &Context,
    slots: &Slots,
    task_gpus: &[Vec<NodeIndex>],
    disjoint_tasks: usize,
    enforced: impl Fn(&[NodeIndex]) -> Option<CpuSet>,
) -> Vec<CpuSet> {
    let (preferences, group_of) = group_tasks(task_gpus, |gpus| Preference {
        reserved: context.reserved_for(gpus),
        near: context.near_cpus_of_all(gpus),
        enforced: enforced(gpus),
    });
    let stretches = stretches(&slots.all, &preferences);
    let mut ranks: Vec<usize> = (0..task_gpus.len()).collect();
    if preferences.len() > 1 {
        // When tasks share CPUs in rounds, every round gets an equal part of the tasks of each GPU.
        ranks.sort_by_key(|&rank| group_of[rank]);
        let rounds = ranks.len().div_ceil(disjoint_tasks);
        ranks = (0..rounds)
            .flat_map(|round| ranks.iter().copied().skip(round).step_by(rounds))
            .collect();
    }
    let mut tasks = vec![CpuSet::new(); ranks.len()];
    // Rounds whose tasks have the same preferences get the same CPUs, so each is solved only once.
    let mut solved: BTreeMap<Vec<usize>, Vec<CpuSet>> = BTreeMap::new();
    for round in ranks.chunks(disjoint_tasks) {
        let groups = round.iter().map(|&rank| group_of[rank]).collect();
        let placed = solved.entry(groups).or_insert_with_key(|groups| {
            place_round(slots, &stretches, groups, job_offset(context))
        });
        for (&rank, cpus) in round.iter().zip(placed) {
            tasks[rank].clone_from(cpus);
        }
    }
    tasks
}

/// Returns the sum of the numbers in the job's id, which decides where on the node the job's CPUs
/// start.
///
/// This applies only to jobs that have a count of CPUs and no set of them. Such jobs may be unable
/// to see each other's steps, as in containers, and would otherwise all start at the first CPU.
fn job_offset(context: &Context) -> usize {
    let allocation = context.allocation;
    if allocation.cpu_count.is_none() {
        return 0;
    }
    let id = allocation.job.as_deref().unwrap_or_default();
    let numbers = id.split(|character: char| !character.is_ascii_digit());
    numbers.filter_map(|digits| digits.parse().ok()).fold(0, usize::wrapping_add)
}

/// Groups tasks that prefer the same CPUs. Returns each group's preference, and for each task the
/// index of its group.
fn group_tasks(
    task_gpus: &[Vec<NodeIndex>],
    preference_of: impl Fn(&[NodeIndex]) -> Preference,
) -> (Vec<Preference>, Vec<usize>) {
    let mut preferences: Vec<Preference> = Vec::new();
    let mut group_of_gpus: BTreeMap<&[NodeIndex], usize> = BTreeMap::new();
    let mut group_of_task = Vec::with_capacity(task_gpus.len());
    for gpus in task_gpus.iter().map(Vec::as_slice) {
        if !group_of_gpus.contains_key(gpus) {
            let preference = preference_of(gpus);
            let known = preferences.iter().position(|other| *other == preference);
            group_of_gpus.insert(gpus, known.unwrap_or(preferences.len()));
            if known.is_none() {
                preferences.push(preference);
            }
        }
        group_of_task.push(group_of_gpus[gpus]);
    }
    (preferences, group_of_task)
}

/// A run of neighbouring cores or threads, among which no task has a preference.
struct Stretch {
    slots: Range<usize>,
    /// For each group of tasks, the cost of giving that group one core or thread of the stretch.
    costs: Vec<Cost>,
}

/// Splits `slots` into runs of neighbours that cost each group of tasks the same.
fn stretches(slots: &[Slot], preferences: &[Preference]) -> Vec<Stretch> {
    let mut stretches: Vec<Stretch> = Vec::new();
    for (index, slot) in slots.iter().enumerate() {
        let costs: Vec<Cost> = preferences.iter().map(|preference| preference.cost(slot)).collect();
        match stretches.last_mut() {
            Some(last) if last.costs == costs => last.slots.end += 1,
            _ => stretches.push(Stretch { slots: index..index + 1, costs }),
        }
    }
    stretches
}

/// A number of consecutive cores or threads that go to one task.
#[derive(Clone, Copy)]
struct Piece {
    task: usize,
    size: usize,
}

/// Returns disjoint CPUs for some tasks, where `group_of` has the index of each task's group. A
/// job's `offset` shifts the tasks along where there is room to spare.
fn place_round(
    slots: &Slots,
    stretches: &[Stretch],
    group_of: &[usize],
    offset: usize,
) -> Vec<CpuSet> {
    let mut tasks = vec![CpuSet::new(); group_of.len()];
    for (stretch, pieces) in stretches.iter().zip(share_out(stretches, group_of, slots.per_task)) {
        if pieces.is_empty() {
            continue;
        }
        let needed: usize = pieces.iter().map(|piece| piece.size).sum();
        let skipped = offset % (stretch.slots.len() / needed) * needed;
        let slots = &slots.all[stretch.slots.clone()][skipped..];
        for (piece, start) in pieces.iter().zip(starts(slots, &pieces)) {
            for slot in &slots[start..start + piece.size] {
                tasks[piece.task].extend(slot.cpus.iter().copied());
            }
        }
    }
    tasks
}

/// Decides how many cores or threads of each stretch each task gets, at the least total cost.
/// Returns, for each stretch, the pieces that it is cut into.
fn share_out(stretches: &[Stretch], group_of: &[usize], per_task: usize) -> Vec<Vec<Piece>> {
    let mut tasks_of_group = vec![Vec::new(); stretches[0].costs.len()];
    for (task, &group) in group_of.iter().enumerate() {
        tasks_of_group[group].push(task);
    }
    let demands: Vec<usize> = tasks_of_group.iter().map(|tasks| tasks.len() * per_task).collect();
    let supplies: Vec<usize> = stretches.iter().map(|stretch| stretch.slots.len()).collect();
    // A group's home is its cheapest run of CPUs. Between equally cheap runs, the one nearer the
    // home wins, which keeps the group's CPUs together.
    let homes: Vec<usize> = (0..tasks_of_group.len())
        .filter_map(|group| (0..stretches.len()).min_by_key(|&index| stretches[index].costs[group]))
        .collect();
    let shares = transport::solve(&demands, &supplies, |group, index| {
        stretches[index].costs[group] + index.abs_diff(homes[group]).pow(2) as Cost
    });

    let mut pieces = vec![Vec::new(); stretches.len()];
    let mut groups: Vec<usize> = (0..tasks_of_group.len()).collect();
    groups.sort_by_key(|&group| homes[group]);
    for group in groups {
        let mut given = 0;
        for &(index, amount) in &shares[group] {
            let end = given + amount;
            while given < end {
                let size = (per_task - given % per_task).min(end - given);
                pieces[index].push(Piece { task: tasks_of_group[group][given / per_task], size });
                given += size;
            }
        }
    }
    pieces
}

/// Returns the index in `slots` at which each piece begins. Where there are spare slots, some are
/// skipped so that a piece does not straddle a core, a cache, a NUMA node or a socket.
fn starts(slots: &[Slot], pieces: &[Piece]) -> Vec<usize> {
    let levels: Vec<Boundaries> = (0..=CORE).map(|level| Boundaries::of(slots, level)).collect();
    // Respect the boundaries of every level if there is room, and else give up the finest first.
    (0..=levels.len())
        .rev()
        .find_map(|depth| aligned_starts(pieces, &levels[..depth], slots.len()))
        .expect("the pieces fit end to end")
}

/// Returns where each piece begins if it is kept within a socket, NUMA node, cache or core of the
/// finest of `levels` that suits its size. Returns `None` if the pieces then need more than
/// `slot_count` slots.
fn aligned_starts(
    pieces: &[Piece],
    levels: &[Boundaries],
    slot_count: usize,
) -> Option<Vec<usize>> {
    let mut starts = Vec::with_capacity(pieces.len());
    let mut next = 0;
    for piece in pieces {
        if let Some(boundaries) = levels.iter().rev().find(|level| level.suits(piece.size)) {
            while *boundaries.ends.get(next)? < next + piece.size {
                next = boundaries.ends[next];
            }
        }
        starts.push(next);
        next += piece.size;
    }
    if next <= slot_count { Some(starts) } else { None }
}

/// Where the sockets, the NUMA nodes, the caches or the cores end, within a list of slots.
struct Boundaries {
    level: usize,
    /// For each slot, the index just past the end of that slot's socket, NUMA node, cache or core.
    ends: Vec<usize>,
    /// The number of slots in the largest socket, NUMA node, cache or core.
    longest: usize,
}

impl Boundaries {
    fn of(slots: &[Slot], level: usize) -> Self {
        let mut boundaries = Self { level, ends: Vec::with_capacity(slots.len()), longest: 0 };
        for run in slots::domains(slots, level) {
            let end = boundaries.ends.len() + run.len();
            boundaries.ends.resize(end, end);
            boundaries.longest = boundaries.longest.max(run.len());
        }
        boundaries
    }

    /// Whether a task's piece of `size` slots should be kept within these boundaries. Threads fill
    /// one core before the next, so only a piece of exactly a core's size is aligned to a core.
    fn suits(&self, size: usize) -> bool {
        if self.level == CORE { size == self.longest } else { size <= self.longest }
    }
}
