//! Tests of nested steps, which another step's task starts. A nested step takes its share of what
//! its enclosing steps have reserved, and queues with all other steps for anything else.

use support::{Run, Site, eventually};

use crate::background::{Step, finish_all, states};

/// Starts a step with the `outer` flags. Its task waits for the file `go`, and then starts a nested step with
/// the `inner` flags.
fn inside<'a>(site: &'a Site, name: &str, outer: &str, inner: &str) -> Step<'a> {
    let script = format!("until [ -e go ]; do sleep 0.01; done; exec steprun {inner} \"$@\"");
    let mut steprun = site.script(&format!("-J around-{name} {outer}"), &script);
    steprun.arg("sh");
    Step::spawn(site, name, steprun)
}

fn two_kinds_of_resource() -> Site {
    let site = Site::new().with_gpus(1);
    site.write("job.json", r#"{"memory": "100M"}"#);
    site
}

#[test]
fn a_nested_step_does_not_wait_for_its_parent() {
    let site = Site::new().with_gpus(2);
    let inner =
        "steprun -I --gres=gpu:1 steprun -I --gres=gpu:1 printenv STEPRUN_STEP_ID STEPRUN_GPUS";
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    site.script("--gres=gpu:1", &format!("{inner}; {inner}"))
        .run()
        .prints(&["1.0.0", "1", "1.1.0", "1"]);
    holder.finish();
}

#[test]
fn nested_steps_queue_against_each_other() {
    let site = Site::new().with_gpus(1);
    let script = "mkfifo started over
        steprun --gres=gpu:1 sh -c 'echo > started; exec cat over' &
        read -r _ < started
        steprun -I --gres=gpu:1 echo; status=$?
        true > over; wait; exit $status";
    site.script("--gres=gpu:1", script).run().is_refused(&["held by step 0.0"]);
}

#[test]
fn a_nested_step_queues_with_everyone_for_what_no_ancestor_holds() {
    let site = Site::new().with_gpus(2);
    site.write("go", "");
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    let nested = inside(&site, "nested", "", "--gres=gpu:1").started();
    assert_eq!([holder.gpus(), nested.gpus()], ["0", "1"]);
    site.steprun("-I --gres=gpu:1 true").run().is_refused(&["held by steps 0, 1.0"]);
    let cousin = inside(&site, "cousin", "", "--gres=gpu:1").queued();
    holder.finish();
    let cousin = cousin.started();
    assert_eq!(cousin.gpus(), "0");
    finish_all([nested, cousin]);
}

#[test]
fn memory_counts_once_and_against_whoever_holds_it() {
    let site = two_kinds_of_resource();
    site.write("go", "");
    let in_holder =
        inside(&site, "first", "--allocation job.json --mem=50M", "--mem=40M").started();
    let in_job = inside(&site, "second", "--allocation job.json", "--mem=30M").started();
    site.steprun("--allocation job.json -I --mem=20M true").run().succeeds();
    site.steprun("--allocation job.json -I --mem=21M true").run().is_refused(&["21M of memory"]);
    site.steprun("--allocation job.json --mem=20M steprun -I --mem=20M true").run().succeeds();
    finish_all([in_holder, in_job]);
}

#[test]
fn a_nested_step_passes_one_that_waits_for_its_parent() {
    let site = two_kinds_of_resource();
    let memory = Step::running(&site, "memory", "--allocation job.json --mem=100M");
    let nested = inside(&site, "nested", "--allocation job.json --gres=gpu:1", "--mem=100M");
    eventually("the outer step runs", || states(&site).contains("around-nested"));
    let both = Step::waiting(&site, "both", "--allocation job.json --gres=gpu:1 --mem=100M");
    site.write("go", "");
    let nested = nested.queued();
    memory.finish();
    nested.started().finish();
    both.started().finish();
}

#[test]
fn of_two_steps_that_each_wait_for_the_others_parent_one_is_refused() {
    let site = two_kinds_of_resource();
    let first = inside(&site, "first", "--allocation job.json --gres=gpu:1", "--mem=100M");
    eventually("the first outer step runs", || states(&site).contains("around-first"));
    let second = inside(&site, "second", "--allocation job.json --mem=100M", "--gres=gpu:1");
    eventually("the second outer step runs", || states(&site).contains("around-second"));
    site.write("go", "");
    eventually("neither waits", || {
        [&first, &second].iter().all(|it| it.has_started() || it.errors().contains("for ever"))
    });
    assert!(!(first.has_started() && second.has_started()));
}

#[test]
fn a_new_step_with_the_id_of_a_nested_ones_parent_is_not_taken_for_it() {
    let site = Site::new().with_gpus(1);
    let nested = inside(&site, "nested", "", "--gres=gpu:1");
    eventually("the outer step runs", || states(&site).contains("around-nested"));
    site.shell("rm -r state/*").run().succeeds();
    site.forget_used_ids();
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    assert_eq!(holder.id(), "0");
    site.write("go", "");
    let nested = nested.queued();
    holder.finish();
    nested.started().finish();
}
