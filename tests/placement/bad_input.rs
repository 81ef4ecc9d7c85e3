//! Tests that a flag or an allocation file with a malformed or absurd value is refused, and that
//! the error quotes the value.

use support::{Run, Site};

use crate::job::Job;

#[test]
fn a_malformed_value_is_refused_with_its_flag_and_the_cause() {
    let job = Job::on("lab");
    for (flag, cause) in [
        ("--ntasks=0", "at least 1"),
        ("--ntasks=-1", "not a number"),
        ("--ntasks=1.5", "not a number"),
        ("--ntasks=", "not a number"),
        ("--cpus-per-task=0", "at least 1"),
        ("--nodes=1-4", "range"),
        ("--gres=nic:1", "not a resource"),
        ("--gres=gpu:-1", "not a number"),
        ("--gres=gpu:", "not a type"),
        ("--gres=gpu::2", "not a type"),
        ("--gres=gpu:v100:two", "not a number"),
        ("--gres=gpu:1,gpu:v100:1", "twice"),
        ("--gpus=v100", "not a number"),
        ("--tres-per-task=license/ansys=1", "not a resource"),
        ("--tres-bind=gres/fpga:closest", "only GPUs"),
        ("--gpu-bind=", "empty"),
        ("--gpu-bind=nearest", "closest"),
        ("--gpu-bind=single", "single:N"),
        ("--gpu-bind=single:0", "at least 1"),
        ("--gpu-bind=closest,none", "one of"),
        ("--gres-flags=one-task-per-sharing", "--ntasks-per-gpu"),
        ("--gres-flags=enforce-binding,disable-binding", "contradict"),
        ("--cpu-bind=boards", "sockets"),
        ("--cpu-bind=map_cpu:0-3", "not a number"),
        ("--hint=fast", "nomultithread"),
        ("--distribution=arbitrary", "host file"),
        ("--distribution=fcyclic", "NODES"),
        ("--distribution=block:block:block:block", "NODES"),
        ("--mem=lots", "16G"),
        ("--mem-bind=sort", "local"),
    ] {
        job.refuses(flag, &[flag, cause]);
    }
}

#[test]
fn absurd_counts_are_refused_in_little_memory() {
    let site = Site::new().with_gpus(2);
    for flags in [
        "-O -n4000000000",
        "-O -n65537",
        "-n99999999999999999999999",
        "-O -c4000000000",
        "--gres=gpu:4000000000",
        "--ntasks-per-gpu=65536 -O",
        "--gpu-bind=map_gpu:0*4000000000",
        "--gpu-bind=map_gpu:0*4000000000 --bad-binding=warn",
        "--gpu-bind=per_task:4000000000",
        "--cpu-bind=mask_cpu:1*4000000000",
    ] {
        site.shell(&format!("ulimit -v 200000; set -f; exec steprun {flags} echo ran"))
            .run()
            .is_refused(&["limit"]);
    }
    site.shell("ulimit -v 200000; exec steprun -n65536 --gpus-per-task=1024 echo ran")
        .run()
        .is_refused(&["needs 67108864 GPUs"]);
    site.shell("ulimit -v 200000; exec steprun -n65536 --gpu-bind=per_task:1024 echo ran")
        .run()
        .is_refused(&["needs 67108864 GPUs"]);
}

#[test]
fn a_long_list_of_faults_is_cut_short() {
    let outcome = Job::on("lab").run(&format!("--gpu-bind=map_gpu:{}", ["9"; 20_000].join(",")));
    assert!(outcome.is_refused(&["more"]).stderr.len() < 8_000);
    let list = ["9"; 20_000].join(",");
    let text = Job::on("lab").text(&format!("--bad-binding=warn --gpu-bind=map_gpu:{list}"));
    assert!(text.contains("19968 more faults") && text.len() < 20_000);
    let list = ["9"; 32].join(",");
    let text = Job::on("lab").text(&format!("--bad-binding=warn --gpu-bind=map_gpu:{list}"));
    assert!(text.contains("entry 32") && !text.contains("more fault"));
    let job = Job::on("lab").given(&format!(r#"{{"gpu_bind": "mask:{}"}}"#, "f".repeat(2 << 20)));
    job.refuses("", &["limit"]);
}

#[test]
fn a_bad_value_in_the_allocation_is_named_with_its_key_or_its_form() {
    let job = Job::on("lab").given(r#"{"gpu_bind": "map_gpu:9"}"#);
    job.refuses("", &["map_gpu:9 (\"gpu_bind\" in job.json) does not fit"]);
    let job = job.given(r#"{"cpus": [0, 1]}"#);
    job.refuses("", &["a set of CPUs in quotes, such as \"0-3,8\""]);
}

#[test]
fn a_part_of_a_gpu_is_not_taken_for_a_type() {
    for flag in ["--gres=gpu:0.5", "--gres=gpu:v100:.25", "--gres=gpu:1/2"] {
        Job::on("lab").refuses(flag, &["needs the size of GPUs 0-3"]);
    }
    Job::on("lab").refuses("--gpus-per-task=0.5", &["write --gres=gpu:0.25 alone"]);
}
