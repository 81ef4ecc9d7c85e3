//! Tests that `stepctl rerun` runs the step that was asked for, in the directory that the step was
//! started from.

use support::{Outcome, Run, Site};

/// Runs `script` with the test's directory as `HOME`, so that `stepctl rerun` finds no detached
/// step of the person who runs the tests.
fn run(site: &Site, script: &str) -> Outcome {
    site.shell(script).env("HOME", site.path("")).run()
}

#[test]
fn a_relative_chdir_is_applied_once() {
    let site = Site::new();
    run(&site, "mkdir -p sub/sub").succeeds();
    let first = site.steprun("-D sub pwd").run().succeeds().stdout;
    assert_eq!(run(&site, "stepctl rerun 0").succeeds().stdout, first);
}

#[test]
fn a_step_that_removed_its_directory_can_be_rerun_once_the_directory_is_back() {
    let site = Site::new();
    run(&site, "mkdir scratch; cd scratch; steprun rmdir ../scratch").succeeds();
    run(&site, "mkdir scratch; stepctl rerun 0 && ! test -e scratch").succeeds();
}

#[test]
fn the_name_of_one_item_does_not_rerun_the_whole_sweep() {
    let site = Site::new();
    site.steprun("--array=1-3 -J run-{} true").run().succeeds();
    run(&site, "stepctl rerun run-2").is_refused(&["an item of sweep 0"]);
    site.steprun("--array=1-2 -J grid echo {}").run().succeeds();
    assert_eq!(run(&site, "stepctl rerun grid").succeeds().sorted_lines(), ["1", "2"]);
}

#[test]
fn a_sweep_whose_items_came_from_a_stream_is_refused() {
    for (sweep, flag) in [
        ("echo old | steprun --each-line=- echo {}", "--each-line"),
        ("echo old | steprun --async --each-line - echo {}; stepctl wait 0", "--each-line"),
        ("echo old | steprun --each-line=/dev/stdin echo {}", "--each-line"),
        ("echo old | steprun --each-line=/dev/fd/5 echo {} 5<&0", "--each-line"),
        ("mkfifo pipe; echo old >pipe & steprun --each-line=pipe echo {}", "--each-line"),
        ("printf 'x\\nold\\n' | steprun --param-file=- echo {x}", "--param-file"),
    ] {
        let site = Site::new();
        run(&site, sweep).succeeds();
        let remedy = format!("stepctl rerun 0 -- {flag}=FILE");
        let rerun = run(&site, "echo new | stepctl rerun 0");
        rerun.is_refused(&["cannot be read again", &remedy]);
    }
}

#[test]
fn a_sweep_that_read_standard_input_is_rerun_with_the_input_that_the_user_names() {
    let site = Site::new();
    run(&site, "echo old | steprun --each-line=- echo {}").prints(&["old"]);
    site.write("list", "kept\n");
    run(&site, "stepctl rerun 0 -- --each-line=list").prints(&["kept"]);
    run(&site, "echo new | stepctl rerun 0 -- --each-line=-").prints(&["new"]);
}

#[test]
fn a_step_whose_programs_came_from_standard_input_is_refused() {
    let site = Site::new();
    run(&site, "echo '0 echo old' | steprun --multi-prog /dev/stdin").prints(&["old"]);
    let rerun = run(&site, "echo '0 echo new' | stepctl rerun 0");
    rerun.is_refused(&["--multi-prog from /dev/stdin", "by hand"]);
}
