//! Tests that an ordinary user's steps are confined through `steprun-helper`, with no flag to ask
//! for that.

use support::Run;
use support::cgroups::{Job, as_nobody};
use support::running::Running;

use crate::{LEAVE, as_user, site};

#[test]
#[ignore = "needs root"]
fn a_task_cannot_open_another_gpu_widen_its_affinity_or_leave() {
    let site = site();
    let job = Job::new();
    let _helper = site.start_helper();
    site.write("task", format!("sh opens gpu0 gpu1; sh widest; {LEAVE}"));
    as_user(&job, &site, "steprun -c1 --gres=gpu:1 sh task").run().prints(&[
        "open EPERM",
        "0",
        "stayed",
    ]);
    as_user(&job, &site, "steprun --gres=gpu:1 -i gpu1 true").run().is_refused(&["not permitted"]);
    job.assert_as_found();
}

#[test]
#[ignore = "needs root"]
fn each_task_and_its_hooks_can_have_a_filter_of_their_own() {
    let site = site();
    let job = Job::new();
    let _helper = site.start_helper();
    site.write("hook", "#!/bin/sh\necho hook $STEPRUN_RANK $(sh opens gpu0 gpu1) >&2");
    site.shell("chmod 755 hook").run().succeeds();
    let flags = "-l -O -n3 --gpu-bind=map_gpu:1,0,1 --confine-devices=task --task-epilog=./hook";
    as_user(&job, &site, &format!("steprun {flags} sh opens gpu0 gpu1"))
        .run()
        .prints(&["0: EPERM open", "1: open EPERM", "2: EPERM open"])
        .says(&["hook 0 EPERM open", "hook 1 open EPERM"]);
    job.assert_as_found();
}

#[test]
#[ignore = "needs root"]
fn a_nested_step_narrows_further_and_one_that_waited_is_confined_too() {
    let site = site();
    let job = Job::new();
    let _helper = site.start_helper();
    as_user(&job, &site, "steprun --gres=gpu:1 bin/steprun --gres=none sh opens gpu0 gpu1")
        .run()
        .prints(&["EPERM EPERM"]);
    let holder =
        Running::start(&mut as_user(&job, &site, "steprun --gres=gpu:2 sh -c 'echo; cat'"));
    let waiter =
        Running::start(&mut as_user(&job, &site, "steprun --gres=gpu:1 sh opens gpu0 gpu1 2>&1"));
    assert!(waiter.first_line.contains("is waiting"));
    holder.finish();
    assert_eq!(waiter.finish(), "open EPERM");
    job.assert_as_found();
}

#[test]
#[ignore = "needs root"]
fn the_user_can_write_no_file_of_the_steps_cgroups() {
    let site = site();
    let job = Job::new();
    let _helper = site.start_helper();
    let step =
        Running::start(&mut as_user(&job, &site, "steprun -c1 --gres=gpu:1 sh -c 'echo; cat'"));
    assert!(!job.children().is_empty());
    for cgroup in job.children() {
        // On cgroup v1 anyone may write to `cgroup.event_control`. That file sets no limit, so the
        // search for writable files skips it.
        let find =
            format!("{} find {cgroup:?} -writable ! -name cgroup.event_control", as_nobody());
        site.shell(&find).run().prints(&[]);
    }
    step.finish();
}

#[test]
#[ignore = "needs root"]
fn check_says_what_is_enforced_and_by_whom() {
    let site = site();
    let job = Job::new();
    let without_helper = as_user(&job, &site, "stepctl check --json").run();
    assert!(without_helper.exits(1).stdout.contains(r#""state": "advisory""#));
    let _helper = site.start_helper();
    let parts = &as_user(&job, &site, "stepctl check --json").run().json()["confinement"];
    assert_eq!([&parts["cpus"]["by"], &parts["devices"]["by"]], ["steprun-helper"; 2]);
    let shown = as_user(&job, &site, "stepctl check --live").run().succeeds().stdout;
    assert!(shown.contains("by steprun-helper") && !shown.contains("advisory"), "{shown}");
    job.assert_as_found();
}

#[test]
#[ignore = "needs root"]
fn a_gpu_that_the_helper_was_not_told_of_leaves_only_the_filter_advisory() {
    let site = site();
    let job = Job::new();
    let _helper = site.start_helper();
    let site = site.with_gpu("file = '/dev/urandom'");
    as_user(&job, &site, "steprun -v -c1 --gres=gpu:1 sh widest")
        .run()
        .prints(&["0"])
        .says(&["device filter is advisory: device 1:9 is not of a GPU driver", "--device"]);
}
