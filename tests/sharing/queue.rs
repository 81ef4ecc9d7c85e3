//! Tests of the order in which one user's waiting steps start, and of how those steps sleep while
//! they wait.

use nix::sys::signal::Signal;
use support::{Run, Site, eventually, isolated};

use crate::background::{Step, finish_all, in_job, is_stopped, process_status, states, step_files};

/// Whether a waiting step is asleep in the queue, which is the only time that the step blocks
/// signals.
fn is_asleep(waiter: &Step) -> bool {
    process_status(waiter.pid(), "SigBlk") != "0000000000000000"
        && process_status(waiter.pid(), "State").starts_with('S')
}

#[test]
fn steps_start_in_order_of_arrival() {
    let site = Site::new().with_gpus(1);
    let mut current = Step::running(&site, "holder", "--gres=gpu:1");
    let waiters: Vec<Step> =
        (0..8).map(|place| Step::waiting(&site, &format!("w{place}"), "--gres=gpu:1")).collect();
    assert!(waiters[3].errors().contains("3 steps waiting ahead"), "{}", waiters[3].errors());
    for waiter in waiters {
        current.finish();
        current = waiter.started();
    }
    current.finish();
}

#[test]
fn a_small_step_does_not_take_what_a_big_one_waits_for() {
    let site = Site::new().with_gpus(2);
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    let big = Step::waiting(&site, "big", "--gres=gpu:2");
    let small = Step::waiting(&site, "small", "--gres=gpu:1");
    holder.finish();
    let big = big.started();
    assert_eq!(states(&site), "big:running small:waiting");
    big.finish();
    small.started().finish();
}

#[test]
fn a_step_passes_those_that_wait_for_something_else() {
    let site = Site::new()
        .with_gpu("file = '/dev/zero'\ntype = 'old'")
        .with_gpu("file = '/dev/full'\ntype = 'new'");
    let holds_new = Step::running(&site, "holds_new", "--gres=gpu:new:1");
    let wants_new = Step::waiting(&site, "wants_new", "--gres=gpu:new:1");
    let holds_old = Step::running(&site, "holds_old", "--gres=gpu:1");
    let wants_old = Step::waiting(&site, "wants_old", "--gres=gpu:old:1");
    holds_old.finish();
    wants_old.started().finish();
    holds_new.finish();
    wants_new.started().finish();
}

#[test]
fn a_step_that_needs_two_things_is_not_starved_of_each_in_turn() {
    let site = Site::new().with_gpus(1);
    site.write("job.json", r#"{"memory": "100M"}"#);
    let has_gpu = Step::running(&site, "has_gpu", &in_job("--gres=gpu:1"));
    let both = Step::waiting(&site, "both", &in_job("--gres=gpu:1 --mem=100M"));
    let has_memory = Step::running(&site, "has_memory", &in_job("--gres=none --mem=100M"));
    has_gpu.finish();
    eventually("it waits for both", || {
        site.stepctl("steps").run().stdout.contains("waits for GPU 0, 100M of memory")
    });
    site.steprun(&in_job("-I --gres=gpu:1 true")).run().is_refused(&["1 step waiting ahead"]);
    has_memory.finish();
    both.started().finish();
}

#[test]
fn a_killed_waiter_leaves_the_queue() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        let big = Step::waiting(&site, "big", "--gres=gpu:2");
        let small = Step::waiting(&site, "small", "--gres=gpu:1");
        big.signal(Signal::SIGKILL);
        small.started().finish();
        holder.finish();
    });
}

#[test]
fn an_interrupted_waiter_dies_of_the_signal_and_leaves_no_file() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        let before = step_files(&site).len();
        let waiter = Step::waiting(&site, "waiter", "--gres=gpu:1");
        eventually("it sleeps", || is_asleep(&waiter));
        waiter.signal(Signal::SIGTERM);
        assert_eq!((waiter.status(), step_files(&site).len()), (None, before));
        holder.finish();
    });
}

#[test]
fn a_suspended_waiter_lets_others_pass_and_keeps_its_place() {
    use std::os::unix::process::CommandExt;
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        // The step gets its own process group, like a shell's job. SIGTSTP does not stop an orphaned group.
        let mut steprun = site.steprun("--gres=gpu:1");
        steprun.process_group(0);
        let suspended = Step::spawn(&site, "suspended", steprun).queued();
        let second = Step::waiting(&site, "second", "--gres=gpu:1");
        let third = Step::waiting(&site, "third", "--gres=gpu:1");
        eventually("it sleeps", || is_asleep(&suspended));
        suspended.signal(Signal::SIGTSTP);
        eventually("it stops", || is_stopped(suspended.pid()));
        holder.finish();
        let second = second.started();
        suspended.signal(Signal::SIGCONT);
        eventually("it is back", || {
            states(&site) == "suspended:waiting second:running third:waiting"
        });
        second.finish();
        suspended.started().finish();
        third.started().finish();
    });
}

#[test]
fn others_pass_stopped_waiters_which_keep_their_places() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        let [first, second, third, fourth] = ["first", "second", "third", "fourth"]
            .map(|name| Step::waiting(&site, name, "--gres=gpu:1"));
        eventually("it sleeps", || is_asleep(&fourth));
        for waiter in [&first, &second] {
            waiter.signal(Signal::SIGSTOP);
            eventually("it stops", || is_stopped(waiter.pid()));
        }
        holder.finish();
        let third = third.started();
        assert_eq!(states(&site), "first:stopped second:stopped third:running fourth:waiting");
        [&first, &second].iter().for_each(|waiter| waiter.signal(Signal::SIGCONT));
        third.finish();
        [first, second, fourth].into_iter().for_each(|waiter| waiter.started().finish());
    });
}

#[test]
fn what_is_kept_free_for_a_waiter_goes_to_others_once_it_is_stopped() {
    isolated(|| {
        let site = Site::new().with_gpus(2);
        let holder = Step::running(&site, "holder", "--gres=gpu:1");
        let big = Step::waiting(&site, "big", "--gres=gpu:2");
        let small = Step::waiting(&site, "small", "--gres=gpu:1");
        big.signal(Signal::SIGSTOP);
        small.started().finish();
        big.signal(Signal::SIGCONT);
        holder.finish();
        big.started().finish();
    });
}

#[test]
fn a_waiter_starts_when_its_memory_fits_beside_what_those_ahead_wait_for() {
    let site = Site::new().with_gpus(4);
    site.write("job.json", r#"{"memory": "24G"}"#);
    let has_gpus = Step::running(&site, "has_gpus", &in_job("--gres=gpu:4"));
    let has_memory = Step::running(&site, "has_memory", &in_job("--mem=20G"));
    let both = Step::waiting(&site, "both", &in_job("--gres=gpu:1 --mem=5G"));
    let small = Step::waiting(&site, "small", &in_job("--mem=5G"));
    eventually("it sleeps", || is_asleep(&small));
    has_memory.finish();
    small.started().finish();
    has_gpus.finish();
    both.started().finish();
}

#[test]
fn a_release_does_not_wake_the_back_of_the_queue() {
    let site = Site::new().with_gpus(1);
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    let [first, second, third] =
        ["first", "second", "third"].map(|name| Step::waiting(&site, name, "--gres=gpu:1"));
    eventually("it sleeps", || is_asleep(&third));
    let before = process_status(third.pid(), "voluntary_ctxt_switches");
    holder.finish();
    let first = first.started();
    assert_eq!(states(&site), "first:running second:waiting third:waiting");
    assert_eq!(process_status(third.pid(), "voluntary_ctxt_switches"), before);
    first.finish();
    second.started().finish();
    third.started().finish();
}

#[test]
fn a_waiter_with_few_descriptors_still_gets_its_turn() {
    let site = Site::new();
    site.write("job.json", r#"{"memory": "30M"}"#);
    let holders: Vec<Step> = (0..30)
        .map(|number| Step::running(&site, &format!("h{number}"), "--allocation job.json --mem=1M"))
        .collect();
    let mut steprun =
        site.shell("ulimit -Sn 24; exec steprun --allocation job.json --mem=1M \"$@\"");
    steprun.arg("sh");
    let waiter = Step::spawn(&site, "waiter", steprun).queued();
    let mut holders = holders.into_iter().rev();
    holders.next().unwrap().finish();
    waiter.started().finish();
    finish_all(holders);
}

#[test]
fn a_mistake_is_reported_before_the_wait_and_not_after() {
    let site = Site::new().with_gpus(1);
    let _holder = Step::running(&site, "holder", "--gres=gpu:1");
    site.write("table", "0 no-such-program\n");
    for (words, status, cause) in [
        ("no-such-program", 127, "PATH"),
        ("--multi-prog table", 127, "PATH"),
        ("--task-epilog=./gone true", 127, "gone"),
        ("-D gone true", 125, "cannot work in gone"),
        ("-o config.toml/logs/%t true", 125, "logs/"),
        ("-i 3 true", 125, "no rank 3"),
        ("--pty true", 125, "terminal"),
    ] {
        let outcome = site.steprun(&format!("-I100 --gres=gpu:1 {words}")).run();
        assert!(!outcome.exits(status).says(&[cause]).stderr.contains("waiting"));
    }
}

#[test]
fn a_step_that_has_waited_changes_directory_once() {
    let site = Site::new().with_gpus(1);
    let holder = Step::running(&site, "holder", "--gres=gpu:1");
    std::fs::create_dir(site.path("work")).unwrap();
    let _waiter = Step::waiting(&site, "waiter", "--gres=gpu:1 -D work");
    drop(holder);
    support::eventually("it starts", || site.path("work/waiter.started").exists());
}
