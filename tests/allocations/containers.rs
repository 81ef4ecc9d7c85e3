//! Tests of reading the allocation of a container or a Kubernetes pod.

use serde_json::json;
use support::{Outcome, Run, Site};

use crate::slurm::BATCH;
use crate::{WithVariables, four_gpus, host, job, visible};

const POD: &str = "KUBERNETES_SERVICE_HOST=cluster";

#[test]
fn a_pod_is_a_job_with_the_devices_that_it_can_open() {
    for setting in ["all", "nvidia.com/gpu=all", "4,5,6,7"] {
        let pod = job(&four_gpus(), &format!("{POD};NVIDIA_VISIBLE_DEVICES={setting}"));
        assert_eq!(
            [&pod["manager"], &pod["job"], &pod["gpus"]],
            [&json!("kubernetes"), &json!(host()), &json!([0, 1, 2, 3])]
        );
    }
}

#[test]
fn a_privileged_container_keeps_to_the_gpus_that_it_was_given() {
    let site = four_gpus();
    assert_eq!(visible(&site, "", "container=podman;NVIDIA_VISIBLE_DEVICES=1,2"), ["[1,2]"]);
    assert_eq!(visible(&site, "", &format!("{POD};NVIDIA_VISIBLE_DEVICES=none")), ["[]"]);
}

#[test]
fn a_pods_steps_do_not_empty_each_others_output() {
    let site = four_gpus();
    let runs = "for i in 1 2 3; do steprun -o run-%j.out echo $i; done; cat run-$(uname -n)-*.out";
    site.shell(runs).with(POD).run().prints(&["1", "2", "3"]);
}

#[test]
fn a_managers_job_outranks_the_pod_that_its_node_is() {
    assert_eq!(job(&four_gpus(), &format!("{POD};{BATCH}"))["manager"], "slurm");
}

fn in_a_pod(site: &Site, set_up: &str, command: &str) -> Outcome {
    site.shell(&format!("set -e; {set_up}; {command}")).with(POD).run()
}

/// Checks that a pod's cgroup limits become its allocation. `set_up` is shell code that must move
/// the shell into a cgroup with a quota of 2.5 CPUs and a memory limit of 256M.
fn limits_are_the_allocation(set_up: &str) {
    let site = four_gpus().set("cpu.unit", "'thread'");
    let pod = in_a_pod(&site, set_up, "stepctl job --json").json();
    assert_eq!(
        [&pod["cpus"], &pod["cpu_count"], &pod["memory"]],
        [&json!("0-15"), &json!(3), &json!("256M")]
    );
    in_a_pod(&site, set_up, "steprun nproc").prints(&["3"]).says(&["gives 3 CPUs but no set"]);
    in_a_pod(&site, set_up, "steprun --mem=300M echo ran").is_refused(&["256M"]);
}

#[test]
#[ignore = "needs the guest"]
fn a_pods_quota_and_memory_limit_are_its_allocation_under_cgroup_v2() {
    limits_are_the_allocation(
        "pod=/sys/fs/cgroup/pod; mkdir -p $pod/app; echo 250000 100000 > $pod/cpu.max
         echo 256M > $pod/memory.max; echo $$ > $pod/app/cgroup.procs",
    );
    for cgroup in ["/sys/fs/cgroup/pod/app", "/sys/fs/cgroup/pod"] {
        std::fs::remove_dir(cgroup).unwrap();
    }
}

#[test]
#[ignore = "needs a guest with cgroup v1"]
fn a_pods_quota_and_memory_limit_are_its_allocation_under_cgroup_v1() {
    limits_are_the_allocation(
        "cpu=/sys/fs/cgroup/cpu/pod memory=/sys/fs/cgroup/memory/pod; mkdir -p $cpu $memory
         echo 250000 > $cpu/cpu.cfs_quota_us; echo 256M > $memory/memory.limit_in_bytes
         echo $$ > $cpu/tasks; echo $$ > $memory/tasks",
    );
    for cgroup in ["/sys/fs/cgroup/cpu/pod", "/sys/fs/cgroup/memory/pod"] {
        std::fs::remove_dir(cgroup).unwrap();
    }
}
