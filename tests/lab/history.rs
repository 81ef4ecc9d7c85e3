//! Tests of steps that a reboot has ended, and of `stepctl rerun` and `stepctl metrics`.

use support::{Site, isolated};

use crate::detached::{UNTIL, run};
use crate::lines;

/// Starts a detached step that runs and a second that waits, and then ends both as a reboot does:
/// every process gets `signal`, and the state directory is lost. Only for use inside `isolated`.
fn reboot_under_two_steps(site: &Site, signal: &str) {
    let script = format!(
        "{UNTIL}
        steprun -Q --async -J train --gres=gpu:1 sh -c '[ -e up ] && exec echo again; touch up; exec sleep 600'
        steprun -Q --async -J queued --gres=gpu:1 echo queued
        until_true '[ -e up ]'
        processes=$(pgrep -x 'steprun|stepkeeper|sleep')
        kill -STOP $processes; kill -{signal} $processes; kill -CONT $processes 2>/dev/null
        stepctl wait 0 1 2>/dev/null; rm -r state"
    );
    run(site, &script).prints(&["0", "1"]);
}

#[test]
fn detached_steps_that_a_crash_or_a_shutdown_ended_are_lost_and_can_be_rerun() {
    isolated(|| {
        for signal in ["KILL", "TERM"] {
            let site = Site::new().with_gpus(1);
            reboot_under_two_steps(&site, signal);
            run(&site, "stepctl wait train").exits(137).says(&["step 0 is lost", "rerun 0"]);
            let usage = run(&site, "stepctl usage --failed --json").json();
            assert_eq!(usage["total"]["steps"], 2, "{usage}");
            for step in usage["steps"].as_array().unwrap() {
                assert_eq!(step["ended_by"], "lost", "{usage}");
            }
            run(&site, "stepctl usage | grep -c ' lost '").prints(&["2"]);
            run(&site, "steprun -d afterok:train true").is_refused(&["step 0 (train) is lost"]);

            let script = "stepctl rerun train; stepctl rerun 1; stepctl wait 100 101
                stepctl logs train; stepctl logs queued";
            assert_eq!(lines(run(&site, script)), ["100", "101", "again", "queued"]);
        }
    });
}

#[test]
#[ignore = "needs minutes"]
fn an_attached_step_that_ran_for_half_a_minute_before_a_crash_keeps_its_gpu_time() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let history = site.history_folder(nix::unistd::geteuid().as_raw());
        let script = format!(
            "{UNTIL} steprun --gres=gpu:1 sleep 600 &
            until_true 'grep -qs seconds {}/*.interim'
            pkill -STOP -x 'steprun|stepkeeper'; pkill -KILL -x 'steprun|stepkeeper|sleep'; rm -r state
            until_true 'stepctl usage | grep -q lost'; stepctl usage --json",
            history.display()
        );
        let usage = run(&site, &script).json();
        assert!(usage["total"]["gpu_seconds_held"].as_f64().unwrap() >= 29.0, "{usage}");
    });
}

#[test]
fn rerun_repeats_the_exact_arguments_in_the_same_directory_and_keeps_no_variable() {
    let site = Site::new();
    site.write(
        "task",
        r#"echo "${PWD##*/} $STEPRUN_STEP_ID ${TOKEN-unset}"; printf '<%s>' "$@" | od -c"#,
    );
    let first = r#"mkdir 'a place'; cd 'a place'
        TOKEN=SECRET steprun sh ../task '' 'two words' '$x' "$(printf '\377')" -- $(seq 200)"#;
    let first = lines(run(&site, first));
    let second = lines(run(&site, "stepctl rerun 0"));
    assert_eq!(first[0], "a place 0 SECRET");
    assert_eq!(second[0], "a place 1 unset");
    assert_eq!(first[1..], second[1..]);

    let history = site.history_folder(nix::unistd::geteuid().as_raw());
    let search = format!(
        "stepctl wait $(TOKEN=SECRET steprun -Q --async true); ! grep -r SECRET .local state {}",
        history.display()
    );
    run(&site, &search).prints(&[]);
}

#[test]
fn rerun_takes_new_flags_and_exits_with_the_steps_status() {
    let site = Site::new();
    for separator in ["", "--"] {
        run(&site, &format!("steprun -n1 -J job {separator} sh -c 'echo task; exit 3'")).exits(3);
        let again = run(&site, "stepctl rerun job -- -n2 --overcommit").exits(3);
        assert_eq!(again.sorted_lines(), ["task", "task"]);
    }
}

#[test]
fn a_sweep_is_rerun_whole_or_resumed() {
    let site = Site::new();
    site.write("item", "echo $1; [ $1 != 2 ] || [ -e mended ]");
    run(&site, "steprun -Q --array=1-3 --joblog=log sh item {}").exits(1);
    run(&site, "stepctl rerun 2").is_refused(&["an item of sweep 0", "--resume"]);
    run(&site, "touch mended; stepctl rerun 0 -- --resume").prints(&["2"]);
}

#[test]
fn rerun_refuses_what_it_cannot_repeat() {
    isolated(|| {
        let site = Site::new();
        run(&site, "mkdir gone; (cd gone; steprun true); rmdir gone").succeeds();
        run(&site, "steprun true $(seq 9000)").succeeds();
        run(&site, "steprun -Q --async -J busy sleep 600").prints(&["2"]);
        for (step, cause) in [
            ("0", "gone, which is gone"),
            ("1", "command line of step 1 was not kept"),
            ("busy", "step 2 has not ended"),
            ("9", "you have run no step 9"),
        ] {
            run(&site, &format!("stepctl rerun {step}")).is_refused(&[cause]);
        }
        run(&site, "stepctl cancel busy").succeeds();
    });
}

#[test]
#[ignore = "needs root"]
fn root_does_not_rerun_another_users_command() {
    let site = Site::new();
    site.install_programs();
    let script = "mkdir -m 1777 state
        setpriv --reuid 7001 --regid 7001 --clear-groups bin/steprun id -u";
    run(&site, script).prints(&["7001"]);
    run(&site, "stepctl rerun 0").is_refused(&["you have run no step 0"]);
}

#[test]
fn metrics_give_the_gpus_and_the_steps_but_no_name_or_command() {
    isolated(|| {
        let site = Site::new().with_gpus(3).of_16g_each();
        let script = "for amount in 1 0.25 3; do steprun -Q --async -J SECRET --gres=gpu:$amount sleep 600; done >ids
            stepctl metrics | sed \"s/=.$(id -un)./=me/\"; stepctl cancel SECRET";
        let metrics = lines(run(&site, script));
        for expected in [
            "# TYPE steprun_gpu_state gauge",
            r#"steprun_gpu_state{gpu="0",state="held"} 1"#,
            r#"steprun_gpu_state{gpu="0",state="free"} 0"#,
            r#"steprun_gpu_state{gpu="1",state="shared"} 1"#,
            r#"steprun_gpu_memory_total_bytes{gpu="2"} 17179869184"#,
            "steprun_gpus_held{user=me} 1.25",
            r#"steprun_steps{user=me,state="running"} 2"#,
            r#"steprun_steps{user=me,state="waiting"} 1"#,
        ] {
            assert!(metrics.iter().any(|line| line == expected), "no {expected} in {metrics:#?}");
        }
        assert!(!metrics.concat().contains("SECRET"), "{metrics:#?}");
    });
}

#[test]
fn metrics_cover_every_job_from_outside_and_one_job_from_inside() {
    isolated(|| {
        let site = Site::new().with_gpus(3);
        site.write("a.json", r#"{"job": "a", "gpus": [0]}"#);
        site.write("b.json", r#"{"job": "b", "gpus": [1]}"#);
        let script = r#"for job in a b b; do steprun -Q --async --allocation $job.json -G1 sleep 600; done >ids
            for flags in '' --job=a --allocation=b.json; do
                stepctl metrics $flags >metrics
                echo $(grep -c 'state="held"} 1' metrics) $(awk '/^steprun_(gpus_held|steps)/ { print $2 }' metrics)
            done
            stepctl cancel --job=a sleep; stepctl cancel --job=b sleep"#;
        // Each line counts, from `stepctl metrics`, the GPUs in the state `held`, the GPUs that the
        // user holds, the running steps and the waiting steps.
        assert_eq!(lines(run(&site, script)), ["2 2 2 1", "1 1 1", "1 1 1 1"]);
    });
}
