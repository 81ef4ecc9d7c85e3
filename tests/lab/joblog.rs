//! `--joblog` and `--resume`.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;

use crate::support::{Rng, Run, Site, eventually, isolated, other_processes};

fn logged(site: &Site) -> Vec<Value> {
    site.read("log").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_sweep_that_is_killed_again_and_again_loses_no_item_and_repeats_none_that_was_logged() {
    isolated(|| {
        let (site, mut rng) = (Site::new().with_gpus(4), Rng::with_seed(13));
        let sweep =
            || site.script("--array=1-1000 --gres=gpu:1 --joblog=log --resume", "echo {} >>ran");
        let ran = || Vec::from_iter(site.read("ran").lines().map(|it| it.parse::<u64>().unwrap()));
        let done = || {
            let successes = logged(&site).into_iter().filter(|line| line["status"] == 0);
            BTreeSet::from_iter(successes.map(|line| line["index"].as_u64().unwrap()))
        };
        for kills in 0.. {
            let (done_before, ran_before) = (done(), ran().len());
            let mut launcher = sweep().stderr(Stdio::null()).spawn().unwrap();
            std::thread::sleep(Duration::from_millis(rng.u64(..50 + 10 * kills)));
            launcher.kill().unwrap();
            let status = launcher.wait().unwrap();
            eventually("its items end", || other_processes().is_empty());
            assert!(ran()[ran_before..].iter().all(|item| !done_before.contains(item)));
            if let Some(status) = status.code() {
                assert!(status == 0 && kills > 3, "{status} after {kills} kills");
                break;
            }
        }
        let all = BTreeSet::from_iter(1..=1000);
        assert!(done() == all && BTreeSet::from_iter(ran()) == all && logged(&site).len() == 1000);
    });
}

#[test]
fn a_resume_runs_only_what_has_not_succeeded_even_after_a_line_was_cut_short() {
    let site = Site::new();
    let sweep = |flags| {
        site.script(&format!("--array=1-3%1 --joblog=log {flags}"), "echo {}; [ {} != 2 -o -e go ]")
    };
    sweep("").run().exits(1).says(&["with --resume"]);
    let line = &logged(&site)[1];
    assert_eq!([&line["version"], &line["index"], &line["status"], &line["attempt"]], [1, 2, 1, 1]);
    sweep("").run().is_refused(&["is not empty", "add --resume"]);

    let log = site.read("log");
    site.write("log", format!("\u{feff}{}", log[..log.len() - 30].replace('\n', "\r\n")));
    site.write("go", "");
    sweep("--resume").run().prints(&["2", "3"]);
    sweep("--resume").run().prints(&[]).says(&["3 of 3 items done"]);

    site.write("log", "my notes");
    sweep("--resume").run().is_refused(&["line 1 of log is not from a --joblog"]);
    assert_eq!(site.read("log"), "my notes");
}

#[test]
fn a_resume_with_another_command_or_list_is_refused_with_what_differs() {
    let site = Site::new();
    let resume = |list: &str, command: &str| {
        site.write("list", list);
        site.steprun(&format!("--each-line=list --joblog=log --resume {command}")).run()
    };
    resume("a\nb\n", "test {} = a").exits(1);
    resume("a\nb\n", "test {} = b").is_refused(&["another command", "it ran: test {} = a"]);
    resume("a\nc\n", "test {} = a").is_refused(&["another list", r#"item 2 was "b", and is "c""#]);
    resume("a\nb\nc", "test {} = a").is_refused(&["it had 2 items, and this has 3"]);
    resume("a\r\nb", "test {} = a").exits(1);
}
