//! A hold lasts while a process of its step lives, whatever becomes of its launcher and its record.

use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::background::{Step, listed, process_status, states, step_files};
use crate::support::{Run, Site, eventually, isolated};

/// Leaves behind a process that has none of its task's descriptors, variables, group or session.
const DAEMON: &str =
    "env -i setsid bash -c 'echo $$ >daemon; exec sleep 600 100<&- 101<&-' <&- >&- 2>&- &
    until [ -s daemon ]; do sleep 0.01; done; exec \"$@\"";

/// Starts a step with `steprun`, kills all its launchers and keepers at once, and returns the
/// process that lives on.
pub fn orphan(site: &Site, mut steprun: Command) -> Pid {
    steprun.args(["sh", "-c", &format!("shift 3; {DAEMON}"), "sh"]);
    let step = Step::spawn(site, "killed", steprun).started();
    kill_up_to(step.keeper(), step.pid());
    let task = step.task();
    step.status();
    eventually("its task ends", || !process_status(task, "State").starts_with(['R', 'S']));
    Pid::from_raw(site.read("daemon").trim().parse().unwrap())
}

/// Kills a process and its ancestors as far as `last`. Stopped first, so that none gets to tidy up.
pub fn kill_up_to(first: Pid, last: Pid) {
    let parent = |&pid: &Pid| {
        (pid != last).then(|| Pid::from_raw(process_status(pid, "PPid").parse().unwrap()))
    };
    let processes: Vec<Pid> = std::iter::successors(Some(first), parent).collect();
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        processes.iter().for_each(|&pid| _ = kill(pid, signal));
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
fn nor_while_one_lives_whose_limits_were_reset_as_by_su() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let script =
            "shift 3; ulimit -x unlimited; sleep 600 <&- >&- 2>&- & echo $! >daemon; exec \"$@\"";
        let mut steprun = site.steprun("--gres=gpu:1");
        steprun.args(["bash", "-c", script, "bash"]);
        let step = Step::spawn(&site, "killed", steprun).started();
        kill_up_to(step.keeper(), step.pid());
        let task = step.task();
        step.status();
        eventually("its task ends", || !process_status(task, "State").starts_with(['R', 'S']));
        site.steprun("-I --gres=gpu:1 true").run().is_refused(&["step 0 was killed"]);
        kill(Pid::from_raw(site.read("daemon").trim().parse().unwrap()), Signal::SIGKILL).unwrap();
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

#[test]
fn a_killed_step_whose_record_is_removed_too_keeps_everyone_out() {
    isolated(|| {
        for removal in ["rm state/*.holds", "rm -r state/*", "rm -r state"] {
            let site = Site::new().with_gpus(1);
            let daemon = orphan(&site, site.steprun("--gres=gpu:1"));
            site.shell(removal).run().succeeds();
            let refused = site.steprun("-I --gres=gpu:1 true").run();
            refused.is_refused(&["everything counts as held", &daemon.to_string()]);
            let waiter = Step::waiting(&site, "waiter", "--gres=gpu:1");
            kill(daemon, Signal::SIGKILL).unwrap();
            waiter.started().finish();
        }
    });
}

#[test]
fn a_hold_stands_and_its_waiter_runs_when_the_state_directory_is_emptied() {
    for removal in ["rm state/*.holds", "rm -r state/*", "rm -r state"] {
        let site = Site::new().with_gpus(2).set("cpu.unit", "'thread'");
        site.write("job.json", r#"{"memory": "100M"}"#);
        let flags = |flags| format!("--allocation job.json {flags}");
        site.steprun("true").run().succeeds();
        let holder = Step::running(&site, "holder", &flags("--gres=gpu:1 -c1 --mem=60M"));
        let before = listed(&site).remove(0);
        site.shell(removal).run().succeeds();
        let after = listed(&site).remove(0);
        assert!(
            ["id", "uid", "state", "pid", "holds"].iter().all(|key| after[key] == before[key]),
            "{after}"
        );
        site.steprun(&flags("-I --gres=gpu:1 --mem=40M printenv STEPRUN_GPUS"))
            .run()
            .prints(&["1"]);
        site.steprun(&flags("-I --gres=gpu:2 true")).run().is_refused(&["held by step 1"]);

        let waiter = Step::waiting(&site, "waiter", &flags("--gres=gpu:2"));
        // The waiter may write its record again in the middle of it.
        site.shell("until rm -r state; do :; done").run().succeeds();
        holder.finish();
        waiter.started().finish();
        for name in ["holder", "waiter"] {
            let usage = site.stepctl(&format!("usage --json --name={name}")).run().json();
            assert_eq!(usage["total"]["steps"], 1, "{name}");
        }
    }
}

#[test]
fn a_step_whose_record_is_removed_can_still_be_signalled() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        site.shell("rm -r state/*").run().succeeds();
        site.stepctl("signal 0").run().succeeds();
        assert_eq!(holder.status(), Some(143));
    });
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn a_killed_steps_hold_stands_where_its_processes_cannot_be_seen() {
        isolated(|| {
            let site = Site::new().with_gpus(1);
            let daemon = orphan(&site, site.steprun("--gres=gpu:1"));
            let in_container =
                || site.shell("unshare -pf --mount-proc steprun -I --gres=gpu:1 true").run();
            in_container().is_refused(&["cannot be seen from here", "stepctl steps", ".holds"]);
            kill(daemon, Signal::SIGKILL).unwrap();
            eventually("its end is seen", || listed(&site).is_empty());
            in_container().succeeds();
        });
    }
}
