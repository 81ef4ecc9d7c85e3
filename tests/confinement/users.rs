//! Tests of confinement without `steprun-helper`, for three kinds of user who run steprun: a user
//! with no rights, a user with a delegated cgroup, and root on a user's behalf.

use serde_json::json;
use support::cgroups::{Job, as_nobody, confined_site, guest_site};
use support::{NOBODY, Run, Site};

/// Writes an allocation that gives the user `nobody` GPU 0. Returns the start of the command with which
/// root launches a step for that user.
fn for_user(site: &Site) -> &'static str {
    let env = json!({"PATH": "/usr/bin:/bin"});
    let user = json!({"uid": NOBODY, "gid": NOBODY, "cwd": site.path("."), "env": env});
    site.write("job.json", json!({"gpus": [0], "user": user}).to_string());
    "steprun --allocation job.json"
}

#[test]
#[ignore = "needs root"]
fn without_the_right_a_step_runs_unconfined_unless_that_is_required() {
    let job = Job::new();
    let site = confined_site(2);
    site.install_programs();
    let steprun = format!("{} bin/steprun -c1 --gres=gpu:1", as_nobody());
    let quiet = job.batch(&site, &format!("{steprun} sh opens gpu1")).run().prints(&["open"]);
    assert_eq!(quiet.stderr, "");

    let asking = format!("{steprun} --confine-devices=task true");
    job.batch(&site, &asking).run().succeeds().says(&["warning", "only root may filter devices"]);

    let site = site.set("confine.required", "true");
    let required = job.batch(&site, &format!("{steprun} echo started")).run();
    required.is_refused(&["confine.required", "may not make cgroups"]);
    job.assert_as_found();
}

#[test]
#[ignore = "needs root"]
fn root_without_the_capability_does_not_claim_to_filter() {
    let job = Job::new();
    let site = confined_site(2).set("confine.required", "true");
    let step = "setpriv --bounding-set=-sys_admin steprun --gres=gpu:1 echo started";
    job.batch(&site, step).run().is_refused(&["CAP_SYS_ADMIN"]);
}

#[test]
#[ignore = "needs root"]
fn whatever_roots_umask_a_user_reads_its_cgroups_and_cannot_add_to_them() {
    let job = Job::new();
    let site = confined_site(2);
    let cgroups: Vec<String> =
        job.directories().map(|cgroup| cgroup.display().to_string()).collect();
    let find = format!("find {} -type d -writable", cgroups.join(" "));
    site.write("look", format!("{find} && echo looked"));
    let step = format!("{} -c1 --confine-devices=task sh look", for_user(&site));
    for umask in ["000", "077"] {
        job.batch(&site, &format!("umask {umask}; {step}")).run().prints(&["looked"]);
    }
}

#[test]
#[ignore = "needs root and 2 CPUs"]
fn a_users_task_cannot_leave_or_loosen_its_cgroups() {
    let job = Job::new();
    let site = confined_site(2);
    let cgroups: Vec<String> =
        job.directories().map(|cgroup| cgroup.display().to_string()).collect();
    let break_out = format!(
        r#"before=$(cat /proc/self/cgroup)
        for cgroup in $(find {} -type d); do
            for file in tasks cgroup.procs cgroup.threads; do echo 0 >$cgroup/$file; done
            echo a >$cgroup/devices.allow; echo 0-1 >$cgroup/cpuset.cpus; mkdir $cgroup/mine
        done 2>/dev/null
        for fd in 3 4 5 6 7 8 9; do (eval "echo 0 >&$fd") 2>/dev/null && echo "has $fd"; done
        test "$before" = "$(cat /proc/self/cgroup)" && test "$(sh widest)" = $STEPRUN_CPUS &&
            sh opens gpu0 gpu1"#,
        cgroups.join(" ")
    );
    site.write("break-out", break_out);
    for scope in ["step", "task"] {
        let step = format!("{} -c1 --confine-devices={scope} sh break-out", for_user(&site));
        job.batch(&site, &step).run().prints(&["open EPERM"]);
        job.assert_as_found();
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_delegated_cgroup_gives_a_user_a_cpuset_and_a_memory_limit() {
    let job = Job::new();
    let site = guest_site();
    job.delegate();
    site.install_programs();
    let steprun = format!("{} bin/steprun", as_nobody());
    job.batch(&site, &format!("{steprun} -c2 sh widest")).run().prints(&["0-1"]);
    job.assert_as_found();

    let eat = "dd if=/dev/zero of=/dev/null bs=64M count=1";
    job.batch(&site, &format!("exec {steprun} --mem=32M {eat}")).run().exits(137).says(&["32M"]);
    job.assert_as_found();
}

#[test]
#[ignore = "needs the guest"]
fn a_user_cannot_name_a_parent_outside_the_tree_that_it_runs_in() {
    let job = Job::new();
    let tree = Job::new();
    tree.delegate();
    let site = tree.on_v2(guest_site());
    site.install_programs();
    let step = format!("{} bin/steprun -c2 echo started", as_nobody());
    job.batch(&site, &step).run().is_refused(&["outside the delegated tree"]);
}

#[test]
#[ignore = "needs the guest"]
fn root_limits_a_users_memory_and_reports_the_kill() {
    let job = Job::new();
    let tree = Job::new();
    let site = tree.on_v2(guest_site().with_gpu("file = '/dev/gpu0'"));
    let step = format!("{} --mem=32M dd if=/dev/zero of=/dev/null bs=64M count=1", for_user(&site));
    job.batch(&site, &step).run().exits(137).says(&["memory", "32M"]);
    tree.assert_as_found();
}

#[test]
#[ignore = "needs the guest"]
fn root_does_not_confine_a_user_in_a_tree_that_the_user_can_move_out_to() {
    let job = Job::new();
    let site = guest_site().with_device_files(2);
    job.delegate();
    let step = format!("{} -c2 echo started", for_user(&site));
    job.batch(&site, &step).run().is_refused(&["could move"]);
    job.assert_as_found();
}

/// The case matters because HTCondor makes a job's user the owner of the job's v1 cgroup
/// directories, which lets that user make cgroups in them.
#[test]
#[ignore = "needs a guest with cgroup v1"]
fn root_does_not_confine_a_user_who_can_make_a_cgroup_above_the_step() {
    let job = Job::new();
    let site = guest_site().with_device_files(2);
    std::os::unix::fs::chown(job.v1("devices"), Some(NOBODY), None).unwrap();
    let step = format!("{} echo started", for_user(&site));
    job.batch(&site, &step).run().is_refused(&["the device filter", "could move"]);
}
