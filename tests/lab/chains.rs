//! Tests of `--dependency`, which makes a step wait for detached steps (`--async`) to end.

use support::{Site, isolated};

use crate::detached::{UNTIL, run};
use crate::lines;

/// Shell functions. `gate NAME STATUS FLAGS...` starts a detached step named NAME, which exits with
/// STATUS once the file NAME.end exists. `after LIST FLAGS...` starts a detached step that depends
/// on LIST.
const FUNCTIONS: &str = r#"
    gate() {
        name=$1 status=$2; shift 2
        steprun -Q --async -J $name "$@" sh -c "until [ -e $name.end ]; do sleep 0.02; done; exit $status"
    }
    after() { list=$1; shift; steprun -Q --async --dependency="$list" "$@"; }
"#;

/// Runs `script` with the shell functions of `FUNCTIONS` on a machine with one GPU, and returns its
/// output's lines.
fn chain(script: &str) -> Vec<String> {
    let site = Site::new().with_gpus(1);
    lines(run(&site, &format!("{UNTIL}{FUNCTIONS}{script}")))
}

#[test]
fn a_dependent_step_has_its_id_at_once_and_holds_nothing_while_it_waits() {
    isolated(|| {
        let script = "gate train 0
            after afterok:0 -J evaluate --gres=gpu:1 sh -c 'ls train.end; echo $STEPRUN_STEP_ID'
            stepctl steps | grep -c 'evaluate .* waiting .* afterok:0'
            steprun -I --gres=gpu:1 echo passed
            touch train.end; stepctl wait evaluate; stepctl logs 1";
        assert_eq!(chain(script), ["0", "1", "1", "passed", "train.end", "1"]);
    });
}

#[test]
fn each_type_of_dependency_runs_the_step_only_after_its_kind_of_end() {
    isolated(|| {
        let script = "gate good 0 >ids; gate bad 3 >ids
            for list in afterok:good afterok:bad afternotok:good afternotok:bad AfterAny:good afterany:bad 1; do
                after $list true
            done >ids
            touch good.end bad.end
            for id in $(cat ids); do stepctl wait $id; echo $?; done";
        assert_eq!(chain(script), ["0", "125", "125", "0", "0", "0", "0"]);
    });
}

#[test]
fn a_failure_stops_the_rest_of_a_chain_and_each_step_says_why() {
    isolated(|| {
        let script =
            "gate train 3; after afterok:0 -J evaluate touch ran; after afterok:1 touch ran
            touch train.end; stepctl wait 2; echo $?; find . -name ran
            stepctl logs 1 | grep -c 'step 0 (train) ended with status 3'
            stepctl logs 2 | grep -c 'step 1 (evaluate) ended with status 125'";
        assert_eq!(chain(script), ["0", "1", "2", "125", "1", "1"]);
    });
}

#[test]
fn a_list_is_decided_as_soon_as_one_step_decides_it() {
    isolated(|| {
        let script = "{ gate slow 0; gate good 0; gate bad 1; } >ids
            all=$(after afterok:slow,afterany:good ls slow.end)
            doomed=$(after afterok:slow:bad true)
            either=$(after 'afterok:slow?afterok:bad:good' true)
            touch good.end bad.end
            stepctl wait $doomed; echo $?; stepctl wait $either; echo $?
            touch slow.end; stepctl wait $all; echo $?";
        assert_eq!(chain(script), ["125", "0", "0"]);
    });
}

#[test]
fn a_name_stands_for_all_unfinished_steps_of_that_name() {
    isolated(|| {
        let script = "gate part 0; gate part 0; after afterok:part true
            stepctl steps | grep -c 'afterok:0:1'; touch part.end; stepctl wait 2";
        assert_eq!(chain(script), ["0", "1", "2", "1"]);
    });
}

#[test]
fn a_sweep_can_wait_for_a_step_and_a_step_for_a_sweep() {
    isolated(|| {
        let script = "gate prepare 0
            after afterok:prepare -J grid --array=1-3 --gres=gpu:1 sh -c 'ls prepare.end && touch $STEPRUN_ITEM.${STEPRUN_SWEEP%-*}'
            touch prepare.end; steprun -Q --dependency=afterok:grid sh -c 'echo [123].*'";
        assert_eq!(chain(script), ["0", "1", "1.1 2.1 3.1"]);
    });
}

#[test]
fn the_earlier_step_may_make_the_dependent_steps_program() {
    isolated(|| {
        let script = "gate build 0; after afterok:build ./built 2>warning
            cp /bin/true built; touch build.end; stepctl wait 1; echo $?";
        assert_eq!(chain(script), ["0", "1", "0"]);
    });
}

#[test]
fn a_step_that_waits_for_its_dependency_can_be_cancelled_or_give_up() {
    isolated(|| {
        let script = "gate train 0; after afterok:0 touch ran
            stepctl cancel 1; stepctl wait 1; echo $?; stepctl logs 1 | grep -c 'cancelled by'
            steprun -I -d afterok:0 touch ran 2>&1 | grep -c 'step 0 (train) has not ended'
            touch train.end; stepctl wait 0; find . -name ran";
        assert_eq!(chain(script), ["0", "1", "143", "1", "1"]);
    });
}

#[test]
fn a_dependency_that_is_unknown_malformed_or_already_failed_is_refused_at_once() {
    let site = Site::new();
    run(&site, "stepctl wait $(steprun -Q --async false)").exits(1);
    for (flags, cause) in [
        ("-d afterok:7", "no step 7 with --async"),
        ("-d afterok:trian", "no step trian with --async"),
        ("-d afterok:0", "step 0 (false) ended with status 1"),
        ("-d afterok:", "id or name is missing"),
        ("-d singleton", "does not have Slurm's dependency type singleton"),
        ("-d afterrok:0", "is not a dependency type"),
        ("-d 'afterok:0,afterok:0?afterany:0'", "either by commas or by question marks"),
        ("-d afterany:0 --gres=gpu:1", "has no GPUs"),
    ] {
        for mode in ["", "--async", "--dry-run"] {
            run(&site, &format!("steprun {mode} {flags} touch ran")).is_refused(&[cause]);
        }
    }
    run(&site, "find . -name ran; ls .local/state/steprun/*").prints(&["0"]);
}

#[test]
fn a_step_that_could_never_fit_is_refused_before_it_waits() {
    isolated(|| {
        let script = "gate train 0; after afterok:0 --gres=gpu:2 true 2>refusal; echo $?
            touch train.end; stepctl wait 0";
        assert_eq!(chain(script), ["0", "125"]);
    });
}

#[test]
fn an_old_detached_step_does_not_stand_in_for_an_attached_step_of_the_same_name() {
    isolated(|| {
        let script = "stepctl wait $(steprun -Q --async -J train true)
            steprun -J train sh -c 'touch up; exec sleep 600' & until_true '[ -e up ]'
            { steprun -d afterok:train true; stepctl wait train; } 2>&1 |
                grep -c 'step 1 was not started with --async'
            stepctl cancel 1";
        assert_eq!(chain(script), ["2"]);
    });
}

/// Shell functions that change when the detached step ID was submitted or ended:
/// `submitted ID TIME` and `ended ID TIME`. TIME is written as for `touch -d`.
const SET_TIMES: &str = r#"
    folder() { find "${XDG_STATE_HOME:-$HOME/.local/state}/steprun" -type d -name $1; }
    submitted() { touch -d "$2" "$(folder $1)/step.json"; }
    ended() { touch -d "$2" "$(folder $1)/status" "$(folder $1)/output"; }
"#;

#[test]
fn a_name_counts_a_step_of_the_same_loop_that_failed_before_the_next_was_submitted() {
    isolated(|| {
        let script = "steprun -Q --async -J train false; stepctl wait 0; gate train 0
            submitted 0 '2020-01-01 10:00:00'; ended 0 '2020-01-01 10:00:01'; submitted 1 '2020-01-01 10:00:02'
            after afterok:train true 2>&1 | grep -c 'step 0 (train) ended with status 1\\|give their ids'
            touch train.end; stepctl wait 1
            steprun -d afterok:train echo never; echo $?; steprun -d afterok:1 echo by-id";
        assert_eq!(chain(&format!("{SET_TIMES}{script}")), ["0", "1", "2", "125", "by-id"]);
    });
}

#[test]
fn a_name_counts_a_failed_step_that_ran_beside_the_batch_but_not_yesterdays() {
    isolated(|| {
        let script = "gate train 1; gate train 0
            stepctl cancel 0; stepctl wait 0; submitted 0 yesterday
            steprun -I -d afterok:train true 2>&1 | grep -c 'step 0 (train) ended'
            ended 0 '23 hours ago'; after afterok:train true
            touch train.end; stepctl wait 2; echo $?";
        assert_eq!(chain(&format!("{SET_TIMES}{script}")), ["0", "1", "1", "2", "0"]);
    });
}

#[test]
fn waiting_for_a_name_reports_a_step_of_its_batch_that_has_already_failed() {
    isolated(|| {
        let script = "gate train 0; steprun -Q --async -J train false; stepctl wait 1; gate train 0
            touch train.end; stepctl wait train; echo $?";
        assert_eq!(chain(script), ["0", "1", "2", "1"]);
    });
}

#[test]
fn a_rerun_replaces_a_failed_step_in_its_batch() {
    isolated(|| {
        let script = "gate train 0; steprun -Q --async -J train test -e mended; stepctl wait 1
            stepctl rerun 1 --gres=gpu:9; gate train 0 >id
            steprun -I -d afterok:train true 2>&1 | grep -c 'step 1 (train) ended'
            touch mended; stepctl rerun 1 >id; id=$(after afterok:train true)
            touch train.end; stepctl wait $id; echo $?";
        assert_eq!(chain(script), ["0", "1", "1", "0"]);
    });
}
