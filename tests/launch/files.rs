//! Tests of the flags for the tasks' output files: `-o`, `-e` and `--open-mode`.

use support::{Run, Site};

const BOTH: &str = "echo out$STEPRUN_RANK; echo err$STEPRUN_RANK >&2";

#[test]
fn a_pattern_gives_each_task_its_own_files() {
    let site = Site::new();
    site.write("job.json", r#"{"job": "4711"}"#);
    site.script("--allocation job.json -O -n2 -J a/b -o %x-%J-%3t.%n%% -e %6j-%s-%t.err", BOTH)
        .run()
        .prints(&[]);
    assert_eq!(site.read("a_b-4711.0-001.0%"), "out1\n");
    assert_eq!(site.read("004711-0-0.err"), "err0\n");
}

#[test]
fn errors_follow_the_output_and_tasks_share_a_file_without_loss() {
    let site = Site::new();
    for (flags, expected) in
        [("", "err0 err1 out0 out1"), ("-l", "0: err0 0: out0 1: err1 1: out1")]
    {
        site.script(&format!("-O -n2 -o log {flags}"), BOTH).run().prints(&[]);
        assert_eq!(site.shell("sort log | xargs").run().stdout.trim(), expected);
    }
}

#[test]
fn a_file_is_emptied_unless_the_mode_is_append() {
    let site = Site::new();
    site.write("log", "a much longer line\n");
    site.steprun("-o log echo one").run().succeeds();
    site.steprun("-o log --open-mode=append echo two").run().succeeds();
    assert_eq!(site.read("log"), "one\ntwo\n");
}

#[test]
fn a_rank_or_none_chooses_whose_output_is_shown() {
    let site = Site::new();
    assert_eq!(site.script("-O -n3 -o 1 -e none", BOTH).run().prints(&["out1"]).stderr, "");
    assert_eq!(site.script("-O -n3 -l -o none -e 2", BOTH).run().prints(&[]).stderr, "2: err2\n");
    site.steprun("-O -n3 -o 3 true").run().is_refused(&["no rank 3", "./3"]);
}

#[test]
fn a_backslash_turns_fields_off_and_an_unknown_field_is_refused() {
    let site = Site::new();
    site.steprun(r"-o \%t echo hi").run().succeeds();
    assert_eq!(site.read("%t"), "hi\n");
    site.steprun("-o out.%q true").run().is_refused(&["%q", "%%"]);
    site.steprun(r"-o \ true").run().is_refused(&["--output", "the file name is empty"]);
    site.steprun("-e out% true").run().is_refused(&["--error"]);
    site.steprun("-o /proc/logs/out true").run().is_refused(&["logs/out", "cannot be made"]);
    site.shell("mkfifo fifo; steprun -o fifo true").run().is_refused(&["start its reader"]);
}

#[test]
fn unbuffered_output_is_a_terminal_that_changes_no_byte() {
    let outcome = Site::new().script("-u", r"test -t 1 && printf 'a\nb\r\003'").run();
    assert_eq!(outcome.succeeds().stdout, "a\nb\r\u{3}");
}

#[test]
fn naming_one_of_our_own_streams_does_not_empty_the_log_behind_it() {
    let site = Site::new();
    for flags in ["-e /dev/stdout", "-o /dev/stderr", "-o /dev/fd/5"] {
        let script =
            format!("exec >log 2>&1 5>&1; echo a; steprun {flags} sh -c 'echo b >&2'; echo c");
        site.shell(&script).run().succeeds();
        assert_eq!(site.read("log"), "a\nb\nc\n", "{flags}");
    }
}

#[test]
fn with_no_manager_no_step_empties_anothers_file() {
    for pattern in ["run-%j", "%x-%j", "%A_%a", "%J"] {
        let site = Site::new();
        // Removing the state directory makes step ids start again, as after a reboot or on another
        // machine.
        let script = format!(
            "mkdir out; for boot in 1 2; do rm -rf state
               for i in 1 2 3; do steprun -o out/{pattern} echo $boot$i & done; wait
             done; cat out/*"
        );
        site.shell(&script).run().prints(&["11", "12", "13", "21", "22", "23"]);
    }
    let site = Site::new();
    site.script("-O -n2 -o %j.out -e %j.err%t", BOTH).run().succeeds();
    site.shell("set -- 0-*.out; cat ${1%.out}.*").run().prints(&["out0", "out1", "err0", "err1"]);
}
