//! Tests of sweeps, which run a step once for each item of `--array` or `--each-line`: their
//! failures, limits and signals.

use support::running::Running;
use support::{Outcome, Run, Site, eventually, isolated};

use crate::lines;
use crate::on_gpus;

#[test]
fn an_array_is_read_as_sbatch_reads_it() {
    let site = Site::new();
    for (array, items) in [("3", "3"), ("0-2,1,9", "0 1 2 9"), ("[4-12:4]%0", "4 8 12")] {
        let said = site.script(&format!("--array={array}"), "echo $STEPRUN_ITEM").run().succeeds();
        let mut numbers: Vec<u32> = said.stdout.lines().map(|it| it.parse().unwrap()).collect();
        numbers.sort_unstable();
        assert_eq!(Vec::from_iter(numbers.iter().map(u32::to_string)).join(" "), items);
        assert_eq!(said.stderr, "");
    }
    for (flags, cause) in [
        ("--array=1-4000000000", "the limit is 1000000 items"),
        ("--array=1-99999999999999999999", "is not a number up to"),
        ("--array=5-1", "has no index"),
        ("--array=1-5:0", "has no index"),
        ("--array=1,,2", "is not a number"),
        ("--array=%2", "it has no index"),
        ("--each-line=gone", "cannot read gone"),
        ("--retries=1", "--array"),
        ("--array=1 --resume", "--joblog"),
        ("--array=1-9 --gres=gpu:1", "has no GPUs"),
    ] {
        let said = site.steprun(&format!("{flags} touch started")).run().is_refused(&[cause]);
        assert_eq!(said.stderr.matches("error:").count(), 1, "{said:?}");
    }
    assert!(!site.path("started").exists());
    let said = site.steprun("--array=1-9 ./gone {}").run().exits(127);
    assert_eq!(said.stderr.matches("cannot run").count(), 1, "{said:?}");
}

#[test]
fn a_line_reaches_the_command_as_one_unchanged_word() {
    let site = Site::new();
    let items: [&[u8]; 5] = [b" a  b ", b"'q\" $(touch x) `id`", b"caf\xe9\t{}", b"-n", b"#1"];
    site.write("list", [b"\xef\xbb\xbf", &items.join(&b"\r\n\n \r\n"[..])[..]].concat());
    let save = r#"printf '%s|%s|%s' "$1" "$STEPRUN_ITEM" $#"#;
    let mut sweep = site.script("--each-line=list -o out.%a", save);
    sweep.args(["sh", "<{}>"]).run().succeeds();
    for (item, number) in items.iter().zip((1..).step_by(3)) {
        let expected = [b"<", *item, b">|", *item, b"|1"].concat();
        assert_eq!(std::fs::read(site.path(&format!("out.{number}"))).unwrap(), expected);
    }
    assert!(!site.path("x").exists());

    let utf_16 = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes);
    site.write("list", Vec::from_iter(utf_16));
    site.shell("steprun --each-line=- sh -c 'cat; echo {}' <list").run().prints(&["é", "b"]);
    site.steprun("--each-line=list --array=2 echo {}").run().prints(&["b"]);
    site.write("list", "a\nb\0c\n");
    site.steprun("--each-line=list echo {}").run().is_refused(&["line 2 of list has a NUL"]);
}

#[test]
fn no_item_empties_the_file_of_another() {
    let site = Site::new();
    site.steprun("--array=1-5%1 -o each echo {}").run().succeeds();
    assert_eq!(site.read("each"), "1\n2\n3\n4\n5\n");
}

#[test]
fn the_end_names_what_failed_after_its_retries_and_has_the_highest_status() {
    let site = Site::new();
    let item =
        "echo >>tries{}; case {} in 2) [ $(wc -l <tries2) = 2 ] ;; 3) exit 9 ;; 4|6) exit 5; esac";
    site.script("--array=1-6%2 --retries=2", item)
        .run()
        .exits(9)
        .says(&["3 of 6 items done; items 3-4,6 failed", "give --array=3-4,6%2"]);
    assert_eq!([1, 2, 3].map(|item| site.read(&format!("tries{item}")).len()), [1, 2, 3]);

    site.write("list", "true\n\nfalse\n./gone");
    let said = site.steprun("--each-line=list {}").run().exits(127);
    said.says(&["lines 3-4 failed", "line 3: false", "give --array=3-4"]);
}

#[test]
fn items_run_side_by_side_as_far_as_their_holds_and_the_limit_allow() {
    let site = Site::new().with_gpus(3);
    let meet = "touch at{}; until [ $(ls at? | wc -l) -ge 3 ]; do sleep 0.01; done";
    let alone = "mkdir gpu$STEPRUN_GPUS && sleep 0.01 && rmdir gpu$STEPRUN_GPUS";
    site.script("--array=1-9 -t1 --gres=gpu:1", &format!("{meet}; {alone}")).run().succeeds();
    site.script("--array=1-9%1 --gres=gpu:1", "mkdir one && sleep 0.01 && rmdir one")
        .run()
        .succeeds();
    // A sweep accepts the flags that place tasks on CPUs and GPUs, and works inside a resource
    // manager's job, here LSF's.
    let job = "LSB_JOBID=5 LSB_DJOB_NUMPROC=1 CUDA_VISIBLE_DEVICES=1,2";
    let flags = "--array=1-2%1 -O -l -n2 --gres=gpu:2 --gpu-bind=map_gpu:1,0 -o %A_%a";
    let line = format!("{job} steprun {flags} printenv STEPRUN_GPUS && sort 5_2");
    site.shell(&line).run().prints(&["[2] 0: 2", "[2] 1: 1"]);
}

#[test]
fn on_a_terminal_it_has_a_bar_and_ctrl_c_ends_it_cleanly() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        site.write(
            "item",
            "case $1 in 1) ;; 2) exit 1 ;; *) trap 'exit 0' INT; sleep 99 & wait; esac; :",
        );
        let sweep = "stty rows 24 cols 99; exec steprun --array=1-9 --gres=gpu:1 --grace=0 --joblog=log sh item {}";
        let typist = "until grep -qs '1 of 9 done, 1 failed, 2 running, .* left' shown; do sleep 0.1; done
            stepctl steps >steps; sleep 0.5; printf '\\003'; until grep -qs resume shown; do sleep 0.1; done";
        site.shell(&format!("({typist}) | TERM=xterm timeout 100 script -qefc '{sweep}' shown"))
            .run()
            .exits(130);
        let shown = site.read("shown");
        let steps = site.read("steps");
        let end = shown.rsplit("\x1b[r").next().unwrap();
        assert!(
            end.contains("1 of 9 items done; item 2 failed") && !end.contains("running"),
            "{shown:?}"
        );
        assert!(
            steps.lines().count() == 4
                && steps.contains("1 of 9 done, 1 failed, 2 running; holds GPUs 0-1"),
            "{steps}"
        );
        assert_eq!(site.read("log").matches(r#""interrupted":true"#).count(), 2);
        assert_eq!(lines(site.stepctl("steps").run()).len(), 1);
    });
}

#[test]
#[ignore = "needs root and a C compiler"]
fn beside_a_sweep_of_64_another_users_step_starts_when_the_next_item_ends() {
    isolated(|| {
        for gpus in [1, 4] {
            let script = format!(
                        "ada steprun -J many --array=1-64 --gres=gpu:1 ./task item{{}} & until_exists item{gpus}
                         until_true 'stepctl steps --json | grep -q waiting'
                         bob steprun --gres=gpu:1 ./task bobs & until_waiting 1
                         touch item1.end; until_exists bobs; ls item* | grep -vc end
                         touch bobs.end; until_exists item{next}
                         bob stepctl cancel 0 || echo $?; ada stepctl cancel many; stepctl steps | wc -l",
                        next = gpus + 1
                    );
            let said = on_gpus(gpus, &script).says(&["step 0 is 7001's"]);
            assert_eq!(lines(said), [&gpus.to_string(), "125", "1"]);
        }
    });
}

#[test]
fn a_cancelled_item_is_not_done_and_the_last_items_show_the_progress() {
    isolated(|| {
        let site = Site::new().with_gpus(3);
        site.write("item", "case $1 in 1) ;; 2) exit 1 ;; *) trap 'exit 0' TERM; echo $STEPRUN_STEP_ID >id; sleep 99 & wait; esac");
        let script = "steprun -Q --array=1-3 --gres=gpu:1 --grace=0 sh item {} &
            timeout 100 sh -c 'until [ -s id ] && stepctl steps | grep -q \"1 of 3 done, 1 failed\"; do sleep 0.1; done'
            echo $?; stepctl cancel $(cat id); wait $!";
        assert_eq!(site.shell(script).run().exits(143).says(&["items 2-3 failed"]).stdout, "0\n");
    });
}

#[test]
fn a_cancelled_item_is_not_tried_again_whether_it_ran_waited_or_had_to_be_killed() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        site.write(
            "item",
            "echo $1 >>ran; [ $1 = 4 ] && exit; [ $1 = 3 ] && trap '' TERM
            echo $STEPRUN_STEP_ID >id$1; exec sleep 20",
        );
        let script = r#"steprun -Q --array=1-4 --retries=1 --gres=gpu:1 --joblog=log sh item {} &
            until [ -s id1 ] && ls state | grep -q '\.waits$'; do sleep 0.05; done
            stepctl cancel $(($(cat id1) + 1)); stepctl cancel $(cat id1)
            until [ -s id3 ]; do sleep 0.05; done; stepctl cancel --grace=0 $(cat id3); wait $!"#;
        let said = site.command("timeout").args(["100", "sh", "-c", script]).run();
        assert_eq!(site.read("ran"), "1\n3\n4\n");
        said.exits(143).says(&["items 1-3 failed"]);
        assert_eq!(site.read("log").matches(r#""cancelled":true"#).count(), 3);
    });
}

#[test]
fn a_sweep_whose_record_was_removed_is_still_ended_by_its_name() {
    isolated(|| {
        for removed in ["state/*", "state"] {
            let site = Site::new().with_gpus(1);
            site.write("item", "touch at$1; until [ -e go$1 ]; do sleep 0.05; done");
            let script = format!(
                "steprun -Q -J many --array=1-9 --gres=gpu:1 sh item {{}} &
                until [ -e at1 ]; do sleep 0.05; done; until rm -rf {removed}; do :; done
                touch go1; until [ -e at2 ]; do sleep 0.05; done
                stepctl cancel many; touch go2 go3 go4 go5 go6 go7 go8 go9; wait $!; echo $?; ls at*"
            );
            site.command("timeout")
                .args(["100", "sh", "-c", &script])
                .run()
                .prints(&["143", "at1", "at2"]);
        }
    });
}

#[test]
fn a_retry_prefers_a_gpu_that_the_item_has_not_failed_on() {
    let site = Site::new().with_gpus(3);
    let item = "echo $STEPRUN_GPUS; [ $STEPRUN_GPUS = 2 ]";
    site.script("--array=1 --retries=2 --gres=gpu:1", item).run().prints(&["0", "1", "2"]);
}

#[test]
fn with_k_the_first_failure_ends_the_sweep_and_the_items_beside_it() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        site.write(
            "item",
            "echo $1 >>ran; [ $1 = 2 ] || { touch asleep; exec sleep 600; }
            until [ -e asleep ]; do sleep 0.05; done; exit 7",
        );
        let said =
            site.steprun("-K --array=1-9%2 --retries=1 --gres=gpu:1 --joblog=log sh item {}").run();
        said.exits(7).says(&["-K ends the sweep", "0 of 9 items done; item 2 failed"]);
        site.shell("sort ran").run().prints(&["1", "2", "2"]);
        assert_eq!(site.read("log").matches(r#""interrupted":true"#).count(), 1);

        // `SLURM_KILL_BAD_EXIT` is meant for the tasks within one step, so a cluster that sets it
        // must not end a whole sweep when one of the sweep's items fails.
        let mut sweep = site.script("--array=1-2%1", "echo {}; false");
        sweep.env("SLURM_JOB_ID", "1").env("SLURM_STEP_ID", "0").env("SLURM_KILL_BAD_EXIT", "1");
        assert_eq!(sweep.run().exits(1).stdout, "1\n2\n");
    });
}

/// Runs a script that can use `await CONDITION`, and `sh item N`. As a sweep's item, `sh item N`
/// writes its step's id to `idN`, and the process id of its supervisor `stepkeeper` to `keeperN`,
/// and then stays until there is a file `goN`.
fn run_with_items(site: &Site, script: &str) -> Outcome {
    site.write(
        "item",
        "trap 'echo $1 >>signalled' USR1; echo $PPID >keeper$1; echo $STEPRUN_STEP_ID >id$1
        until [ -e go$1 ]; do sleep 0.05; done",
    );
    let functions = r#"await() { until eval "$1"; do sleep 0.05; done; }"#;
    site.command("timeout").args(["100", "sh", "-c", &format!("{functions}\n{script}")]).run()
}

#[test]
fn update_changes_how_many_items_run_at_once_and_a_limit_of_0_drains_the_sweep() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        let script = "steprun -J many --array=1-6%10 --gres=gpu:1 sh item {} &
            await '[ -s id1 -a -s id2 ]'; stepctl update many --limit=0; touch go1 go2
            await 'stepctl steps | grep -q \"2 of 6 done, 0 failed, 0 running, at most 0 at once\"'
            steprun -I --gres=gpu:2 echo both are free; echo id?
            stepctl update many --limit=1; await '[ -s id3 ]'
            steprun -I --gres=gpu:1 echo one is free; echo id?
            touch go3 go4 go5 go6; wait $!";
        let said = run_with_items(&site, script).says(&["starts no more items until"]);
        assert_eq!(lines(said), ["both are free", "id1 id2", "one is free", "id1 id2 id3"]);

        run_with_items(
            &site,
            "steprun -J one sh item 7 & await '[ -s id7 ]'
            stepctl update one --limit=1; status=$?; touch go7; wait; exit $status",
        )
        .is_refused(&["is not a sweep"]);
    });
}

#[test]
fn a_signal_for_one_item_reaches_only_that_item() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        let script = "steprun -Q --array=1-3 --gres=gpu:1 sh item {} &
            await '[ -s id1 -a -s id2 ] && ls state | grep -q waits$'
            stepctl signal -s STOP $(($(cat id2) + 1)) || echo $?
            stepctl signal -s USR1 $(cat id2); await '[ -s signalled ]'
            touch go1 go2 go3; wait $! && cat signalled";
        let said = run_with_items(&site, script).says(&["it is the next item of a sweep"]);
        assert_eq!(lines(said), ["125", "2"]);
    });
}

#[test]
fn the_sweep_is_the_parent_of_its_keepers_and_ends_the_tasks_of_one_that_is_killed() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        // The sweep's item 1 leaves a daemon, which must be gone before item 3 gets the same GPU.
        site.write(
            "daemon",
            "[ $1 != 1 ] || setsid -f sh -c 'echo $$ >daemon.pid; exec sleep 600'
            [ $1 != 3 ] || [ -e /proc/$(cat daemon.pid) ] || echo the daemon is gone
            exec sh item $1",
        );
        let script = "steprun -Q --array=1-3 --gres=gpu:1 sh daemon {} &
            await '[ -s id1 -a -s id2 -a -s daemon.pid ]'
            [ $(ps -o ppid= -p $(cat keeper1)) = $! ] || exit
            kill -9 $(cat keeper1); await '[ -s id3 ]'; touch go2 go3; wait $!";
        let said = run_with_items(&site, script).exits(137);
        let said = said.says(&["keeper was killed by SIGKILL", "2 of 3 items done; item 1 failed"]);
        assert_eq!(said.stdout, "the daemon is gone\n");
    });
}

#[test]
fn the_sweep_enforces_the_time_limit_of_an_item_that_has_stopped_its_keeper() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let item = "[ {} = 2 ] || { kill -STOP $PPID; sleep 600; }; echo {}";
        let said = site.script("--array=1-2 --gres=gpu:1 --time=0:02 --grace=0", item).run();
        assert_eq!(said.exits(124).says(&["its keeper has not ended it"]).stdout, "2\n");
    });
}

#[test]
fn more_items_run_at_once_than_the_sweep_has_descriptors_for() {
    let site = Site::new();
    let meet = "touch at{}; until [ $(ls at* | wc -l) = 60 ]; do sleep 0.2; done";
    site.shell(&format!("ulimit -n 64; steprun --array=1-60%60 -t5 sh -c '{meet}'"))
        .run()
        .succeeds();
}

#[test]
#[ignore = "needs root"]
fn an_items_values_are_shown_to_its_owner_and_only_its_number_to_others() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        site.install_programs();
        let script = "install -d -m 1777 state
            as() { uid=$1; shift; setpriv --reuid $uid --regid $uid --clear-groups \"$@\"; }
            as 7001 bin/steprun -Q --param token=secret --gres=gpu:1 sh item 1 & await '[ -s id1 ]'
            for uid in 7001 7002; do
                for table in steps gpus; do as $uid bin/stepctl $table | grep -o 'item 1[:a-z= ]*t\\|item 1'; done
            done
            grep -rs secret state; touch go1; wait $!";
        let owners = "item 1: token=secret";
        assert_eq!(lines(run_with_items(&site, script)), [owners, owners, "item 1", "item 1"]);
    });
}

#[test]
fn the_log_of_a_detached_sweep_tells_its_items_apart() {
    isolated(|| {
        let script = "export XDG_STATE_HOME=$PWD/home
            id=$(steprun -Q --async --param lr=1,2 echo done) && stepctl wait $id && stepctl logs $id";
        Site::new().shell(script).run().prints(&["[1 lr=1] 0: done", "[2 lr=2] 0: done"]);
    });
}

#[test]
fn ctrl_z_while_a_sweep_is_starting_items_stops_them_all() {
    use nix::sys::signal::{Signal, kill};
    use support::{eventually, processes};

    isolated(|| {
        let site = Site::new();
        let mut sweep = site.steprun("-Q --array=1-300%300 sleep 1000").spawn().unwrap();
        let pid = nix::unistd::Pid::from_raw(sweep.id() as i32);
        eventually("an item runs", || processes().iter().any(|process| process.name == "sleep"));
        kill(pid, Signal::SIGTSTP).unwrap();
        eventually("the sweep stops", || {
            processes().iter().any(|process| process.pid == pid && process.state == 'T')
        });
        eventually("every item has started its task, and every task has stopped", || {
            let all = processes();
            let mut keepers = all.iter().filter(|process| process.parent == pid);
            keepers
                .all(|keeper| all.iter().any(|task| task.parent == keeper.pid && task.state == 'T'))
        });
        kill(pid, Signal::SIGTERM).unwrap();
        kill(pid, Signal::SIGCONT).unwrap();
        sweep.wait().unwrap();
    });
}

#[test]
fn a_sweep_that_had_to_queue_takes_the_gpus_that_become_free() {
    let site = Site::new().with_gpus(3);
    let other = Running::start(&mut site.script("--gres=gpu:2", "echo holding; cat"));
    let until_three_run =
        "touch started.$STEPRUN_ITEM; until [ -e started.3 ]; do sleep 0.05; done";
    let mut sweep = site.script("--gres=gpu:1 -t 1 --array=1-3", until_three_run).spawn().unwrap();
    let has_waiter = &mut site.shell(r"ls state | grep -q '\.waits$'");
    eventually("the second item waits", || has_waiter.status().unwrap().success());
    other.finish();
    assert!(sweep.wait().unwrap().success());
}
