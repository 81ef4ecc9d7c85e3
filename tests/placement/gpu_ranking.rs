//! Tests of which free GPUs a step prefers: large GPUs before small, GPUs of one type before a mix,
//! and directly linked GPUs before unlinked. If no flag asks for a number of CPUs, all of these
//! preferences come before the GPUs' nearness to the step's CPUs.

use serde_json::{Value, json};

use crate::job::Job;

const LEFT: &str = "0-3";
const RIGHT: &str = "4-7";

/// Returns a job on a node with two sockets of four cores, and with these GPUs.
fn node(gpus: Value) -> Job {
    let cores = ["0", "1", "2", "3", "4", "5", "6", "7"];
    Job::described(&json!({"cores": cores, "sockets": [LEFT, RIGHT], "gpus": gpus}).to_string())
}

/// Returns a job on a node whose GPUs have the listed types and memory sizes, as in `t400:2G
/// a6000:48G`.
fn cards(list: &str) -> Job {
    let cards = list.split(' ').map(|card| card.split_once(':').unwrap());
    node(cards.map(|(kind, size)| json!({"type": kind, "memory": size})).collect())
}

fn step_gpus(job: &Job, flags: &str) -> String {
    job.plan(flags)["step"]["gpus"].to_string()
}

fn workstation() -> Job {
    cards("t400:2G a6000:48G a6000:48G")
}

#[test]
fn a_display_card_is_left_out_however_the_step_comes_by_its_gpus() {
    let job = workstation();
    assert_eq!(job.gpus("--gres=gpu:1"), "1");
    assert_eq!(job.gpus("--gres=gpu:2"), "1,2");
    assert_eq!(job.gpus("--gpu-memory=1G"), "1");
    assert_eq!(job.gpus("--gres=gpu:0.5"), "1");
    assert_eq!(job.gpus("--ntasks-per-gpu=1"), "1 / 2");
    assert_eq!(job.gpus("--mpi=torch"), "1,2 / 1,2");
    assert_eq!(job.gpus(""), "1,2");
    job.tells("", &["leaving out GPU 0, much smaller than the others"]);
    job.refuses("--gres=gpu:3", &["has 2 without GPU 0, much smaller", "--gpu-list=0-2"]);
    assert_eq!(cards("t400:2G t400:2G a6000:48G").gpus(""), "2");
}

#[test]
fn a_display_card_is_taken_by_type_or_by_index() {
    let job = workstation();
    assert_eq!(job.gpus("--gres=gpu:t400:1"), "0");
    assert_eq!(job.gpus("--gpu-list=0"), "0");
    assert_eq!(job.gpus("--gres=gpu:3 --gpu-list=0-2"), "0,1,2");
    assert_eq!(job.gpus("-n2 --gpu-bind=map_gpu:0,2"), "0 / 2");
    let job = job.given(r#"{"gpus": [0, 1]}"#);
    assert_eq!(job.gpus("--gres=gpu:2"), "0,1");
    assert_eq!(job.gpus("--gres=gpu:1"), "1");
}

#[test]
fn cards_that_are_merely_smaller_and_mig_instances_are_not_left_out() {
    assert_eq!(cards("rtx3090:24G h100:80G").gpus(""), "0,1");
    assert_eq!(cards("t4:16G t4:16G h100:80G").gpus(""), "0,1,2");
    let instance = json!({"pci": "0000:01:00.0", "part": {"mig": {"gi": 7, "ci": 0}},
        "uuid": "MIG-1", "memory": "5G"});
    let job = node(json!([instance, {"pci": "0000:02:00.0", "memory": "80G"}]));
    assert_eq!(job.gpus("--gres=gpu:0.5"), "0");
}

#[test]
fn a_step_takes_large_before_small_and_then_alike_before_mixed() {
    for (list, count, expected) in [
        ("a:24G b:48G c:80G", 1, "[2]"),
        ("a:24G a:24G b:48G c:80G", 2, "[2,3]"),
        ("c:80G b:48G b:48G", 2, "[1,2]"),
        ("a:48G b:48G b:48G a:24G", 2, "[1,2]"),
        ("a:48G b:48G c:80G", 2, "[0,2]"),
        // ECC takes a few percent of a GPU's memory, and that does not make the GPU count as a
        // smaller one.
        ("a:45G a:48G a:48G", 2, "[0,1]"),
    ] {
        for flags in ["", "-c1", "--gpus-per-task=1", "--mpi=torch"] {
            let flags = format!("--gres=gpu:{count} {flags}");
            assert_eq!(step_gpus(&cards(list), &flags), expected, "{list}: {flags}");
        }
    }
}

#[test]
fn a_larger_card_is_taken_even_if_it_is_far_from_the_jobs_cpus() {
    let job = node(json!([{"cpus": LEFT, "memory": "24G"}, {"cpus": RIGHT, "memory": "48G"}]));
    let job = job.given(r#"{"cpus": "0-3"}"#);
    assert_eq!(job.gpus("--gres=gpu:1 -c2"), "1");
    assert_eq!(job.gpus("--gres=gpu:1 -c2 --gres-flags=enforce-binding"), "0");
}

fn linked_pairs() -> Job {
    node(json!([
        {"cpus": LEFT, "links": [1]}, {"cpus": LEFT, "links": [0]},
        {"cpus": RIGHT, "links": [3]}, {"cpus": RIGHT, "links": [2]},
    ]))
}

#[test]
fn a_linked_pair_comes_before_a_share_of_cpus_that_no_flag_asked_for() {
    let job = linked_pairs();
    for flags in ["--mpi=torch --gres=gpu:2", "-n2 --gpus-per-task=1", "-n2 -G2 --gpu-bind=closest"]
    {
        assert_eq!(step_gpus(&job, flags), "[0,1]", "{flags}");
        assert_eq!(job.cpus(flags), "0-1 / 2-3", "{flags}");
        assert!(!job.text(flags).contains("warning"), "{flags}");
    }
    assert_eq!(job.gpus("-n2 --gpu-bind=per_task:1"), "0 / 1");
    let job = job.given(r#"{"gpus": [1, 2, 3]}"#);
    assert_eq!(job.gpus("-n2 --gpus-per-task=1"), "2 / 3");
}

#[test]
fn cpus_that_a_flag_asks_for_come_before_links() {
    assert_eq!(linked_pairs().gpus("-n2 -c4 --gpus-per-task=1"), "0 / 2");
    assert_eq!(linked_pairs().gpus("-n2 -c2 --gpus-per-task=1"), "0 / 1");
}

#[test]
fn in_a_cube_mesh_four_gpus_are_all_linked_to_each_other() {
    // As in a DGX-1, the four GPUs of each socket are all linked to each other, and each GPU has
    // one link to a GPU of the other socket.
    let gpus = (0..8).map(|gpu: usize| {
        let links = [gpu ^ 1, gpu ^ 2, gpu ^ 3, gpu ^ 4];
        json!({"cpus": if gpu < 4 { LEFT } else { RIGHT }, "links": links})
    });
    let job = node(gpus.collect());
    assert_eq!(job.gpus("-n4 --gpus-per-task=1"), "0 / 1 / 2 / 3");
    let job = job.given(r#"{"gpus": [0, 1, 2, 4, 5, 6, 7]}"#);
    assert_eq!(job.gpus("-n4 --gpus-per-task=1"), "4 / 5 / 6 / 7");
}

#[test]
fn a_gpu_list_names_the_same_gpus_whatever_the_cpus() {
    let job = Job::on("lab");
    for count in ["--gpus-per-task=1", "--gres=gpu:2", "--gres=gpu:2 -c4", "--gpus-per-task=1 -c4"]
    {
        assert_eq!(job.gpus(&format!("-n2 {count} --gpu-bind=map_gpu:0,1")), "0 / 1", "{count}");
        assert_eq!(job.gpus(&format!("-n2 {count} --gpu-bind=mask_gpu:2,1")), "1 / 0", "{count}");
    }
    let alternating =
        node(json!([{"cpus": LEFT}, {"cpus": RIGHT}, {"cpus": LEFT}, {"cpus": RIGHT}]));
    assert_eq!(alternating.gpus("-c2 --gres=gpu:2 --gpu-bind=mask_gpu:3"), "0,1");
}

#[test]
fn cores_ascend_with_rank_where_the_program_picks_its_gpu() {
    // As on the Perlmutter supercomputer, the first GPU is beside the last CPUs, and the last GPU
    // beside the first CPUs.
    let job = node(json!([{"cpus": "6-7"}, {"cpus": "4-5"}, {"cpus": "2-3"}, {"cpus": "0-1"}]));
    for flags in ["-c2 --cpu-bind=cores", "-c2", "", "-c2 --gpus-per-task=1"] {
        let flags = format!("-n4 --gpu-bind=none {flags}");
        assert_eq!(job.cpus(&flags), "0-1 / 2-3 / 4-5 / 6-7", "{flags}");
    }
    assert_eq!(job.cpus("-n4 --gpu-bind=none --cpu-bind=cores"), "0 / 2 / 4 / 6");
    // With no --gpu-bind, or with --mpi=torch, task i is expected to open GPU i, and so is placed
    // beside that GPU.
    for flags in ["-n4", "-n4 --gpu-bind=none --mpi=torch"] {
        assert_eq!(job.cpus(flags), "6-7 / 4-5 / 2-3 / 0-1", "{flags}");
    }
}
