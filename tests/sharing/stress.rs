//! The stress test and the soak.

use nix::sys::signal::Signal::*;

use crate::churn::{Churn, Fate, Faults};
use crate::job::Job;
use crate::support::{Rng, Run, Site, isolated};

fn kills(rng: &mut Rng) -> Fate {
    match rng.u8(..10) {
        0 => Fate::Signalled(SIGKILL),
        1 => Fate::LauncherKilled,
        2 => Fate::KeeperKilled,
        3 => Fate::TaskKilled,
        _ => Fate::Finishes,
    }
}

/// Runs the steps with cgroups, inside a job's, and counts those that are left too.
fn confined_churn(site: &Site, steps: usize, at_once: usize, fate: fn(&mut Rng) -> Fate) {
    let job = Job::new();
    let steprun = || {
        let mut batch = job.batch(site, "exec steprun \"$@\"");
        batch.arg("sh");
        batch
    };
    let listing = || steprun().args(["--gres=gpu:1", "cat", "/proc/self/cgroup"]).run().succeeds();
    assert!(listing().stdout.contains("/steprun-"), "steps get no cgroups here");
    let faults = Churn { site, steprun: &steprun, steps, at_once, fate }.run();
    // As with records, the next step removes the empty cgroup of one that was killed outright.
    listing();
    println!("{faults:#?}\nleaked cgroups: {:?}", job.children());
    assert_eq!((faults, job.children()), (Faults::default(), Vec::new()));
}

#[test]
fn a_thousand_steps_with_random_kills_never_share_a_gpu() {
    isolated(|| {
        let site = &Site::new().with_gpus(4);
        let steprun = &|| site.steprun("");
        let churn = Churn { site, steprun, steps: 1000, at_once: 200, fate: kills };
        assert_eq!(churn.run(), Faults::default());
    });
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn confined_steps_with_random_kills_leave_no_cgroup() {
        isolated(|| confined_churn(&Site::confined().with_device_files(4), 80, 20, kills));
    }
}

mod slow {
    use super::*;

    fn everything(rng: &mut Rng) -> Fate {
        match rng.u8(..100) {
            0..10 => Fate::Signalled([SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGQUIT][rng.usize(..5)]),
            10..15 => Fate::ClosedPipe,
            15..17 => Fate::Paused,
            17..19 => Fate::ReadOnlyDirectory,
            19 => Fate::FullDirectory,
            _ => kills(rng),
        }
    }

    #[test]
    #[ignore = "needs root, and about a minute"]
    fn a_thousand_confined_steps_with_random_kills_leave_nothing() {
        isolated(|| confined_churn(&Site::confined().with_device_files(4), 1000, 200, kills));
    }

    /// `STEPRUN_SOAK_STEPS` says how many.
    #[test]
    #[ignore = "needs root, and about half an hour"]
    fn soak() {
        isolated(|| {
            let steps = std::env::var("STEPRUN_SOAK_STEPS").map_or(100_000, |n| n.parse().unwrap());
            let site = Site::confined().with_device_files(4);
            // In the mount namespace that comes with `isolated`. The usage log needs the room.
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
}
