//! Tests of what a newcomer meets first: the help text, and the advice that steprun gives when a
//! command is written as if a shell would run it.

use clap::CommandFactory;
use support::{Run, Site};

/// Returns the help that `command` prints on a screen of 80 columns.
fn help_of(mut command: std::process::Command) -> String {
    command.env("COLUMNS", "80").run().succeeds().stdout
}

#[track_caller]
fn assert_fits_a_screen_and_starts_with_examples(help: &str, example: &str) {
    let lines: Vec<&str> = help.lines().collect();
    assert!(lines.len() <= 24, "{} lines:\n{help}", lines.len());
    assert!(lines.iter().all(|line| line.chars().count() <= 80), "{help}");
    assert_eq!(lines[2], "Examples:", "{help}");
    assert!(lines[3].trim_start().starts_with(example), "{help}");
}

#[test]
fn short_help_fits_a_screen_and_starts_with_examples() {
    let site = Site::new();
    assert_fits_a_screen_and_starts_with_examples(&help_of(site.steprun("-h")), "steprun -G1");
    assert_fits_a_screen_and_starts_with_examples(&help_of(site.stepctl("-h")), "stepctl gpus");
    let stepctl = steprun::cli::stepctl::Stepctl::command();
    for subcommand in stepctl.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        let name = subcommand.get_name();
        let help = help_of(site.stepctl(&format!("{name} -h")));
        assert_fits_a_screen_and_starts_with_examples(&help, &format!("stepctl {name}"));
    }
}

#[test]
fn long_help_has_every_flag() {
    let site = Site::new();
    let mut commands = vec![(steprun::cli::steprun::command(), site.steprun("--help"))];
    for subcommand in steprun::cli::stepctl::Stepctl::command().get_subcommands() {
        let words = format!("{} --help", subcommand.get_name());
        commands.push((subcommand.clone(), site.stepctl(&words)));
    }
    for (definition, command) in commands {
        let help = help_of(command);
        for flag in definition.get_arguments().filter(|flag| !flag.is_hide_set()) {
            if let Some(long) = flag.get_long() {
                assert!(help.contains(&format!(" --{long}")), "no --{long} in:\n{help}");
            }
        }
    }
}

#[test]
fn the_flags_in_the_short_help_exist() {
    let help = help_of(Site::new().steprun("-h"));
    let steprun = steprun::cli::steprun::command();
    let rows: Vec<&str> = help.lines().filter(|line| line.trim_start().starts_with('-')).collect();
    assert!(rows.len() >= 10, "{help}");
    for row in rows {
        let long = row.split_once("--").unwrap().1.split(' ').next();
        let short = row.strip_prefix("  -").and_then(|rest| rest.chars().next());
        let flag = steprun.get_arguments().find(|flag| flag.get_long() == long);
        assert_eq!(flag.map(|flag| flag.get_short()), Some(short), "{row}");
    }
}

#[test]
fn a_time_limit_may_have_units() {
    let site = Site::new();
    let listed = site.steprun("--time=1h30m stepctl steps --json").run().json();
    let seconds_left = listed["steps"][0]["seconds_left"].as_u64().unwrap();
    assert!((5000..=5400).contains(&seconds_left), "{listed}");
    site.steprun("--time=1h30 true").run().is_refused(&["1h30m", "HH:MM:SS"]);
}

#[test]
fn a_command_that_is_written_for_a_shell_gets_a_remedy_that_fits() {
    let cases: [(&[&str], &str); 7] = [
        (&["python train.py"], "leave out the quotes: python train.py\n"),
        (&["./train --lr 0.1"], "leave out the quotes: ./train --lr 0.1\n"),
        (&["cd /data && echo 'a b'"], r"write: sh -c 'cd /data && echo '\''a b'\'''"),
        (&["FOO=1", "true"], "before steprun: FOO=1 steprun ...\n"),
        (&["PYTHONPATH=/opt/lib", "true"], "before steprun: PYTHONPATH=/opt/lib steprun ...\n"),
        (&["FOO=1 ./train"], "write: sh -c 'FOO=1 ./train'\n"),
        (&["CUDA_VISIBLE_DEVICES=1", "true"], "to choose the GPUs, use --gpu-list\n"),
    ];
    let site = Site::new();
    for (words, remedy) in cases {
        let refused = site.steprun("").args(words).run().exits(127).says(&[remedy]);
        assert!(!refused.stderr.contains("put ./ first"), "{refused:?}");
    }
}
