//! Tests of `--task-prolog` and `--task-epilog`, the programs that run before and after each task.

use support::{Run, Site};

fn with_hook(body: &str) -> Site {
    let site = Site::new().with_gpus(2);
    site.write("body", format!("#!/bin/sh\n{body}\n"));
    site.shell("install body hook").run().succeeds();
    site
}

#[test]
fn a_prolog_runs_in_its_tasks_place_and_shapes_its_environment() {
    let site = with_hook(
        "echo export SEEN=gpu $CUDA_VISIBLE_DEVICES; echo unset GONE; echo print hello; echo noise",
    );
    site.script("-l -O -n2 --gpus-per-task=1 --task-prolog=./hook", "echo $SEEN/$GONE")
        .env("GONE", "here")
        .run()
        .prints(&["0: hello", "0: gpu 0/", "1: hello", "1: gpu 1/"]);
}

#[test]
fn one_failed_prolog_starts_no_task() {
    with_hook("exit $STEPRUN_RANK")
        .steprun("-O -n2 --task-prolog=./hook echo ran")
        .run()
        .is_refused(&["task prolog 1", "status 1"]);
    Site::new().steprun("--task-epilog=./gone echo ran").run().exits(127);
}

#[test]
fn a_prolog_cannot_move_a_task_to_another_gpu() {
    let site = with_hook("echo export CUDA_VISIBLE_DEVICES=1");
    site.steprun("--gres=gpu:1 --task-prolog=./hook echo ran")
        .run()
        .is_refused(&["CUDA_VISIBLE_DEVICES"]);
}

#[test]
fn epilogs_run_after_failed_tasks_and_leave_the_status_alone() {
    let site = with_hook("cat mark$STEPRUN_RANK >>seen; exit 9");
    site.script("-O -n2 --task-epilog=./hook", "echo done >mark$STEPRUN_RANK; exit 3")
        .run()
        .exits(3)
        .says(&["task epilog"]);
    assert_eq!(site.read("seen"), "done\ndone\n");
}

#[test]
fn a_prolog_cannot_unset_what_is_no_name() {
    with_hook("echo unset =A")
        .steprun("--task-prolog=./hook echo ran")
        .run()
        .is_refused(&["\"=A\" is not the name of a variable"]);
}

#[test]
fn what_a_prolog_prints_outlasts_the_emptying_of_the_file() {
    let site = with_hook("echo print hello");
    site.write("log", "old\n");
    site.steprun("-o log --task-prolog=./hook echo ran").run().succeeds();
    assert_eq!(site.read("log"), "hello\nran\n");
}

#[test]
fn a_prologs_own_status_124_is_a_failure_like_any_other() {
    with_hook("exit 124").steprun("--task-prolog=./hook echo ran").run().is_refused(&["prolog"]);
}

#[test]
fn an_epilog_that_cannot_run_leaves_the_status_alone() {
    let site = Site::new();
    site.shell("echo '#!/gone' >hook; chmod +x hook").run().succeeds();
    site.steprun("--task-epilog=./hook true").run().succeeds().says(&["epilog", "interpreter"]);
}
