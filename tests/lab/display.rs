//! Tests of output that is meant for a person: tables on a terminal, the view of the whole machine
//! in `stepctl gpus`, and how `stepctl` shows and selects steps.

use std::fs::File;
use std::io::Read;
use std::process::Command;

use nix::pty::{Winsize, openpty};
use support::running::Running;
use support::{Run, Site, eventually, isolated};

use crate::{lines, on_gpus, on_plain_gpus};

/// Starts a step that runs until the returned value is dropped.
fn start(site: &Site, flags: &str) -> Running {
    Running::start(&mut site.script(flags, "echo started; cat"))
}

/// Runs `command` with a terminal of this width as its standard output, and returns what it prints.
fn on_terminal(width: u16, mut command: Command) -> String {
    let size = Winsize { ws_row: 24, ws_col: width, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = openpty(&size, None).unwrap();
    let mut child = command.stdout(terminal.slave).spawn().unwrap();
    drop(command);
    let mut printed = Vec::new();
    // Reading a terminal fails with EIO, and does not give end-of-file, once the other side closes.
    let _ = File::from(terminal.master).read_to_end(&mut printed);
    assert!(child.wait().unwrap().success());
    String::from_utf8(printed).unwrap().replace('\r', "")
}

fn widest_line(text: &str) -> usize {
    text.lines().map(|line| line.chars().count()).max().unwrap()
}

#[test]
fn tables_fit_a_terminal_and_keep_each_row_on_one_line_in_a_pipe() {
    isolated(|| {
        let site = Site::new().with_gpus(2).of_16g_each();
        let name = "a_very_long_name_for_a_training_run_on_the_full_data_set";
        let _step = start(&site, &format!("-J {name} -G1 --time=60"));
        for words in ["steps", "gpus"] {
            let piped = site.stepctl(words).run().succeeds().stdout;
            assert!(piped.contains(name) && widest_line(&piped) > 80, "{piped}");
            let shown = on_terminal(80, site.stepctl(words));
            assert!(widest_line(&shown) <= 80, "{shown}");
            assert!(shown.contains("a_very_long_name") && shown.contains("data_set"), "{shown}");
        }
    });
}

#[test]
fn usage_leaves_out_the_figures_on_a_narrow_terminal() {
    let site = Site::new().with_gpus(4);
    site.steprun("-G4 -J training echo --learning-rate 0.001 --seed 2").run().succeeds();
    let narrow = on_terminal(80, site.stepctl("usage"));
    assert!(widest_line(&narrow) <= 80, "{narrow}");
    assert!(narrow.contains("COMMAND") && narrow.contains("widen the terminal"), "{narrow}");
    let wide = on_terminal(160, site.stepctl("usage"));
    assert!(wide.contains("0-3:unknown") && !wide.contains("widen"), "{wide}");
}

#[test]
fn the_picture_of_a_node_and_a_plan_fit_a_terminal() {
    let site = Site::new();
    let topology = format!("--topology={}", support::project("examples/frontier.json").display());
    let plan = format!("{topology} -n8 --gpus-per-task=1");
    assert!(widest_line(&site.steprun(&plan).run().succeeds().stdout) > 80);
    for command in [site.stepctl(&format!("node {topology}")), site.steprun(&plan)] {
        let shown = on_terminal(80, command);
        assert!(widest_line(&shown) <= 80 && shown.contains("GPU 7"), "{shown}");
    }
}

#[test]
fn gpus_shows_the_whole_machine_and_marks_what_this_shell_may_use() {
    isolated(|| {
        let script = "steprun -G1 ./task held & until_exists held
            stepctl gpus | awk '{ print $1 }' | xargs
            export CUDA_VISIBLE_DEVICES=1
            stepctl gpus | awk '/^[0-9]/ && !/waiting/ { print $1, $3; next } NR > 1'
            touch held.end";
        let expected = [
            "GPU 0 1 2 2",
            "0 held",
            "1* free",
            "2 free",
            "* this shell may use only GPU 1: CUDA_VISIBLE_DEVICES is set",
            "2 of 3 GPUs free, 0 steps waiting",
        ];
        assert_eq!(lines(on_plain_gpus(3, script)), expected);
    });
}

#[test]
fn the_json_of_gpus_keeps_the_other_gpus_apart() {
    let site = Site::new().with_gpus(3);
    let shown = site.stepctl("gpus --json").env("CUDA_VISIBLE_DEVICES", "1").run().json();
    for (key, expected) in [("gpus", &[1][..]), ("other_gpus", &[0, 2])] {
        let indices: Vec<u64> = shown[key]
            .as_array()
            .unwrap()
            .iter()
            .map(|gpu| gpu["index"].as_u64().unwrap())
            .collect();
        assert_eq!(indices, expected);
    }
}

#[test]
#[ignore = "needs root"]
fn behind_a_device_filter_gpus_shows_the_holds_on_gpus_that_it_cannot_open() {
    isolated(|| {
        let site = Site::confined().with_device_files(3);
        let _other = start(&site, "-J other -G1");
        let shown = site.steprun("-G1 stepctl gpus").run().succeeds().stdout;
        let states: Vec<Vec<&str>> = shown
            .lines()
            .skip(1)
            .take(3)
            .map(|row| row.split_whitespace().take(3).collect())
            .collect();
        assert_eq!(states, [["0", "-", "held"], ["1*", "-", "held"], ["2", "-", "unseen"]]);
        assert!(shown.contains("only GPU 1: the shell is inside step 1"), "{shown}");
    });
}

#[test]
fn a_picture_speaks_of_no_job_where_there_is_none() {
    let site = Site::new().with_gpus(2);
    let mut plan = site.steprun("--dry-run -G1 true");
    let picture = plan.env("CUDA_VISIBLE_DEVICES", "1").run().succeeds().stdout;
    assert!(picture.contains("GPU 0  not available") && !picture.contains("job"), "{picture}");
}

#[test]
#[ignore = "needs root and a C compiler"]
fn cancel_ends_all_the_steps_of_one_user_and_no_others() {
    isolated(|| {
        let script = r#"
            names() { stepctl steps | awk 'NR > 1 { print $2 }' | sort | xargs; }
            ada steprun -J train -G1 ./task first 2>&- & until_exists first
            bob steprun -J train -G1 ./task second 2>&- & until_exists second
            ada steprun -J queued -G1 touch started 2>&- & until_waiting 1
            bob stepctl cancel --user=7001 2>&1 | head -1
            stepctl cancel --user=7001 1 2>&1 | tail -1
            names
            ada stepctl cancel --user=7001; names
            stepctl cancel --user=7001 2>&1
            stepctl cancel --user=7002 train; names; test ! -e started"#;
        let expected = [
            "stepctl: error: step 2 is 7001's",
            "  --user chooses only among the steps of 7001",
            "queued train train",
            "train",
            "stepctl: 7001 has no running or waiting steps",
            "",
        ];
        assert_eq!(lines(on_gpus(2, script)), expected);
    });
}

#[test]
fn with_no_manager_messages_speak_of_no_job() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        let _holder = start(&site, "-G2");
        for (mut command, expected) in [
            (site.steprun("-G3 true"), "the machine"),
            (site.steprun("-c9000 true"), "CPU"),
            (site.steprun("-I -G1 true"), "held by step 0"),
            (site.steprun("-w elsewhere true"), "--nodelist names elsewhere"),
            (site.steprun("--gres=none --report true"), "ended with status 0"),
            (site.stepctl("cancel 7"), "no step \"7\""),
            (site.stepctl("update 0 --limit=2"), "is not a sweep"),
            (site.stepctl("usage"), "this machine"),
        ] {
            let outcome = command.run();
            let printed = outcome.stdout + &outcome.stderr;
            assert!(printed.contains(expected) && !printed.contains("job"), "{printed}");
        }
    });
}

#[test]
fn a_waiting_step_shows_why_it_waits_and_where_it_stands() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let holder = start(&site, "-G1 --time=2h");
        let mut waiters = Vec::new();
        for name in ["first", "second"] {
            waiters.push(site.steprun(&format!("-Q -J {name} -G1 true")).spawn().unwrap());
            eventually("the step waits", || site.stepctl("steps").run().stdout.contains(name));
        }
        let table = site.stepctl("steps").run().succeeds().stdout;
        let rows: Vec<&str> = table.lines().collect();
        assert!(
            rows[2].contains("GPU 0 (held by step 0); next in the queue; expected "),
            "{table}"
        );
        assert!(rows[3].contains("; number 2 in the queue"), "{table}");

        let listed = site.stepctl("steps --json").run().json();
        let steps = &listed["steps"];
        assert_eq!(steps[1]["reason"], "held by step 0");
        assert_eq!(steps[1]["expected_start"], steps[0]["since"].as_u64().unwrap() + 7200);
        assert_eq!(steps[2]["position"], 2);
        holder.finish();
        for mut waiter in waiters {
            assert!(waiter.wait().unwrap().success());
        }
    });
}

#[test]
fn the_items_of_a_sweep_can_be_told_apart() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        let mut sweep = site.script("-Q -J grid -G1 --param lr=0.1,0.01", "flock -s gate true");
        let gate = File::create(site.path("gate")).unwrap();
        gate.lock().unwrap();
        let mut sweep = sweep.spawn().unwrap();
        for (words, last_item) in
            [("steps", "└ item 2: lr=0.01"), ("gpus", "step 2 of sweep 0 (grid, item 2: lr=0.01)")]
        {
            eventually("both items are shown", || {
                let table = site.stepctl(words).run().succeeds().stdout;
                table.contains("item 1: lr=0.1") && table.contains(last_item)
            });
        }
        gate.unlock().unwrap();
        assert!(sweep.wait().unwrap().success());
    });
}
