//! Tests of sending signals to steps with `stepctl signal`.

use serde_json::json;
use support::{Run, Site, eventually, isolated};

use crate::background::{Step, is_stopped, listed, states};

#[test]
fn a_signal_reaches_every_task_by_any_spelling() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let script = "trap 'echo $STEPRUN_RANK; exit' USR1; echo >> ready; while :; do sleep 0.05 & wait; done";
        for (id, (flags, signal)) in
            [("", "-s USR1"), ("--gres=gpu:1", "--signal=sigusr1"), ("", "-s10")].iter().enumerate()
        {
            site.write("ready", "");
            let step = std::thread::scope(|scope| {
                let step = scope.spawn(|| site.script(&format!("-n2 -O {flags}"), script).run());
                eventually("both tasks are ready", || site.read("ready").len() == 2);
                site.stepctl(&format!("signal {signal} {id}")).run().succeeds();
                step.join().unwrap()
            });
            assert_eq!(step.sorted_lines(), ["0", "1"]);
        }
    });
}

#[test]
fn a_name_ends_all_its_steps_and_starts_none_of_them() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let other = Step::running(&site, "other", "--gres=none");
        let holder = Step::running(&site, "sweep", "--gres=gpu:1");
        let mut waiter = site.steprun("-J sweep --gres=gpu:1 touch started").spawn().unwrap();
        eventually("it waits", || listed(&site).len() == 3);
        let sent = site.stepctl("signal --json sweep 1").run().json();
        assert_eq!(sent, json!({"version": 1, "signal": "SIGTERM", "steps": ["2", "1"]}));
        assert_eq!(holder.status(), Some(143));
        assert!(!waiter.wait().unwrap().success() && !site.path("started").exists());
        assert_eq!(states(&site), "other:running");
        other.finish();
    });
}

#[test]
fn kill_ends_the_tasks_and_frees_the_hold() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        site.stepctl("signal -s KILL 0").run().succeeds();
        site.script("--gres=gpu:1", &format!("! kill -0 {}", holder.task())).run().succeeds();
    });
}

#[test]
fn stop_and_cont_reach_the_tasks() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let step = Step::running(&site, "step", "--gres=gpu:1");
        site.stepctl("signal -s STOP 0").run().succeeds();
        eventually("the task stops", || is_stopped(step.task()));
        eventually("the task continues", || {
            site.stepctl("signal -s CONT 0").run().succeeds();
            !is_stopped(step.task())
        });
        step.finish();
    });
}

#[test]
fn mistakes_signal_nothing() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        let waiter = Step::waiting(&site, "waiter", "--gres=gpu:1");
        site.stepctl("signal 0 7").run().is_refused(&["no step \"7\"", "stepctl steps"]);
        site.stepctl("signal USR1 0").run().is_refused(&["--signal=USR1"]);
        site.stepctl("signal -s NOPE 0").run().is_refused(&["NOPE", "name or number"]);
        site.stepctl("signal -s USR1 1").run().is_refused(&["step 1", "no tasks yet"]);
        holder.finish();
        waiter.started().finish();
    });
}

#[test]
#[ignore = "needs root and strace"]
fn a_step_is_signalled_on_a_kernel_without_pidfds() {
    isolated(|| {
        let site = Site::new();
        let step = Step::running(&site, "old", "");
        let without = "strace -o calls -e inject=pidfd_open:error=ENOSYS";
        site.shell(&format!("{without} stepctl signal old")).run().succeeds();
        assert!(site.read("calls").contains("INJECTED"));
        assert_eq!(step.status(), Some(143));
    });
}
