//! Tests that the manual says what the programs do: its examples run, and its man pages match the
//! flags.

use std::fs;
use std::os::unix::process::CommandExt;

use clap::{Command, CommandFactory};
use clap_mangen::Man;
use support::{NOBODY, Outcome, Run, Site, is_root, isolated, project};

/// The line in a man page after which nothing is generated from the flags.
const BY_HAND: &str = ".\\\" DESCRIPTION, and the sections from here on, are written by hand.\n";

/// Returns a man page's section DESCRIPTION, which is written by hand.
fn description(page: &str) -> &str {
    let Some(start) = page.find(".SH DESCRIPTION\n") else { return "" };
    &page[start..=start + page[start..].find("\n.SH ").unwrap()]
}

fn synopsis(command: &Command) -> String {
    command.clone().render_usage().to_string().replace("Usage: ", "")
}

/// Returns the part of a man page that is generated from the program's flags, with `description` in
/// it.
fn generated(mut command: Command, description: &str) -> String {
    command = command.disable_help_subcommand(true);
    command.build();
    let mut page = Vec::new();
    let man =
        Man::new(command.clone()).manual("steprun manual").source("steprun").date("2026-12-25");
    for section in [Man::render_title, Man::render_name_section] {
        section(&man, &mut page).unwrap();
    }
    page.extend(format!(".SH SYNOPSIS\n{}\n{description}", synopsis(&command)).bytes());
    man.render_options_section(&mut page).unwrap();
    for subcommand in command.get_subcommands().filter(|command| !command.is_hide_set()) {
        let mut options = Vec::new();
        Man::new(subcommand.clone()).render_options_section(&mut options).unwrap();
        let name = subcommand.get_name();
        let about = subcommand.get_about().unwrap();
        let title = name.to_uppercase();
        let usage = synopsis(subcommand);
        let heading = format!(".SH \"STEPCTL {title}\"\n{usage}\n.PP\n{about}.\n");
        page.extend(String::from_utf8(options).unwrap().replace(".SH OPTIONS\n", &heading).bytes());
    }
    // clap_mangen starts every section with the same two lines, which define the apostrophe. Keep
    // only the first copy.
    let page = String::from_utf8(page).unwrap();
    let preamble: String = page.split_inclusive('\n').take(2).collect();
    preamble.clone() + &page.replace(&preamble, "")
}

#[test]
fn the_man_pages_match_the_flags() {
    let programs = [steprun::cli::steprun::command(), steprun::cli::stepctl::Stepctl::command()];
    for command in programs {
        let path = project(&format!("man/{}.1", command.get_name()));
        let page = fs::read_to_string(&path).unwrap();
        let expected =
            generated(command, description(&page)) + BY_HAND + page.split_once(BY_HAND).unwrap().1;
        if std::env::var_os("UPDATE_MAN").is_some() {
            fs::write(&path, expected).unwrap();
        } else {
            assert!(
                page == expected,
                "{} has drifted: run UPDATE_MAN=1 cargo test --test manual",
                path.display()
            );
        }
    }
}

/// Returns each command in a page's `console` blocks, with the lines of output that the page shows
/// for it.
fn examples(page: &str) -> Vec<(String, Vec<&str>)> {
    let mut examples: Vec<(String, Vec<&str>)> = Vec::new();
    for line in page
        .split("```console\n")
        .skip(1)
        .flat_map(|rest| rest.split("```").next().unwrap().lines())
    {
        match (line.strip_prefix("$ "), examples.last_mut()) {
            (Some(command), _) => examples.push((command.into(), Vec::new())),
            (None, Some((command, _))) if command.ends_with('\\') => {
                *command += &format!("\n{line}")
            }
            (None, last) => last.unwrap().1.push(line),
        }
    }
    examples
}

fn line_matches(shown: &str, printed: &str) -> bool {
    match shown.strip_suffix("...") {
        Some(start) => printed.starts_with(start),
        None => printed.trim_end() == shown.trim_end(),
    }
}

/// Whether the printed lines match those that the manual shows. There, a line `...` stands for any
/// lines, and `...` at the end of a line for the rest of that line.
fn matches(shown: &[&str], printed: &[&str]) -> bool {
    match shown {
        [] => printed.is_empty(),
        ["...", rest @ ..] => (0..=printed.len()).any(|skipped| matches(rest, &printed[skipped..])),
        [line, rest @ ..] => {
            printed.first().is_some_and(|first| line_matches(line, first))
                && matches(rest, &printed[1..])
        }
    }
}

/// Whether an example behaved as the manual shows. It must exit with 0, or with 125 if it shows an
/// error. The shown output must not be only `...`.
fn is_as_shown(shown: &[&str], status: Option<i32>, printed: &str) -> bool {
    let is_refusal = shown.iter().any(|line| line.contains(": error: "));
    (shown.is_empty() || shown.iter().any(|line| *line != "..."))
        && status == Some(if is_refusal { 125 } else { 0 })
        && matches(shown, &printed.lines().collect::<Vec<_>>())
}

#[test]
fn an_example_that_fails_or_shows_nothing_does_not_pass() {
    assert!(is_as_shown(&["a ...", "..."], Some(0), "a b\nc"));
    assert!(!is_as_shown(&["a ...", "..."], Some(1), "a b\nc"));
    assert!(!is_as_shown(&["b ...", "..."], Some(0), "a b\nc"));
    assert!(!is_as_shown(&["..."], Some(0), "a"));
    assert!(!is_as_shown(&["steprun: error: a"], Some(0), "steprun: error: a"));
}

#[test]
fn the_examples_print_what_the_pages_show() {
    isolated(|| {
        let pages = fs::read_dir(project("docs")).unwrap().map(|entry| entry.unwrap().path());
        let mut count = 0;
        let mut wrong = String::new();
        for path in pages.chain([project("README.md")]) {
            let site = Site::new();
            site.write("config.toml", format!("state_dir = {:?}\ngpu = []", site.path("state")));
            let programs = site.install_programs();
            site.command("cp").arg("-r").arg(project("examples")).arg(".").run().succeeds();
            for (command, shown) in examples(&fs::read_to_string(&path).unwrap()) {
                let mut shell = site.shell(&format!(
                    "exec 2>&1; {}",
                    command.replace("cargo run -q --", "steprun")
                ));
                shell.env("PATH", format!("{}:/usr/bin:/bin", programs.display()));
                shell.env("XDG_STATE_HOME", site.path("home"));
                if is_root() {
                    shell.uid(NOBODY).gid(NOBODY);
                }
                let Outcome { status, stdout, .. } = shell.run();
                if !is_as_shown(&shown, status, &stdout) {
                    wrong += &format!("\n{}:\n$ {command}\n{stdout}{status:?}\n", path.display());
                }
                count += 1;
            }
        }
        assert!(count > 0 && wrong.is_empty(), "these print something else:{wrong}");
    });
}

#[test]
fn the_man_page_names_every_variable_of_ours() {
    let page = fs::read_to_string(project("man/steprun.1")).unwrap();
    let mut grep = std::process::Command::new("grep");
    let names = grep.args(["-rhoE", "STEPRUN_[A-Z_]+"]).arg(project("src")).run().succeeds().stdout;
    let missing: Vec<_> = names.lines().filter(|name| !page.contains(name)).collect();
    assert!(missing.is_empty(), "man/steprun.1 lacks {missing:?}");
}

#[test]
#[should_panic(expected = "would fit most messages")]
fn a_refusal_is_not_checked_by_a_word_that_any_has() {
    Site::new().steprun("-n0 true").run().is_refused(&["error"]);
}
