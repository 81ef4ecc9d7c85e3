//! Tests of cases in which a good placement needs the step's GPUs and CPUs to be chosen together,
//! and not one after the other.

use support::shared;

use crate::job::Job;

#[test]
fn a_step_takes_the_type_of_gpu_that_its_tasks_need() {
    assert_eq!(Job::on("smt").gpus("-n2 --gres=gpu:3 --gpus-per-task=gp100:1"), "6 / 7");
}

#[test]
fn a_task_gets_gpus_on_two_sockets_if_only_that_meets_an_enforced_binding() {
    let job = Job::on("32-cpus").given(r#"{"cpus": "0-1,8-13"}"#);
    assert_eq!(job.gpus("-n2 -c4 --gpus-per-task=2 --gres-flags=enforce-binding"), "0,2 / 1,3");
}

#[test]
fn an_even_share_shrinks_to_meet_an_enforced_binding() {
    let flags = "-n3 --gpus-per-task=1 --gres-flags=enforce-binding --hint=nomultithread";
    assert_eq!(Job::on("32-cpus").cpus(flags), "0-3 / 4-7 / 8-11");
}

#[test]
fn closest_gives_each_gpu_as_many_tasks_or_says_that_it_cannot() {
    let flags = "-n6 --gres=gpu:3 --gpu-bind=closest";
    let job = Job::described(
        r#"{"cores": ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "11", "12", "13", "14", "15", "16", "17"],
            "sockets": ["0-8", "9-17"], "gpus": [{"cpus": "0-8"}, {"cpus": "0-8"}, {"cpus": "9-17"}]}"#,
    );
    assert_eq!(job.gpus(flags), "0 / 0 / 1 / 1 / 2 / 2");
    assert_eq!(job.cpus(flags), "0-1 / 2-3 / 4-5 / 6-7 / 9-10 / 11-12");
    job.tells(&format!("{flags} -c3"), &["GPU 2 is closest to 3 tasks", "single:2"]);
}

#[test]
fn a_choice_of_gpus_is_judged_by_the_gpus_that_its_tasks_end_up_with() {
    // GPUs 0 and 1 have one type and GPUs 2 and 3 another, and `--ntasks-per-socket` makes the
    // tasks take GPUs of both types. steprun must still leave no task far from its GPU.
    let job = Job::described(
        r#"{"cores": ["0", "1", "2", "3", "4", "5"], "sockets": ["0-1", "2-5"],
            "numa": [{"id": 0, "cpus": "0"}, {"id": 1, "cpus": "1"}, {"id": 2, "cpus": "2-3"}, {"id": 3, "cpus": "4-5"}],
            "gpus": [{"cpus": "4-5", "type": "b", "links": [2]}, {"cpus": "2-3", "type": "b", "links": [3]},
                     {"type": "a"}, {"cpus": "1", "type": "a"}]}"#,
    );
    assert!(!job.text("-n4 -G3 --gpu-bind=single:2 --ntasks-per-socket=2").contains("is far"));
}

#[test]
fn overcommitted_tasks_keep_their_gpus_in_order() {
    let job = Job::described(r#"{"cores": ["0", "1"], "gpus": [{}, {}, {}, {}]}"#);
    assert_eq!(job.gpus("-O -n4 --gpus-per-task=1"), "0 / 1 / 2 / 3");
    let flags = "-O -n8 --gres=gpu:4 --gpu-bind=single:2";
    assert_eq!(job.gpus(flags), "0 / 0 / 1 / 1 / 2 / 2 / 3 / 3");
    assert_eq!(job.cpus(flags), "0 / 1 / 0 / 1 / 0 / 1 / 0 / 1");
}

#[test]
fn with_a_task_for_each_gpu_and_no_binding_task_i_is_beside_gpu_i() {
    let job = Job::on("32-cpus");
    let beside = "0,16 / 1,17 / 8,24 / 9,25";
    assert_eq!(job.cpus("-n4 -c2 --mpi=torch"), beside);
    assert_eq!(job.gpus("-n4 -c2 --mpi=torch"), ["0,1,2,3"; 4].join(" / "));
    assert_eq!(job.cpus("-n3 -c2 --mpi=torch"), "0,16 / 1,17 / 8,24");
    assert_eq!(job.given(r#"{"tasks": 4, "cpus_per_task": 2}"#).cpus(""), beside);
}

#[test]
fn a_cache_can_count_as_a_socket() {
    let job = Job::on("frontier").set("cpu.threads_per_core", "1");
    let dealt = "-n8 -c1 -m block:cyclic";
    assert_eq!(job.cpus(dealt), "0 / 1 / 2 / 3 / 4 / 5 / 6 / 7");
    let job = job.set("cpu.l3_as_socket", "true");
    assert_eq!(job.cpus(dealt), "0 / 8 / 16 / 24 / 32 / 40 / 48 / 56");
    assert_eq!(job.cpus("-n2 -c1 --ntasks-per-socket=1 --gres=none"), "0 / 8");
    assert_eq!(job.cpus("-n2 --cpu-bind=sockets"), "0-7 / 8-15");
    assert_eq!(job.cpus("-n2 --cpu-bind=ldoms"), "0-15 / 16-31");
    assert_eq!(job.cpus("--gres=gpu:1 --gres-flags=enforce-binding"), "48-55");
}

#[test]
#[ignore = "needs ../shared"]
fn a_step_is_not_refused_while_other_gpus_fit() {
    let job = Job::at(shared("topologies/hwloc-xml/epyc-corona.xml"))
        .given(r#"{"cpus": "5-43,53-91", "gpus": [0, 1, 3]}"#);
    assert_eq!(job.gpus("-n2 -c28 --gpus-per-task=1 --gres-flags=enforce-binding"), "0 / 3");
}

#[test]
#[ignore = "needs ../shared"]
fn closest_puts_two_of_six_tasks_on_each_of_three_gpus() {
    let job = Job::at(shared("topologies/hwloc-xml/g4dnmetal.xml"));
    let flags = "-n6 --gres=gpu:3 --gpu-bind=closest";
    assert_eq!(job.gpus(flags), "0 / 0 / 1 / 1 / 4 / 4");
    assert!(!job.text(flags).contains("warning"));
}
