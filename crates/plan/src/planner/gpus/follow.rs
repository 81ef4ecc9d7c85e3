//! GPUs for tasks whose CPUs are already fixed, as by `--cpu-bind` or `--distribution`.

use std::collections::BTreeMap;

use crate::node::NodeIndex;
use crate::planner::context::Context;
use crate::planner::topology::{Reach, cost};
use crate::planner::transport::{self, Cost};
use crate::request::GpuCounts;
use crate::units::CpuSet;

/// `each` for every task, as near as can be in sum, with at most `sharers` tasks on a GPU.
pub fn counted(
    context: &Context,
    step: &[NodeIndex],
    tasks: &[CpuSet],
    each: &GpuCounts,
    sharers: usize,
) -> Vec<Vec<NodeIndex>> {
    let mut lots = vec![Vec::new(); tasks.len()];
    for of_type in &each.0 {
        let suits = |gpu: &NodeIndex| context.is_of_type(*gpu, of_type.kind.as_deref());
        let gpus: Vec<NodeIndex> = step.iter().copied().filter(suits).collect();
        let groups = alike(context, &gpus, tasks, |reach, cpus| {
            cpus.iter().map(|&cpu| cost(reach.distance(cpu))).sum::<Cost>() / cpus.len() as Cost
        });
        let demands: Vec<usize> =
            groups.iter().map(|(_, ranks)| ranks.len() * of_type.count).collect();
        let shares = transport::solve(&demands, &vec![sharers; gpus.len()], |group, gpu| {
            groups[group].0[gpu]
        });
        for ((_, ranks), shares) in groups.iter().zip(shares) {
            let mut places =
                shares.iter().flat_map(|&(gpu, times)| std::iter::repeat_n(gpus[gpu], times));
            ranks.iter().for_each(|&rank| lots[rank].extend(places.by_ref().take(of_type.count)));
        }
    }
    lots.iter_mut().for_each(|lot| lot.sort_unstable());
    lots
}

/// Each task's nearest GPUs, spread evenly where several are equally near.
pub fn closest(context: &Context, step: &[NodeIndex], tasks: &[CpuSet]) -> Vec<Vec<NodeIndex>> {
    let groups = alike(context, step, tasks, |reach, cpus| {
        cpus.iter().map(|&cpu| reach.distance(cpu)).min()
    });
    let mut lots = vec![Vec::new(); tasks.len()];
    // For each of the step's GPUs, the tasks that it is among the nearest of.
    let mut nearest_to = vec![Vec::new(); step.len()];
    let mut load = vec![0; step.len()];
    let mut choices: Vec<(Vec<usize>, &Vec<usize>)> = Vec::new();
    for (distances, ranks) in &groups {
        let least = distances.iter().min();
        choices
            .push(((0..step.len()).filter(|&at| Some(&distances[at]) == least).collect(), ranks));
    }
    // Those with the least choice go first.
    choices.sort_by_key(|(nearest, _)| nearest.len());
    for (nearest, ranks) in choices {
        nearest.iter().for_each(|&at| nearest_to[at].push(ranks));
        for &rank in ranks {
            if let Some(&at) = nearest.iter().min_by_key(|&&at| load[at]) {
                load[at] += 1;
                lots[rank].push(step[at]);
            }
        }
    }
    for at in (0..step.len()).filter(|&at| load[at] == 0) {
        if let Some(&rank) =
            nearest_to[at].iter().copied().flatten().min_by_key(|&&rank| lots[rank].len())
        {
            lots[rank].push(step[at]);
        }
    }
    lots
}

/// The ranks, grouped by what `measure` says of each GPU, in the order of their first ranks.
fn alike<M: Ord>(
    context: &Context,
    gpus: &[NodeIndex],
    tasks: &[CpuSet],
    measure: impl Fn(&Reach, &[usize]) -> M,
) -> Vec<(Vec<M>, Vec<usize>)> {
    let mut by_cpus: BTreeMap<&[u64], Vec<usize>> = BTreeMap::new();
    for (rank, cpus) in tasks.iter().enumerate() {
        by_cpus.entry(cpus.words()).or_default().push(rank);
    }
    let mut by_measure: BTreeMap<Vec<M>, Vec<usize>> = BTreeMap::new();
    for ranks in by_cpus.into_values() {
        let cpus: Vec<usize> = tasks[ranks[0]].iter().collect();
        let measures = gpus.iter().map(|&gpu| measure(context.reach(gpu), &cpus)).collect();
        by_measure.entry(measures).or_default().extend(ranks);
    }
    let mut groups: Vec<_> = by_measure.into_iter().collect();
    groups.iter_mut().for_each(|(_, ranks)| ranks.sort_unstable());
    groups.sort_by_key(|(_, ranks)| ranks[0]);
    groups
}
