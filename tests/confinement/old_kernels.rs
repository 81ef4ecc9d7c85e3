//! Tests that steps are confined on older kernels, which lack some system calls and have some bugs.

use std::fs;

use support::Run;
use support::cgroups::{Job, confined_site, guest_site};
use support::running::Running;

/// On Linux 4.18, system calls that were added later fail with `ENOSYS`. Under an old seccomp
/// filter they fail with `EPERM`.
#[test]
#[ignore = "needs root"]
fn a_step_is_confined_without_the_calls_that_came_after_linux_4_18() {
    let job = Job::new();
    let tree = Job::new();
    let site = confined_site(2).set("confine.cpus", "false");
    let site = if tree.find("").is_some() { tree.on_v2(site) } else { site };
    for error in ["ENOSYS", "EPERM"] {
        let calls = "clone3,pidfd_open,pidfd_send_signal,close_range,openat2,faccessat2";
        let without =
            format!("strace -f -o calls -e trace={calls} -e inject={calls}:error={error}");
        let step = format!("{without} steprun -O -n2 --gres=gpu:1 sh opens gpu0 gpu1");
        job.batch(&site, &step).run().prints(&["open EPERM"; 2]);
        assert!(tree.find("").is_none() || site.read("calls").contains("INJECTED"));
        tree.assert_as_found();
    }
}

/// Before Linux 5.11, a BPF program counts against the limit on locked memory.
#[test]
#[ignore = "needs root"]
fn the_filter_loads_with_no_memory_to_lock_and_tasks_keep_that_limit() {
    let job = Job::new();
    let site = confined_site(2);
    let step = "ulimit -Sl 0; steprun --gres=gpu:1 sh -c 'sh opens gpu1; ulimit -l'";
    job.batch(&site, step).run().prints(&["EPERM", "0"]);
}

#[test]
#[ignore = "needs a guest with an older kernel"]
fn a_step_that_gets_a_cpuset_does_not_unpin_the_tasks_of_one_that_has_none() {
    let job = Job::new();
    let site = guest_site().with_device_files(2);
    let task = "echo; cat; grep Cpus_allowed_list /proc/self/status";
    let whole_node =
        format!("steprun -n2 -c8 --gres=gpu:1 -i0 sh -c '[ $STEPRUN_RANK = 1 ] || {{ {task}; }}'");
    let first = Running::start(&mut job.batch(&site, &whole_node));
    job.batch(&site, "steprun --overlap -c1 sh widest").run().prints(&["0"]);
    assert_eq!(first.finish(), "Cpus_allowed_list:\t0-7");
    job.assert_as_found();
}

#[test]
#[ignore = "needs a guest with an older kernel"]
fn steps_start_in_a_cgroup_that_was_once_killed() {
    let job = Job::new();
    let site = guest_site();
    // Some kernels kill every process that is created with `CLONE_INTO_CGROUP` if `cgroup.kill` was
    // ever written in its parent process's cgroup. Before Linux 5.14 that file does not exist, so
    // this write may fail.
    let _ = fs::write(job.v2().join("cgroup.kill"), "1");
    job.batch(&site, "steprun -n2 -c2 sh widest").run().prints(&["0-3"; 2]);
    job.assert_as_found();
}
