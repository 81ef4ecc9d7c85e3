//! Tests of launching a step that has only a part of a node with very many CPUs.

use support::{Run, Site};

#[test]
#[ignore = "needs the guest"]
fn a_launch_in_part_of_the_node_carries_out_the_plan_of_a_dry_run() {
    let site = Site::new();
    for flags in ["", "-c1", "-n2", "-n3 -c1 --cpu-bind=sockets", "--hint=nomultithread"] {
        let step = |words| site.shell(&format!("taskset -c 3-6,9 steprun {flags} {words}")).run();
        let plan = step("--dry-run --json").json();
        let planned = |task: &serde_json::Value| {
            format!("{}: Cpus_allowed_list:\t{}", task["rank"], task["cpus"].as_str().unwrap())
        };
        let lines: Vec<String> = plan["tasks"].as_array().unwrap().iter().map(planned).collect();
        let lines: Vec<&str> = lines.iter().map(String::as_str).collect();
        step("-l grep Cpus_allowed_list /proc/self/status").prints(&lines);
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_job_that_counts_a_core_as_one_cpu_has_all_its_threads() {
    let job = |cpus| format!("LSB_JOBID=1 LSB_DJOB_NUMPROC=2 taskset -c {cpus}");
    let step =
        |cpus| Site::new().shell(&format!("{} steprun printenv STEPRUN_CPUS", job(cpus))).run();
    step("0-3").prints(&["0-3"]);
    step("0-5").succeeds().says(&["keeping to 2"]);
}
