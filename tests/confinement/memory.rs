//! Tests of a step's memory limit, and of what steprun reports when the kernel kills a task at that
//! limit.

use std::fs;
use std::path::Path;

use support::cgroups::{Job, guest_site};
use support::{Outcome, Run, Site};

/// Returns a command that uses `amount` of memory, such as `64M`.
fn eat(amount: &str) -> String {
    format!("dd if=/dev/zero of=/dev/null bs={amount} count=1 status=none")
}

#[track_caller]
fn assert_killed_at_32m(outcome: Outcome) {
    outcome.exits(128 + 9).says(&["task 0", "memory", "32M"]);
}

fn the_limit_holds(job: &Job, site: &Site, steprun: &str) {
    job.batch(site, &format!("{steprun} --mem=32M {}", eat("8M"))).run().succeeds();
    assert_killed_at_32m(job.batch(site, &format!("{steprun} --mem=32M {}", eat("64M"))).run());
    job.assert_as_found();
}

fn another_kill_is_not_blamed_on_memory(job: &Job, site: &Site) {
    let outcome = job.batch(site, "exec steprun --mem=32M sh -c 'kill -9 $$'").run().exits(128 + 9);
    assert!(!outcome.stderr.contains("memory"), "{outcome:#?}");
}

/// Checks that a kill at the job's memory limit is not blamed on the step's `--mem`. `limit` is the
/// control file that sets the job's limit.
fn the_jobs_limit_is_not_taken_for_the_steps(job: &Job, limit: &Path) {
    fs::write(limit, "40M").unwrap();
    let step = format!("exec steprun --report --mem=500M {}", eat("64M"));
    let outcome = job.batch(&guest_site(), &step).run().exits(128 + 9);
    assert!(!outcome.says(&["the kernel killed part of the step"]).stderr.contains("--mem"));
}

fn swap_does_not_extend_the_limit(job: &Job) {
    let swap = "truncate -s 200M /dev/shm/swap && device=$(losetup --find --show /dev/shm/swap) && \
                mkswap -q $device && swapon $device";
    let site = guest_site();
    site.shell(swap).run().succeeds();
    let outcome = job.batch(&site, &format!("exec steprun --mem=32M {}", eat("64M"))).run();
    site.shell("swapoff /dev/loop0 && losetup -D && rm /dev/shm/swap").run().succeeds();
    assert_killed_at_32m(outcome);
}

#[test]
#[ignore = "needs the guest"]
fn a_kill_at_the_jobs_limit_is_told_apart() {
    let job = Job::new();
    the_jobs_limit_is_not_taken_for_the_steps(&job, &job.v2().join("memory.max"));
}

#[test]
#[ignore = "needs the guest"]
fn the_limit_holds_beside_swap() {
    swap_does_not_extend_the_limit(&Job::new());
}

/// systemd turns a controller off in a unit that is not delegated, whenever a property of the unit is set.
#[test]
#[ignore = "needs the guest"]
fn turning_the_controller_off_above_does_not_lift_the_limit() {
    let job = Job::new();
    let lift = format!("echo -memory >{}/cgroup.subtree_control", job.v2().display());
    let step = format!(
        "exec steprun --mem=32M sh -c '{lift}; exec dd if=/dev/zero of=/dev/null bs=100M count=1'"
    );
    job.batch(&guest_site(), &step).run().exits(137).says(&["limit 32M"]);
}

fn echo_started(job: &Job, site: &Site, flags: &str) -> Outcome {
    job.batch(site, &format!("steprun {flags} echo started")).run()
}

#[test]
#[ignore = "needs the guest"]
fn memory_is_bound_only_to_nodes_that_the_job_may_use() {
    let job = Job::new();
    let site = guest_site();
    fs::write(job.v2().join("cpuset.mems"), "0").unwrap();
    echo_started(&job, &site, "--mem-bind=mask_mem:0x3")
        .is_refused(&["no memory from NUMA node 1, only from 0"]);
    echo_started(&job, &site, "--dry-run --mem-bind=map_mem:1")
        .is_refused(&["no memory from NUMA node 1"]);
    echo_started(&job, &site, "-n2 --mem-bind=local").is_refused(&["no memory from NUMA node 1"]);
    echo_started(&job, &site, "--mem-bind=local")
        .prints(&["started"])
        .says(&["warning", "NUMA node 1"]);
    assert_eq!(echo_started(&job, &site, "--mem-bind=map_mem:0").prints(&["started"]).stderr, "");
}

#[test]
#[ignore = "needs the guest"]
fn in_the_root_cgroup_a_task_is_killed_at_its_limit() {
    let step = format!("steprun --mem=32M {}", eat("64M"));
    assert_killed_at_32m(guest_site().shell(&step).run());
}

#[test]
#[ignore = "needs the guest"]
fn a_launcher_alone_in_its_cgroup_steps_aside_and_back() {
    let job = Job::new();
    let site = guest_site();
    the_limit_holds(&job, &site, "exec steprun");
    another_kill_is_not_blamed_on_memory(&job, &site);
}

#[test]
#[ignore = "needs the guest"]
fn a_configured_parent_gives_a_batch_script_a_limit() {
    let job = Job::new();
    let tree = Job::new();
    the_limit_holds(&job, &tree.on_v2(guest_site()), "steprun");
    tree.assert_as_found();
}

#[test]
#[ignore = "needs the guest"]
fn beside_other_processes_the_limit_is_reported_as_advisory() {
    let job = Job::new();
    let site = guest_site();
    let step = format!("steprun --mem=32M {}", eat("64M"));
    job.batch(&site, &step).run().succeeds().says(&["warning", "holds processes"]);
    let site = site.set("confine.required", "true");
    job.batch(&site, &step).run().is_refused(&["holds processes"]);
    job.assert_as_found();
}

#[test]
#[ignore = "needs the guest"]
fn in_a_managers_own_cgroup_no_process_leaves_its_list() {
    let job = Job::with_suffix("-task");
    let site = guest_site();
    let listed = format!("grep -x $$ {}/cgroup.procs >/dev/null", job.v2().display());
    let step = format!("exec steprun -c1 --mem=32M sh -c '{listed}'");
    job.batch(&site, &step).run().succeeds().says(&["warning", "delegated cgroup"]);
    job.assert_as_found();
}

#[test]
#[ignore = "needs the guest"]
fn the_sites_default_limit_is_enforced_too() {
    let job = Job::new();
    let site = guest_site().set("memory.per_cpu", "'16M'");
    assert_killed_at_32m(job.batch(&site, &format!("exec steprun -c2 {}", eat("64M"))).run());
}

#[test]
#[ignore = "needs a guest with cgroup v1"]
fn on_v1_a_kill_at_the_jobs_limit_is_told_apart() {
    let job = Job::new();
    the_jobs_limit_is_not_taken_for_the_steps(
        &job,
        &job.v1("memory").join("memory.limit_in_bytes"),
    );
}

#[test]
#[ignore = "needs a guest with cgroup v1"]
fn on_v1_the_limit_holds_beside_swap() {
    swap_does_not_extend_the_limit(&Job::new());
}

#[test]
#[ignore = "needs a guest with cgroup v1"]
fn a_task_does_not_hang_at_its_limit_in_a_job_that_turned_the_killer_off() {
    let job = Job::new();
    fs::write(job.v1("memory").join("memory.oom_control"), "1").unwrap();
    the_limit_holds(&job, &guest_site(), "steprun -t2 --grace=0");
}

#[test]
#[ignore = "needs a guest with cgroup v1"]
fn a_task_is_killed_at_its_limit() {
    let job = Job::new();
    let site = guest_site().with_gpu("file = '/dev/gpu0'").with_gpu("file = '/dev/gpu1'");
    job.v1("memory");
    the_limit_holds(&job, &site, "steprun");
    the_limit_holds(&job, &site, "steprun --gres=gpu:1 --confine-devices=task");
    another_kill_is_not_blamed_on_memory(&job, &site);
}
