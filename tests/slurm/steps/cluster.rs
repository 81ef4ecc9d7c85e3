//! Submits batch jobs as the user alice. Their steps start through `srun`, through steprun alone,
//! or through steprun with `steprun-helper`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::sync::Once;

use support::{Outcome, Run, Site, eventually, programs, project};

const HELPER_SOCKET: &str = "/tmp/steps-helper.sock";

/// The program that starts a job's steps. The job's script calls it as `$LAUNCH`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launcher {
    Srun,
    Steprun,
    SteprunWithHelper,
}

pub const STEPRUNS: [Launcher; 2] = [Launcher::Steprun, Launcher::SteprunWithHelper];

/// A submitted Slurm job. Its output is in the files `out` and `err` in the directory of the test
/// fixture `site`.
pub struct Job {
    pub id: String,
    pub site: Site,
}

pub fn shell(script: &str) -> Outcome {
    Command::new("sh").args(["-ec", script]).run().succeeds()
}

/// Starts `steprun-helper`, once. It serves both Slurm nodes, which share a kernel and `/tmp`, and
/// runs until the virtual machine ends.
#[expect(clippy::zombie_processes)]
fn start_helper() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let mut helper = Command::new(programs().join("steprun-helper"));
        for minor in 0..4 {
            helper.arg("--device").arg(format!("/dev/gpu{minor}"));
        }
        helper.args(["--listen", HELPER_SOCKET]).stdout(Stdio::null()).stderr(Stdio::null());
        helper.spawn().unwrap();
        eventually("the helper listens", || fs::exists(HELPER_SOCKET).unwrap());
    });
}

/// Runs `command` as alice, in the test's directory and with the variables that her jobs inherit.
pub fn as_alice(site: &Site, launcher: Launcher, command: &str) -> Outcome {
    let helper = match launcher {
        Launcher::SteprunWithHelper => {
            start_helper();
            format!("'{HELPER_SOCKET}'")
        }
        Launcher::Srun | Launcher::Steprun => "false".into(),
    };
    let config = site.write("alice.toml", format!("confine.helper = {helper}\n"));
    fs::set_permissions(&config, Permissions::from_mode(0o644)).unwrap();
    let probes = project("tests/support/programs");
    let path = format!("{}:{}:/usr/bin", programs().display(), probes.display());

    let mut alice = Command::new("setpriv");
    alice.args(["--reuid=alice", "--regid=alice", "--clear-groups", "sh", "-c", command]);
    alice.env_clear().env("PATH", path).env("HOME", "/home/alice").env("STEPRUN_CONFIG", config);
    alice.env("LAUNCH", if launcher == Launcher::Srun { "srun" } else { "steprun" });
    alice.current_dir(site.path("")).run()
}

impl Job {
    pub fn submit(launcher: Launcher, options: &str, script: &str) -> Self {
        let site = Site::new();
        site.write("script", format!("#!/bin/bash\n{script}\n"));
        let submit = format!("sbatch --parsable --open-mode=append -o out -e err {options} script");
        let id = as_alice(&site, launcher, &submit).succeeds().stdout.trim().to_owned();
        Self { id, site }
    }

    /// Runs the job to its end, and gives its script's output and status.
    pub fn run(launcher: Launcher, options: &str, script: &str) -> Outcome {
        Self::submit(launcher, options, script).outcome()
    }

    pub fn outcome(&self) -> Outcome {
        self.wait_until_off_its_nodes();
        let record = shell(&format!("scontrol show job {}", self.id)).stdout;
        let code = record.split_once(" ExitCode=").unwrap().1.split(':').next().unwrap();
        let status = code.parse().ok();
        Outcome { status, stdout: self.site.read("out"), stderr: self.site.read("err") }
    }

    /// Waits until the job has ended, or has been put back in the queue.
    pub fn wait_until_off_its_nodes(&self) {
        let active = format!("squeue --noheader --states=running,completing --jobs={}", self.id);
        eventually("the job starts", || self.site.path("out").exists());
        eventually("the job ends", || shell(&format!("sleep 0.3; {active}")).stdout.is_empty());
    }

    pub fn state(&self) -> String {
        let state =
            shell(&format!("squeue --noheader --states=all --format=%T --jobs={}", self.id));
        state.stdout.trim().to_owned()
    }

    /// Waits until the job's end is in Slurm's database, and returns `sacct`'s `fields` for each
    /// numbered step.
    pub fn accounted_steps(&self, fields: &str) -> Vec<String> {
        let sacct = format!("sacct --noheader --parsable2 --noconvert --jobs={}", self.id);
        let states = format!("sleep 0.3; {sacct} --format=state");
        eventually("sacct has the job's end", || {
            let states = shell(&states).stdout;
            !states.is_empty() && !states.contains("RUNNING") && !states.contains("PENDING")
        });
        let mut rows = Vec::new();
        for row in shell(&format!("{sacct} --format=jobid,{fields}")).stdout.lines() {
            let (step, rest) = row.split_once('|').unwrap();
            if step.split_once('.').is_some_and(|(_, number)| number.parse::<u32>().is_ok()) {
                rows.push(rest.to_owned());
            }
        }
        rows
    }
}

/// Cancels the job even after a failure, because the next test expects empty nodes.
impl Drop for Job {
    fn drop(&mut self) {
        Command::new("scancel").args(["--quiet", &self.id]).run();
    }
}
