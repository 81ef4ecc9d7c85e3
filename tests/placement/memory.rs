//! Tests of a step's memory limit and reservation, and of the NUMA nodes that `--mem-bind` gives
//! each task.

use crate::job::Job;

/// Asserts that a step with these flags has this memory limit, or `none`.
fn limits(job: &Job, flags: &str, limit: &str) {
    assert_eq!(job.plan(flags)["step"]["memory"].as_str().unwrap_or("none"), limit, "{flags}");
}

#[test]
fn memory_is_counted_by_step_cpu_or_gpu() {
    let job = Job::on("lab").given(r#"{"memory": "16G"}"#);
    limits(&job, "", "none");
    limits(&job, "--mem=2G", "2G");
    limits(&job, "--mem=0", "16G");
    limits(&job, "-n2 -c2 --mem-per-cpu=1G", "4G");
    limits(&job, "-c2 --hint=nomultithread --mem-per-cpu=1G", "2G");
    limits(&job, "--gres=gpu:3 --mem-per-gpu=1G", "3G");
    job.refuses("--mem=17G", &["17G", "16G"]);
    job.refuses("--gres=none --mem-per-gpu=1G", &["no GPUs"]);
    job.tells("--mem=2G", &["warning: --mem=2G is not enforced"]);
}

#[test]
fn the_sites_defaults_apply_where_the_job_states_no_memory() {
    let job = Job::on("32-cpus").set("memory.per_cpu", "'7100M'").set("memory.per_gpu", "'12500M'");
    limits(&job, "-c28", "198800M");
    limits(&job, "-c2 --gres=gpu:2", "25000M");
    limits(&job, "-c2 --mem=1G", "1G");
    limits(&job.given(r#"{"memory": "16G"}"#), "-c2", "none");
}

#[test]
fn cpu_work_cannot_take_the_memory_kept_for_gpus() {
    let job = Job::on("32-cpus").set("memory.reserve_per_gpu", "'12500M'");
    limits(&job, "--gres=none", "200000M");
    limits(&job, "--gres=none --mem=200000M", "200000M");
    job.refuses("--gres=none --mem=200001M", &["memory.reserve_per_gpu", "200000M"]);
    limits(&job, "--gres=gpu:1 --mem=212500M", "212500M");
    job.given(r#"{"memory": "1G"}"#).tells("--gres=none --mem=1G", &["lapses"]);
}

#[test]
fn memory_is_bound_to_the_numa_nodes_that_are_named() {
    let job = Job::on("lab");
    for (binding, first, second) in [
        ("none", "any NUMA node", "any NUMA node"),
        ("local", "NUMA node 0", "NUMA node 1"),
        ("rank", "NUMA node 0", "NUMA node 1"),
        ("prefer,local", "prefers NUMA node 0", "prefers NUMA node 1"),
        ("map_mem:1,0", "NUMA node 1", "NUMA node 0"),
        ("mask_mem:0x3,2", "NUMA nodes 0-1", "NUMA node 1"),
    ] {
        job.tells(
            &format!("-n2 --mem-bind=v,{binding}"),
            &[&format!("task 0: {first}"), &format!("task 1: {second}")],
        );
    }
    job.refuses("--mem-bind=map_mem:2", &["NUMA node 2 is not on this node"]);
}

#[test]
fn a_step_holds_what_it_asks_for_and_the_reserve_of_its_gpus() {
    let job = Job::on("lab").given(r#"{"memory": "16G"}"#).set("memory.reserve_per_gpu", "'1G'");
    for (flags, held) in [
        ("", "0"),
        ("--mem=0", "0"),
        ("--mem=12G", "12G"),
        ("--mem=16G --overlap", "0"),
        ("--gres=gpu:2", "2G"),
        ("--gres=gpu:2 --mem=1G", "2G"),
        ("--gres=gpu:2 --mem=14G", "14G"),
    ] {
        assert_eq!(job.plan(flags)["hold"]["memory"], held, "{flags}");
    }
    job.refuses("--mem=13G", &["1G for each of 4 GPUs"]);
    job.given(r#"{"memory": "4G"}"#).tells("", &["lapses"]);
}

#[test]
fn all_of_a_node_is_no_limit_and_a_default_is_never_more() {
    limits(&Job::on("lab"), "--mem=0", "none");
    limits(
        &Job::on("lab").set("memory.reserve_per_gpu", "'5000M'"),
        "--gres=none --mem=0",
        "100000M",
    );
    let job = Job::on("lab").set("memory.per_cpu", "'20000M'").set("memory.per_gpu", "'1G'");
    limits(&job, "", "120000M");
    limits(&job, "--gres=none -c2", "40000M");
    assert!(!Job::on("lab").text("").contains("lapses"));
}

#[test]
fn a_default_of_zero_is_no_limit() {
    limits(&Job::on("lab").set("memory.per_cpu", "'0'"), "", "none");
}

#[test]
fn where_the_nodes_memory_is_not_known_any_amount_fits_and_the_reserve_lapses() {
    let job =
        Job::described(r#"{"cores": ["0"], "gpus": [{}]}"#).set("memory.reserve_per_gpu", "'1G'");
    limits(&job, "--mem=900G", "900G");
    job.tells("", &["memory.reserve_per_gpu lapses", "not known"]);
}

#[test]
fn local_memory_is_that_of_each_numa_node_that_the_task_is_in() {
    Job::on("lab").tells("--mem-bind=v,local", &["task 0: NUMA nodes 0-1\n"]);
    assert_eq!(Job::on("lab").plan("")["tasks"][0]["numa"].to_string(), "[0,1]");
    let job = Job::described(r#"{"cores": ["0", "1"], "numa": [{"id": 0, "cpus": "0"}]}"#);
    job.tells("-n2 --mem-bind=v,local", &["task 0: NUMA node 0", "task 1: any", "in no NUMA node"]);
}
