//! Tests which notices a step's plan has, and whether a launch prints them or only `--verbose`
//! does.

use steprun_plan::message::Level;
use steprun_plan::policy::{CpuUnit, Inherit};

use crate::case::{Case, says};

/// Returns the level of the step's warning that two tasks share a core.
#[track_caller]
fn level_of_shared_core_warning(case: &Case) -> Level {
    let notices = case.when_idle().notices;
    notices.iter().find(|notice| notice.text.contains("share a core while")).unwrap().level
}

#[test]
fn a_launch_is_not_warned_of_a_shared_core_if_its_user_chose_threads() {
    let mut case = Case::example("lab", "-n2 --cpu-bind=map_cpu:0,4");
    assert_eq!(level_of_shared_core_warning(&case), Level::Note);
    for flags in ["-n2 --cpu-bind=threads", "-n2 --ntasks-per-core=2"] {
        assert_eq!(level_of_shared_core_warning(&case.with(flags)), Level::Detail, "{flags}");
    }
    case.policy.cpu.unit = CpuUnit::Thread;
    assert_eq!(level_of_shared_core_warning(&case), Level::Detail);
}

#[test]
fn tasks_that_get_whole_cores_are_not_told_that_cores_are_too_few() {
    let case = Case::example("lab", "-n4 --cpu-bind=cores");
    assert!(!says(&case.when_idle(), "too few cores"));
    assert!(says(&case.with("-n5 --cpu-bind=cores").when_idle(), "too few cores"));
}

#[test]
fn a_step_that_may_not_inherit_gpus_is_told_how_to_ask_for_them() {
    let mut case = Case::example("lab", "");
    case.policy.gres.inherit = Inherit::None;
    assert!(says(&case.when_idle(), "--gres=gpu:4 takes GPUs 0-3"));
}
