//! The planner's locality against brute force, on small nodes.

use steprun_plan::Plan;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::policy::CpuUnit;
use steprun_plan::units::CpuSet;

use crate::case::Case;
use crate::random;

/// How many CPUs are among their task's GPUs' nearest, and within the same L3, NUMA node and socket.
type Score = [usize; 4];

fn score(node: &Node, gpus: &[NodeIndex], cpus: &CpuSet) -> Score {
    let nearest: CpuSet = gpus.iter().map(|&gpu| &node[gpu].cpus).collect();
    let numa: Vec<CpuSet> = node.numa.iter().map(|numa| numa.cpus.clone()).collect();
    let mut ring = nearest.clone();
    [&[][..], &node.l3, &numa, &node.sockets].map(|domains| {
        domains
            .iter()
            .filter(|domain| domain.intersects(&nearest))
            .for_each(|domain| ring |= domain);
        (&ring & cpus).len()
    })
}

fn plus(one: Score, other: Score) -> Score {
    std::array::from_fn(|ring| one[ring] + other[ring])
}

fn total(node: &Node, plan: &Plan) -> Score {
    plan.tasks.iter().map(|task| score(node, &task.gpus, &task.cpus)).fold([0; 4], plus)
}

/// Tries every way to give each task the number of cores that it still `needs`. `scores` has each
/// core's score for each task.
fn best(scores: &[Vec<Score>], needs: &mut [usize]) -> Option<Score> {
    if needs.iter().sum::<usize>() > scores.len() {
        return None;
    }
    let Some((core, rest)) = scores.split_first() else { return Some([0; 4]) };
    let mut most = best(rest, needs);
    for task in 0..needs.len() {
        if needs[task] > 0 {
            needs[task] -= 1;
            most = most.max(best(rest, needs).map(|sum| plus(sum, core[task])));
            needs[task] += 1;
        }
    }
    most
}

fn best_for(node: &Node, lots: &[Vec<NodeIndex>], each: usize) -> Score {
    let of_core = |core| lots.iter().map(|gpus| score(node, gpus, core)).collect();
    best(&node.cores.iter().map(of_core).collect::<Vec<_>>(), &mut vec![each; lots.len()]).unwrap()
}

/// A small node, a number of tasks, and the cores that each can have.
fn small(rng: &mut fastrand::Rng) -> (Node, usize, usize) {
    let (cores, gpus, width) = (rng.usize(4..=8), rng.usize(1..=4), rng.usize(1..=2));
    let tasks = rng.usize(1..=gpus);
    (random::node(rng, cores, &[width], gpus), tasks, rng.usize(1..=cores / tasks))
}

#[test]
fn no_layout_is_nearer_to_the_gpus_that_masks_name() {
    for mut rng in random::seeds(400) {
        let (mut node, tasks, cores) = small(&mut rng);
        // Near sets that overlap without nesting are where a greedy choice goes wrong.
        if rng.bool() {
            node.gpus.iter_mut().for_each(|gpu| {
                gpu.cpus = node.cores.iter().filter(|_| rng.u8(..3) == 0).collect()
            });
        }
        let masks: Vec<String> =
            (0..tasks).map(|_| format!("{:#x}", rng.usize(1..1 << node.gpus.len()))).collect();
        let cpus = cores * node.cores[0].len();
        let case =
            Case::new(node, &format!("-n{tasks} -c{cpus} --gpu-bind=mask_gpu:{}", masks.join(",")));
        let plan = case.when_idle();
        let lots: Vec<_> = plan.tasks.iter().map(|task| task.gpus.clone()).collect();
        assert_eq!(total(&case.node, &plan), best_for(&case.node, &lots, cores), "{case:?}");
    }
}

#[test]
fn no_choice_of_gpus_and_layout_has_more_cpus_nearest_their_gpu() {
    for mut rng in random::seeds(400) {
        let (mut node, tasks, cores) = small(&mut rng);
        // Alike GPUs would come before near ones.
        node.gpus.iter_mut().for_each(|gpu| gpu.kind = None);
        let cpus = cores * node.cores[0].len();
        let mut case = Case::new(node, &format!("-n{tasks} -c{cpus} --gpus-per-task=1"));
        case.policy.cpu.unit = if rng.bool() { CpuUnit::Core } else { CpuUnit::Thread };
        let node = &case.node;
        let choices =
            (0_usize..1 << node.gpus.len()).filter(|choice| choice.count_ones() as usize == tasks);
        let lots = |choice: usize| {
            node.gpu_indices().filter(move |gpu| choice >> gpu.0 & 1 == 1).map(|gpu| vec![gpu])
        };
        let most = choices
            .map(|choice| best_for(node, &lots(choice).collect::<Vec<_>>(), cores))
            .max()
            .unwrap();
        let found = total(node, &case.when_idle());
        let rings = if tasks == node.gpus.len() { 4 } else { 1 };
        assert_eq!(found[..rings], most[..rings], "{case:?}");
    }
}
