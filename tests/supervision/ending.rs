//! Tests of steprun's exit status, and of the ways in which steprun ends a step.

use std::process::Stdio;

use support::{Run, Site, isolated};

use crate::nothing_is_left;

/// Runs a step of two tasks. Task 1 runs `second_prepares` and then sleeps. Task 0 waits for that,
/// and then runs `first`.
fn pair(site: &Site, flags: &str, first: &str, second_prepares: &str) -> support::Outcome {
    let script = format!(
        "if [ $STEPRUN_RANK = 0 ]; then until [ -e ready ]; do sleep 0.02; done; rm ready; {first}; \
         else {second_prepares}; sleep 1000 & touch ready; wait; fi"
    );
    let outcome = site.script(&format!("-O -n2 {flags}"), &script).run();
    nothing_is_left();
    outcome
}

#[test]
fn the_status_is_the_highest_of_the_tasks() {
    isolated(|| {
        let site = Site::new();
        site.script("-O -n3", "exit $((STEPRUN_RANK % 2 * 5 + 1))").run().exits(6);
        site.script("-O -n2", "[ $STEPRUN_RANK = 0 ] || kill -SEGV $$")
            .run()
            .exits(139)
            .says(&["task 1", "SIGSEGV"]);
        site.script("", "kill -40 $$").run().exits(168).says(&["signal 40"]);
    });
}

#[test]
fn the_first_task_to_fail_is_named_with_its_step_gpu_and_cause() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        let script =
            "[ $STEPRUN_RANK = 1 ] && exit 3; until [ -s log ]; do sleep 0.02; done; exit 4";
        site.shell(&format!("steprun -l -O -n2 --gpus-per-task=1 sh -c '{script}' 2>log"))
            .run()
            .exits(4);
        assert_eq!(site.read("log"), "steprun: step 0 (sh): task 1 (GPU 1) exited with status 3\n");
    });
}

#[test]
fn kill_on_bad_exit_ends_the_rest_and_leaves_them_out_of_the_status() {
    isolated(|| {
        pair(&Site::new(), "-K", "exit 3", "trap 'echo told; exit 99' TERM")
            .exits(3)
            .says(&["task 0", "ending"]);
    });
}

#[test]
fn wait_ends_the_rest_after_the_first() {
    isolated(|| {
        pair(&Site::new(), "-W1", "exit 0", ":").exits(0).says(&["--wait", "1 task"]);
    });
}

#[test]
fn a_task_that_ignores_term_is_killed_after_the_grace_period() {
    isolated(|| {
        pair(&Site::new(), "-K --grace=1", "exit 3", "trap '' TERM").exits(3).says(&["--grace"]);
    });
}

#[test]
fn a_stopped_task_that_is_out_of_time_is_continued_and_told() {
    isolated(|| {
        let outcome = Site::new()
            .script(
                "-t 0:2 --grace=1000",
                "trap 'echo told; exit' TERM; kill -STOP $$; while :; do sleep 0.1; done",
            )
            .run();
        assert_eq!(outcome.exits(124).says(&["--time"]).stdout, "told\n");
        nothing_is_left();
    });
}

#[test]
fn the_time_limit_holds_against_a_task_that_stops_its_keeper() {
    isolated(|| {
        let site = Site::new();
        site.write("task", "kill -STOP $PPID; sleep 1000");
        site.shell("timeout -s KILL 60 steprun -t 0:1 --grace=0 sh task 2>log >&2")
            .run()
            .exits(124);
        assert!(site.read("log").contains("its keeper has not ended it"));
        nothing_is_left();
    });
}

#[test]
fn signal_warns_the_tasks_before_the_steps_or_the_slurm_jobs_time_is_up() {
    isolated(|| {
        let site = Site::new();
        let task = "trap 'echo saved; exit 0' USR2; sleep 1000 & wait";
        site.script("-O -n2 -t 10:03 --signal=USR2@600", task).run().prints(&["saved", "saved"]);
        site.write("task", task);
        site.shell("SLURM_JOB_END_TIME=$(($(date +%s) + 64)) steprun -t 60 --signal=12 sh task")
            .run()
            .prints(&["saved"]);
        for (flags, phrase) in [
            ("--signal=USR2", "give --time"),
            ("-t 1 --signal=USR2@120", "60 seconds are left"),
            ("-t 9 --signal=B:USR2", "leave them out"),
            ("-t 9 --signal=USR2@soon", "USR1@120"),
        ] {
            site.script(flags, "echo ran").run().is_refused(&[phrase]);
        }
    });
}

#[test]
fn the_time_limit_holds_while_nobody_reads_the_output() {
    isolated(|| {
        let site = Site::new();
        let mut step = site
            .steprun("-l -t 0:1 --grace=1 yes")
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        assert_eq!(step.wait().unwrap().code(), Some(124));
        nothing_is_left();
    });
}

#[test]
fn daemonised_grandchildren_end_with_the_step() {
    isolated(|| {
        for flags in ["", "-l", "-O -n3 --gres=gpu:1"] {
            let script = "setsid -f sh -c 'setsid sleep 1000 & touch up; sleep 1000'; until [ -e up ]; do sleep 0.02; done";
            let flags = format!("--grace=1 {flags}");
            Site::new().with_gpus(1).script(&flags, script).run().succeeds();
            nothing_is_left();
        }
    });
}

#[test]
fn a_child_that_the_shell_left_us_is_not_the_steps_to_end() {
    isolated(|| {
        let script = "exec steprun echo kept > >(cat >/dev/null; sleep 0.3; echo survived >&2)";
        Site::new().command("bash").args(["-c", script]).run().succeeds().says(&["survived"]);
    });
}

#[test]
fn a_service_stays_up_as_a_background_step() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let script = "steprun --overlap -J service sh -c 'trap \"echo stopped; exit\" TERM; echo $$ >pid; sleep 1000 & wait' &
            service=$!
            until [ -s pid ]; do sleep 0.02; done
            steprun --gres=gpu:1 sh -c 'kill -0 $(cat pid) && echo served'
            kill $service; wait";
        site.shell(script).run().prints(&["served", "stopped"]);
        nothing_is_left();
    });
}

/// Runs a step with `-K` whose task 0 fails, while task 1 runs `app` under a wrapper script.
/// `on_term` is what `app` does on `SIGTERM`.
fn fail_beside_wrapped_app(site: &Site, flags: &str, on_term: &str) -> support::Outcome {
    let wrapper = format!(
        "[ $STEPRUN_RANK = 1 ] && sh app '{on_term}'; until rm ready 2>&-; do sleep 0.02; done; exit 3"
    );
    site.script(&format!("-O -n2 -K {flags}"), &wrapper).run().exits(3)
}

#[test]
fn the_grace_period_is_for_the_program_under_a_wrapper_too() {
    isolated(|| {
        let site = Site::new();
        site.write("app", "trap \"$1\" TERM; touch ready; while :; do sleep 0.1; done");
        assert_eq!(
            fail_beside_wrapped_app(&site, "--grace=1000", "sleep 0.5; echo saved; exit").stdout,
            "saved\n"
        );
        fail_beside_wrapped_app(&site, "--grace=1", "").says(&["--grace"]);
        nothing_is_left();
    });
}

#[test]
fn the_time_limit_holds_while_nobody_reads_our_own_messages() {
    isolated(|| {
        let site = Site::new();
        for flags in ["-l", "--report"] {
            let mut step = site.shell(&format!("exec steprun {flags} -t 0:1 --grace=1 yes 2>&1"));
            assert_eq!(
                step.stdout(Stdio::piped()).spawn().unwrap().wait().unwrap().code(),
                Some(124)
            );
            nothing_is_left();
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_containers_init_and_a_process_that_joined_it_both_end() {
    isolated(|| {
        // The init of a PID namespace cannot be reaped before the namespace's other processes are.
        // The script orphans an init and one such process, so the tasks' supervisor, `stepkeeper`,
        // has to reap both.
        let script = "unshare -pf sleep 1000 & a=$!
            until init=$(pgrep -P $a -x sleep); do sleep 0.02; done
            nsenter -p -t $init sleep 1000 & b=$!
            until pgrep -P $b -x sleep; do sleep 0.02; done
            kill -KILL $a $b; wait";
        Site::new().with_gpus(1).script("--gres=gpu:1 --grace=0", script).run().succeeds();
        nothing_is_left();
    });
}

/// `strace` delays steprun after each `kill`, so that a task's background process leaves its
/// process group between two of steprun's `kill` calls.
#[test]
#[ignore = "needs root and strace"]
fn a_daemon_that_calls_setsid_while_it_is_being_killed_is_ended() {
    isolated(|| {
        let site = Site::new();
        site.write("task", "(until grep -q SIGKILL calls; do :; done; exec setsid sleep 1000) &");
        let slowly = "strace -f -o calls -e trace=kill,getpgid -e inject=kill:delay_exit=500000";
        site.shell(&format!("{slowly} steprun --grace=0 sh task")).run().succeeds();
        assert!(site.read("calls").contains("DELAYED"));
        nothing_is_left();
    });
}
