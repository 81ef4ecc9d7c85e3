//! Tests that a step leaves no cgroup behind, however the step ends.

use std::fs;

use support::cgroups::{Job, confined_site, guest_site};
use support::running::Running;
use support::{Run, isolated};

const STEP: &str = "steprun -c1 --gres=gpu:1 --confine-devices=task";

#[test]
#[ignore = "needs root"]
fn a_steps_cgroups_are_beneath_the_jobs_while_it_runs_and_then_gone() {
    let job = Job::new();
    let site = confined_site(2);
    let step = Running::start(&mut job.batch(&site, &format!("{STEP} sh -c 'echo; cat'")));
    assert!(!job.children().is_empty());
    step.finish();
    job.assert_as_found();

    for (task, status) in [("false", 1), ("./missing", 127), ("-D missing true", 125)] {
        job.batch(&site, &format!("{STEP} {task}")).run().exits(status);
        job.assert_as_found();
    }
}

#[test]
#[ignore = "needs root"]
fn daemons_and_nested_steps_end_with_the_step() {
    isolated(|| {
        let job = Job::new();
        let site = confined_site(2);
        let nested = "setsid steprun --gres=gpu:0 sh -c \": >ready; exec sleep 999\"";
        let task =
            format!("setsid sleep 999 & {nested} & until test -e ready; do sleep 0.01; done");
        job.batch(&site, &format!("{STEP} sh -c '{task}'")).run().succeeds();
        job.assert_as_found();
    });
}

#[test]
#[ignore = "needs root"]
fn the_next_step_removes_what_a_killed_launcher_left() {
    isolated(|| {
        let job = Job::new();
        let site = confined_site(2);
        let script = format!(r#"exec {STEP} sh -c "echo $$ \$PPID; exec cat""#);
        let step = Running::start(&mut job.batch(&site, &script));
        // steprun is stopped first. Otherwise it could remove the step's cgroups when its child,
        // the tasks' supervisor `stepkeeper`, is killed.
        let (launcher, keeper) = step.first_line.split_once(' ').unwrap();
        site.shell(&format!("kill -STOP {launcher}; kill -9 {keeper} {launcher}")).run().succeeds();
        drop(step);
        job.wait_until_empty();
        assert!(!job.children().is_empty());

        job.batch(&site, &format!("{STEP} true")).run().succeeds();
        job.assert_as_found();
    });
}

#[test]
#[ignore = "needs the guest"]
fn a_cgroup_that_cannot_be_made_starts_nothing_and_leaves_nothing() {
    for steprun in ["steprun", "exec steprun --mem=64M"] {
        let site = guest_site().with_device_files(3);
        let flags = "-n2 -c1 --gpus-per-task=1 --confine-devices=task";
        let script = format!("{steprun} {flags} echo started");
        // `cgroup.max.descendants` rises by one in each round, so that the launch fails at the
        // creation of each of the step's cgroups in turn.
        let mut limit = 0;
        loop {
            let job = Job::new();
            fs::write(job.v2().join("cgroup.max.descendants"), limit.to_string()).unwrap();
            let outcome = job.batch(&site, &script).run();
            job.assert_as_found();
            if outcome.status == Some(0) {
                break;
            }
            outcome.is_refused(&["cannot make a cgroup"]);
            limit += 1;
        }
        assert!(limit >= 4);
    }
}

#[test]
#[ignore = "needs a guest with cgroup v1"]
fn a_cpuset_that_cannot_be_filled_starts_nothing_and_leaves_nothing() {
    let job = Job::new();
    let site = guest_site();
    let cpuset = job.v1("cpuset");
    let theirs = cpuset.join("theirs");
    fs::create_dir(&theirs).unwrap();
    fs::write(theirs.join("cpuset.cpus"), "0").unwrap();
    for cgroup in [cpuset, &theirs] {
        fs::write(cgroup.join("cpuset.cpu_exclusive"), "1").unwrap();
    }
    job.batch(&site, "steprun -c2 --mem=64M echo started")
        .run()
        .is_refused(&["cannot confine CPUs"]);
    assert_eq!(job.children(), [theirs]);
}
