//! Tests of the placeholders in a sweep's command line (`{}` and `--placeholder`), and of the files
//! that the sweep's items write.

use support::{Outcome, Run, Site};

/// A line of a sweep's input that would make the file `oops` if a shell read it as code.
const HOSTILE: &str = "x; touch oops";

/// Runs a sweep over the lines of `list`, one item at a time.
fn sweep(site: &Site, list: &str, flags: &str, command: &[&str]) -> Outcome {
    site.write("list", list);
    site.steprun(&format!("--each-line=list --array=%1 {flags}")).args(command).run()
}

#[test]
fn an_item_that_a_shell_or_an_interpreter_would_read_as_code_is_refused_before_any_starts() {
    let site = Site::new();
    let list = format!("plain\n{HOSTILE}");
    let commands: [(&[&str], &str); 18] = [
        (&["sh", "-c", "echo {} >out"], r#"'echo "$STEPRUN_ITEM" >out'"#),
        (&["/bin/bash", "-o", "pipefail", "-euc", r#"echo "<{}>" >out"#], "<${STEPRUN_ITEM}>"),
        (&["bash", "-c", "-e", "--", "echo {} >out"], "$STEPRUN_ITEM"),
        (
            &["env", "A=1", "timeout", "9", "bash", "--norc", "-lc", "echo {} >out"],
            "${STEPRUN_ITEM:?}",
        ),
        (&["env", "-i", "sh", "-c", "echo {} >out"], r#"'echo "${STEPRUN_ITEM:?}" >out'"#),
        (&["env", "-i", "perl", "-e", "print '{}'"], "only if it is passed on"),
        (&["rbash", "-c", "echo {}"], "$STEPRUN_ITEM"),
        (&["sg", "no-such-group", "-c", "echo {} >out"], "$STEPRUN_ITEM"),
        (&["flock", "lock", "-c", "echo {} >out"], "$STEPRUN_ITEM"),
        (&["sbatch", "-n1", "--wrap=echo {}"], "$STEPRUN_ITEM"),
        (&["ssh", "-V", "-p", "22", "host", "ls", "{}"], r#"ls "${STEPRUN_ITEM@Q}""#),
        (&["python3.12", "-W", "ignore", "-uc", "print('{}')"], r#"os.environ["STEPRUN_ITEM"]"#),
        (&["python", "-cprint('{}')"], "os.environ"),
        (&["perl", "-Mstrict", "-lne", "print '{}'"], "$ENV{STEPRUN_ITEM}"),
        (&["node", "-pe", "'{}'"], "process.env.STEPRUN_ITEM"),
        (&["julia", "--project", "here", "--eval", "f(\"{}\")"], r#"ENV["STEPRUN_ITEM"]"#),
        (&["awk", "-F", ",", "/{}/"], "ENVIRON"),
        (&["sed", "-i", "s/a/{}/", "out"], "ENVIRON"),
    ];
    for (command, remedy) in commands {
        sweep(&site, &list, "", command).is_refused(&[
            "line 2 is not a plain word",
            HOSTILE,
            remedy,
        ]);
    }
    for item in ["$(id)", "`id`", "a b", "a'b", "a>b", "a*", "~", "a\\", "a\tb"] {
        sweep(&site, item, "", &["sh", "-c", "echo {} >out"]).is_refused(&["not a plain word"]);
    }
    sweep(&site, &list, "--placeholder=@@", &["sh", "-c", "echo @@ >out"])
        .is_refused(&["not a plain word"]);
    assert!(!site.path("oops").exists() && !site.path("out").exists());
}

#[test]
fn an_item_reaches_a_script_as_a_plain_word_an_argument_a_variable_or_the_whole_script() {
    let site = Site::new();
    sweep(&site, "a/é_1.png\nlr=1e-3", "", &["sh", "-c", "echo {}"])
        .prints(&["a/é_1.png", "lr=1e-3"]);
    sweep(&site, HOSTILE, "", &["sh", "-c", r#"echo "$1""#, "sh", "<{}>"])
        .prints(&["<x; touch oops>"]);
    sweep(&site, HOSTILE, "", &["sh", "-c", r#"echo "$STEPRUN_ITEM""#]).prints(&[HOSTILE]);
    site.write("script", r#"echo "$2""#);
    sweep(&site, HOSTILE, "", &["sh", "script", "-c", "<{}>"]).prints(&["<x; touch oops>"]);
    sweep(&site, "echo a; echo b", "", &["sh", "-c", "{}"]).prints(&["a", "b"]);
    assert!(!site.path("oops").exists());
}

#[test]
fn braces_that_may_mean_something_else_are_refused_and_another_mark_leaves_them_alone() {
    let site = Site::new();
    for word in [r#"{"opt":{}}"#, "{{}}", "${a:-{}}"] {
        sweep(&site, "a", "", &["echo", word])
            .is_refused(&["inside other braces", "--placeholder"]);
        sweep(&site, "a", "--placeholder=@@", &["echo", word, "@@"])
            .prints(&[&format!("{word} a")]);
    }
    for word in ["{1}", "{.}", "{/}", "{//}", "{/.}", "{#}", "{%}", "{2/.}", "{-1}", "{=s/a/b/=}"] {
        sweep(&site, "a", "", &["echo", &format!("{word}.out")])
            .is_refused(&[word, "GNU parallel"]);
    }
    for flag in ["-o {.}.out", "-J {#}", "-D {/}", "--export=A={1}"] {
        sweep(&site, "a", flag, &["true"]).is_refused(&["GNU parallel"]);
    }
    let unambiguous = r#"${1} ${#} {"a":1} {a,b} {lr} {0} { {}"#;
    sweep(&site, "a", "", &["echo", unambiguous]).prints(&[&unambiguous.replace("{}", "a")]);
    sweep(&site, "a", "--placeholder=", &["true"]).is_refused(&["it is empty"]);
    site.steprun("echo {{}} {1}").run().prints(&["{{}} {1}"]);
}

#[test]
fn a_placeholder_works_in_the_environment_the_directory_the_name_and_the_files() {
    let site = Site::new();
    let item = "1,B=2 '%a\\";
    let show = ["sh", "-c", r#"printf '%s|%s\n' "$A" "${B-unset}""#];
    sweep(&site, item, "--export=ALL,A=<{}>", &show).prints(&[&format!("<{item}>|unset")]);
    sweep(&site, "B=2", "--export=ALL,{}", &show).is_refused(&["only be in a variable's value"]);

    sweep(&site, &format!("{item}\nnone\n0\nsub/a"), "-o o/{} -e {}.err", &["echo", "{}"])
        .prints(&[]);
    for name in [item, "none", "0", "sub/a"] {
        assert_eq!(site.read(&format!("o/{name}")), format!("{name}\n"));
        assert!(site.path(&format!("{name}.err")).exists());
    }
    sweep(&site, "none\n0", "-i o/{}", &["cat"]).prints(&["none", "0"]);
    sweep(&site, "a\nb", "-J run-{} -o %x.out", &["echo", "{}"]).succeeds();
    assert_eq!(site.read("run-b.out"), "b\n");

    // A sweep's item whose working directory is missing fails without ending the sweep, even if it
    // is the first item or has to wait for a GPU.
    let site = site.with_gpus(1);
    site.write("list", "gone\nsub\nlost\no");
    let said = site.steprun("--each-line=list --gres=gpu:1 -D {} -o here echo {}").run();
    said.exits(125).says(&["cannot work in gone", "lines 1,3 failed"]);
    assert_eq!([site.read("sub/here"), site.read("o/here")], ["sub\n", "o\n"]);
}

#[test]
fn a_placeholder_in_a_multi_prog_file_is_refused() {
    let site = Site::new();
    site.write("table", "0 echo {}");
    site.steprun("--array=1-9 --multi-prog table")
        .run()
        .is_refused(&["table has {}", "after the file"]);
    site.steprun("--array=7 --placeholder=@@ --multi-prog table @@").run().prints(&["{} 7"]);
}

#[test]
fn neither_an_item_nor_a_name_leads_out_of_the_directory() {
    let site = Site::new();
    for (item, flag) in [
        ("../x", "-o d/{}.out"),
        ("..", "-e d/{}/out"),
        (".", "-o d/.{}/out"),
        (".", "-o d/.\\{}/out"),
        ("a/../../x", "-D d/{}"),
        (site.path("x").to_str().unwrap(), "-o {}.out"),
    ] {
        let said = sweep(&site, &format!("fine\n{item}"), flag, &["true"]);
        said.is_refused(&["line 2 would lead out of the directory"]);
    }
    assert!(!site.path("d").exists());

    site.steprun("-J .. -o d/%x/out echo plain").run().succeeds();
    sweep(&site, "..", "-J {} -o e/%x/out", &["echo", "item"]).succeeds();
    assert_eq!([site.read("d/__/out"), site.read("e/__/out")], ["plain\n", "item\n"]);
    assert!(!site.path("out").exists());
}

#[test]
fn two_items_are_never_given_one_file_to_empty() {
    let site = Site::new();
    for (list, flags) in
        [("a\nb\n./a", "-o {}.out"), ("a/b\nc\na_b", "-J {} -o %x"), ("a\nb\na", "-D {} -o out")]
    {
        sweep(&site, list, flags, &["true"])
            .is_refused(&["lines 1 and 3 would have the same file"]);
    }
    sweep(&site, "a\na", "-o {}-%a", &["echo", "{}"]).succeeds();
    assert_eq!([site.read("a-1"), site.read("a-2")], ["a\n"; 2]);
}

#[test]
fn an_items_file_has_its_last_try_and_earlier_ones_are_kept_beside_it() {
    let site = Site::new();
    let third_try_succeeds = "echo try $STEPRUN_ITEM_ATTEMPT; [ $STEPRUN_ITEM_ATTEMPT = 3 ]";
    site.write("r1.csv", "an earlier sweep\n");
    site.script("--array=1 --retries=2 -o r%a.csv", "echo try; false").run().exits(1);
    assert_eq!(site.read("r1.csv"), "try\n");

    site.script("--array=2 --retries=5 -o r{}.csv", third_try_succeeds).run().succeeds();
    site.steprun("--array=2 --joblog=new --resume -o r%a.csv echo resumed").run().succeeds();
    let files = ["r2.csv", "r2.csv.try1", "r2.csv.try2", "r2.csv.try3"].map(|name| site.read(name));
    assert_eq!(files, ["resumed\n", "try 1\n", "try 2\n", "try 3\n"]);

    site.script("--array=3 --retries=2 --open-mode=append -o r%a", third_try_succeeds)
        .run()
        .succeeds();
    assert_eq!(site.read("r3"), "try 1\ntry 2\ntry 3\n");

    // A sweep's item that cannot start leaves the output file of its earlier run in place.
    site.steprun("--array=2 --joblog=newer --resume -o r%a.csv -e /proc/version/%a true")
        .run()
        .exits(125);
    assert_eq!(site.read("r2.csv"), "resumed\n");
}

#[test]
fn a_step_inside_an_item_has_the_items_fields_and_all_items_have_one_array_id() {
    let site = Site::new();
    site.steprun("--array=1-3 steprun -o n%a.out echo {}").run().succeeds();
    assert_eq!([1, 2, 3].map(|index| site.read(&format!("n{index}.out"))), ["1\n", "2\n", "3\n"]);

    site.steprun("--array=1-3 -o d/%A_%a steprun -o d/%A_inner%a true").run().succeeds();
    site.shell("ls d | wc -l; ls d | cut -d_ -f1 | sort -u | wc -l").run().prints(&["6", "1"]);

    site.script("--array=1-2", "steprun --array=1-2 -o s/%A_%a echo").run().succeeds();
    site.shell("ls s | wc -l").run().prints(&["4"]);
}

#[test]
fn the_jobs_of_a_slurm_array_lose_none_of_their_sweeps_output() {
    let site = Site::new();
    for element in ["1", "2"] {
        let mut sweep = site.steprun("--array=1-2 -o sw-%A_%a.out -e sw-%a.err");
        sweep.args(["sh", "-c", "echo $SLURM_ARRAY_TASK_ID {} | tee /dev/fd/2"]);
        sweep.env("SLURM_ARRAY_JOB_ID", "40").env("SLURM_ARRAY_TASK_ID", element).run().succeeds();
    }
    site.shell("cat sw-*.out").run().prints(&["1 1", "1 2", "2 1", "2 2"]);
    site.shell("cat sw-*.err*").run().prints(&["1 1", "1 2", "2 1", "2 2"]);
    assert_eq!(site.read("sw-40_2_1.out"), "2 1\n");
}
