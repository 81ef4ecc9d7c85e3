//! Compares how near the planner puts tasks to their GPUs with a brute-force search, on small
//! random nodes.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use steprun_plan::Plan;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::units::CpuSet;

use crate::case::Case;
use crate::gpu_choice::subsets;
use crate::random;

/// How near CPUs are to their tasks' GPUs. The four numbers count the CPUs that are among a GPU's
/// nearest, and that are in the same L3 cache, NUMA node and socket. A greater score is better.
type Score = [usize; 4];

/// Returns a score for how near one task's `cpus` are to its `gpus`.
fn score(node: &Node, gpus: &[NodeIndex], cpus: &CpuSet) -> Score {
    let nearest: CpuSet = gpus.iter().map(|&gpu| &node[gpu].cpus).collect();
    let numa: Vec<CpuSet> = node.numa.iter().map(|numa| numa.cpus.clone()).collect();
    let mut near = nearest.clone();
    let mut score = Score::default();
    for (level, domains) in [&[][..], &node.l3, &numa, &node.sockets].into_iter().enumerate() {
        for domain in domains.iter().filter(|domain| domain.intersects(&nearest)) {
            near |= domain;
        }
        score[level] = (&near & cpus).len();
    }
    score
}

fn plus(one: Score, other: Score) -> Score {
    std::array::from_fn(|level| one[level] + other[level])
}

fn score_of_plan(node: &Node, plan: &Plan) -> Score {
    plan.tasks.iter().map(|task| score(node, &task.gpus, &task.cpus)).fold([0; 4], plus)
}

/// Tries every way to give each task the number of cores that it still `needs`, and returns the
/// best score for nearness of the cores to the tasks' GPUs. `scores` has, for each remaining core,
/// that core's score for each task.
fn search(scores: &[Vec<Score>], needs: &mut [usize]) -> Option<Score> {
    if needs.iter().sum::<usize>() > scores.len() {
        return None;
    }
    let Some((core, rest)) = scores.split_first() else { return Some([0; 4]) };
    let mut best = search(rest, needs);
    for task in 0..needs.len() {
        if needs[task] > 0 {
            needs[task] -= 1;
            best = best.max(search(rest, needs).map(|sum| plus(sum, core[task])));
            needs[task] += 1;
        }
    }
    best
}

/// Returns the best score for nearness of CPUs to GPUs that any layout reaches, for tasks with
/// these GPUs and `cores` cores each.
fn best_score(node: &Node, task_gpus: &[Vec<NodeIndex>], cores: usize) -> Score {
    let mut scores = Vec::new();
    for core in &node.cores {
        scores.push(task_gpus.iter().map(|gpus| score(node, gpus, core)).collect());
    }
    search(&scores, &mut vec![cores; task_gpus.len()]).unwrap()
}

/// Generates a small node, a number of tasks that is at most the number of GPUs, and a number of
/// cores that each task can have.
fn small_step() -> impl Strategy<Value = (Node, usize, usize)> {
    let node = random::node(4..=8, &[&[1], &[2]], 1..=4);
    (node, any::<Index>(), any::<Index>()).prop_map(|(node, tasks, cores)| {
        let tasks = 1 + tasks.index(node.gpus.len());
        let cores = 1 + cores.index(node.cores.len() / tasks);
        (node, tasks, cores)
    })
}

#[test]
fn no_layout_is_nearer_to_the_gpus_that_masks_name() {
    // Some cases give the GPUs random sets of nearest cores, because placing tasks greedily goes
    // wrong where those sets overlap without nesting.
    let scattered = proptest::option::of(vec(random::subset(0.33), 4));
    let masks = vec(any::<Index>(), 4);
    proptest!(random::config(400), |(step in small_step(), scattered in scattered, masks in masks)| {
        let (mut node, tasks, cores) = step;
        for (gpu, nearest) in node.gpus.iter_mut().zip(scattered.unwrap_or_default()) {
            gpu.cpus = nearest.of(&node.cores);
        }
        let full_mask = (1 << node.gpus.len()) - 1;
        let masks: Vec<String> =
            masks[..tasks].iter().map(|mask| format!("{:#x}", 1 + mask.index(full_mask))).collect();
        let cpus = cores * node.cores[0].len();
        let flags = format!("-n{tasks} -c{cpus} --gpu-bind=mask_gpu:{}", masks.join(","));
        let case = Case::new(node, &flags);
        let plan = case.when_idle();
        let task_gpus: Vec<_> = plan.tasks.iter().map(|task| task.gpus.clone()).collect();
        assert_eq!(score_of_plan(&case.node, &plan), best_score(&case.node, &task_gpus, cores));
    });
}

#[test]
fn no_choice_of_gpus_and_layout_has_more_cpus_nearest_their_gpu() {
    proptest!(random::config(400), |(step in small_step(), unit in random::cpu_unit())| {
        let (mut node, tasks, cores) = step;
        // The planner would rather give a step GPUs of one type than GPUs near its CPUs. The test
        // is about nearness, so it removes the GPUs' types.
        for gpu in &mut node.gpus {
            gpu.kind = None;
        }
        let cpus = cores * node.cores[0].len();
        let mut case = Case::new(node, &format!("-n{tasks} -c{cpus} --gpus-per-task=1"));
        case.policy.cpu.unit = unit;
        let mut best = Score::default();
        for gpus in subsets(&case.allocation.gpus, tasks) {
            let task_gpus: Vec<_> = gpus.into_iter().map(|gpu| vec![gpu]).collect();
            best = best.max(best_score(&case.node, &task_gpus, cores));
        }
        let found = score_of_plan(&case.node, &case.when_idle());
        // When there are GPUs to spare, the planner's choice of GPUs is optimal only in the first
        // number of the score for nearness, which counts the tasks' CPUs that are among their GPUs'
        // nearest.
        let levels = if tasks == case.node.gpus.len() { 4 } else { 1 };
        assert_eq!(found[..levels], best[..levels]);
    });
}
