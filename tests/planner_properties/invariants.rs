//! What holds of every plan.

use std::sync::LazyLock;

use steprun_plan::node::NodeIndex;
use steprun_plan::policy::{CpuUnit, DeviceScope, Visible};
use steprun_plan::units::CpuSet;
use steprun_plan::{Held, NoPlan, Plan};

use crate::case::Case;
use crate::random;

/// The random cases that have a plan.
static PLANS: LazyLock<Vec<(Case, Plan)>> = LazyLock::new(|| {
    let planned = |case: Case| match case.plan(&Held::default()) {
        Ok(plan) => Some((case, plan)),
        Err(NoPlan::Refused(_)) => None,
        Err(busy) => panic!("{busy:?} in an idle job: {case:?}"),
    };
    random::seeds(3_000).map(|mut rng| random::case(&mut rng)).filter_map(planned).collect()
});

/// Checks each plan whose case `applies`, and that there are many.
fn for_plans(applies: impl Fn(&Case) -> bool, check: impl Fn(&Case, &Plan)) {
    let plans: Vec<_> = PLANS.iter().filter(|(case, _)| applies(case)).collect();
    assert!(plans.len() >= 20, "only {} plans", plans.len());
    plans.into_iter().for_each(|(case, plan)| check(case, plan));
}

fn number(case: &Case, flag: &str) -> Option<usize> {
    case.flags.split(' ').find_map(|word| word.strip_prefix(flag)?.strip_prefix('=')?.parse().ok())
}

/// Whether a flag or a default has this name.
fn is_given(case: &Case, flag: &str) -> bool {
    case.has(&format!("--{flag}")) || case.inherited.iter().any(|default| default.flag == flag)
}

#[test]
fn a_plan_is_whole_and_within_the_allocation() {
    for_plans(
        |_| true,
        |case, plan| {
            case.check_bounds(plan, &Held::default());
            assert!(!plan.tasks.is_empty(), "{case:?}");
            assert!(
                number(case, "--ntasks").is_none_or(|tasks| tasks == plan.tasks.len()),
                "{case:?}"
            );
        },
    );
}

#[test]
fn the_same_input_gives_the_same_plan() {
    for_plans(|_| true, |case, plan| assert_eq!(&case.when_idle(), plan));
}

#[test]
fn tasks_have_their_count_of_cpus_to_themselves_unless_overcommitted_or_bound() {
    for_plans(
        |case| !case.has("--overcommit") && !is_given(case, "cpu-bind"),
        |case, plan| {
            let sizes = || plan.tasks.iter().map(|task| task.cpus.len());
            let all: CpuSet = plan.tasks.iter().map(|task| &task.cpus).collect();
            assert_eq!(all.len(), sizes().sum::<usize>(), "{case:?}");
            let Some(count) = number(case, "--cpus-per-task") else { return };
            let is_exact =
                case.policy.cpu.unit == CpuUnit::Thread && !is_given(case, "ntasks-per-core");
            let widest =
                if is_exact { 1 } else { case.node.cores.iter().map(CpuSet::len).max().unwrap() };
            assert!(sizes().all(|size| (count..count + widest).contains(&size)), "{case:?}");
        },
    );
}

#[test]
fn limits_on_threads_and_sockets_are_kept() {
    for_plans(
        |case| case.has("--threads-per-core") && !is_given(case, "cpu-bind"),
        |case, plan| {
            let used: CpuSet = plan.tasks.iter().map(|task| &task.cpus).collect();
            let most = number(case, "--threads-per-core").unwrap();
            assert!(case.node.cores.iter().all(|core| (core & &used).len() <= most), "{case:?}");
        },
    );
    for_plans(
        |case| case.has("--ntasks-per-socket") && !case.has("--overcommit"),
        |case, plan| {
            let here =
                |socket| plan.tasks.iter().filter(|task| task.cpus.intersects(socket)).count();
            let most = number(case, "--ntasks-per-socket").unwrap();
            assert!(
                is_given(case, "cpu-bind")
                    || case.node.sockets.iter().all(|socket| here(socket) <= most),
                "{case:?}"
            );
        },
    );
}

#[test]
fn gpus_for_each_task_are_its_own() {
    for_plans(
        |case| number(case, "--gpus-per-task").is_some() && !is_given(case, "gpu-bind"),
        |case, plan| {
            let each = number(case, "--gpus-per-task").unwrap();
            let all: CpuSet =
                plan.tasks.iter().flat_map(|task| &task.gpus).map(|gpu| gpu.0).collect();
            assert!(plan.tasks.iter().all(|task| task.gpus.len() == each), "{case:?}");
            assert_eq!(all.len(), each * plan.tasks.len(), "{case:?}");
        },
    );
}

/// Reads the variable as CUDA would, among the devices that the confinement leaves open.
#[test]
fn a_task_is_shown_exactly_its_gpus() {
    for_plans(
        |case| !case.node.gpus.is_empty(),
        |case, plan| {
            for task in &plan.tasks {
                let open = match plan.confinement.devices {
                    DeviceScope::Task => &task.gpus,
                    DeviceScope::Step => &plan.unfiltered_gpus(),
                    DeviceScope::None => &case.allocation.openable_gpus,
                };
                let (_, list) =
                    task.env.iter().find(|(name, _)| *name == "CUDA_VISIBLE_DEVICES").unwrap();
                let indices = list.as_ref().unwrap().split_terminator(',');
                let mut shown: Vec<NodeIndex> =
                    indices.map(|index| open[index.parse::<usize>().unwrap()]).collect();
                shown.sort_unstable();
                let expected =
                    if case.policy.gres.visible == Visible::Step { &plan.gpus } else { &task.gpus };
                assert_eq!(&shown, expected, "{case:?}");
            }
        },
    );
}
