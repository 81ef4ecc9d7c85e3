//! Tests of what a task inherits from the process that ran steprun, and of what it must not inherit
//! from steprun itself.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use support::{Run, Site};

/// Flags for each way in which steprun can start a task: alone, beside other tasks, with a reserved
/// GPU and labelled output, and on a pseudo-terminal.
const SHAPES: [&str; 4] = ["", "-O -n2", "--gres=gpu:1 -l", "-O -n2 -u -o /dev/stdout"];

#[test]
fn no_descriptor_or_signal_state_of_ours_reaches_a_task() {
    let site = Site::new().with_gpus(1);
    for probe in ["ls -1 /proc/self/fd", "grep -E ^Sig(Blk|Ign|Pnd) /proc/self/status"] {
        let plain = site.command("env").args(probe.split(' ')).run();
        for shape in SHAPES {
            let line = format!("steprun {shape} {probe}");
            let step = site.command("env").args(line.split_whitespace()).run().succeeds();
            let mut seen: Vec<&str> =
                step.stdout.lines().map(|line| line.trim_start_matches("0: ")).collect();
            seen.sort_unstable();
            seen.dedup();
            // A step that holds a GPU passes descriptor 100 to its tasks on purpose. That
            // descriptor keeps the GPU reserved if steprun's own processes are killed.
            seen.retain(|&line| line != "100" || !shape.contains("--gres"));
            assert_eq!(seen, plain.sorted_lines(), "{shape}");
        }
    }
}

#[test]
fn the_users_own_descriptors_and_ignored_signals_do_reach_it() {
    let site = Site::new();
    site.write("note", "passed\n");
    site.shell("steprun sh -c 'cat <&7' 7<note").run().prints(&["passed"]);
    site.shell("trap '' HUP; steprun sh -c 'kill -HUP $$; echo alive'").run().prints(&["alive"]);
    site.command("bash").args(["-c", "trap '' CHLD; exec steprun sh -c 'exit 7'"]).run().exits(7);
}

#[test]
fn arguments_and_variables_are_passed_byte_for_byte() {
    let odd = OsStr::from_bytes(b"a b\xff$(x)'");
    let site = Site::new();
    let output = site
        .script("", r#"printf %s/%s/%s "$0" "$1" "$ODD""#)
        .arg(odd)
        .arg("-K1")
        .env("ODD", odd)
        .output()
        .unwrap();
    assert_eq!(output.stdout, [odd.as_bytes(), b"/-K1/", odd.as_bytes()].concat());
}

/// Runs a step with `--export=<list>` and the variables `A` and `B` set. The task prints some
/// variables.
fn exported(site: &Site, list: &str) -> support::Outcome {
    let script = "echo $A/$B/$C/$STEPRUN_RANK/$CUDA_VISIBLE_DEVICES";
    site.script(&format!("--export={list}"), script).env("A", "a").env("B", "b").run()
}

#[test]
fn export_keeps_and_sets_what_it_lists() {
    let site = Site::new().with_gpus(1);
    exported(&site, "ALL").prints(&["a/b//0/0"]);
    exported(&site, "NONE").prints(&["///0/0"]);
    exported(&site, "A,C=c").prints(&["a//c/0/0"]);
    exported(&site, "ALL,B=x=y,C='1,2'").prints(&["a/x=y/1,2/0/0"]);
    exported(&site, "NONE,A").is_refused(&["NONE"]);
    exported(&site, "ALL,=x").is_refused(&["not the name"]);
    exported(&site, "ALL,CUDA_VISIBLE_DEVICES=3")
        .is_refused(&["CUDA_VISIBLE_DEVICES", "--gpu-bind"]);
}

#[test]
fn chdir_moves_the_task_its_command_and_its_files() {
    let site = Site::new();
    site.shell(
        "mkdir work; printf '#!/bin/sh\\npwd -P; printenv PWD' >work/here; chmod +x work/here",
    )
    .run()
    .succeeds();
    site.steprun("-D work -o out ./here").run().succeeds();
    let work = site.path("work").canonicalize().unwrap();
    assert_eq!(site.read("work/out"), format!("{0}\n{0}\n", work.display()));
    site.steprun("-D gone true").run().is_refused(&["cannot work in gone"]);
}

#[test]
fn a_closed_standard_stream_is_not_taken_by_a_file_of_ours() {
    let site = Site::new().with_gpus(1);
    site.write("task", "streams=$(readlink /proc/$$/fd/[012]); echo $streams >seen");
    site.shell("steprun --gres=gpu:1 sh task <&- >&- 2>&-").run().succeeds();
    assert_eq!(site.read("seen"), "/dev/null /dev/null /dev/null\n");
}
