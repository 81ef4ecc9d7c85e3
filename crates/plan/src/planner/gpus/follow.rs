//! Assigns GPUs to tasks whose CPUs are already fixed, as they are by `--cpu-bind` or
//! `--distribution`.

use std::collections::BTreeMap;

use crate::node::NodeIndex;
use crate::planner::context::Context;
use crate::planner::topology::{NearCpus, cost};
use crate::planner::transport::{self, Cost};
use crate::request::GpuCounts;
use crate::units::CpuSet;

/// Gives every task `each` of the step's GPUs, so that the total distance between tasks and their
/// GPUs is least. At most `tasks_per_gpu` tasks get the same GPU.
pub fn counted(
    context: &Context,
    step_gpus: &[NodeIndex],
    tasks: &[CpuSet],
    each: &GpuCounts,
    tasks_per_gpu: usize,
) -> Vec<Vec<NodeIndex>> {
    let mut task_gpus = vec![Vec::new(); tasks.len()];
    for of_type in &each.0 {
        let mut gpus = step_gpus.to_vec();
        gpus.retain(|&gpu| context.is_of_type(gpu, of_type.kind.as_deref()));
        let classes = classify_tasks(context, &gpus, tasks, mean_cost);
        let demands: Vec<usize> =
            classes.iter().map(|class| class.ranks.len() * of_type.count).collect();
        let supplies = vec![tasks_per_gpu; gpus.len()];
        let shares =
            transport::solve(&demands, &supplies, |class, gpu| classes[class].distances[gpu]);
        for (class, shares) in classes.iter().zip(shares) {
            let mut given =
                shares.iter().flat_map(|&(gpu, times)| std::iter::repeat_n(gpus[gpu], times));
            for &rank in &class.ranks {
                task_gpus[rank].extend(given.by_ref().take(of_type.count));
            }
        }
    }
    for gpus in &mut task_gpus {
        gpus.sort_unstable();
    }
    task_gpus
}

/// Returns the mean distance cost of a task's CPUs from a GPU. With the mean, a task with many CPUs
/// has no more claim to a GPU than a task with few.
fn mean_cost(near: &NearCpus, cpus: &[usize]) -> Cost {
    cpus.iter().map(|&cpu| cost(near.distance(cpu))).sum::<Cost>() / cpus.len() as Cost
}

/// Gives each task its nearest GPUs, for `--gpu-bind=closest`. Where several GPUs are equally near,
/// tasks are spread evenly over them.
pub fn closest(
    context: &Context,
    step_gpus: &[NodeIndex],
    tasks: &[CpuSet],
) -> Vec<Vec<NodeIndex>> {
    let classes = classify_tasks(context, step_gpus, tasks, |near, cpus| {
        cpus.iter().map(|&cpu| near.distance(cpu)).min()
    });
    let mut choices: Vec<(Vec<usize>, &[usize])> =
        classes.iter().map(|class| (class.nearest_gpus(), class.ranks.as_slice())).collect();
    // The tasks that have the fewest GPUs to choose from choose first.
    choices.sort_by_key(|(nearest, _)| nearest.len());

    let mut task_gpus = vec![Vec::new(); tasks.len()];
    let mut tasks_on_gpu = vec![0; step_gpus.len()];
    // For each of the step's GPUs, the ranks of the tasks that have no nearer GPU.
    let mut nearby_ranks = vec![Vec::new(); step_gpus.len()];
    for (nearest, ranks) in choices {
        for &gpu in &nearest {
            nearby_ranks[gpu].push(ranks);
        }
        for &rank in ranks {
            if let Some(&gpu) = nearest.iter().min_by_key(|&&gpu| tasks_on_gpu[gpu]) {
                tasks_on_gpu[gpu] += 1;
                task_gpus[rank].push(step_gpus[gpu]);
            }
        }
    }
    // A GPU that no task took goes to the nearby task that has the fewest GPUs so far.
    for gpu in (0..step_gpus.len()).filter(|&gpu| tasks_on_gpu[gpu] == 0) {
        let ranks = nearby_ranks[gpu].iter().copied().flatten();
        if let Some(&rank) = ranks.min_by_key(|&&rank| task_gpus[rank].len()) {
            task_gpus[rank].push(step_gpus[gpu]);
        }
    }
    task_gpus
}

/// A class of tasks whose CPUs have the same distances to the GPUs, so that the tasks are
/// interchangeable when GPUs are assigned.
struct TaskClass<D> {
    /// The distance from each GPU to the CPUs of any one task in this class of interchangeable
    /// tasks, in the order in which the GPUs were given.
    distances: Vec<D>,
    /// The ranks of the tasks that have the same distances to the GPUs, in ascending order.
    ranks: Vec<usize>,
}

impl<D: Ord> TaskClass<D> {
    /// Returns the positions in `distances` of the GPUs that are nearest to the CPUs of the tasks
    /// in this class of interchangeable tasks.
    fn nearest_gpus(&self) -> Vec<usize> {
        let least = self.distances.iter().min();
        (0..self.distances.len()).filter(|&gpu| Some(&self.distances[gpu]) == least).collect()
    }
}

/// Sorts tasks into classes by their `distance` from each of `gpus`. The classes are in the order
/// of their lowest ranks.
fn classify_tasks<D: Ord>(
    context: &Context,
    gpus: &[NodeIndex],
    tasks: &[CpuSet],
    distance: impl Fn(&NearCpus, &[usize]) -> D,
) -> Vec<TaskClass<D>> {
    // Many tasks can have the same CPUs, so each distinct set of CPUs is measured once.
    let mut by_cpus: BTreeMap<&[u64], Vec<usize>> = BTreeMap::new();
    for (rank, cpus) in tasks.iter().enumerate() {
        by_cpus.entry(cpus.words()).or_default().push(rank);
    }
    let mut by_distances: BTreeMap<Vec<D>, Vec<usize>> = BTreeMap::new();
    for ranks in by_cpus.into_values() {
        let cpus: Vec<usize> = tasks[ranks[0]].iter().collect();
        let distances = gpus.iter().map(|&gpu| distance(context.near_cpus(gpu), &cpus)).collect();
        by_distances.entry(distances).or_default().extend(ranks);
    }
    let mut classes = Vec::new();
    for (distances, mut ranks) in by_distances {
        ranks.sort_unstable();
        classes.push(TaskClass { distances, ranks });
    }
    classes.sort_by_key(|class| class.ranks[0]);
    classes
}
