//! Tests that a job's own settings, such as its number of tasks, are defaults for its steps. Unlike
//! a flag, a default does not make a step reserve resources, and a flag overrides it.

use crate::job::Job;

/// An allocation file for a job of four tasks, each with two CPUs and one GPU.
const SHAPED: &str = r#"{"tasks": 4, "cpus_per_task": 2, "gpus_per_task": 1}"#;

/// Returns the GPUs that a step holds on the node `lab`, in a job with this allocation file.
fn held_gpus(allocation: &str, flags: &str) -> String {
    Job::on("lab").given(allocation).plan(flags)["hold"]["gpus"].to_string()
}

#[test]
fn a_bare_step_has_the_jobs_shape() {
    let job = Job::on("lab").given(SHAPED);
    assert_eq!(job.cpus(""), "0,4 / 1,5 / 2,6 / 3,7");
    assert_eq!(job.gpus(""), "0 / 1 / 2 / 3");
}

#[test]
fn flags_override_the_jobs_shape_without_conflict() {
    let job = Job::on("lab").given(SHAPED);
    assert_eq!(job.gpus("-n1 --gres=gpu:2"), "0,1");
    assert_eq!(job.gpus("--gres=gpu:1"), "0 / 0 / 0 / 0");
    assert_eq!(job.gpus("--gres=gpu:4"), "0 / 1 / 2 / 3");
    assert_eq!(job.gpus("--gres=none"), " /  /  / ");
    assert_eq!(job.gpus("-n4 --ntasks-per-gpu=2"), "0 / 0 / 2 / 2");
    assert_eq!(job.gpus("--gpu-bind=map_gpu:1"), "1 / 1 / 1 / 1");
    assert_eq!(job.cpus("-n1 --gres=gpu:1 --cpus-per-gpu=4"), "0-1,4-5");
}

#[test]
fn defaults_do_not_get_a_step_past_the_inheritance_mode() {
    let job = Job::on("lab").given(r#"{"gpus_per_task": 1, "gpu_bind": "map_gpu:0"}"#);
    assert_eq!(job.gpus("--gres-inherit=none"), "");
    job.refuses("--gres-inherit=require", &["must say which GPUs"]);
}

#[test]
fn the_jobs_binding_is_checked_and_named_as_the_jobs() {
    let job = Job::on("lab").given(r#"{"tasks": 2, "gpu_bind": "map_gpu:1,7"}"#);
    job.refuses("", &["gpu_bind", "GPU 7 is out of range", "override it with --gpu-bind"]);
    assert_eq!(job.gpus("-n1"), "1");
    assert_eq!(job.gpus("--gpu-bind=per_task:2"), "0,1 / 2,3");

    let job = job.given(r#"{"gpu_bind": "nearest"}"#);
    job.refuses("", &["gpu_bind", "nearest"]);
    assert_eq!(job.gpus("--gpu-bind=none"), "0,1,2,3");
}

#[test]
fn a_default_that_does_not_fit_names_its_source() {
    let job = Job::on("lab").given(SHAPED);
    job.refuses("-n5 --gres=none", &["10 CPUs", "cpus_per_task"]);
    job.refuses("-n5 -c1", &["5 GPUs", "gpus_per_task"]);
}

#[test]
fn the_jobs_list_stands_beside_a_flag_only_where_they_agree() {
    let job = Job::on("lab").given(r#"{"tasks": 4, "gpu_bind": "map_gpu:3,2,1,0"}"#);
    assert_eq!(job.gpus("--gpus-per-task=1"), "3 / 2 / 1 / 0");
    assert_eq!(job.gpus("-n2 --gpus-per-task=2"), "0,1 / 2,3");
    assert_eq!(job.gpus("-n3 --gpus-per-task=1"), "0 / 1 / 2");
}

#[test]
fn the_jobs_per_task_binding_lapses_in_a_step_with_too_few_gpus_for_it() {
    let job = Job::on("lab").given(r#"{"gpu_bind": "per_task:2"}"#);
    assert_eq!(job.gpus("-n2 --gres=gpu:2"), Job::on("lab").gpus("-n2 --gres=gpu:2"));
}

#[test]
fn one_entry_that_does_not_suit_a_flag_sets_the_jobs_whole_list_aside() {
    let one_each = "-n2 --gpus-per-task=1";
    let two = "-n1 --gpus-per-task=2";
    for (list, flags) in
        [("map_gpu:1,3", one_each), ("mask_gpu:0x2,0x3", one_each), ("mask_gpu:0x5", two)]
    {
        let job = Job::on("lab").given(&format!(r#"{{"gpu_bind": "{list}"}}"#));
        assert_eq!(job.gpus(flags), Job::on("lab").gpus(flags), "{list}");
    }
}

#[test]
fn a_step_is_told_when_it_uses_only_part_of_the_jobs_list() {
    let job = Job::on("lab").given(r#"{"tasks": 2, "gpu_bind": "map_gpu:1,0"}"#);
    job.tells("-n1", &["as far as 1 task"]);
    assert!(!job.text("-n2").contains("as far as"));
}

#[test]
fn the_jobs_per_task_binding_stands_where_the_gpus_asked_for_add_up_to_it() {
    let job = Job::on("lab").given(r#"{"gpu_bind": "per_task:1"}"#);
    assert_eq!(job.gpus("-n2 -c1 --gres=gpu:2"), "0 / 1");
}

#[test]
fn a_count_for_each_task_overrides_the_jobs_binding() {
    for binding in ["none", "single:2", "per_task:2"] {
        let job = Job::on("lab").given(&format!(r#"{{"gpu_bind": "{binding}"}}"#));
        assert_eq!(job.gpus("-n2 -c1 --gpus-per-task=1"), "0 / 1", "{binding}");
    }
}

#[test]
fn exact_asks_for_the_jobs_gpus_for_each_task_unless_a_flag_counts_them() {
    assert_eq!(held_gpus(SHAPED, "-n2 --exact"), "[0,1]");
    assert_eq!(held_gpus(SHAPED, "-n1 --exact --gres=gpu:3"), "[0,1,2]");
    assert_eq!(held_gpus(SHAPED, "-n1 --exact --gres=none"), "[]");
    assert_eq!(held_gpus("{}", "-n1 --exact"), "[]");
    assert_eq!(
        held_gpus(r#"{"gpus_per_task": 1, "gpu_bind": "map_gpu:3,2,1,0"}"#, "--exact"),
        "[0]"
    );
}
