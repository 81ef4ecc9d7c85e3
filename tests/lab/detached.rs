//! Tests of detached steps, which `steprun --async` runs in the background, and of `stepctl wait`,
//! `logs` and `cancel`.

use support::{Outcome, Run, Site, isolated};

use crate::{lines, on_gpus};

/// A shell function, `until_true CONDITION`, which waits for the condition for at most two minutes.
pub const UNTIL: &str = r#"
    until_true() {
        for _ in $(seq 6000); do ! eval "$1" || return 0; sleep 0.02; done
        echo "never true: $1" >&2; exit 1
    }
"#;

/// Runs a shell script in the test's directory, which is also the home directory that detached
/// steps use.
pub fn run(site: &Site, script: &str) -> Outcome {
    site.shell(script).env("HOME", site.path("")).run()
}

#[test]
fn a_step_outlives_its_terminal_and_its_status_and_output_outlive_it() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        site.write(
            "task",
            "echo begun; cat; until [ -e go ]; do sleep 0.02; done; echo ended >&2; exit 7",
        );
        let script = "script -qec 'steprun --async --gres=gpu:1 -t 60 sh task >id; kill -HUP 0' /dev/null >/dev/null
            second=$(steprun --async --array=1-2 --gres=gpu:1 echo item {}); cat id; echo $second
            until stepctl logs 0 | grep -q begun; do sleep 0.02; done
            stepctl steps | grep -c 'running .* \\(59m\\|1h00m\\)\\|waiting .* 0 of 2 done'
            stepctl logs -f 0 >followed & touch go
            stepctl wait 0 $second; echo $?; wait; stepctl wait 0; echo $?
            grep -v steprun followed; stepctl logs $second | grep -o 'item [12]$'";
        let expected = ["0", "1", "2", "7", "7", "begun", "ended", "item 1", "item 2"];
        assert_eq!(lines(run(&site, script)), expected);
    });
}

#[test]
fn a_bad_request_is_refused_at_once_and_leaves_nothing() {
    let site = Site::new();
    run(&site, "steprun --async --gres=gpu:1 true").is_refused(&["has no GPUs"]);
    run(&site, "steprun --async --array=1-3 -c 8000 true").is_refused(&["8000 CPUs"]);
    run(&site, "steprun --async ./gone").exits(127).says(&["cannot run ./gone"]);
    run(&site, "find .local -mindepth 4").prints(&[]);
    run(&site, "stepctl wait 5").is_refused(&["no step 5 with --async"]);
    run(&site, "stepctl logs ../..").is_refused(&["no step ../.."]);
}

#[test]
fn cancel_ends_a_step_that_waits_or_ignores_it_and_earlier_steps_are_kept() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let script = "stubborn() { steprun --async --gres=gpu:1 sh -c 'trap \"\" TERM; touch up; sleep 99'; }
            stubborn; stubborn; until [ -e up ]; do sleep 0.02; done
            stepctl cancel 1; stepctl wait 1; echo $?
            stepctl cancel --grace=0 0; stepctl wait 0; echo $?; stepctl steps | wc -l
            rm -r state; steprun --async true; stepctl wait 100; echo $?; ls .local/*/*/* | wc -l";
        assert_eq!(lines(run(&site, script)), ["0", "1", "143", "137", "1", "100", "0", "3"]);
    });
}

/// A task that saves its work and exits with 0 when it is told to end.
const SAVER: &str = "trap 'echo saved; exit 0' TERM; touch up; while :; do sleep 0.02; done";

fn own_name() -> String {
    let uid = nix::unistd::getuid();
    nix::unistd::User::from_uid(uid).unwrap().map_or(format!("uid {uid}"), |user| user.name)
}

#[test]
fn a_cancelled_step_has_failed_even_if_it_exits_with_0_and_says_who_cancelled_it() {
    isolated(|| {
        for verb in ["cancel", "signal"] {
            let site = Site::new();
            site.write("task", SAVER);
            let script = format!(
                "steprun -Q --async sh task >/dev/null; until [ -e up ]; do sleep 0.02; done
                stepctl {verb} 0; stepctl wait 0"
            );
            run(&site, &script).exits(143);
            let output = run(&site, "stepctl logs 0").succeeds().stdout;
            let cancelled = format!("step 0 (sh): cancelled by {}", own_name());
            assert_eq!(output.matches(&cancelled).count(), 1, "{output}");
            assert!(output.contains("saved"), "{output}");
            let step = &run(&site, "stepctl usage --failed --json").json()["steps"][0];
            assert_eq!(step["status"], 143);
            assert_eq!(step["ended_by"], "cancel");
        }
    });
}

#[test]
fn stepctl_cancel_fails_an_attached_step_too_but_a_plain_signal_does_not() {
    isolated(|| {
        let site = Site::new();
        site.write("task", SAVER);
        let start = "rm -f up; steprun sh task & until [ -e up ]; do sleep 0.02; done";
        let cancelled = run(&site, &format!("{start}; stepctl cancel sh; wait $!"));
        cancelled.exits(143).says(&["cancelled by", "(stepctl cancel)"]);
        run(&site, &format!("{start}; stepctl signal sh; wait $!")).prints(&["saved"]);
    });
}

#[test]
fn a_cancelled_waiter_or_sweep_says_who_cancelled_it() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        site.write("task", SAVER);
        let script = "steprun -Q --async --array=1-2%1 --gres=gpu:1 sh task
            until [ -e up ]; do sleep 0.02; done
            waiter=$(steprun -Q --async --gres=gpu:1 true)
            pid=$(stepctl steps --json | sed -n 's/.*\"pid\": \\([0-9]*\\).*/\\1/p' | tail -1)
            until ls -l /proc/$pid/fd | grep -q signalfd; do sleep 0.02; done
            stepctl cancel $waiter 0; stepctl wait $waiter 0; echo $?
            stepctl logs $waiter | grep -c 'cancelled by .* while it waited'
            stepctl logs 0 | grep -c 'cancelled by'";
        assert_eq!(lines(run(&site, script)), ["0", "143", "1", "1"]);
    });
}

#[test]
fn a_step_cannot_detach_from_one_that_would_kill_it() {
    let site = Site::new();
    for flags in ["", "--array=1-2"] {
        let script = format!("steprun -Q steprun --async {flags} touch ran");
        run(&site, &script).is_refused(&["--async cannot detach from step", "& and wait"]);
    }
    run(&site, "find . -name ran; find .local -mindepth 4").prints(&[]);
}

#[test]
fn a_detached_step_gets_its_input_from_a_pipe_or_a_file() {
    let site = Site::new();
    let script = "echo filed >input
        echo piped | steprun -Q --async cat; steprun -Q --async cat <input
        stepctl wait 0 1; stepctl logs 0; stepctl logs 1";
    assert_eq!(lines(run(&site, script)), ["0", "1", "piped", "filed"]);
}

#[test]
fn nothing_runs_if_the_caller_is_interrupted_before_it_prints_the_id() {
    isolated(|| {
        for flags in ["", "--array=1-2"] {
            let site = Site::new();
            // steprun reads its config from a named pipe, and so is still blocked there when the
            // script sends it `SIGINT`.
            let script = format!(
                "mkfifo late.toml
                env --default-signal=INT steprun --async --config late.toml {flags} touch ran &
                exec 3>late.toml; kill -INT $!; wait $!; echo $?
                cat config.toml >&3; exec 3>&-
                while pgrep -x steprun >/dev/null; do sleep 0.02; done
                find . -name ran; find .local -mindepth 4; stepctl steps | wc -l"
            );
            assert_eq!(lines(run(&site, &script)), ["130", "1"]);
        }
    });
}

#[test]
fn nothing_runs_if_the_id_cannot_be_printed() {
    isolated(|| {
        let site = Site::new();
        run(&site, "steprun --async touch ran >/dev/full").is_refused(&["was not started"]);
        let script = "while pgrep -x steprun >/dev/null; do sleep 0.02; done; find . -name ran";
        run(&site, script).prints(&[]);
    });
}

#[test]
fn ids_go_on_after_the_ledger_is_lost() {
    let site = Site::new();
    let script = "steprun -o run-%s.out echo first; rm -r state
        steprun -o run-%s.out echo second; rm -r state
        id=$(steprun -Q --async echo third); stepctl wait $id; rm -r state
        stepctl wait $(steprun -Q --async echo fourth); cat run-*.out; stepctl logs $id";
    assert_eq!(lines(run(&site, script)), ["first", "second", "third"]);
}

#[test]
fn a_folder_of_an_earlier_release_opens_and_is_not_hidden_by_a_new_step() {
    let site = Site::new();
    site.write("job.json", r#"{"job": "7"}"#);
    for (folder, flags) in [("4", ""), ("job-7-4", "--allocation job.json")] {
        let script = format!(
            "old=.local/state/steprun/$(uname -n)/{folder}; mkdir -p $old
            echo kept >$old/output; echo 3 >$old/status
            steprun -Q --async {flags} true; stepctl wait {flags} 5
            stepctl logs {flags} 4; stepctl wait {flags} 4; echo $?"
        );
        assert_eq!(lines(run(&site, &script)), ["5", "kept", "3"]);
    }
}

#[test]
fn a_waiting_detached_step_or_sweep_can_be_stopped_and_is_shown_so() {
    isolated(|| {
        for flags in ["", "--array=1"] {
            let site = Site::new().with_gpus(1);
            let script = format!(
                "steprun -Q --async --gres=gpu:1 sh -c 'until [ -e go ]; do sleep 0.02; done'
                steprun -Q --async -J held-back {flags} --gres=gpu:1 touch ran
                stepctl signal -s STOP 1
                timeout 60 sh -c 'until stepctl steps | grep -q \"held-back.* stopped\"; do sleep 0.02; done' ||
                    exit
                touch go; stepctl wait 0; steprun -Q --gres=gpu:1 echo passed; find . -name ran
                stepctl signal -s CONT 1; stepctl wait 1; find . -name ran"
            );
            assert_eq!(lines(run(&site, &script)), ["0", "1", "passed", "./ran"]);
        }
    });
}

#[test]
fn logs_takes_the_latest_ended_step_of_a_name_and_wait_takes_the_whole_batch() {
    isolated(|| {
        let site = Site::new();
        site.write("task", "echo $1; until [ -e end ]; do sleep 0.02; done; exit $1");
        let script = "for status in 5 3; do steprun -Q --async -J twin sh task $status; done
            stepctl logs twin 2>&1 | grep -c '2 steps are named'
            touch end; stepctl wait 0 1; stepctl logs twin; stepctl wait twin; echo $?";
        assert_eq!(lines(run(&site, script)), ["0", "1", "1", "3", "5"]);
    });
}

#[test]
fn a_lost_step_of_an_earlier_release_is_called_lost() {
    let site = Site::new();
    let script =
        "old=.local/state/steprun/$(uname -n)/4; mkdir -p $old; touch $old/output $old/status
        stepctl wait 4";
    run(&site, script).exits(137).says(&["step 4 is lost"]);
    run(&site, "stepctl usage --since=1h | grep -c '^4 .* lost'").prints(&["1"]);
    run(&site, "stepctl rerun 4").is_refused(&["command line of step 4 was not kept"]);
}

#[test]
#[ignore = "needs root"]
fn a_full_home_loses_no_status_and_is_named() {
    isolated(|| {
        let site = Site::new();
        let fill =
            "mkdir .local; mount -t tmpfs -o size=16k home .local; cat /dev/zero >.local/big";
        run(&site, fill).says(&["No space left"]);
        for status in [0, 7] {
            let script = format!("stepctl wait $(steprun --async sh -c 'exit {status}')");
            run(&site, &script).exits(status).says(&["is lost until there is room"]);
        }
        run(&site, "steprun --async ./gone").exits(127).says(&["no room for the reason"]);
        run(&site, "umount --lazy .local").succeeds();
    });
}

#[test]
#[ignore = "needs root and a C compiler"]
fn the_steps_of_a_detached_script_queue_for_gpus_that_others_held_at_its_start() {
    isolated(|| {
        // Bob holds one of the two GPUs in the first round, and both GPUs in the second.
        for held in [1, 2] {
            let script = format!(
                "mkdir -m 777 ada
                bob steprun --gres=gpu:{held} sh -c '. ./functions; touch up; until_exists end' &
                until_exists up
                id=$(ada env HOME=$PWD/ada steprun -Q --async sh -c \\
                    'steprun -Q -G2 printenv STEPRUN_GPUS && steprun -Q -G1 printenv STEPRUN_GPUS')
                until_true 'stepctl steps | grep -q waiting || [ -s ada/.local/*/*/*/$id/status ]'
                touch end; wait
                ada env HOME=$PWD/ada stepctl wait $id; ada env HOME=$PWD/ada stepctl logs $id"
            );
            assert_eq!(lines(on_gpus(2, &script)), ["0,1", "0"]);
        }
    });
}

#[test]
#[ignore = "needs root and a C compiler"]
fn no_one_can_read_or_cancel_another_users_step() {
    isolated(|| {
        let script = "umask 0; mkdir ada bob
            ada env HOME=$PWD/ada steprun --async --gres=gpu:1 ./task secret; until_exists secret
            for home in bob ada; do for verb in logs wait cancel; do
                bob env HOME=$PWD/$home stepctl $verb 0 || echo $?
            done; done | uniq -c | xargs
            bob find ada -name output 2>/dev/null || :
            touch secret.end; ada env HOME=$PWD/ada stepctl wait 0";
        assert_eq!(lines(on_gpus(1, script)), ["0", "6 125"]);
    });
}

#[test]
fn logs_labels_the_lines_of_a_sweeps_items_and_picks_out_one_item() {
    let site = Site::new();
    let script = "stepctl wait $(steprun -Q --async --array=1,12 printf 'a\\nb{}')
        stepctl logs 0 --item=1; stepctl logs 0 | grep -c '^.12. '
        stepctl wait $(steprun -Q --async -J grid --param lr=0.1,0.2 echo {lr})
        stepctl logs -f grid --item=2";
    assert_eq!(lines(run(&site, script)), ["[1] 0: a", "[1] 0: b1", "2", "[2 lr=0.2] 0: 0.2"]);
}
