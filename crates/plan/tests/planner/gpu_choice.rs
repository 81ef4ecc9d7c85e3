//! Compares the planner's choice of GPUs with a brute-force search, on small random nodes.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::select;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::policy::CpuUnit;
use steprun_plan::units::CpuSet;
use steprun_plan::{Held, NoPlan, Task};

use crate::case::Case;
use crate::random;

/// Generates a job that has a random subset of a node's cores, and all the node's GPUs.
fn job() -> impl Strategy<Value = Case> {
    (random::node(6..=20, &[&[1], &[2]], 3..=6), random::subset(0.67)).prop_map(|(node, kept)| {
        let mut case = Case::new(node, "");
        case.allocation.cpus = kept.of(&case.node.cores);
        case.allocation.cpus |= &case.node.cores[0];
        case
    })
}

/// Returns every way to take `count` of `gpus`.
pub fn subsets(gpus: &[NodeIndex], count: usize) -> Vec<Vec<NodeIndex>> {
    if count == 0 {
        return vec![Vec::new()];
    }
    let mut all = Vec::new();
    for (index, &last) in gpus.iter().enumerate() {
        for mut subset in subsets(&gpus[..index], count - 1) {
            subset.push(last);
            all.push(subset);
        }
    }
    all
}

/// Returns the CPUs of every socket or NUMA node in `domains` that one of `gpus` is beside.
fn around<'a>(
    node: &Node,
    gpus: &[NodeIndex],
    domains: impl Iterator<Item = &'a CpuSet>,
) -> CpuSet {
    domains.filter(|cpus| gpus.iter().any(|&gpu| node[gpu].cpus.intersects(cpus))).collect()
}

/// The size of a step whose tasks each have their own GPUs and CPUs.
#[derive(Clone, Copy, Debug)]
struct StepSize {
    tasks: usize,
    gpus_per_task: usize,
    cpus_per_task: usize,
}

/// Whether each task of a step can have its GPUs from `gpus`, and its CPUs from the `free` CPUs on
/// those GPUs' sockets. The search is recursive: `allowed` has the CPUs that each task so far may
/// use.
fn fits(
    case: &Case,
    size: StepSize,
    gpus: &[NodeIndex],
    free: &CpuSet,
    allowed: &[CpuSet],
) -> bool {
    if allowed.len() == size.tasks {
        // By Hall's theorem, the tasks fit if every subset of them has enough CPUs between them.
        return (1..1_usize << size.tasks).all(|subset| {
            let ranks = (0..size.tasks).filter(|rank| subset >> rank & 1 == 1);
            let cpus: CpuSet = ranks.map(|rank| &allowed[rank]).collect();
            cpus.len() >= subset.count_ones() as usize * size.cpus_per_task
        });
    }
    subsets(gpus, size.gpus_per_task).into_iter().any(|taken| {
        let left: Vec<_> = gpus.iter().copied().filter(|gpu| !taken.contains(gpu)).collect();
        let sockets = free & &around(&case.node, &taken, case.node.sockets.iter());
        fits(case, size, &left, free, &[allowed, &[sockets]].concat())
    })
}

fn step_size() -> impl Strategy<Value = StepSize> {
    (1..=3_usize, 1..=2_usize, 1..=6_usize).prop_map(|(tasks, gpus_per_task, cpus_per_task)| {
        StepSize { tasks, gpus_per_task, cpus_per_task }
    })
}

#[test]
fn an_enforced_binding_is_refused_or_waits_only_if_no_gpus_have_room_beside_them() {
    let started = Cell::new(0);
    let waited = Cell::new(0);
    let refused = Cell::new(0);
    let held_cpus_and_gpus = (random::subset(0.2), random::subset(0.17));
    proptest!(random::config(1_000), |(job in job(), size in step_size(), taken in held_cpus_and_gpus)| {
        let StepSize { tasks, gpus_per_task: gpus, cpus_per_task: cpus } = size;
        let flags = format!("-n{tasks} -c{cpus} --gpus-per-task={gpus} --gres-flags=enforce-binding");
        let mut case = job.with(&flags);
        case.policy.cpu.unit = CpuUnit::Thread;
        case.allocation.gpus.retain(|&gpu| !case.node[gpu].cpus.is_empty());
        let job = &case.allocation;
        let mut held = Held::default();
        held.all.cpus = taken.0.of(job.cpus.iter());
        held.all.gpus = taken.1.of(job.gpus.iter().copied());
        let mut free_gpus = job.gpus.clone();
        free_gpus.retain(|gpu| !held.all.gpus.contains(gpu));

        let fits_now = fits(&case, size, &free_gpus, &(&job.cpus - &held.all.cpus), &[]);
        let fits_when_idle = fits(&case, size, &job.gpus, &job.cpus, &[]);
        let (is_right, counter) = match case.plan(&held) {
            Ok(_) => (fits_now, &started),
            Err(NoPlan::Busy(_)) => (!fits_now && fits_when_idle, &waited),
            Err(NoPlan::Refused(_)) => (!fits_when_idle, &refused),
        };
        assert!(is_right, "fits now: {fits_now}, fits when idle: {fits_when_idle}");
        counter.set(counter.get() + 1);
    });
    let outcomes = [started.get(), waited.get(), refused.get()];
    assert!(outcomes.iter().all(|&count| count > 50), "{outcomes:?}");
}

/// Returns how many of the step's tasks have no CPU in a NUMA node of their GPUs, or `usize::MAX`
/// if the step is refused.
fn far_tasks(case: &Case) -> usize {
    let Ok(plan) = case.plan(&Held::default()) else { return usize::MAX };
    plan.tasks.iter().filter(|task| is_far(&case.node, task)).count()
}

fn is_far(node: &Node, task: &Task) -> bool {
    let numa = around(node, &task.gpus, node.numa.iter().map(|numa| &numa.cpus));
    task.gpus.iter().all(|&gpu| !node[gpu].cpus.is_empty()) && !numa.intersects(&task.cpus)
}

/// Returns whether `gpus` are all of one type, and how many links there are among them.
fn likeness_and_links(node: &Node, gpus: &[NodeIndex]) -> (bool, usize) {
    let are_alike = gpus.iter().all(|&gpu| node[gpu].kind == node[gpus[0]].kind);
    let peers = gpus.iter().flat_map(|&gpu| &node[gpu].links);
    (are_alike, peers.filter(|peer| gpus.contains(peer)).count())
}

/// Returns how alike and how well linked the step's GPUs are, and then the same for only the GPUs
/// that its tasks have. Returns `None` if the step is refused.
fn merit_of_gpus(case: &Case) -> Option<[(bool, usize); 2]> {
    let plan = case.plan(&Held::default()).ok()?;
    let mut in_use = plan.gpus.clone();
    in_use.retain(|gpu| plan.tasks.iter().any(|task| task.gpus.contains(gpu)));
    Some([plan.gpus, in_use].map(|gpus| likeness_and_links(&case.node, &gpus)))
}

#[test]
fn with_no_flag_for_cpus_no_other_gpus_are_more_alike_or_better_linked() {
    let flags = select(&["", "-n2", "--gpus-per-task=1"][..]);
    proptest!(random::config(1_000), |(job in job(), count in 2..=3_usize, flags in flags)| {
        let case = job.with(&format!("-O --gres=gpu:{count} {flags}"));
        let choices = subsets(&case.allocation.gpus, count);
        let best = choices.iter().map(|gpus| likeness_and_links(&case.node, gpus)).max();
        assert_eq!(Some(likeness_and_links(&case.node, &case.when_idle().gpus)), best);
    });
}

/// Generates flags that count a task's CPUs, bind its GPUs and constrain the layout.
fn placement_flags() -> impl Strategy<Value = String> {
    const BINDINGS: &[&str] = &[
        "",
        "--gpu-bind=closest",
        "--gpu-bind=single:2",
        "--gpus-per-task=b:1",
        "--gpu-bind=per_task:1",
        "--gpu-bind=map_gpu:1*2",
    ];
    const LAYOUTS: &[&str] =
        &["", "", "", "-mblock:cyclic", "--ntasks-per-socket=2", "--cpu-bind=cores"];
    let cpus = select(&["", "", "-c1", "-c2", "-c4"][..]);
    let enforcement = select(&["", "--gres-flags=enforce-binding"][..]);
    [cpus, enforcement, select(BINDINGS), select(LAYOUTS)].prop_map(|words| words.join(" "))
}

/// The test forces each other choice of GPUs on the planner, by giving the job just those GPUs.
#[test]
fn no_other_gpus_would_be_accepted_or_leave_fewer_tasks_far() {
    let compared = Cell::new(0);
    let counts = (1..=4_usize, 1..=3_usize);
    proptest!(random::config(1_500), |(job in job(), (tasks, gpus) in counts, flags in placement_flags())| {
        let case = job.with(&format!("-n{tasks} --gres=gpu:{gpus} {flags}"));
        let far = far_tasks(&case);
        // Under --gpu-bind=closest, using every GPU matters more than keeping tasks near their
        // GPUs. Under map_gpu, a task's GPUs do not depend on its CPUs at all.
        let may_be_far = far < usize::MAX && (case.has("closest") || case.has("map_gpu"));
        if far == 0 || may_be_far {
            return Ok(());
        }
        let merit = merit_of_gpus(&case);
        for gpus in subsets(&case.allocation.gpus, gpus) {
            let mut forced = case.clone();
            forced.allocation.gpus = gpus;
            // The planner may rightly prefer GPUs of one type, or GPUs with more links between
            // them, over GPUs that are nearer to the tasks' CPUs.
            if merit_of_gpus(&forced).is_some_and(|other| Some(other) < merit) {
                continue;
            }
            assert!(far <= far_tasks(&forced), "{:?} are better", forced.allocation.gpus);
            compared.set(compared.get() + 1);
        }
    });
    assert!(compared.get() > 1_000, "only {} choices were compared", compared.get());
}
