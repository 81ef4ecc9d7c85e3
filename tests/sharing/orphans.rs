//! Tests that a step's resources stay reserved while any of its processes lives, even if steprun is
//! killed or the step's record is removed from the state directory.

use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use support::{Outcome, Run, Site, eventually, isolated};

use crate::background::{Step, in_job, is_stopped, listed, process_status, states, step_files};

/// A script that starts a daemon with none of its task's descriptors, variables, group or session.
const DAEMON: &str =
    "env -i setsid bash -c 'echo $$ >daemon; exec sleep 600 100<&- 101<&-' <&- >&- 2>&- &
    until [ -s daemon ]; do sleep 0.01; done; exec \"$@\"";

/// Starts a step with the command `steprun`, kills all of steprun's own processes for the step at once,
/// and returns the step's daemon, which lives on.
pub fn orphan(site: &Site, steprun: Command) -> Pid {
    kill_all_but_daemon(site, start_with_daemon(site, steprun))
}

fn start_with_daemon(site: &Site, mut steprun: Command) -> Step<'_> {
    steprun.args(["sh", "-c", &format!("shift 3; {DAEMON}"), "sh"]);
    Step::spawn(site, "killed", steprun).started()
}

/// Kills both of steprun's own processes for the step, waits for the step's task to end, and
/// returns the pid in the file `daemon`.
fn kill_all_but_daemon(site: &Site, step: Step) -> Pid {
    kill_up_to(step.keeper(), step.pid());
    let task = step.task();
    step.status();
    eventually("its task ends", || !process_status(task, "State").starts_with(['R', 'S']));
    Pid::from_raw(site.read("daemon").trim().parse().unwrap())
}

/// Kills the process `first` and its ancestors as far as `last`. All the processes are stopped first, so
/// that no process gets to clean up after another.
pub fn kill_up_to(first: Pid, last: Pid) {
    let mut processes = vec![first];
    while let Some(&child) = processes.last()
        && child != last
    {
        processes.push(Pid::from_raw(process_status(child, "PPid").parse().unwrap()));
    }
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        for &pid in &processes {
            let _ = kill(pid, signal);
        }
    }
}

#[test]
fn a_gpu_is_not_handed_out_while_a_process_of_a_killed_step_lives() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        let daemon = orphan(&site, site.steprun("--gres=gpu:1"));
        site.steprun("-I --gres=gpu:1 printenv STEPRUN_GPUS").run().prints(&["1"]);
        let refused = site.steprun("-I --gres=gpu:2 true").run();
        refused.is_refused(&["held by step 0", "step 0 was killed", &format!("end: {daemon}")]);
        let waiter = Step::waiting(&site, "waiter", "--gres=gpu:2");
        assert_eq!(states(&site), "sh:orphaned waiter:waiting");
        site.stepctl("signal 0").run().succeeds();
        waiter.started().finish();
        assert_eq!(step_files(&site), [""; 0]);
    });
}

#[test]
fn a_process_whose_limits_were_reset_as_by_su_still_keeps_a_killed_steps_gpu() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let script =
            "shift 3; ulimit -x unlimited; sleep 600 <&- >&- 2>&- & echo $! >daemon; exec \"$@\"";
        let mut steprun = site.steprun("--gres=gpu:1");
        steprun.args(["bash", "-c", script, "bash"]);
        let step = Step::spawn(&site, "killed", steprun).started();
        let daemon = kill_all_but_daemon(&site, step);
        site.steprun("-I --gres=gpu:1 true").run().is_refused(&["step 0 was killed"]);
        kill(daemon, Signal::SIGKILL).unwrap();
        site.steprun("--gres=gpu:1 true").run().succeeds();
    });
}

#[test]
fn a_killed_nested_step_keeps_the_gpu_that_it_had_from_its_parent() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let daemon = orphan(&site, site.steprun("--gres=gpu:1 steprun --mem=1M"));
        site.steprun("-I --gres=gpu:1 true").run().is_refused(&["held by step 0.0"]);
        kill(daemon, Signal::SIGKILL).unwrap();
        site.steprun("--gres=gpu:1 true").run().succeeds();
    });
}

/// Shell commands that each remove a step's record from the state directory. An `rm -r` is retried,
/// since it fails if a step writes its record again meanwhile.
const REMOVALS: [&str; 3] =
    ["rm state/*.holds", "until rm -r state/*; do :; done", "until rm -r state; do :; done"];

fn wait_for_record_of_a_holder(site: &Site) {
    eventually("the record is written again", || {
        site.shell("grep -q claim state/*.holds").status().unwrap().success()
    });
}

#[test]
fn a_hold_stands_and_its_waiter_runs_when_the_state_directory_is_emptied() {
    for removal in REMOVALS {
        let site = Site::new().with_gpus(2).set("cpu.unit", "'thread'");
        site.write("job.json", r#"{"memory": "100M"}"#);
        site.steprun("true").run().succeeds();
        let holder = Step::running(&site, "holder", &in_job("--gres=gpu:1 -c1 --mem=60M"));
        let before = listed(&site).remove(0);
        site.shell(removal).run().succeeds();
        site.steprun(&in_job("-I --gres=gpu:2 true")).run().is_refused(&["held by step"]);
        wait_for_record_of_a_holder(&site);
        let after = listed(&site).remove(0);
        for key in ["id", "name", "uid", "state", "since", "holds"] {
            assert_eq!(after[key], before[key], "{key}");
        }
        let mut beside = site.steprun(&in_job("-I --gres=gpu:1 --mem=40M printenv STEPRUN_GPUS"));
        beside.run().prints(&["1"]);

        let waiter = Step::waiting(&site, "waiter", &in_job("--gres=gpu:2"));
        site.shell(removal).run().succeeds();
        holder.finish();
        waiter.started().finish();
        for name in ["holder", "waiter"] {
            let usage = site.stepctl(&format!("usage --json --name={name}")).run().json();
            assert_eq!(usage["total"]["steps"], 1, "{name}");
        }
    }
}

#[test]
fn a_removed_record_keeps_everyone_out_until_a_stopped_keeper_writes_it_again() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        kill(holder.keeper(), Signal::SIGSTOP).unwrap();
        eventually("the keeper stops", || is_stopped(holder.keeper()));
        site.shell("rm -r state").run().succeeds();
        let refused = site.steprun("-I --gres=gpu:1 true").run();
        refused.is_refused(&[
            "was removed",
            "everything counts as held",
            &holder.pid().to_string(),
        ]);
        let waiter = Step::waiting(&site, "waiter", "--gres=gpu:1");
        kill(holder.keeper(), Signal::SIGCONT).unwrap();
        let waiter = waiter.started();
        assert_eq!([holder.gpus(), waiter.gpus()], ["0", "1"]);
        holder.finish();
        waiter.finish();
        assert_eq!(step_files(&site), [""; 0]);
    });
}

#[test]
fn a_rewritten_record_outlives_a_kill_as_the_first_would_have() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let step = start_with_daemon(&site, site.steprun("--gres=gpu:1"));
        site.shell(REMOVALS[2]).run().succeeds();
        wait_for_record_of_a_holder(&site);
        let daemon = kill_all_but_daemon(&site, step);
        site.steprun("-I --gres=gpu:1 true").run().is_refused(&["step 0 was killed"]);
        kill(daemon, Signal::SIGKILL).unwrap();
        site.steprun("--gres=gpu:1 true").run().succeeds();
    });
}

#[test]
fn a_step_whose_record_was_removed_can_still_be_signalled_by_name() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        site.shell(REMOVALS[1]).run().succeeds();
        wait_for_record_of_a_holder(&site);
        site.stepctl("signal holder").run().succeeds();
        assert_eq!(holder.status(), Some(143));
    });
}

fn step_in_a_pid_namespace(site: &Site) -> Outcome {
    site.shell("unshare -pf --mount-proc steprun -I --gres=gpu:1 true").run()
}

#[test]
#[ignore = "needs root"]
fn a_killed_steps_hold_stands_where_its_processes_cannot_be_seen() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let daemon = orphan(&site, site.steprun("--gres=gpu:1"));
        step_in_a_pid_namespace(&site).is_refused(&[
            "cannot be seen from here",
            "stepctl steps",
            ".holds",
        ]);
        kill(daemon, Signal::SIGKILL).unwrap();
        eventually("its end is seen", || listed(&site).is_empty());
        step_in_a_pid_namespace(&site).succeeds();
    });
}
