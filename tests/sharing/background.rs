//! Starts steps that run in the background until the test lets them end, and reads what `stepctl`
//! lists of them.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use support::{Run, Site, eventually};

/// A step with one task. The task notes what it was given in the file `NAME.started`, and then runs until
/// its standard input is closed. The step's messages go to the file `NAME.errors`.
pub struct Step<'a> {
    site: &'a Site,
    name: String,
    pub launcher: Child,
}

impl<'a> Step<'a> {
    /// Launches a step with these flags, and returns once its task has started.
    pub fn running(site: &'a Site, name: &str, flags: &str) -> Self {
        Self::spawn(site, name, site.steprun(flags)).started()
    }

    /// Launches a step with these flags, and returns once the step has said that it is waiting.
    pub fn waiting(site: &'a Site, name: &str, flags: &str) -> Self {
        Self::spawn(site, name, site.steprun(flags)).queued()
    }

    /// Adds the task's command to `steprun`, a command that has only flags so far, and starts the command.
    pub fn spawn(site: &'a Site, name: &str, mut steprun: Command) -> Self {
        let script = format!(
            "echo \"$STEPRUN_STEP_ID;$STEPRUN_GPUS;$STEPRUN_CPUS;$$;$PPID\" > {name}.started; exec cat"
        );
        let errors = File::create(site.path(&format!("{name}.errors"))).unwrap();
        steprun.args(["-n1", "-J", name, "sh", "-c", &script]);
        let launcher = steprun.stdin(Stdio::piped()).stderr(errors).spawn().unwrap();
        Self { site, name: name.into(), launcher }
    }

    #[track_caller]
    pub fn started(mut self) -> Self {
        eventually(&format!("{} starts", self.name), || {
            assert!(self.launcher.try_wait().unwrap().is_none(), "it ended: {}", self.errors());
            self.has_started()
        });
        self
    }

    #[track_caller]
    pub fn queued(mut self) -> Self {
        eventually(&format!("{} waits", self.name), || {
            assert!(self.launcher.try_wait().unwrap().is_none(), "it ended: {}", self.errors());
            assert!(!self.has_started(), "{} did not wait", self.name);
            self.errors().contains("is waiting")
        });
        self
    }

    pub fn has_started(&self) -> bool {
        self.site.read(&format!("{}.started", self.name)).ends_with('\n')
    }

    /// Returns one field of what the step's task was given, such as its step id. The task wrote the
    /// fields to a file when it started, separated by semicolons.
    fn given(&self, field: usize) -> String {
        let line = self.site.read(&format!("{}.started", self.name));
        line.trim_end().split(';').nth(field).unwrap().into()
    }

    pub fn id(&self) -> String {
        self.given(0)
    }

    pub fn gpus(&self) -> String {
        self.given(1)
    }

    pub fn cpus(&self) -> String {
        self.given(2)
    }

    pub fn task(&self) -> Pid {
        Pid::from_raw(self.given(3).parse().unwrap())
    }

    pub fn keeper(&self) -> Pid {
        Pid::from_raw(self.given(4).parse().unwrap())
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.launcher.id() as i32)
    }

    pub fn errors(&self) -> String {
        self.site.read(&format!("{}.errors", self.name))
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// Closes the task's input, and asserts that the step then succeeds.
    #[track_caller]
    pub fn finish(mut self) {
        assert!(self.launcher.wait().unwrap().success(), "{}", self.errors());
    }

    /// Waits for the step to end, without closing the task's input. Returns steprun's exit status,
    /// or `None` if a signal ended steprun.
    pub fn status(mut self) -> Option<i32> {
        eventually("the step ends", || self.launcher.try_wait().unwrap().is_some());
        self.launcher.wait().unwrap().code()
    }
}

/// Lets each of the steps end, and asserts that each step succeeds.
#[track_caller]
pub fn finish_all<'a>(steps: impl IntoIterator<Item = Step<'a>>) {
    for step in steps {
        step.finish();
    }
}

/// Returns the steps that `stepctl steps --json` lists.
pub fn listed(site: &Site) -> Vec<Value> {
    site.stepctl("steps --json").run().json()["steps"].as_array().unwrap().clone()
}

/// Returns `name:state` for each step that `stepctl steps` lists, separated by spaces.
pub fn states(site: &Site) -> String {
    let mut pairs = Vec::new();
    for step in listed(site) {
        pairs.push(format!(
            "{}:{}",
            step["name"].as_str().unwrap(),
            step["state"].as_str().unwrap()
        ));
    }
    pairs.join(" ")
}

/// Returns the names of the files that steps keep in the state directory: their records of what
/// they hold or wait for, and their FIFOs.
pub fn step_files(site: &Site) -> Vec<String> {
    let entries = fs::read_dir(site.path("state")).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| !name.starts_with("user-") && !name.ends_with(".count")).collect()
}

/// Adds the flag that puts a step in the job which the test's file `job.json` describes.
pub fn in_job(flags: &str) -> String {
    format!("--allocation job.json {flags}")
}

/// Returns the value of `key` in `/proc/PID/status`, or an empty string if there is no such process.
pub fn process_status(pid: Pid, key: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let value = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    value.unwrap_or_default().trim().into()
}

pub fn is_stopped(pid: Pid) -> bool {
    process_status(pid, "State").starts_with('T')
}
