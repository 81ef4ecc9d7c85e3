//! Checks the properties that every plan for an idle job must have, on random nodes, jobs and
//! flags.

use std::cell::Cell;

use proptest::proptest;
use proptest::sample::select;
use steprun_plan::node::NodeIndex;
use steprun_plan::policy::{CpuUnit, DeviceScope, Visible};
use steprun_plan::units::CpuSet;
use steprun_plan::{Held, NoPlan, Plan};

use crate::case::Case;
use crate::random;

/// Plans random steps, each with one of `extra_flags` added to its flags. Calls `check` for each
/// step that `applies` and is not refused, and fails if there were too few such steps for the test
/// to mean anything.
fn for_plans(
    extra_flags: &'static [&'static str],
    applies: impl Fn(&Case) -> bool,
    check: impl Fn(&Case, &Plan),
) {
    let checked = Cell::new(0);
    proptest!(random::config(800), |(mut case in random::case(), extra in select(extra_flags))| {
        case.flags = format!("{extra} {}", case.flags);
        match case.plan(&Held::default()) {
            Ok(plan) if applies(&case) => {
                check(&case, &plan);
                checked.set(checked.get() + 1);
            }
            Ok(_) | Err(NoPlan::Refused(_)) => {}
            Err(busy) => panic!("the step waits in an idle job: {busy:?}"),
        }
    });
    assert!(checked.get() >= 50, "only {} plans were checked", checked.get());
}

/// Returns the number that the step gives a long flag, such as `--ntasks`.
fn number(case: &Case, flag: &str) -> Option<usize> {
    case.flags.split(' ').find_map(|word| word.strip_prefix(flag)?.strip_prefix('=')?.parse().ok())
}

/// Whether the step has the flag with this long name, or the job has a default for it.
fn is_given(case: &Case, flag: &str) -> bool {
    case.has(&format!("--{flag}")) || case.inherited.iter().any(|default| default.flag == flag)
}

/// Whether the step is one whose tasks never share a CPU.
fn has_disjoint_tasks(case: &Case) -> bool {
    !case.has("--overcommit") && !is_given(case, "cpu-bind")
}

fn cpus_of_tasks(plan: &Plan) -> CpuSet {
    plan.tasks.iter().map(|task| &task.cpus).collect()
}

#[test]
fn a_plan_has_all_its_tasks_and_is_within_the_allocation() {
    for_plans(
        &[""],
        |_| true,
        |case, plan| {
            case.check_bounds(plan, &Held::default());
            assert!(!plan.tasks.is_empty());
            assert!(number(case, "--ntasks").is_none_or(|tasks| tasks == plan.tasks.len()));
        },
    );
}

#[test]
fn the_same_input_gives_the_same_plan() {
    for_plans(&[""], |_| true, |case, plan| assert_eq!(&case.when_idle(), plan));
}

#[test]
fn tasks_have_their_count_of_cpus_to_themselves_unless_overcommitted_or_bound() {
    for_plans(&["", "", "--ntasks=2", "--cpus-per-task=3"], has_disjoint_tasks, |case, plan| {
        let sizes: Vec<usize> = plan.tasks.iter().map(|task| task.cpus.len()).collect();
        assert_eq!(cpus_of_tasks(plan).len(), sizes.iter().sum::<usize>());
        let Some(count) = number(case, "--cpus-per-task") else { return };
        let is_exact =
            case.policy.cpu.unit == CpuUnit::Thread && !is_given(case, "ntasks-per-core");
        let widest_core = case.node.cores.iter().map(CpuSet::len).max().unwrap();
        let most = if is_exact { count } else { count + widest_core - 1 };
        assert!(sizes.iter().all(|size| (count..=most).contains(size)));
    });
}

#[test]
fn a_limit_on_threads_in_each_core_is_kept() {
    let flags = &["--threads-per-core=1", "--threads-per-core=2"];
    for_plans(
        flags,
        |case| !is_given(case, "cpu-bind"),
        |case, plan| {
            let used = cpus_of_tasks(plan);
            let most = number(case, "--threads-per-core").unwrap();
            assert!(case.node.cores.iter().all(|core| (core & &used).len() <= most));
        },
    );
}

#[test]
fn a_limit_on_tasks_in_each_socket_is_kept() {
    let flags = &["--ntasks-per-socket=1", "--ntasks-per-socket=2", "--ntasks-per-socket=3"];
    for_plans(flags, has_disjoint_tasks, |case, plan| {
        let most = number(case, "--ntasks-per-socket").unwrap();
        for socket in &case.node.sockets {
            assert!(plan.tasks.iter().filter(|task| task.cpus.intersects(socket)).count() <= most);
        }
    });
}

#[test]
fn gpus_for_each_task_are_its_own() {
    let flags = &["--gpus-per-task=1", "--gpus-per-task=2"];
    for_plans(
        flags,
        |case| !is_given(case, "gpu-bind"),
        |case, plan| {
            let each = number(case, "--gpus-per-task").unwrap();
            let all: CpuSet =
                plan.tasks.iter().flat_map(|task| &task.gpus).map(|gpu| gpu.0).collect();
            assert!(plan.tasks.iter().all(|task| task.gpus.len() == each));
            assert_eq!(all.len(), each * plan.tasks.len());
        },
    );
}

/// Reads each task's `CUDA_VISIBLE_DEVICES` as CUDA would, which counts only the GPUs that the
/// device filter leaves open.
#[test]
fn a_task_is_shown_exactly_its_gpus() {
    for_plans(
        &["", "--gpus-per-task=1"],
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
                assert_eq!(&shown, expected);
            }
        },
    );
}
