//! Tests of sweeps over a grid of parameters (`--param`, `--param-file`), and over a file of
//! commands (`--each-line` with no command).

use std::process::{Command, Stdio};

use serde_json::{Value, json};
use support::{Outcome, Run, Site, eventually, isolated, other_processes};

use crate::lines;

/// Runs a sweep whose parameters come from a CSV file with this text, one item at a time. Each of
/// the sweep's items prints its values.
fn run_table(site: &Site, csv: impl AsRef<[u8]>) -> Outcome {
    site.write("grid.csv", csv);
    site.steprun("--param-file=grid.csv --array=%1 echo {lr}|{name}").run()
}

#[test]
fn a_grid_runs_every_combination_with_each_value_as_it_was_typed() {
    let site = Site::new();
    let said = site
        .steprun("--param lr=1e-3,0.10 --param seed=007-009:2 --array=%1 echo {lr} {seed}")
        .run();
    assert_eq!(lines(said), ["1e-3 007", "1e-3 009", "0.10 007", "0.10 009"]);

    site.steprun(r#"--param x=-1,"64,64","1-3","",{x},2026-01-02 echo <{x}>"#).run().prints(&[
        "<-1>",
        "<64,64>",
        "<1-3>",
        "<>",
        "<{x}>",
        "<2026-01-02>",
    ]);
    site.steprun("--param a=1-3 --param b=x,y --array=2,5 echo {a}{b}").run().prints(&["1y", "3x"]);
}

#[test]
fn an_items_values_are_in_its_variables_its_files_its_labels_and_the_job_log() {
    let site = Site::new();
    let script = r#"echo "$STEPRUN_PARAM_BATCH_SIZE|$STEPRUN_ITEM|$RATE|${PWD##*/}|$(cat)""#;
    site.shell("mkdir in8 && echo input >in8/0.1.txt").run().succeeds();
    let flags = "--param lr=0.1 --param batch-size=8 --joblog=log -l --export=ALL,RATE={lr} \
        -D in{batch-size} -J run{lr} -i {lr}.txt -o %x-{batch-size}.out";
    site.script(flags, script).run().succeeds();
    assert_eq!(
        site.read("in8/run0.1-8.out"),
        "[1 lr=0.1 batch-size=8] 0: 8|lr=0.1 batch-size=8|0.1|in8|input\n"
    );
    let logged: Value = serde_json::from_str(&site.read("log")).unwrap();
    assert_eq!(logged["params"], json!({"lr": "0.1", "batch-size": "8"}));
}

#[test]
fn a_bad_or_absurd_grid_is_refused_before_any_item_starts() {
    let site = Site::new();
    for (flags, cause) in [
        ("--param a=1-1000 --param b=1-1000 --param c=1,2", "1000 by 1000 by 2 is past the limit"),
        ("--param a=1-99999999999999999999999", "the limit is 1000000 items"),
        ("--param a=0-4000000000", "the limit is 1000000 items"),
        ("--param a", "there is no = after the name"),
        ("--param a=", "a value is missing"),
        ("--param a=1, 2", "the list must have no spaces"),
        ("--param a=5-1", "from 5 to 1 has no value"),
        ("--param a=1-3,2", "the value 2 is given twice"),
        ("--param a=\"1", "a double quote is not closed"),
        ("--param 1=a", "starts with a letter"),
        ("--param a=1 --param a=2", "the parameter a is given twice"),
        ("--param a-b=1 --param A_B=2", "would both be in STEPRUN_PARAM_A_B"),
        ("--param a=1,2 --array=3", "picks item 3, out of 2 items"),
        ("--param a=1 --each-line=-", "cannot be used with"),
        ("--param-file=gone", "cannot read gone"),
    ] {
        site.steprun(&format!("{flags} touch started")).run().is_refused(&[cause]);
    }
    assert!(!site.path("started").exists());
}

fn grid_with_an_unsafe_name(site: &Site) -> Command {
    site.steprun("--param lr=0.1 --param name=a,../b;c")
}

#[test]
fn a_parameters_value_stays_text_and_unclear_braces_are_refused() {
    let site = Site::new();
    grid_with_an_unsafe_name(&site).args(["sh", "-c", "echo {lr} {name}"]).run().is_refused(&[
        "{name} of item 2 is not a plain word",
        r#"'echo "$STEPRUN_PARAM_LR" "$STEPRUN_PARAM_NAME"'"#,
    ]);
    grid_with_an_unsafe_name(&site)
        .args(["python3", "-c", "print('{name}')"])
        .run()
        .is_refused(&[r#"os.environ["STEPRUN_PARAM_NAME"]"#]);
    grid_with_an_unsafe_name(&site).args(["sh", "-c", "echo {lr}"]).run().prints(&["0.1", "0.1"]);
    grid_with_an_unsafe_name(&site)
        .args(["-o", "d/{name}", "true"])
        .run()
        .is_refused(&["item 2 would lead out"]);
    grid_with_an_unsafe_name(&site)
        .args(["-o", "{lr}.out", "true"])
        .run()
        .is_refused(&["items 1 and 2 would have the same"]);
    grid_with_an_unsafe_name(&site)
        .args(["--export={lr}=1", "true"])
        .run()
        .is_refused(&["only be in a variable's value"]);

    for (word, cause) in [
        ("{}", "does not say which parameter"),
        ("{nmae}", "{nmae} is not a parameter"),
        ("${lr}", "may mean the shell's variable"),
        ("{{lr}}", "has double braces"),
        ("{1}", "GNU parallel"),
    ] {
        grid_with_an_unsafe_name(&site)
            .args(["echo", word])
            .run()
            .is_refused(&[cause, "placeholders are {lr} {name}"]);
    }
    site.steprun(r#"--param lr=1 echo {"lr":{lr}} ${HOME}"#).run().prints(&[r#"{"lr":1} ${HOME}"#]);
    site.steprun("--param lr=1 --placeholder=@@ echo {lr} {} @@lr@@").run().prints(&["{lr} {} 1"]);
    site.steprun("--param lr=1 --placeholder=@@ echo @@rl@@")
        .run()
        .is_refused(&["@@ is not around the name of a parameter"]);
}

#[test]
fn a_file_as_a_spreadsheet_saves_it_gives_the_same_items_as_a_clean_one() {
    let site = Site::new();
    for csv in [
        "lr,name\n1e-3,007\n0.10,\"a, \"\"b\"\"\"\n",
        "\u{feff}lr;name\r\n1e-3;007\r\n0.10;\"a, \"\"b\"\"\"\r\n",
        "lr\tname\r1e-3\t007\r0.10\ta, \"b\"",
        "\"name\",\"lr\"\n\n\"007\",\"1e-3\"\n,\n\"a, \"\"b\"\"\",\"0.10\"\n,\n,\n",
        "Runs for Monday, by Ada;;;\n;;;\n;lr;name;\n;1e-3;007;\n;0.10;\"a, \"\"b\"\"\";\n",
        "sep=;\nlr; name\n1e-3; 007\n0.10; a, \"b\"\n",
    ] {
        assert_eq!(lines(run_table(&site, csv)), ["1e-3|007", "0.10|a, \"b\""], "{csv:?}");
    }
    run_table(&site, "Monday,\nlr,name\n1,a").says(&["the header of grid.csv is line 2"]);
    run_table(&site, "lr,name\n1, a ").prints(&["1| a "]);
    run_table(&site, "lr;name\n0,1;a").prints(&["0,1|a"]).says(&["gets as it is, with its comma"]);

    site.write("grid.csv", "Model name\nsmall\nlarge\n");
    let mut both = site.steprun("--param-file=grid.csv --param seed=1-2 --array=%1");
    let said = both.args(["echo", "{Model name} {seed}"]).run();
    assert_eq!(lines(said), ["small 1", "small 2", "large 1", "large 2"]);
}

#[test]
fn a_file_that_cannot_be_read_with_certainty_is_refused_with_its_line() {
    let site = Site::new();
    let cases: [(&[u8], &str); 11] = [
        (b"", "grid.csv is empty"),
        (b"lr,name\n", "no row below its header"),
        (b"0.1,a\n0.2,b\n", "line 1 of grid.csv must name the columns"),
        (b"lr,name\r\n\r\n1,a\r\n2\r\n", "line 4 of grid.csv has no name"),
        (b"lr,name\n0,1,a\n", "line 2 of grid.csv has a value in column 3"),
        (b",lr,name\n0,1,a\n", "column 1, which has no name"),
        (b"lr,name\n1,\"a\n2,b\n", "line 2 of grid.csv has a double quote that is not closed"),
        (b"lr,name\n1,a\n2,caf\xe9\n", "line 3 of grid.csv is not text in UTF-8"),
        (b"PK\x03\x04\x14\0\0\0", "save the file as \"CSV UTF-8\""),
        (b"lr,name\n1,a\n2,b\n1,a\n", "lines 2 and 4 of grid.csv are the same"),
        (b"lr,name,lr\n1,a,2\n", "the parameter lr is given twice"),
    ];
    for (csv, cause) in cases {
        run_table(&site, csv).is_refused(&[cause]);
    }
}

#[test]
fn a_grid_that_is_killed_extended_and_resumed_runs_exactly_what_had_not_succeeded() {
    isolated(|| {
        let site = Site::new();
        // In the sweep's first run, its item (b, 1) fails, and the sweep is killed while item (b,
        // 3) runs.
        site.write(
            "item",
            "echo $1$2 >>ran; echo $1$2
            [ -e again ] || case $1$2 in b1) exit 1 ;; b3) touch stuck; exec sleep 600 ;; esac",
        );
        let flags = "--array=%1 --joblog=log --resume -o out/%a sh item {model} {seed}";
        let mut first = site.steprun(&format!("--param model=a,b,c --param seed=1-4 {flags}"));
        let mut sweep = first.stderr(Stdio::null()).spawn().unwrap();
        eventually("item (b, 3) runs", || site.path("stuck").exists());
        sweep.kill().unwrap();
        sweep.wait().unwrap();
        eventually("the item has ended", || other_processes().is_empty());
        assert_eq!(site.read("ran").replace('\n', " "), "a1 a2 a3 a4 b1 b2 b3 ");

        site.write("again", "");
        site.write("ran", "");
        let extended = format!("--param model=a,b,c --param seed=1-5 {flags}");
        site.steprun(&extended).run().succeeds();
        assert_eq!(site.read("ran").replace('\n', " "), "a5 b1 b3 b4 b5 c1 c2 c3 c4 c5 ");
        // Adding values to the sweep's parameters has not renumbered its item (b, 2), or given that
        // item's output file to another item.
        assert_eq!(site.read("out/6"), "b2\n");
        site.shell("cat out/? out/?? | sort -u | wc -l").run().prints(&["15"]);

        let reordered = format!("--param seed=5,1-4 --param model=c,b,a {flags}");
        site.steprun(&reordered).run().succeeds().says(&["15 of 15 items done"]);
    });
}

fn resume_commands(site: &Site, commands: &str) -> Outcome {
    site.write("jobs.txt", commands);
    site.steprun("--each-line=jobs.txt --array=%1 --joblog=log --resume").run()
}

#[test]
fn with_no_command_each_line_is_a_shell_command_and_a_mended_file_resumes() {
    let site = Site::new();
    let said = resume_commands(
        &site,
        "\u{feff}# Monday\r\nA={} ; echo \"$A\" | cat\r\n\r\n  # no\r\necho b\r\n-x\r\n",
    );
    assert_eq!(said.exits(127).says(&["line 6 failed", "line 6: -x"]).stdout, "{}\nb\n");
    let mended = "echo new\nA={} ; echo \"$A\" | cat\necho b\necho b\necho mended";
    assert_eq!(lines(resume_commands(&site, mended)), ["new", "b", "mended"]);
    resume_commands(&site, mended).prints(&[]);

    resume_commands(&site, "echo a\u{a0}b").says(&["line 1 has a no-break space"]);
    resume_commands(&site, "echo a \\\n  b\n")
        .is_refused(&["line 1 of jobs.txt ends with a backslash"]);
    site.write("jobs.txt", "stepctl steps");
    assert!(site.steprun("--each-line=jobs.txt").run().succeeds().stdout.contains("jobs.txt"));
}

fn logged_grid(site: &Site, flags: &str) -> Outcome {
    let mut grid = site.steprun(&format!("--param x=1,2 --joblog=log {flags}"));
    grid.args(["test", "{x} y", "=", "1 y"]).run()
}

#[test]
fn a_dry_run_lists_the_commands_that_are_left_to_run() {
    let site = Site::new();
    let listed = logged_grid(&site, "--dry-run").succeeds().stdout;
    assert!(
        listed.ends_with("item 1: test '1 y' = '1 y'\nitem 2: test '2 y' = '1 y'\n"),
        "{listed}"
    );
    assert!(!site.path("log").exists());

    logged_grid(&site, "").exits(1).says(&["item 2: x=2"]);
    assert_eq!(
        logged_grid(&site, "--resume --dry-run --json").json()["items"],
        json!([{"index": 2, "item": "x=2", "params": {"x": "2"}, "command": ["test", "2 y", "=", "1 y"]}])
    );
}

#[test]
fn a_table_that_could_be_read_in_two_ways_is_refused() {
    let site = Site::new();
    for (text, cause) in [
        ("prompt\na cat\nsunset, oil painting\ncity, at night\n", "or name the only column"),
        ("prompt\na cat\nsunset; oil painting\ncity; at night\n", "or name the only column"),
        ("lr, name\n0.1, \"a b\"\n", "a space before a quoted value"),
    ] {
        site.write("grid.csv", text);
        site.steprun("--param-file=grid.csv true").run().is_refused(&[cause]);
    }
    site.write("grid.csv", "prompt\n\"sunset, oil painting\"\n");
    let step = "--param-file=grid.csv printenv STEPRUN_PARAM_PROMPT";
    site.steprun(step).run().prints(&["sunset, oil painting"]);
}
