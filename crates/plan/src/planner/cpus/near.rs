//! Works out the default layout of tasks on CPUs, which puts each task as near its GPUs as the
//! whole step allows, and keeps each task's CPUs together.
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
/// The cores or threads in `slots` have room for `disjoint_tasks` tasks. If there are more tasks,
/// they use the same CPUs again, in rounds. Given a task's GPUs, `enforced` returns the CPUs that
/// the task must keep to.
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
        // Under --overcommit, tasks are placed in rounds that each reuse the same CPUs. Each GPU's
        // tasks are spread evenly over the rounds.
        ranks.sort_by_key(|&rank| group_of[rank]);
        let rounds = ranks.len().div_ceil(disjoint_tasks);
        ranks = (0..rounds)
            .flat_map(|round| ranks.iter().copied().skip(round).step_by(rounds))
            .collect();
    }
    let mut tasks = vec![CpuSet::new(); ranks.len()];
    // Overcommitted tasks are placed in rounds that reuse the CPUs. Rounds whose tasks prefer the
    // same CPUs get the same layout, so that layout is worked out only once.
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

/// A run of neighbouring cores or threads, which are all equally good for any one task.
struct Stretch {
    slots: Range<usize>,
    /// For each group of tasks that prefer the same CPUs, the cost of giving that group one core or
    /// thread from this run of neighbouring CPUs.
    costs: Vec<Cost>,
}

/// Splits `slots` into runs of neighbouring cores or threads that are equally good under each of
/// the tasks' `preferences`.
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

/// Returns disjoint CPUs for some tasks. `group_of` has the index of each task's group, where the
/// tasks of a group prefer the same CPUs. Where there are CPUs to spare, `offset` shifts the tasks
/// to later CPUs, so that different jobs start at different CPUs.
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

/// Decides how many cores or threads each task gets from each stretch (a run of equally good
/// neighbouring CPUs), at the least total cost. Returns, for each stretch, the tasks that get some
/// of it and how much.
fn share_out(stretches: &[Stretch], group_of: &[usize], per_task: usize) -> Vec<Vec<Piece>> {
    let mut tasks_of_group = vec![Vec::new(); stretches[0].costs.len()];
    for (task, &group) in group_of.iter().enumerate() {
        tasks_of_group[group].push(task);
    }
    let demands: Vec<usize> = tasks_of_group.iter().map(|tasks| tasks.len() * per_task).collect();
    let supplies: Vec<usize> = stretches.iter().map(|stretch| stretch.slots.len()).collect();
    // The home of a group of tasks is the run of CPUs that suits the group best. Of other runs that
    // suit the group equally well, the one nearest to its home is preferred, which keeps the
    // group's CPUs together.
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

/// Returns the index in `slots` at which each of `pieces`, one task's run of consecutive cores or
/// threads, begins. Where there are cores or threads to spare, some are skipped so that a piece
/// does not straddle a core, a cache, a NUMA node or a socket.
fn starts(slots: &[Slot], pieces: &[Piece]) -> Vec<usize> {
    let levels: Vec<Boundaries> = (0..=CORE).map(|level| Boundaries::of(slots, level)).collect();
    // If there is room, keep each task's CPUs from straddling sockets, NUMA nodes, caches and
    // cores. Otherwise give these up one at a time, starting with cores.
    (0..=levels.len())
        .rev()
        .find_map(|depth| aligned_starts(pieces, &levels[..depth], slots.len()))
        .expect("the pieces fit end to end")
}

/// Returns where each of `pieces` (one task's run of cores or threads) begins, if each is kept
/// within the smallest unit among `levels` that suits its size: a core, cache, NUMA node or socket.
/// Returns `None` if the pieces then need more than `slot_count` cores or threads.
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

/// Where the sockets, the NUMA nodes, the caches or the cores end, within a list of the cores or
/// threads that tasks can be given.
struct Boundaries {
    level: usize,
    /// For each core or thread in the list that tasks are placed on, the index just past the end of
    /// its socket, NUMA node, cache or core.
    ends: Vec<usize>,
    /// The number of cores or threads that tasks can be given in the largest socket, NUMA node,
    /// cache or core.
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

    /// Whether a task's run of `size` cores or threads should be kept within one of these sockets,
    /// NUMA nodes, caches or cores. Threads fill one core before the next, so only a run of exactly
    /// a core's size is aligned to a core.
    fn suits(&self, size: usize) -> bool {
        if self.level == CORE { size == self.longest } else { size <= self.longest }
    }
}
