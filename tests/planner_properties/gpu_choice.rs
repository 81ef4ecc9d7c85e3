//! The choice of GPUs against brute force, on small nodes.

use fastrand::Rng;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::policy::CpuUnit;
use steprun_plan::units::CpuSet;
use steprun_plan::{Held, NoPlan, Plan, Task};

use crate::case::Case;
use crate::random;

/// A job with an uneven part of a node's CPUs, and all its GPUs.
fn job(rng: &mut Rng, flags: &str) -> Case {
    let (cores, width, gpus) = (rng.usize(6..=20), rng.usize(1..=2), rng.usize(3..=6));
    let mut case = Case::new(random::node(rng, cores, &[width], gpus), flags);
    let kept = case.node.cores.iter().enumerate().filter(|&(at, _)| at == 0 || rng.u8(..3) > 0);
    case.allocation.cpus = kept.map(|(_, core)| core).collect();
    case
}

/// Every way to take `count` of `gpus`.
fn subsets(gpus: &[NodeIndex], count: usize) -> Vec<Vec<NodeIndex>> {
    let members = |bits: usize| {
        gpus.iter().enumerate().filter(|(at, _)| bits >> at & 1 == 1).map(|(_, &gpu)| gpu).collect()
    };
    (0..1_usize << gpus.len())
        .filter(|bits| bits.count_ones() as usize == count)
        .map(members)
        .collect()
}

/// Those of `domains` that any of `gpus` is beside.
fn around<'a>(
    node: &Node,
    gpus: &[NodeIndex],
    domains: impl Iterator<Item = &'a CpuSet>,
) -> CpuSet {
    domains.filter(|cpus| gpus.iter().any(|&gpu| node[gpu].cpus.intersects(cpus))).collect()
}

/// Whether more tasks can have `each` of `gpus`, and `cpus` of `free` on their sockets. Tasks so
/// far may run on `allowed`. By Hall's theorem they fit if every group of them does.
fn fits(
    case: &Case,
    (tasks, each, cpus): (usize, usize, usize),
    gpus: &[NodeIndex],
    free: &CpuSet,
    allowed: &[CpuSet],
) -> bool {
    if allowed.len() == tasks {
        return (1..1_usize << tasks).all(|group| {
            let theirs: CpuSet = (0..tasks)
                .filter(|task| group >> task & 1 == 1)
                .map(|task| &allowed[task])
                .collect();
            theirs.len() >= group.count_ones() as usize * cpus
        });
    }
    subsets(gpus, each).into_iter().any(|lot| {
        let left: Vec<_> = gpus.iter().copied().filter(|gpu| !lot.contains(gpu)).collect();
        let sockets = free & &around(&case.node, &lot, case.node.sockets.iter());
        fits(case, (tasks, each, cpus), &left, free, &[allowed, &[sockets]].concat())
    })
}

#[test]
fn an_enforced_binding_is_refused_or_waits_only_if_no_gpus_have_room_beside_them() {
    let mut outcomes = [0; 3];
    for mut rng in random::seeds(1_000) {
        let size @ (tasks, each, cpus) = (rng.usize(1..=3), rng.usize(1..=2), rng.usize(1..=6));
        let flags =
            format!("-n{tasks} -c{cpus} --gpus-per-task={each} --gres-flags=enforce-binding");
        let mut case = job(&mut rng, &flags);
        case.policy.cpu.unit = CpuUnit::Thread;
        case.allocation.gpus.retain(|&gpu| !case.node[gpu].cpus.is_empty());
        let (job, mut held) = (&case.allocation, Held::default());
        held.all.cpus = job.cpus.iter().filter(|_| rng.u8(..5) == 0).collect();
        let free;
        (held.all.gpus, free) = job.gpus.iter().partition(|_| rng.u8(..6) == 0);

        let now = fits(&case, size, &free, &(&job.cpus - &held.all.cpus), &[]);
        let ever = fits(&case, size, &job.gpus, &job.cpus, &[]);
        let outcome = match case.plan(&held) {
            Ok(_) => 2,
            Err(NoPlan::Busy(_)) => 1,
            Err(NoPlan::Refused(_)) => 0,
        };
        assert_eq!(outcome, usize::from(now) + usize::from(ever), "{case:?} {held:?}");
        outcomes[outcome] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 50), "{outcomes:?}");
}

fn far_tasks(node: &Node, plan: &Plan) -> usize {
    let is_far = |task: &&Task| {
        let numa = around(node, &task.gpus, node.numa.iter().map(|numa| &numa.cpus));
        task.gpus.iter().all(|&gpu| !node[gpu].cpus.is_empty()) && !numa.intersects(&task.cpus)
    };
    plan.tasks.iter().filter(is_far).count()
}

/// Whether `gpus` are of one type, and how many links they have among them.
fn likeness_and_links(node: &Node, gpus: &[NodeIndex]) -> (bool, usize) {
    let are_alike = gpus.iter().all(|&gpu| node[gpu].kind == node[gpus[0]].kind);
    let peers = gpus.iter().flat_map(|&gpu| &node[gpu].links);
    (are_alike, peers.filter(|peer| gpus.contains(peer)).count())
}

/// The same for the step's GPUs, and then for those that its tasks have. `None` if it is refused.
fn merit_of_gpus(case: &Case) -> Option<[(bool, usize); 2]> {
    let plan = case.plan(&Held::default()).ok()?;
    let mut in_use = plan.gpus.clone();
    in_use.retain(|gpu| plan.tasks.iter().any(|task| task.gpus.contains(gpu)));
    Some([plan.gpus, in_use].map(|gpus| likeness_and_links(&case.node, &gpus)))
}

#[test]
fn with_no_flag_for_cpus_no_other_gpus_are_more_alike_or_better_linked() {
    for mut rng in random::seeds(1_000) {
        let count = rng.usize(2..=3);
        let flags = rng.choice(["", "-n2", "--gpus-per-task=1"]).unwrap();
        let case = job(&mut rng, &format!("-O --gres=gpu:{count} {flags}"));
        let choices = subsets(&case.allocation.gpus, count);
        let best = choices.iter().map(|gpus| likeness_and_links(&case.node, gpus)).max();
        assert_eq!(Some(likeness_and_links(&case.node, &case.when_idle().gpus)), best, "{case:?}");
    }
}

/// A job that has just the GPUs that the step asks for leaves the planner no choice.
#[test]
fn no_other_gpus_would_be_accepted_or_leave_fewer_tasks_far() {
    let mut compared = 0;
    for mut rng in random::seeds(1_500) {
        let (tasks, gpus) = (rng.usize(1..=4), rng.usize(1..=3));
        let choices = [
            "-c1,-c2,-c4,,",
            "--gres-flags=enforce-binding,",
            "--gpu-bind=closest,--gpu-bind=single:2,--gpus-per-task=b:1,--gpu-bind=per_task:1,--gpu-bind=map_gpu:1*2,",
            "-mblock:cyclic,--ntasks-per-socket=2,--cpu-bind=cores,,,",
        ];
        let more = choices.map(|words| rng.choice(words.split(',').collect::<Vec<_>>()).unwrap());
        let case = job(&mut rng, &format!("-n{tasks} --gres=gpu:{gpus} {}", more.join(" ")));
        let far = |case: &Case| {
            case.plan(&Held::default()).map_or(usize::MAX, |plan| far_tasks(&case.node, &plan))
        };
        let ours = far(&case);
        // Under `closest`, a GPU in use outweighs a task beside it. A map's GPUs ignore the CPUs.
        if ours == 0 || (ours < usize::MAX && (case.has("closest") || case.has("map_gpu"))) {
            continue;
        }
        let our_merit = merit_of_gpus(&case);
        for gpus in subsets(&case.allocation.gpus, gpus) {
            let mut forced = case.clone();
            forced.allocation.gpus = gpus;
            // GPUs that are alike or linked may come before near ones.
            if merit_of_gpus(&forced).is_some_and(|merit| Some(merit) < our_merit) {
                continue;
            }
            assert!(ours <= far(&forced), "{} {forced:?}", case.flags);
            compared += 1;
        }
    }
    assert!(compared > 1_000, "{compared}");
}
