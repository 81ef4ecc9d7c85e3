//! Tests of `steprun-helper` as the package installs it, on a machine that has booted with systemd
//! and runs Slurm.

use std::process::Command;
use std::sync::Once;

use support::cgroups::site_with;
use support::{Outcome, Run, Site, eventually, project};

use crate::LEAVE;

const STEP: &str = "steprun -c2 --gres=gpu:1 --mem=50M sh task >out 2>&1";

fn shell(script: &str) -> Outcome {
    Command::new("sh").args(["-ec", script]).env("PATH", "/usr/sbin:/usr/bin").run().succeeds()
}

/// Installs the package, and returns a test fixture with a script `task`. The script waits for the
/// file `go`, and then tries to open another GPU, widen its CPUs, leave its cgroups and exceed its
/// memory.
fn site() -> Site {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let package = project("target/debug-package");
        let unit = "/etc/systemd/system/steprun-helper.service.d";
        shell(&format!(
            "mkdir {unit}
             printf '[Service]\\nExecStart=\\nExecStart=steprun-helper' >{unit}/gpus.conf
             printf ' --device /dev/gpu%s' 0 1 2 3 >>{unit}/gpus.conf
             sed -i '1i gres.outside_jobs = \"allow\"' /etc/steprun/config.toml
             dpkg --force-confold --install {package:?}/*.deb"
        ));
    });
    let site = site_with(Site::new());
    let hog = "exec dd if=/dev/zero of=/dev/null bs=200M count=1";
    let wait = "touch ready; until [ -e go ]; do sleep 1; done";
    site.write("task", format!("{wait}; sh opens /dev/gpu0 /dev/gpu1; sh widest; {LEAVE}; {hog}"));
    site
}

/// Checks that a step stays confined while systemd reloads and `steprun-helper` restarts. `start`
/// is a shell command for root, and must have the user alice run `STEP` in the test's directory.
fn is_confined_through_a_reload_and_a_restart(site: &Site, start: &str) {
    std::thread::scope(|scope| {
        let starter = scope.spawn(|| shell(&format!("cd {:?}; {start} || :", site.path(""))));
        eventually("the task starts", || site.path("ready").exists() || starter.is_finished());
        shell("systemctl daemon-reload; systemctl restart steprun-helper");
        // Setting a property is another way to make systemd set up a unit's cgroup again.
        shell("systemctl set-property --runtime step.service CPUWeight=100 || :");
        site.write("go", "");
        let started = starter.join().unwrap();
        let said = site.read("out");
        assert!(said.starts_with("open EPERM\n0-1\nstayed\n"), "{said}{started:?}");
        assert!(said.contains("killed") && said.contains("limit 50M, peak 50M"), "{said}");
    });
    eventually("its cgroups go", || {
        shell("find /sys/fs/cgroup -name 'steprun[-.]*' ! -name '*helper*' || :").stdout.is_empty()
    });
}

#[test]
#[ignore = "needs a guest with systemd"]
fn in_a_login_shell() {
    let site = site();
    let session = "grep -q /session- /proc/self/cgroup";
    let login = format!("runuser --login alice -c \"cd $PWD && {session} && {STEP}; :\"");
    is_confined_through_a_reload_and_a_restart(&site, &login);
}

#[test]
#[ignore = "needs a guest with systemd"]
fn stopping_the_service_leaves_no_process_of_it() {
    let _installed = site();
    shell("cd /; runuser -u alice -- steprun -c2 --gres=gpu:1 true; systemctl stop steprun-helper");
    eventually("it ends", || shell("pgrep steprun-helper || :").stdout.is_empty());
}

#[test]
#[ignore = "needs a guest with systemd"]
fn in_a_service() {
    let service = format!(
        "systemd-run --unit=step --wait --collect --uid=alice --same-dir sh -c 'exec {STEP}'"
    );
    is_confined_through_a_reload_and_a_restart(&site(), &service);
}

const SBATCH: &str = "runuser -u alice -- sbatch -c4 --gres=gpu:v100:2 --mem=400M";

#[test]
#[ignore = "needs a guest with systemd"]
fn in_a_slurm_batch_script() {
    is_confined_through_a_reload_and_a_restart(
        &site(),
        &format!("{SBATCH} --wait --wrap '{STEP}; :'"),
    );
}

#[test]
#[ignore = "needs a guest with systemd"]
fn scancel_leaves_no_process_and_no_cgroup_even_of_a_task_that_hides() {
    let site = site();
    site.write("task", "setsid sleep 1001 & kill -STOP $PPID; touch ready; wait");
    shell(&format!("cd {:?}; {SBATCH} --wrap '{STEP}; :'", site.path("")));
    eventually("the task starts", || site.path("ready").exists());
    shell("scancel --user=alice");
    let left = "pgrep -f '^sleep 1001'; pgrep stepkeeper; squeue --noheader
        find /sys/fs/cgroup -name 'job_*' -o -name 'steprun[-.]*' ! -name '*helper*'";
    eventually("nothing is left", || shell(&format!("set +e; {left}; :")).stdout.is_empty());
}
