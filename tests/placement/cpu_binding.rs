//! Tests of how `--cpu-bind`, `--distribution`, `--ntasks-per-socket` and `--ntasks-per-core` place
//! tasks on CPUs.

use crate::job::Job;

#[test]
fn a_task_is_bound_to_the_kind_of_domain_that_is_named() {
    let job = Job::on("lab");
    for (binding, cpus) in [
        ("none", "0-7 / 0-7"),
        ("threads", "0 / 4"),
        ("cores", "0,4 / 1,5"),
        ("sockets", "0-1,4-5 / 2-3,6-7"),
        ("socket", "0-1,4-5 / 2-3,6-7"),
        ("ldoms", "0-1,4-5 / 2-3,6-7"),
        ("rank_ldom", "0-1,4-5 / 2-3,6-7"),
        ("map_cpu:7,0x2", "7 / 2"),
        ("mask_cpu:10,0x3", "4 / 0-1"),
        ("quiet,map_cpu:1*2", "1 / 1"),
        ("map_ldom:1,0", "2-3,6-7 / 0-1,4-5"),
        ("mask_ldom:3,1", "0-7 / 0-1,4-5"),
    ] {
        assert_eq!(job.cpus(&format!("-n2 --cpu-bind={binding}")), cpus, "{binding}");
    }
}

#[test]
fn a_domain_is_cut_to_the_step() {
    let job = Job::on("lab");
    assert_eq!(job.cpus("-n2 -c2 --cpu-bind=none"), "0-1,4-5 / 0-1,4-5");
    assert_eq!(job.cpus("-n2 --cpu-bind=cores --hint=nomultithread"), "0 / 1");
    assert_eq!(job.given(r#"{"cpus": "1-3"}"#).cpus("-n2 --cpu-bind=sockets"), "1 / 2-3");
}

#[test]
fn a_cpu_outside_the_step_is_refused_with_a_list_that_works() {
    let job = Job::on("lab").given(r#"{"cpus": "2-5"}"#);
    job.refuses(
        "-n3 --cpu-bind=map_cpu:0,2,9",
        &["entry 1 (task 0): CPU 0", "CPU 9", "map_cpu:3,2,4 would do"],
    );
    assert_eq!(job.cpus("-n3 --cpu-bind=map_cpu:3,2,4"), "3 / 2 / 4");
    job.refuses("--cpu-bind=mask_cpu:0", &["the mask is zero"]);
    job.refuses("--cpu-bind=map_ldom:2", &["NUMA node 2 is not in this step", "NUMA nodes 0-1"]);
}

#[test]
fn a_spare_entry_is_only_a_warning() {
    let job = Job::on("lab");
    let flags = "--cpu-bind=map_cpu:1,99999999999,3";
    job.tells(flags, &["warning", "entry 2: there is no task for it"]);
    assert_eq!(job.cpus(flags), "1");
}

#[test]
fn a_distribution_deals_cpus_in_sruns_orders() {
    let job = Job::on("smt");
    for (flags, cpus) in [
        ("-n4 -c1 -m block:block", "0 / 8 / 1 / 9"),
        ("-n4 -c1 -m block:cyclic", "0 / 4 / 1 / 5"),
        ("-n4 -c1 -m *:*", "0 / 4 / 1 / 5"),
        ("-n4 -c1 -m block:cyclic:block", "0 / 4 / 8 / 12"),
        ("-n3 -c1 -m block:block:cyclic,NoPack", "0 / 1 / 2"),
        ("-n2 -c2 -m block:fcyclic", "0,4 / 1,5"),
        ("-n2 -c2 -m block:block:fcyclic", "0-1 / 2-3"),
        ("-n3 -c4 -m cyclic:cyclic", "0-1,8-9 / 4-5,12-13 / 2-3,10-11"),
        ("-n4 -m block:cyclic", "0-1,8-9 / 4-5,12-13 / 2-3,10-11 / 6-7,14-15"),
        ("-n2 -c1 -m block:cyclic --cpu-bind=cores", "0,8 / 4,12"),
        ("-n2 -c2 -m cyclic", "0,8 / 4,12"),
        ("-n2 -c2 -m cyclic --gpu-bind=map_gpu:1,0", "0,8 / 1,9"),
        ("-n2 -m block:cyclic --cpu-bind=map_cpu:3,2", "3 / 2"),
        ("-n2 -c2 -m plane=2", "0,8 / 1,9"),
    ] {
        assert_eq!(job.cpus(flags), cpus, "{flags}");
    }
}

#[test]
fn tasks_in_a_socket_or_core_can_be_limited() {
    let job = Job::on("smt");
    assert_eq!(job.cpus("-n4 -c2 --ntasks-per-socket=2"), "0,8 / 1,9 / 4,12 / 5,13");
    assert_eq!(job.cpus("--ntasks-per-socket=1"), "0-3,8-11");
    job.refuses("-n3 --ntasks-per-socket=1", &["--ntasks-per-socket=1"]);
    assert_eq!(job.cpus("-n2 -c1 --ntasks-per-core=1 --cpu-unit=thread"), "0,8 / 1,9");
    assert_eq!(job.cpus("-n3 --ntasks-per-core=2"), "0 / 8 / 1");
    job.refuses("-n9 --ntasks-per-core=1", &["too few cores"]);
    assert_eq!(job.cpus("--ntasks-per-node=2"), "0-3,8-11 / 4-7,12-15");
}

#[test]
fn a_limit_on_each_socket_shapes_the_share_and_yields_to_locality_where_it_holds() {
    let job = Job::on("smt");
    assert_eq!(job.cpus("-n2 --ntasks-per-socket=1"), "0-3,8-11 / 4-7,12-15");
    assert_eq!(
        job.cpus("-n3 --ntasks-per-socket=2 --cpu-unit=thread"),
        "0-1,8-9 / 2-3,10-11 / 4-5,12-13"
    );
    assert_eq!(job.cpus("-n2 -c2 --ntasks-per-socket=1 --gpu-bind=map_gpu:7,0"), "4,12 / 0,8");
    assert_eq!(job.cpus("-n2 -c2 --ntasks-per-socket=1 -m block:fcyclic"), "0-1 / 4-5");
    job.refuses("-c10 --ntasks-per-socket=1", &["cannot fit"]);
    assert_eq!(
        Job::on("lab").cpus("-n9 -O --ntasks-per-socket=1 --gres=none").split(" / ").count(),
        9
    );
}

#[test]
fn a_domain_binding_follows_each_tasks_own_gpu() {
    for domain in ["sockets", "ldoms"] {
        let flags = format!("-n2 --gpu-bind=map_gpu:3,2 --cpu-bind={domain}");
        assert_eq!(Job::on("lab").cpus(&flags), "2-3,6-7 / 2-3,6-7");
    }
}

#[test]
fn ldoms_are_numa_nodes_or_else_sockets() {
    let flags = "-n2 --cpu-bind=ldoms --hint=nomultithread";
    assert_eq!(Job::on("frontier").cpus(flags), "0-15 / 16-31");
    let job = Job::described(r#"{"cores": ["0", "1", "2", "3"], "sockets": ["0-1", "2-3"]}"#);
    assert_eq!(job.cpus("-n2 --cpu-bind=map_ldom:1,0"), "2-3 / 0-1");
    assert_eq!(job.given(r#"{"cpus": "2-3"}"#).cpus("-n2 --cpu-bind=rank_ldom"), "2-3 / 2-3");
    assert_eq!(Job::described(r#"{"cores": ["0", "1"]}"#).cpus("--cpu-bind=sockets"), "0-1");
}

#[test]
fn a_corrected_list_keeps_its_repeats_and_drops_its_spares() {
    let job = Job::on("lab").given(r#"{"cpus": "2-5"}"#);
    job.refuses("-n3 --cpu-bind=map_cpu:2,7*5,4", &["map_cpu:2,3*2 would do"]);
    job.refuses("-n2 --cpu-bind=mask_cpu:3,3", &["mask_cpu:c,30 would do"]);
    job.refuses("-n2 --cpu-bind=mask_cpu:3c,1", &["mask_cpu:3c,4 would do"]);
    job.tells("--cpu-bind=map_cpu:2,3,4", &["nor for those after it"]);
    assert!(!job.text("--cpu-bind=map_cpu:2,3").contains("nor for"));
}

#[test]
fn a_correction_is_the_next_cpu_that_the_step_has() {
    let job = Job::on("lab").given(r#"{"cpus": "2-5"}"#);
    job.refuses("--cpu-bind=map_cpu:0,2", &["map_cpu:3 would do"]);
    Job::on("lab").refuses("--cpu-bind=mask_cpu:0", &["mask_cpu:1 would do"]);
}

#[test]
fn a_cyclic_order_passes_over_a_socket_that_has_no_room_for_the_task() {
    let job = Job::on("smt").given(r#"{"cpus": "0,8,4-7,12-15"}"#);
    assert_eq!(job.cpus("-n2 -c4 -m block:cyclic"), "4-5,12-13 / 6-7,14-15");
    assert_eq!(job.cpus("-n2 -c4 -m block:block"), "0,4,8,12 / 5-6,13-14");
}

#[test]
fn under_a_limit_on_each_socket_a_task_may_fill_one_but_not_straddle_two() {
    let job = Job::on("smt").set("cpu.unit", "'thread'");
    assert_eq!(job.cpus("-n2 -c8 --ntasks-per-socket=1 -m block:block"), "0-3,8-11 / 4-7,12-15");
    job.refuses("-n3 -c5 --ntasks-per-socket=2", &["cannot fit"]);
}

#[test]
fn a_limit_on_tasks_changes_nothing_that_keeps_to_it() {
    let job = Job::on("smt");
    assert_eq!(job.cpus("-n2 --ntasks-per-core=1"), job.cpus("-n2"));
    assert_eq!(job.cpus("-n2 --ntasks-per-node=2"), job.cpus("-n2"));
}

#[test]
fn a_wide_core_takes_no_more_tasks_than_its_limit() {
    let job = Job::described(r#"{"cores": ["0-3", "4-7"]}"#);
    assert_eq!(job.cpus("-n3 --ntasks-per-core=2"), "0 / 1 / 4");
}

#[test]
fn rank_ldom_is_refused_where_the_job_is_in_no_numa_node() {
    let job = Job::described(r#"{"cores": ["0", "1"], "numa": [{"id": 0, "cpus": "0"}]}"#);
    job.given(r#"{"cpus": "1"}"#).refuses("--cpu-bind=rank_ldom", &["is in a NUMA node"]);
}

#[test]
fn tasks_bound_to_too_few_cores_share_no_cpu_unless_overcommitted() {
    let job = Job::on("smt");
    let flags = "-n3 -c5 --cpu-bind=cores";
    assert_eq!(job.cpus(flags), "0-2,8-9 / 3-4,10-12 / 5-7,13-14");
    job.tells(flags, &["too few cores"]);
    assert_eq!(job.cpus(&format!("{flags} -O")), "0-2,8-10 / 2-4,10-12 / 5-7,13-14");
}
