//! Tests of what steprun does with a step's processes that are still running when the last task has
//! ended.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use support::{Run, Site, eventually, isolated};

use crate::nothing_is_left;

#[test]
fn a_process_substitution_finishes_its_output() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        site.write("packs", "seq 300000 > >(gzip >r.gz)");
        site.write("logs", "exec > >(sleep 0.5; tee log); echo last words");
        for flags in ["", "--gres=gpu:1", "-l"] {
            assert_eq!(site.steprun(&format!("{flags} bash packs")).run().succeeds().stderr, "");
            site.shell("zcat r.gz | wc -l; rm r.gz").run().prints(&["300000"]);
            let shown = site.steprun(&format!("{flags} bash logs")).run().succeeds().stdout;
            assert!(shown.ends_with("last words\n"), "{shown}");
            site.shell("cat log; rm log").run().prints(&["last words"]);
        }
    });
}

#[test]
fn one_that_sleeps_has_the_whole_grace_period_and_then_gets_term() {
    isolated(|| {
        let site = Site::new();
        site.script("--grace=1000", "(sleep 8; echo saved) &")
            .run()
            .prints(&["saved"])
            .says(&["waiting for what the tasks left running (sh, sleep), for up to 1000 s"]);
        let daemon = "setsid sh -c 'trap \"echo told; exit\" TERM; touch up; sleep 1000 & wait' &
            until [ -e up ]; do sleep 0.01; done";
        site.script("--grace=3", daemon)
            .run()
            .prints(&["told"])
            .says(&["ending what the tasks left running (sh, sleep)"]);
        nothing_is_left();
    });
}

#[test]
fn one_that_ignores_term_is_killed_and_named() {
    isolated(|| {
        Site::new()
            .script("--grace=1", "trap '' TERM; sleep 1000 & exit 3")
            .run()
            .exits(3)
            .says(&["ending what the tasks left", "killing", "(sleep)", "--grace"]);
        nothing_is_left();
    });
}

#[test]
fn a_daemon_of_a_step_that_is_out_of_time_gets_term() {
    isolated(|| {
        let site = Site::new();
        site.write("daemon", "trap 'echo told; exit' TERM; sleep 1000 & wait");
        let outcome = site.script("-t 0:2 --grace=1000", "setsid sh daemon & sleep 1000").run();
        assert_eq!(outcome.exits(124).stdout, "told\n");
    });
}

#[test]
fn a_program_whose_wrapper_died_of_a_passed_signal_saves_its_work() {
    isolated(|| {
        let site = Site::new();
        site.write("app", "trap 'sleep 1; echo saved; exit' TERM; touch up; sleep 1000 & wait");
        let mut step = site.script("-o log", "sh app; :").spawn().unwrap();
        eventually("it runs", || site.path("up").exists());
        kill(Pid::from_raw(step.id() as i32), Signal::SIGTERM).unwrap();
        assert_eq!(step.wait().unwrap().code(), Some(143));
        assert_eq!(site.read("log"), "saved\n");
    });
}

#[test]
fn an_epilog_finds_the_tasks_output_whole_and_the_prologs_daemon_alive() {
    isolated(|| {
        let site = Site::new();
        site.write("prolog.txt", "#!/bin/sh\nsleep 1000 & echo $! >pid");
        site.write("epilog.txt", "#!/bin/sh\nkill $(cat pid) && cat late");
        site.shell("install prolog.txt prolog; install epilog.txt epilog").run().succeeds();
        let hooks = "--task-prolog=./prolog --task-epilog=./epilog";
        let outcome = site.script(hooks, "{ sleep 0.5; echo whole >late; } &").run();
        assert_eq!(outcome.succeeds().stderr, "whole\n");
    });
}
