//! Tests that real tasks get the GPUs and CPUs that steprun planned for them.

use support::{Run, Site};

const SHOW: &str = "printenv CUDA_VISIBLE_DEVICES";

/// Returns a step that prints its GPUs, in a job that has two tasks and one of the node's two GPUs.
fn job(site: &Site, flags: &str) -> std::process::Command {
    site.write("job.json", r#"{"job": "4711", "gpus": [0], "tasks": 2, "cpus_per_task": 2}"#);
    site.steprun(&format!("--allocation job.json -O {flags} {SHOW}"))
}

fn inheriting(mode: &str) -> Site {
    Site::new().with_gpus(2).set("gres.inherit", &format!("'{mode}'"))
}

#[test]
fn a_step_sees_its_jobs_gpu() {
    job(&Site::new().with_gpus(2), "").run().prints(&["0", "0"]);
    job(&inheriting("all"), "").run().prints(&["0", "0"]);
}

#[test]
fn where_nothing_is_inherited_a_note_says_how_to_ask() {
    let site = inheriting("none");
    job(&site, "").run().prints(&["", ""]).says(&["--gres"]);
    assert_eq!(job(&site, "-Q").run().prints(&["", ""]).stderr, "");
    job(&site, "--gres=gpu:1").run().prints(&["0", "0"]);
}

#[test]
fn where_asking_is_required_a_silent_step_is_refused() {
    job(&inheriting("require"), "").run().is_refused(&["--gres"]);
}

#[test]
fn a_job_overrides_the_mode_unless_it_is_locked() {
    let site = inheriting("none");
    job(&site, "").env("STEPRUN_GRES_INHERIT", "all").run().prints(&["0", "0"]);
    job(&site, "--gres-inherit=all").run().prints(&["0", "0"]);
    let site = site.set("locked", "['gres.inherit']");
    job(&site, "")
        .env("STEPRUN_GRES_INHERIT", "all")
        .run()
        .is_refused(&["STEPRUN_GRES_INHERIT", "config.toml locks"]);
}

#[test]
fn asking_for_no_gpu_gives_none_in_every_mode() {
    for mode in ["all", "none", "require"] {
        job(&inheriting(mode), "--gres=gpu:0").run().prints(&["", ""]);
    }
}

fn bound(site: &Site, binding: &str) -> support::Outcome {
    site.steprun(&format!("-l -O -n4 --gres=gpu:4 --gpu-bind={binding} {SHOW}")).run()
}

#[test]
fn each_task_gets_the_gpu_that_it_named() {
    bound(&Site::new().with_gpus(4), "map_gpu:3,2,1,0").prints(&["0: 3", "1: 2", "2: 1", "3: 0"]);
}

#[test]
fn a_wrong_binding_starts_nothing() {
    let site = Site::new().with_gpus(4);
    bound(&site, "map_gpu:3,2,1,4,3").is_refused(&["entry 4", "entry 5"]);
    bound(&site, "mask_gpu:2,0xFF,0x1c0,0xB0,3")
        .is_refused(&["entry 2", "entry 3", "entry 4", "entry 5"]);
}

#[test]
fn a_migrating_site_gets_slurms_result_and_a_warning_for_each_entry() {
    let site = Site::new().with_gpus(4).set("gres.bad_binding", "'warn'");
    bound(&site, "map_gpu:3,2,1,4,3")
        .prints(&["0: 3", "1: 2", "2: 1", "3: 0"])
        .says(&["warning", "entry 4", "entry 5"]);
    bound(&site, "mask_gpu:2,0xFF,0x1c0,0xB0,3")
        .prints(&["0: 1", "1: 0,1,2,3", "2: 0", "3: 0"])
        .says(&["entry 2", "entry 3", "entry 4", "entry 5"]);
}

#[test]
fn the_kernel_has_each_task_on_the_cpus_of_the_dry_run() {
    let site = Site::new();
    let plan = site.steprun("-O -n2 --dry-run --json").run().json();
    let expected = [0, 1].map(|rank| {
        format!("{rank}: Cpus_allowed_list:\t{}", plan["tasks"][rank]["cpus"].as_str().unwrap())
    });
    site.steprun("-l -O -n2 grep Cpus_allowed_list /proc/self/status")
        .run()
        .prints(&[&expected[0], &expected[1]]);
}

/// Runs two tasks with `--mem-bind=<flag>`. Each prints its NUMA memory policy.
fn memory_policies(flag: &str) -> support::Outcome {
    Site::new()
        .script(
            &format!("-l -n2 --mem-bind={flag}"),
            "head -1 /proc/self/numa_maps | cut -d' ' -f2",
        )
        .run()
}

#[test]
#[ignore = "needs the guest"]
fn memory_comes_from_the_nodes_that_mem_bind_names() {
    memory_policies("map_mem:1,0").prints(&["0: bind:1", "1: bind:0"]);
    memory_policies("prefer,map_mem:1,0").prints(&["0: prefer:1", "1: prefer:0"]);
}

#[test]
#[ignore = "needs the guest"]
fn four_tasks_have_cpus_of_their_own_without_overcommitting() {
    let script = "echo $CUDA_VISIBLE_DEVICES $(grep Cpus_allowed_list /proc/self/status | cut -f2)";
    let site = Site::new().with_gpus(4);
    site.script("-l -n4 --gres=gpu:4 --gpu-bind=map_gpu:3,2,1,0", script).run().prints(&[
        "0: 3 0-3",
        "1: 2 4-7",
        "2: 1 8-11",
        "3: 0 12-15",
    ]);
}
