//! A launch on a large node reads only the files that its plan turns on.

use crate::machine::{CPUS, Machine};
use crate::support::{Run, Site, isolated};

/// What it does not read can be missing.
#[test]
fn a_launch_reads_only_the_cores_of_its_job() {
    isolated(|| {
        let ours = steprun::sys::affinity::get().unwrap().first().unwrap();
        let cores = (ours + 1).next_multiple_of(128);
        let machine = Machine::new(2, cores / 2, 2);
        let core_of = |cpu| format!("{CPUS}/cpu{cpu}/topology/thread_siblings_list");
        (0..2 * cores).filter(|&cpu| cpu != ours).for_each(|cpu| machine.remove(&core_of(cpu)));
        let step = |words: &str| {
            let mount = "mount --no-mtab --rbind root/sys/devices/system /sys/devices/system";
            machine.live(&format!("{mount}; taskset -c {ours} steprun {words}")).run()
        };
        step("-c1 printenv STEPRUN_CPUS").prints(&[&ours.to_string()]);
        step("-c1 --dry-run").is_refused(&["thread_siblings_list is missing"]);

        machine.remove(&core_of(ours));
        step("printenv STEPRUN_CPUS").prints(&[&ours.to_string()]);
        step("-c1 true").is_refused(&["thread_siblings_list is missing"]);
    });
}

mod guest {
    use super::*;

    #[test]
    #[ignore = "needs the guest"]
    fn a_launch_in_part_of_the_node_carries_out_the_plan_of_a_dry_run() {
        let site = Site::new();
        for flags in ["", "-c1", "-n2", "-n3 -c1 --cpu-bind=sockets", "--hint=nomultithread"] {
            let step =
                |words| site.shell(&format!("taskset -c 3-6,9 steprun {flags} {words}")).run();
            let plan = step("--dry-run --json").json();
            let planned = |task: &serde_json::Value| {
                format!("{}: Cpus_allowed_list:\t{}", task["rank"], task["cpus"].as_str().unwrap())
            };
            let lines: Vec<String> =
                plan["tasks"].as_array().unwrap().iter().map(planned).collect();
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
}
