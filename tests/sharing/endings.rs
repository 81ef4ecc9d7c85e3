//! Tests that however a step ends, its resources stay reserved as long as its tasks live and no
//! longer.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use support::{Run, Site, eventually, isolated};

use crate::background::{Step, listed, step_files};

fn wrapped_step<'a>(site: &'a Site, name: &str, wrapper: &str) -> Step<'a> {
    // `shift 3` drops the words that `Step::spawn` puts before the task's command, so that the
    // wrapper script runs that command.
    let script = format!("shift 3; exec steprun --gres=gpu:1 sh {wrapper} \"$@\"");
    let mut steprun = site.shell(&script);
    steprun.arg("sh");
    Step::spawn(site, name, steprun)
}

/// Starts a step whose task leaves a daemon on the GPU, and ends that step with `blow`. A second
/// step waits for the GPU, and fails if it finds the daemon still there.
fn hand_over_after(blow: impl FnOnce(&Step)) {
    let site = Site::new().with_gpus(1);
    site.write("daemon", "exec 9> gpu; flock 9; setsid sleep 600 & exec \"$@\"");
    site.write("check", "flock -n gpu true && exec \"$@\"");
    let holder = wrapped_step(&site, "holder", "daemon").started();
    let waiter = wrapped_step(&site, "waiter", "check").queued();
    blow(&holder);
    waiter.started().finish();
    assert_ne!(holder.status(), Some(0));
    eventually("no step is left", || listed(&site).is_empty());
}

#[test]
fn a_killed_launchers_gpu_is_handed_on_only_once_its_tasks_are_gone() {
    isolated(|| hand_over_after(|step| step.signal(Signal::SIGKILL)));
}

#[test]
fn a_killed_keepers_gpu_is_handed_on_only_once_its_tasks_are_gone() {
    isolated(|| {
        hand_over_after(|step| {
            assert_ne!(step.keeper(), step.pid());
            kill(step.keeper(), Signal::SIGKILL).unwrap();
        });
    });
}

#[test]
fn a_killed_tasks_gpu_is_handed_on_only_once_its_daemon_is_gone() {
    isolated(|| hand_over_after(|step| kill(step.task(), Signal::SIGKILL).unwrap()));
}

#[test]
fn the_kernel_frees_the_hold_of_a_step_that_is_killed_whole() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        let waiter = Step::waiting(&site, "waiter", "--gres=gpu:1");
        let processes = [holder.pid(), holder.keeper(), holder.task()];
        // The step's processes are all stopped before they are killed, so that none of them gets to
        // clean up.
        for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
            processes.iter().rev().for_each(|&pid: &Pid| kill(pid, signal).unwrap());
        }
        waiter.started().finish();
        assert_eq!(step_files(&site), [""; 0]);
    });
}

fn signal_steprun_and_keeper(step: &Step, signal: Signal) {
    for pid in [step.pid(), step.keeper()] {
        kill(pid, signal).unwrap();
    }
}

#[test]
fn a_stopped_holder_keeps_its_hold_and_is_in_nobody_elses_way() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        signal_steprun_and_keeper(&holder, Signal::SIGSTOP);
        site.steprun("-I --gres=gpu:1 printenv STEPRUN_GPUS").run().prints(&["1"]);
        site.steprun("-I --gres=gpu:2 true").run().is_refused(&["held by step 0"]);
        signal_steprun_and_keeper(&holder, Signal::SIGCONT);
        holder.finish();
    });
}

#[test]
fn a_step_that_fails_to_start_frees_its_hold() {
    let site = Site::new().with_gpus(1);
    site.steprun("--gres=gpu:1 ./missing").run().exits(127);
    site.steprun("--gres=gpu:1 -o config.toml/out true").run().exits(125);
    assert_eq!(step_files(&site), [""; 0]);
    site.steprun("-I --gres=gpu:1 true").run().succeeds();
}

#[test]
fn a_later_step_removes_what_a_killed_one_left_in_any_job() {
    isolated(|| {
        let site = Site::new();
        site.write("job.json", r#"{"job": "7"}"#);
        let step = Step::running(&site, "killed", "--allocation job.json");
        step.signal(Signal::SIGKILL);
        step.status();
        eventually("its record is swept", || {
            site.steprun("true").run().succeeds();
            step_files(&site).is_empty()
        });
    });
}
