//! Tests of launching a step that has only a part of a node with very many CPUs.

use support::{Outcome, Run, Site};

fn in_part_of_the_node(site: &Site, flags: &str, words: &str) -> Outcome {
    site.shell(&format!("taskset -c 3-6,9 steprun {flags} {words}")).run()
}

fn planned_affinity_line(task: &serde_json::Value) -> String {
    format!("{}: Cpus_allowed_list:\t{}", task["rank"], task["cpus"].as_str().unwrap())
}

#[test]
#[ignore = "needs the guest"]
fn a_launch_in_part_of_the_node_carries_out_the_plan_of_a_dry_run() {
    let site = Site::new();
    for flags in ["", "-c1", "-n2", "-n3 -c1 --cpu-bind=sockets", "--hint=nomultithread"] {
        let plan = in_part_of_the_node(&site, flags, "--dry-run --json").json();
        let lines: Vec<String> =
            plan["tasks"].as_array().unwrap().iter().map(planned_affinity_line).collect();
        let lines: Vec<&str> = lines.iter().map(String::as_str).collect();
        in_part_of_the_node(&site, flags, "-l grep Cpus_allowed_list /proc/self/status")
            .prints(&lines);
    }
}

fn step_in_an_lsf_job_of_two_cpus(affinity: &str) -> Outcome {
    let job = format!("LSB_JOBID=1 LSB_DJOB_NUMPROC=2 taskset -c {affinity}");
    Site::new().shell(&format!("{job} steprun printenv STEPRUN_CPUS")).run()
}

#[test]
#[ignore = "needs the guest"]
fn a_job_that_counts_a_core_as_one_cpu_has_all_its_threads() {
    step_in_an_lsf_job_of_two_cpus("0-3").prints(&["0-3"]);
    step_in_an_lsf_job_of_two_cpus("0-5").succeeds().says(&["keeping to 2"]);
}
