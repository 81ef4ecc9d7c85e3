//! Tests of a step that is ended before its tasks start, even while steprun is blocked on a file.

use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use support::running::Running;
use support::{Outcome, Run, Site, eventually, isolated, other_processes};

use crate::until_there_are;

/// Starts a step that takes the GPU and then blocks while it opens its `--multi-prog` file, a FIFO
/// with no writer.
fn blocked(site: &Site, flags: &str) -> Child {
    site.shell("rm -f table; mkfifo table").run().succeeds();
    let mut step = site.steprun(&format!("-J stuck --gres=gpu:1 {flags} --multi-prog table"));
    step.stderr(Stdio::piped()).spawn().unwrap()
}

#[track_caller]
fn ends_and_frees_the_gpu(site: &Site, step: Child) -> Outcome {
    eventually("all have ended", || other_processes().is_empty());
    site.steprun("-I --gres=gpu:1 true").run().succeeds();
    step.wait_with_output().unwrap().into()
}

#[test]
fn the_time_limit_ends_a_wait_for_a_file() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        ends_and_frees_the_gpu(&site, blocked(&site, "-t 0:01")).exits(124).says(&["--time"]);
    });
}

#[test]
fn a_signal_ends_a_wait_for_a_file() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        for (signal, status) in [("TERM", Some(143)), ("KILL", None)] {
            let step = blocked(&site, "");
            until_there_are(1, "stepkeeper");
            site.stepctl(&format!("signal -s {signal} stuck")).run().succeeds();
            assert_eq!(ends_and_frees_the_gpu(&site, step).status, status);
        }
    });
}

#[test]
fn a_signal_ends_a_wait_to_write_what_a_prolog_prints() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        site.write("body", "#!/bin/sh\necho print $(seq 900); touch ran");
        let script = "install body hook; mkfifo full; exec 3<>full
            dd if=/dev/zero of=full oflag=nonblock 2>/dev/null
            exec steprun --gres=gpu:1 -o full --task-prolog=./hook true";
        let step = site.shell(script).spawn().unwrap();
        eventually("the prolog has run", || site.path("ran").exists());
        until_there_are(2, "stepkeeper");
        kill(Pid::from_raw(step.id() as i32), Signal::SIGTERM).unwrap();
        ends_and_frees_the_gpu(&site, step).exits(143);
    });
}

#[test]
fn a_signal_during_set_up_starts_no_task_and_spares_the_files() {
    isolated(|| {
        let site = Site::new();
        site.write("log", "old");
        for flags in ["", "-o log"] {
            // steprun reads its `--multi-prog` file from a FIFO, which the script writes only once
            // SIGTERM is pending in the reading process. Tasks would inherit SIGTERM blocked, so a
            // task that started by mistake would survive to create a file that the test looks for.
            let script = format!(
                "rm -f table; mkfifo table
                 env --block-signal=TERM steprun {flags} --multi-prog table & step=$!
                 ( kill $step
                   while status=/proc/$(pgrep -n ^step)/status; grep -sq 'ShdPnd:.0*$' $status; do :; done
                   echo 0 touch ran ) >table
                 wait $step"
            );
            site.shell(&script).run().exits(143);
            assert_eq!((site.read("log").as_str(), site.path("ran").exists()), ("old", false));
        }
    });
}

/// A C program that takes a lease on the file `slow`, so that an `exec` of that file blocks, as on a
/// file server that does not answer. It creates `asked` once a process is blocked, and gives the lease
/// up at the end of its input.
const LEASE_HOLDER: &str = r#"
    #define _GNU_SOURCE
    #include <fcntl.h>
    #include <signal.h>
    #include <unistd.h>
    static void note(int signal) { creat("asked", 0600); }
    int main(void) {
        signal(SIGIO, note);
        if (fcntl(open("slow", O_RDONLY), F_SETLEASE, F_WRLCK)) return 1;
        char byte;
        return write(1, "leased\n", 7) < 0 || read(0, &byte, 1) < 0;
    }"#;

/// Starts a step of one task whose `exec` blocks, until the returned lease holder is finished.
fn blocked_in_exec(site: &Site, flags: &str) -> (Child, Running) {
    site.write("lease.c", LEASE_HOLDER);
    site.write("body", "#!/bin/sh\ntouch ran");
    site.shell("cc -o lease lease.c && install body slow").run().succeeds();
    let holder = Running::start(&mut site.command(site.path("lease")));
    let mut step = site.steprun(&format!("--gres=gpu:1 {flags} ./slow"));
    let step = step.stderr(Stdio::piped()).spawn().unwrap();
    eventually("the exec is blocked", || site.path("asked").exists());
    (step, holder)
}

#[test]
fn the_time_limit_and_a_signal_end_a_task_whose_exec_blocks() {
    isolated(|| {
        for (flags, signal, status) in [("-t 0:02", None, 124), ("", Some(Signal::SIGTERM), 143)] {
            let site = Site::new().with_gpus(1);
            site.write("epilog", "#!/bin/sh\ntouch tidied");
            site.shell("chmod +x epilog").run().succeeds();
            let (mut step, holder) =
                blocked_in_exec(&site, &format!("{flags} --task-epilog=./epilog"));
            kill(Pid::from_raw(step.id() as i32), signal).unwrap();
            step.wait().unwrap();
            holder.finish();
            ends_and_frees_the_gpu(&site, step).exits(status);
            assert!(!site.path("ran").exists() && site.path("tidied").exists());
        }
    });
}

#[test]
fn a_task_whose_exec_is_slow_runs_in_the_end() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let (step, holder) = blocked_in_exec(&site, "");
        // The task's parent stops waiting for the `exec` after one second.
        std::thread::sleep(std::time::Duration::from_millis(1500));
        holder.finish();
        ends_and_frees_the_gpu(&site, step).succeeds();
        assert!(site.path("ran").exists());
    });
}
