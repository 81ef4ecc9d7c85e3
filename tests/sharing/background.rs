//! Steps that run until the test lets them end.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::support::{Run, Site, eventually};

pub struct Step<'a> {
    site: &'a Site,
    name: String,
    pub launcher: Child,
}

impl<'a> Step<'a> {
    /// A step that is known to have started.
    pub fn running(site: &'a Site, name: &str, flags: &str) -> Self {
        Self::spawn(site, name, site.steprun(flags)).started()
    }

    /// A step that is known to be in the queue.
    pub fn waiting(site: &'a Site, name: &str, flags: &str) -> Self {
        Self::spawn(site, name, site.steprun(flags)).queued()
    }

    /// Its one task writes down what it was given, and runs until its standard input ends.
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

    #[track_caller]
    pub fn finish(mut self) {
        assert!(self.launcher.wait().unwrap().success(), "{}", self.errors());
    }

    /// Waits for it to end without having let it. `None` if a signal ended the launcher.
    pub fn status(mut self) -> Option<i32> {
        eventually("the step ends", || self.launcher.try_wait().unwrap().is_some());
        self.launcher.wait().unwrap().code()
    }
}

/// What `stepctl steps --json` lists.
pub fn listed(site: &Site) -> Vec<Value> {
    site.stepctl("steps --json").run().json()["steps"].as_array().unwrap().clone()
}

/// `name:state` of each listed step, in order.
pub fn states(site: &Site) -> String {
    let word = |step: &Value, key| step[key].as_str().unwrap().to_owned();
    let pair = |step: &Value| word(step, "name") + ":" + &word(step, "state");
    listed(site).iter().map(pair).collect::<Vec<_>>().join(" ")
}

/// Returns the names of the records and FIFOs in the state directory.
pub fn step_files(site: &Site) -> Vec<String> {
    let entries = fs::read_dir(site.path("state")).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| !name.starts_with("user-") && !name.ends_with(".count")).collect()
}

/// Adds the flag that puts a step in the job which the site's file `job.json` describes.
pub fn in_job(flags: &str) -> String {
    format!("--allocation job.json {flags}")
}

/// A line of `/proc/PID/status`, or nothing if there is no such process.
pub fn process_status(pid: Pid, key: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let value = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    value.unwrap_or_default().trim().into()
}

pub fn is_stopped(pid: Pid) -> bool {
    process_status(pid, "State").starts_with('T')
}
