//! Tests of the cpuset that keeps a step's tasks on the step's CPUs.

use std::{fs, thread};

use support::cgroups::{Job, confined_site, guest_site};
use support::running::Running;
use support::{Run, eventually, write_locked};

/// Whether the control file `name` of the job's v2 cgroup has `word` in it.
fn file_has(job: &Job, name: &str, word: &str) -> bool {
    fs::read_to_string(job.v2().join(name)).unwrap().contains(word)
}

#[test]
#[ignore = "needs root and 2 CPUs"]
fn a_task_cannot_spread_over_its_neighbours_cpus() {
    let job = Job::new();
    let site = confined_site(0);
    let all = job.batch(&site, "sh widest").run().succeeds().stdout;
    let step = "steprun -c1 sh -c 'echo $STEPRUN_CPUS; sh widest'";

    let confined = job.batch(&site, step).run().succeeds().stdout;
    let (given, widest) = confined.split_once('\n').unwrap();
    assert_eq!(given, widest.trim());
    assert_ne!(widest, all, "this test needs 2 CPUs");
    job.assert_as_found();

    let site = site.set("confine.cpus", "false");
    job.batch(&site, step).run().prints(&[given, all.trim()]);
}

#[test]
#[ignore = "needs root"]
fn a_cgroup_namespace_does_not_lead_above_our_own_cgroup() {
    let job = Job::new();
    let site = confined_site(2).set("confine.required", "true");
    // In the new cgroup namespace, `/proc/self/cgroup` calls the job's cgroup `/`, but the cgroup
    // mounts still show the host's root cgroup.
    let step = "unshare --cgroup steprun -c1 --gres=gpu:1 true";
    job.batch(&site, step).run().is_refused(&["shows our own"]);
    job.assert_as_found();
}

#[test]
#[ignore = "needs the guest"]
fn the_cpuset_holds_wherever_the_launcher_stands() {
    let job = Job::new();
    let site = guest_site();
    let step = "steprun -n2 -c2 sh widest";
    site.shell(step).run().prints(&["0-3", "0-3"]);
    for script in [step, &format!("exec {step}")] {
        job.batch(&site, script).run().prints(&["0-3", "0-3"]);
        job.assert_as_found();
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_container_with_its_own_cgroup_mount_is_confined() {
    let job = Job::new();
    let site = guest_site();
    let inside = "umount /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup \
                  && steprun -c2 sh widest";
    job.batch(&site, &format!("unshare --cgroup --mount sh -c '{inside}'")).run().prints(&["0-1"]);
    job.assert_as_found();
}

#[test]
#[ignore = "needs the guest"]
fn a_step_that_ends_does_not_free_the_one_beside_it() {
    let job = Job::new();
    let site = guest_site();
    let waiting = "steprun -c2 sh -c 'echo $STEPRUN_CPUS; cat; sh widest'";
    let first = Running::start(&mut job.batch(&site, waiting));
    let second = Running::start(&mut job.batch(&site, waiting));
    assert_eq!(first.finish(), "0-1");
    assert_eq!(second.finish(), "2-3");
    job.assert_as_found();
}

#[test]
#[ignore = "needs the guest"]
fn steps_that_come_and_go_together_are_all_confined() {
    let job = Job::new();
    let site = guest_site().set("confine.required", "true");
    let step = r#"steprun -c1 sh -c 'test "$(sh widest)" = $STEPRUN_CPUS && echo kept'"#;
    let script = format!("for i in 1 2 3 4; do for j in 1 2 3 4 5; do {step}; done & done; wait");
    job.batch(&site, &script).run().prints(&["kept"; 20]);
    job.assert_as_found();
}

#[test]
#[ignore = "needs the guest"]
fn a_step_waits_for_a_controller_that_another_is_turning_on() {
    let job = Job::new();
    let site = guest_site();
    // Slow down turning a cgroup controller on: the kernel takes longer if the cgroup has many
    // children.
    for idle in 0..500 {
        fs::create_dir(job.v2().join(idle.to_string())).unwrap();
    }
    // Locking `cgroup.subtree_control` pauses steprun after it has made the step's cgroup, and
    // before it reads that file's list of controllers.
    let control = job.v2().join("cgroup.subtree_control");
    let lock = write_locked(&control);

    let mut step = job.batch(&site, "steprun -c2 sh widest");
    thread::scope(|scope| {
        let step = scope.spawn(|| step.run());
        eventually("the step has its cgroup", || file_has(&job, "cgroup.type", "threaded"));
        scope.spawn(|| fs::write(&control, "+cpuset").unwrap());
        eventually("the controller is listed", || {
            file_has(&job, "cgroup.subtree_control", "cpuset")
        });
        drop(lock);
        step.join().unwrap().prints(&["0-1"]);
    });
}

#[test]
#[ignore = "needs the guest"]
fn a_step_with_no_cpuset_does_not_deny_the_next_its_own() {
    let job = Job::new();
    let site = guest_site().with_device_files(2);
    let other = confined_site(2).set("confine.cpus", "false");
    let _first = Running::start(&mut job.batch(&other, "steprun --gres=gpu:1 sh -c 'echo; cat'"));
    job.batch(&site, "steprun -c2 sh widest").run().prints(&["0-1"]);
}

#[test]
#[ignore = "needs the guest"]
fn a_nested_step_has_a_cpuset_of_its_own() {
    let job = Job::new();
    let site = guest_site().with_device_files(2);
    for outer in ["steprun", "exec steprun --mem=200M", "steprun --confine-devices=task"] {
        let script = format!("{outer} -c4 --gres=gpu:1 sh -c 'steprun -c1 sh widest; sh widest'");
        job.batch(&site, &script).run().prints(&["0", "0-3"]);
        job.assert_as_found();
    }
}

#[test]
#[ignore = "needs the guest"]
fn beside_others_cgroups_the_cpuset_is_reported_as_advisory() {
    let job = Job::new();
    let site = guest_site();
    let theirs = job.v2().join("theirs");
    fs::create_dir(&theirs).unwrap();
    let enter = format!("echo 0 >{}/cgroup.procs; echo; cat", theirs.display());
    let _theirs = Running::start(&mut site.shell(&enter));
    let outcome = job.batch(&site, "steprun -v -c2 sh widest").run().prints(&["0-15"]);
    outcome.says(&["holds processes", "confine.cgroup_parent"]);
    assert_eq!(job.children(), [theirs]);
}

/// Returns a shell command that mounts the cpuset hierarchy at `$at` again with `options`, until it has
/// the file `$file`. A hierarchy takes new options only once its last cgroup has gone.
fn remount(options: &str) -> String {
    format!(
        "for try in $(seq 60); do umount $at; sleep 1; mount {options} none $at && [ -e $at/$file ] && break; done"
    )
}

/// Torque mounts the cpuset hierarchy so that its files have no `cpuset.` prefix.
#[test]
#[ignore = "needs a guest with cgroup v1"]
fn the_cpuset_holds_where_its_files_have_bare_names() {
    let script = format!(
        "at=/sys/fs/cgroup/cpuset; file=cpus; {}; ls $at/cpus; steprun -c2 sh widest; file=cpuset.cpus; {}",
        remount("-t cpuset"),
        remount("-t cgroup -o cpuset")
    );
    guest_site().shell(&script).run().prints(&["/sys/fs/cgroup/cpuset/cpus", "0-1"]);
}
