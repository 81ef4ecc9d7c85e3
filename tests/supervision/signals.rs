//! Tests of what happens when the steprun process that the user started gets a signal.

use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use support::{Outcome, Run, Site, eventually, isolated, other_processes, processes};

use crate::{nothing_is_left, until_stopped, until_there_are};

/// The flags and task count of each step that is tested: the simplest step, and a step with a
/// reserved GPU and labelled output.
const SHAPES: [(&str, usize); 2] = [("", 1), ("-l -O -n2 --gres=gpu:1", 2)];

/// Starts a step in a new process group, and waits until each task has a `sleep` as its child.
fn start(site: &Site, (flags, tasks): (&str, usize), script: &str) -> (Child, Pid) {
    let step = site
        .script(flags, script)
        .process_group(0)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    until_there_are(tasks, "sleep");
    let launcher = Pid::from_raw(step.id() as i32);
    (step, launcher)
}

fn finish(step: Child) -> Outcome {
    step.wait_with_output().unwrap().into()
}

#[test]
fn a_signal_reaches_each_tasks_whole_group() {
    isolated(|| {
        for shape in SHAPES {
            for signal in [Signal::SIGTERM, Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2] {
                let site = Site::new().with_gpus(1);
                let (step, launcher) = start(
                    &site,
                    shape,
                    "trap : TERM HUP USR1 USR2; sleep 1000; exit $(($? - 100))",
                );
                kill(launcher, signal).unwrap();
                finish(step).exits(28 + signal as i32);
                nothing_is_left();
            }
        }
    });
}

#[test]
fn a_task_that_dies_of_a_passed_signal_gives_its_status_quietly() {
    isolated(|| {
        let site = Site::new();
        let (step, launcher) = start(&site, ("-O -n2", 2), "exec sleep 1000");
        kill(launcher, Signal::SIGTERM).unwrap();
        assert_eq!(finish(step).exits(143).stderr, "");
    });
}

#[test]
fn killing_the_launchers_whole_job_ends_the_tasks_and_their_daemons() {
    isolated(|| {
        for shape in SHAPES {
            let site = Site::new().with_gpus(1);
            let (mut step, launcher) =
                start(&site, shape, "trap '' TERM HUP; setsid sleep 1000; :");
            killpg(launcher, Signal::SIGKILL).unwrap();
            step.wait().unwrap();
            eventually("all have ended", || other_processes().is_empty());
        }
    });
}

#[test]
fn killing_the_keeper_ends_even_daemons_and_says_so() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let (step, _) = start(&site, ("--gres=gpu:1", 1), "setsid sleep 1000; :");
        let keeper = processes().into_iter().find(|process| process.name == "stepkeeper").unwrap();
        kill(keeper.pid, Signal::SIGKILL).unwrap();
        finish(step).is_refused(&["keeper", "SIGKILL"]);
        nothing_is_left();
        site.steprun("-I --gres=gpu:1 true").run().succeeds();
    });
}

#[test]
fn stopping_the_launcher_stops_the_tasks_until_it_is_continued() {
    isolated(|| {
        for shape in SHAPES {
            let site = Site::new().with_gpus(1);
            let (step, launcher) = start(&site, shape, "sleep 1000; :");
            for (signal, stopped) in [(Signal::SIGTSTP, true), (Signal::SIGCONT, false)] {
                kill(launcher, signal).unwrap();
                until_stopped("sleep", stopped);
                until_stopped("steprun", stopped);
            }
            kill(launcher, Signal::SIGTERM).unwrap();
            finish(step).exits(143);
        }
    });
}

#[test]
fn a_signal_during_a_prolog_starts_no_task_unless_it_is_ignored() {
    isolated(|| {
        let site = Site::new();
        // The task prolog sends SIGHUP and then SIGUSR1 to its parent, the process that supervises
        // the tasks. Once SIGUSR1 is forwarded back to the prolog, the parent has handled both
        // signals.
        site.write(
            "body",
            "#!/bin/sh\ntrap : HUP; trap 'exit 0' USR1; kill -HUP $PPID; kill -USR1 $PPID; while :; do sleep 0.1 & wait; done",
        );
        site.shell("install body hook").run().succeeds();
        let step = "steprun --task-prolog=./hook echo ran";
        assert_eq!(site.shell(step).run().exits(129).stdout, "");
        site.shell(&format!("nohup {step}")).run().prints(&["ran"]);
    });
}
