//! Tests of the file of `--multi-prog`, which gives each rank its own command.

use steprun::exec::launch::multi_prog::MultiProg;
use steprun_plan::limits::MAX_TASKS;
use support::{Outcome, Run, Site};

fn run(file: &str, extra: &str) -> Outcome {
    let site = Site::new();
    site.write("programs", file);
    site.steprun(&format!("-l -O -n4 --multi-prog programs {extra}")).run()
}

#[test]
fn each_rank_runs_its_line() {
    let file = "# who does what\n\n3,1  echo task %t is \\\n  offset %o\n0 printf '[%s]' '%t a' b\\ c $HOME # note\n* echo rest %o\n";
    let expected = [
        "0: [%t a][b c][$HOME][x]",
        "1: task 1 is offset 1 x",
        "2: rest 0 x",
        "3: task 3 is offset 0 x",
    ];
    run(file, "x").prints(&expected);
    run(&format!("\u{feff}{}", file.replace('\n', "\r\n")), "x").prints(&expected);
}

#[test]
fn words_are_split_and_unquoted_as_the_shell_does() {
    let site = Site::new();
    for words in [
        r#""{\"lr\":1}" "cost \$5" "\`" "a\\b" "a\nb" "it's" 'say "\$"' \"\'"#,
        r#"'' "" a""b a#b \# "a\\" '\' \\"#,
        "a\u{a0}b\tc\u{3000}d",
        "\"one \\\ntwo\" thr\\\nee # a comment does not go on \\",
    ] {
        let command = format!("printf [%s] {words}\n");
        site.write("programs", format!("0 {command}1 true"));
        let expected = site.shell(&command).run().succeeds().stdout;
        assert_eq!(site.steprun("-O -n2 --multi-prog programs").run().succeeds().stdout, expected);
    }
}

#[test]
fn a_latin_1_byte_passes_in_a_comment_and_is_refused_by_line_in_a_command() {
    let site = Site::new();
    site.write("programs", b"# caf\xe9\n0 echo ran # \xe9\n");
    site.steprun("--multi-prog programs").run().prints(&["ran"]);
    site.write("programs", b"\n0 echo caf\xe9\n");
    site.steprun("--multi-prog programs").run().is_refused(&["line 2", "UTF-8"]);
}

#[test]
fn a_wrong_file_starts_nothing() {
    let faults: &[(&str, &[&str])] = &[
        ("0-1 echo a", &["no program for rank 2-3"]),
        ("0-3 echo a\n2 echo b", &["line 2", "rank 2 already"]),
        ("0-4000000000 echo a", &["line 1", "no rank 4"]),
        ("0, 1 echo a", &["line 1", "no spaces"]),
        ("* echo a\n0 echo b", &["line 2", "last"]),
        ("\n0-3", &["line 2", "no program"]),
        ("* echo 'a", &["never closed"]),
    ];
    for (file, phrases) in faults {
        run(file, "").is_refused(phrases);
    }
    assert_eq!(run("0-2 echo a\n3 no-such-program", "").exits(127).stdout, "");
}

#[test]
fn a_line_may_list_each_of_the_most_ranks() {
    let ranks: Vec<String> = (0..MAX_TASKS).rev().map(|rank| rank.to_string()).collect();
    let file = MultiProg::parse("file", &(ranks.join(",") + " echo %o"), MAX_TASKS).unwrap();
    assert_eq!(file.command(0), ["echo", "65535"]);
}
