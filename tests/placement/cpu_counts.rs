//! Tests of how many CPUs each task gets, and of where those CPUs are when no flag says.

use crate::job::Job;

/// Returns the CPUs that a step with these flags holds on the node `lab`.
fn held_cpus(flags: &str) -> String {
    Job::on("lab").plan(flags)["hold"]["cpus"].as_str().unwrap().to_owned()
}

#[test]
fn cpus_are_shared_out_equally_in_whole_cores_while_there_are_enough() {
    let job = Job::on("lab");
    assert_eq!(job.cpus(""), "0-7");
    assert_eq!(job.cpus("-n2"), "0-1,4-5 / 2-3,6-7");
    assert_eq!(job.cpus("-n3"), "0,4 / 1,5 / 2,6");
    assert_eq!(job.cpus("-n5"), "0 / 4 / 1 / 5 / 2");
    assert_eq!(Job::on("smt").cpus("-n3 --cpu-unit=thread"), "0-2,8-9 / 3-4,10-12 / 5-7,13-14");
}

#[test]
fn a_count_is_rounded_up_to_cores_unless_there_are_too_few() {
    let job = Job::on("lab");
    assert_eq!(job.cpus("-n2 -c3"), "0-1,4-5 / 2-3,6-7");
    assert_eq!(job.cpus("-n6 -c1"), "0 / 4 / 1 / 5 / 2 / 6");
    assert_eq!(job.cpus("-c3 --cpu-unit=thread"), "0-1,4");
}

#[test]
fn a_task_does_not_straddle_a_boundary_where_there_is_room() {
    assert_eq!(Job::on("smt").cpus("-n2 -c6"), "0-2,8-10 / 4-6,12-14");
    let job = Job::on("frontier").set("cpu.threads_per_core", "1");
    assert_eq!(job.cpus("-n3 -c6 --gres=none"), "0-5 / 8-13 / 16-21");
    assert_eq!(job.cpus("-n2 -c12 --gres=none"), "0-11 / 16-27");
}

#[test]
fn sockets_with_interleaved_numbers_are_kept_together() {
    let job = Job::described(r#"{"cores": ["0", "1", "2", "3"], "sockets": ["0,2", "1,3"]}"#);
    assert_eq!(job.cpus("-n2"), "0,2 / 1,3");
}

#[test]
fn cores_of_different_widths_give_each_task_its_count() {
    let job = Job::described(r#"{"cores": ["0-1", "2-3", "4", "5", "6", "7"]}"#);
    assert_eq!(job.cpus("-n4 -c2"), "0-1 / 2-3 / 4-5 / 6-7");
    assert_eq!(job.cpus("-n2"), "0-3 / 4-7");
    assert_eq!(job.cpus("-n6 -c1"), "0-1 / 2-3 / 4 / 5 / 6 / 7");
}

#[test]
fn only_so_many_threads_of_each_core_are_used() {
    let job = Job::on("lab");
    for flag in ["--threads-per-core=1", "--hint=nomultithread", "--hint=compute_bound"] {
        assert_eq!(job.cpus(&format!("-n2 -c2 {flag}")), "0-1 / 2-3");
    }
    assert_eq!(job.cpus("-n2 --hint=memory_bound"), "0 / 2");
    job.refuses("-c5 --hint=nomultithread", &["5 CPUs", "1 thread of each core"]);
    job.refuses("--threads-per-core=4", &["at most 2"]);

    let job = job.set("cpu.threads_per_core", "1");
    assert_eq!(job.cpus("-c2 --hint=multithread"), "0,4");
    job.set("locked", "['cpu.threads_per_core']")
        .refuses("--hint=multithread", &["locked", "config.toml"]);
}

#[test]
fn more_than_the_job_has_needs_overcommit() {
    let job = Job::on("lab").given(r#"{"cpus": "0-2"}"#);
    job.refuses("-n4", &["4 CPUs", "has 3", "--overcommit"]);
    job.refuses("-n2 -c2", &["4 CPUs", "--cpus-per-task=2"]);
    assert_eq!(job.cpus("-n5 -O --gres=none"), "0 / 1 / 2 / 0 / 1");
    assert_eq!(job.cpus("-n2 -c9 -O"), "0-2 / 0-2");
}

#[test]
fn overcommitted_tasks_stay_near_their_gpus() {
    let flags = "-n8 -O --hint=nomultithread --ntasks-per-gpu=2";
    assert_eq!(Job::on("lab").cpus(flags), "0 / 0 / 1 / 1 / 2 / 2 / 3 / 3");
    assert_eq!(Job::on("lab").gpus(flags), "0 / 0 / 1 / 1 / 2 / 2 / 3 / 3");
}

#[test]
fn cpus_can_be_counted_by_gpu() {
    let job = Job::on("lab");
    assert_eq!(job.cpus("--gres=gpu:2 --cpus-per-gpu=2"), "0-1,4-5");
    assert_eq!(job.cpus("-n2 --gpus-per-task=1 --cpus-per-gpu=2"), "0,4 / 1,5");
    job.refuses("--gres=none --cpus-per-gpu=2", &["no GPUs"]);
}

#[test]
fn a_step_that_asks_for_cpus_is_confined_to_them() {
    let job = Job::on("lab").given(r#"{"cpus_per_task": 2}"#);
    assert_eq!(job.plan("")["step"]["cpus"], "0-7");
    assert_eq!(job.plan("-c4")["step"]["cpus"], "0-1,4-5");
    assert_eq!(job.plan("--exact")["step"]["cpus"], "0,4");
    assert_eq!(job.given("{}").cpus("-n2 --exclusive --cpu-unit=thread"), "0 / 4");
}

#[test]
fn reserves_are_whole_cores_and_lapse_when_they_would_take_everything() {
    let job = Job::on("32-cpus").set("cpu.reserve_per_gpu", "1");
    assert_eq!(job.cpus("--gres=none"), "2-7,10-15,18-23,26-31");
    assert_eq!(job.cpus("-c4 --gres=gpu:1"), "0,2,16,18");
    // A step with no GPU flag is given the job's GPUs. It may run on the CPUs that
    // `cpu.reserve_per_gpu` sets aside for those GPUs, but may not take those CPUs for itself
    // alone, as with `-c`.
    assert_eq!(job.cpus(""), "0-31");
    assert_eq!(job.cpus("-c2"), "2,18");

    let small = Job::on("lab").set("cpu.reserve_per_gpu", "1");
    small.tells("--gres=none", &["lapses"]);
    assert_eq!(small.cpus("--gres=none"), "0-7");
}

#[test]
fn openmp_is_told_only_on_request() {
    let job = Job::on("lab");
    assert_eq!(job.variable("-n2", "OMP_NUM_THREADS"), "unset / unset");
    assert_eq!(job.variable("-n2 --omp", "OMP_NUM_THREADS"), "4 / 4");
    assert_eq!(job.variable("-n2 --omp", "OMP_PLACES"), "{0},{4},{1},{5} / {2},{6},{3},{7}");
}

#[test]
fn a_step_holds_whole_cores_unless_threads_are_handed_out_singly() {
    assert_eq!(held_cpus("-c1 --cpu-bind=threads"), "0,4");
    assert_eq!(held_cpus("-c1 --cpu-unit=thread"), "0");
    assert_eq!(held_cpus("-c1 --cpu-unit=thread --hint=nomultithread"), "0,4");
    assert_eq!(held_cpus("-c1 --overlap"), "");
    assert_eq!(held_cpus("--gres=gpu:1"), "");
}

#[test]
fn whole_cores_are_rounded_down_when_rounding_up_would_not_fit() {
    assert_eq!(Job::on("smt").cpus("-n3"), "0-1,8-9 / 2-3,10-11 / 4-5,12-13");
}

#[test]
fn a_refusal_says_what_was_left_out_and_nothing_else() {
    let refusal = Job::on("lab").run("-c9").is_refused(&["and the job has 8\n"]);
    assert_eq!(refusal.stderr.lines().count(), 2);
    Job::on("lab").refuses(
        "-n3 --hint=memory_bound",
        &["has 2 for the step, of 8", "one core of each socket"],
    );
    Job::on("lab").refuses("-n3 --gres=gpu:1 --cpus-per-gpu=2", &["gives 2 CPUs to 3 tasks"]);
    assert_eq!(Job::on("lab").cpus("-n2 --gres=gpu:1 --cpus-per-gpu=2 --cpu-unit=thread"), "0 / 4");
}

#[test]
fn repeating_a_locked_value_is_no_change() {
    let job =
        Job::on("lab").set("cpu.threads_per_core", "1").set("locked", "['cpu.threads_per_core']");
    assert_eq!(job.cpus("-c2 --hint=nomultithread"), "0-1");
    assert_eq!(job.given(r#"{"threads_per_core": 2}"#).cpus("-c2"), "0-1");
    assert_eq!(Job::on("lab").cpus("-c2 --threads-per-core=2"), "0,4");
}

#[test]
fn threads_fill_one_core_before_the_next_but_a_cores_worth_is_one_core() {
    let job = Job::described(r#"{"cores": ["0-3", "4-7"]}"#).set("cpu.unit", "'thread'");
    assert_eq!(job.cpus("-n2 -c3"), "0-2 / 3-5");
    assert_eq!(job.given(r#"{"cpus": "1-7"}"#).cpus("-c4"), "4-7");
}
