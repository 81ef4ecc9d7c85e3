//! Stress tests and longer soak tests, which run many steps and kill some of the steps at random.

use std::process::Command;

use nix::sys::signal::Signal::*;
use support::cgroups::Job;
use support::{Outcome, Rng, Run, Site, isolated};

use crate::churn::{Churn, Fate, Faults};
use crate::state_directory::bare_site;
use crate::users::{ALICE, BOB, by};

fn kills(rng: &mut Rng) -> Fate {
    match rng.u8(..10) {
        0 => Fate::Signalled(SIGKILL),
        1 => Fate::LauncherKilled,
        2 => Fate::KeeperKilled,
        3 => Fate::TaskKilled,
        _ => Fate::Finishes,
    }
}

fn kills_and_losses(rng: &mut Rng) -> Fate {
    match rng.u8(..50) {
        0..2 => Fate::AllKilled,
        2 => Fate::DirectoryEmptied,
        _ => kills(rng),
    }
}

/// Runs a stress test of two users' steps on a machine with no installed state directory. Call this
/// only inside `isolated`, which gives the test its own namespaces.
fn unconfined_lab_churn(steps: usize, at_once: usize, fate: fn(&mut Rng) -> Fate) {
    let site = &bare_site(4);
    site.install_programs();
    let steprun = &|rng: &mut Rng| by(site, [ALICE, BOB][rng.usize(..2)], "exec steprun");
    let faults = Churn { site, steprun, state: "/dev/shm".as_ref(), steps, at_once, fate }.run();
    println!("{faults:#?}");
    assert_eq!(faults, Faults::default());
}

#[track_caller]
fn cgroups_of_a_step(job: &Job, site: &Site) -> Outcome {
    steprun_in(job, site).args(["--gres=gpu:1", "cat", "/proc/self/cgroup"]).run().succeeds()
}

fn steprun_in(job: &Job, site: &Site) -> Command {
    let mut batch = job.batch(site, "exec steprun \"$@\"");
    batch.arg("sh");
    batch
}

/// Runs steps that get cgroups beneath a job's cgroup, and also asserts that no step's cgroup is left behind.
fn confined_churn(site: &Site, steps: usize, at_once: usize, fate: fn(&mut Rng) -> Fate) {
    let job = Job::new();
    assert!(
        cgroups_of_a_step(&job, site).stdout.contains("/steprun-"),
        "steps get no cgroups here"
    );
    let faults = Churn {
        site,
        steprun: &|_| steprun_in(&job, site),
        state: &site.path("state"),
        steps,
        at_once,
        fate,
    }
    .run();
    // One more step is run, because the empty cgroup of a killed step is removed by the next step.
    cgroups_of_a_step(&job, site);
    println!("{faults:#?}\nleaked cgroups: {:?}", job.children());
    assert_eq!((faults, job.children()), (Faults::default(), Vec::new()));
}

#[test]
fn a_thousand_steps_with_random_kills_never_share_a_gpu() {
    isolated(|| {
        let site = &Site::new().with_gpus(4).of_16g_each();
        let steprun = &|_: &mut Rng| site.steprun("");
        let churn = Churn {
            site,
            steprun,
            state: &site.path("state"),
            steps: 1000,
            at_once: 200,
            fate: kills_and_losses,
        };
        assert_eq!(churn.run(), Faults::default());
    });
}

#[test]
#[ignore = "needs root"]
fn confined_steps_with_random_kills_leave_no_cgroup() {
    isolated(|| {
        confined_churn(&Site::confined().with_device_files(4).of_16g_each(), 80, 20, kills)
    });
}

#[test]
#[ignore = "needs root"]
fn two_users_with_nothing_installed_never_share_a_gpu() {
    isolated(|| unconfined_lab_churn(100, 16, kills_and_losses));
}

fn signals_too(rng: &mut Rng) -> Fate {
    match rng.u8(..100) {
        0..10 => Fate::Signalled([SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGQUIT][rng.usize(..5)]),
        10..15 => Fate::ClosedPipe,
        15..17 => Fate::Paused,
        _ => kills_and_losses(rng),
    }
}

fn everything(rng: &mut Rng) -> Fate {
    match rng.u8(..100) {
        0..2 => Fate::ReadOnlyDirectory,
        2 => Fate::FullDirectory,
        _ => signals_too(rng),
    }
}

fn soak_steps() -> usize {
    std::env::var("STEPRUN_SOAK_STEPS").map_or(20_000, |steps| steps.parse().unwrap())
}

#[test]
#[ignore = "needs root and minutes"]
fn a_thousand_confined_steps_with_random_kills_leave_nothing() {
    isolated(|| {
        confined_churn(&Site::confined().with_device_files(4).of_16g_each(), 1000, 200, kills)
    });
}

#[test]
#[ignore = "needs root and minutes"]
fn soak_of_two_users_with_nothing_installed() {
    isolated(|| unconfined_lab_churn(soak_steps(), 32, signals_too));
}

#[test]
#[ignore = "needs root and minutes"]
fn soak_of_confined_steps() {
    isolated(|| {
        let steps = soak_steps();
        let site = Site::confined().with_device_files(4).of_16g_each();
        // These mounts vanish with the test's mount namespace. The tmpfs for the state directory is
        // sized to have room for the log of every step's resource usage.
        let set_up = format!(
            "mkdir state view && mount -t tmpfs -o size={}k state state &&
             mount --bind -o ro state view && sed 's|/state\"|/view\"|' config.toml > read-only.toml",
            1024 + (steps / 2).min(34_000)
        );
        site.shell(&set_up).run().succeeds();
        confined_churn(&site, steps, 32, everything);
        site.shell("umount view state").run().succeeds();
    });
}
