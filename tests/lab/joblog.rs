//! Tests of the log in which a sweep records how each item ended (`--joblog`), and of resuming a
//! sweep from that log (`--resume`).

use std::collections::BTreeSet;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;

use support::{Outcome, Rng, Run, Site, eventually, isolated, other_processes};

fn logged(site: &Site) -> Vec<Value> {
    site.read("log").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns the numbers of the sweep's items that its `--joblog` file shows as done.
fn succeeded(site: &Site) -> BTreeSet<u64> {
    let successes = logged(site).into_iter().filter(|line| line["status"] == 0);
    successes.map(|line| line["index"].as_u64().unwrap()).collect()
}

/// Returns the numbers that the sweep's items have written to the file `ran`, in the order written.
fn items_that_ran(site: &Site) -> Vec<u64> {
    site.read("ran").lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn a_sweep_that_is_killed_again_and_again_loses_no_item_and_repeats_none_that_was_logged() {
    isolated(|| {
        let site = Site::new().with_gpus(4);
        let mut rng = Rng::with_seed(13);
        let mut command =
            site.script("--array=1-1000 --gres=gpu:1 --joblog=log --resume", "echo {} >>ran");
        for kills in 0.. {
            let done_before = succeeded(&site);
            let runs_before = items_that_ran(&site).len();
            let mut sweep = command.stderr(Stdio::null()).spawn().unwrap();
            std::thread::sleep(Duration::from_millis(rng.u64(..50 + 10 * kills)));
            sweep.kill().unwrap();
            let status = sweep.wait().unwrap();
            eventually("its items end", || other_processes().is_empty());
            let new_runs = items_that_ran(&site).split_off(runs_before);
            assert!(new_runs.iter().all(|item| !done_before.contains(item)));
            if let Some(status) = status.code() {
                assert!(status == 0 && kills > 3, "{status} after {kills} kills");
                break;
            }
        }
        let all = BTreeSet::from_iter(1..=1000);
        assert_eq!(succeeded(&site), all);
        assert_eq!(BTreeSet::from_iter(items_that_ran(&site)), all);
        assert_eq!(logged(&site).len(), 1000);
    });
}

/// Returns a command that runs a script for items 1 to 3 in turn and logs the results. Item 2 fails
/// unless the file `go` exists.
fn sweep_of_three(site: &Site, flags: &str) -> Command {
    site.script(&format!("--array=1-3%1 --joblog=log {flags}"), "echo {}; [ {} != 2 -o -e go ]")
}

#[test]
fn a_resume_runs_only_what_has_not_succeeded_even_after_a_line_was_cut_short() {
    let site = Site::new();
    sweep_of_three(&site, "").run().exits(1).says(&["with --resume"]);
    let line = &logged(&site)[1];
    assert_eq!([&line["version"], &line["index"], &line["status"], &line["attempt"]], [1, 2, 1, 1]);
    sweep_of_three(&site, "").run().is_refused(&["is not empty", "add --resume"]);

    let log = site.read("log");
    site.write("log", format!("\u{feff}{}", log[..log.len() - 30].replace('\n', "\r\n")));
    site.write("go", "");
    sweep_of_three(&site, "--resume").run().prints(&["2", "3"]);
    sweep_of_three(&site, "--resume").run().prints(&[]).says(&["3 of 3 items done"]);

    site.write("log", "my notes");
    sweep_of_three(&site, "--resume").run().is_refused(&["line 1 of log is not from a --joblog"]);
    assert_eq!(site.read("log"), "my notes");
}

#[test]
fn a_resume_with_another_command_is_refused_and_one_with_more_items_runs_those() {
    let site = Site::new();
    site.steprun("--array=1-2 --joblog=log echo {}").run().succeeds();
    site.steprun("--array=1-2 --joblog=log --resume echo other {}")
        .run()
        .is_refused(&["another command", "it ran: echo {}"]);
    site.steprun("--array=2-4 --joblog=log --resume echo {}").run().prints(&["3", "4"]);
}

#[test]
fn a_second_sweep_on_a_busy_log_says_that_it_waits() {
    let site = Site::new();
    let log = std::fs::File::create(site.path("log")).unwrap();
    log.lock().unwrap();
    site.steprun("--array=1 --joblog=log true").run().is_refused(&["another sweep is writing log"]);

    let mut second = site.shell("steprun --array=1 --joblog=log --resume touch ran 2>said");
    let mut second = second.spawn().unwrap();
    eventually("the second sweep says that it waits", || site.read("said").contains("waits up to"));
    assert!(!site.path("ran").exists());
    log.unlock().unwrap();
    assert!(second.wait().unwrap().success() && site.path("ran").exists());
}

fn resume_two_items(site: &Site, flags: &str) -> Outcome {
    site.steprun(&format!("--array=1-2 --joblog=log --resume {flags} true")).run()
}

#[test]
fn a_resume_with_other_variables_or_input_is_refused_and_one_with_other_limits_is_not() {
    let site = Site::new();
    resume_two_items(&site, "--export=ALL,LR=0.1").succeeds();
    resume_two_items(&site, "--export=ALL,LR=0.5")
        .is_refused(&["it had --export=ALL,LR=0.1, and this has --export=ALL,LR=0.5"]);
    resume_two_items(&site, "").is_refused(&["and this has no --export"]);
    resume_two_items(&site, "--export=ALL,LR=0.1 -i log").is_refused(&["it had no --input"]);
    resume_two_items(&site, "--export=ALL,LR=0.1 --task-prolog=true")
        .is_refused(&["another --task-prolog"]);
    resume_two_items(&site, "--export=ALL,LR=0.1 -t5 -c1 --retries=1")
        .succeeds()
        .says(&["2 of 2 items done"]);
}

fn resume_four_items(site: &Site) -> Outcome {
    site.steprun("--array=1-4%1 --joblog=log --resume echo {}").run()
}

#[test]
fn a_log_that_a_crash_damaged_resumes_and_runs_again_only_the_items_that_it_lost() {
    let site = Site::new();
    resume_four_items(&site).succeeds();
    let log = site.read("log");
    let [one, two, three, four] = log.split_inclusive('\n').collect::<Vec<_>>()[..] else {
        panic!("{log}");
    };
    let nuls = "\0".repeat(4096);
    for (damaged, lost) in [
        (format!("{one}{}\n{three}{four}", &two[..40]), &["2"][..]),
        (format!("{one}{}{three}{four}", &two[..40]), &["2"]),
        (format!("{one}{}{nuls}{}{four}", &two[..40], &three[40..]), &["2", "3"]),
        (format!("{one}{nuls}{three}{four}"), &["2"]),
        (format!("{one}{two}{}{nuls}", three.trim_end()), &["4"]),
        (format!("{one}{two}{three}{}{nuls}", &four[..9]), &["4"]),
        (nuls.clone(), &["1", "2", "3", "4"]),
    ] {
        site.write("log", damaged);
        resume_four_items(&site).prints(lost).says(&["log is damaged in line"]);
        resume_four_items(&site).prints(&[]);
    }
    site.write("log", format!("{one}{}", two.replace(r#""version":1"#, r#""version":2"#)));
    resume_four_items(&site).is_refused(&["line 2 of log is not from a --joblog of this version"]);
}

#[test]
fn a_log_of_release_0_1_0_resumes() {
    let site = Site::new();
    site.write("log", include_str!("joblog-0.1.0.jsonl"));
    site.write("list", "a\nb c\nd\n");
    let flags = "--each-line=list --joblog=log --resume --export=ALL,LR=1 -D .";
    let script = r#"echo "$STEPRUN_ITEM"; [ "$STEPRUN_ITEM" = a -o -e go ]"#;
    site.write("go", "");
    site.script(flags, script).run().prints(&["b c", "d"]);
    site.script(flags, script).run().prints(&[]);
}

#[test]
fn the_log_and_the_summary_say_when_what_an_item_left_running_was_ended() {
    isolated(|| {
        let site = Site::new();
        let item = "if [ {} = 2 ]; then sleep 1000 & fi";
        let said = site.script("--array=1-2%1 --grace=1 --joblog=log", item).run();
        let flags =
            Vec::from_iter(logged(&site).into_iter().map(|line| line["killed_leftovers"].clone()));
        assert_eq!(flags, [false, true]);
        said.succeeds().says(&["what item 2 left running was ended after --grace"]);
    });
}
