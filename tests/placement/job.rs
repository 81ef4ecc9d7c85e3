//! The fixture of the placement tests: a job on a node that a file describes, in which steps are
//! planned and never run.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use support::{Outcome, Run, Site, project};

/// A job on a node that a `--topology` file describes. Its methods run `steprun --topology` with
/// some flags, and return parts of the placement that steprun plans.
pub struct Job {
    site: Site,
    node: PathBuf,
}

impl Job {
    /// Returns a job that has all of one of the nodes in the project's `examples` folder.
    pub fn on(example: &str) -> Self {
        Self::at(project(&format!("examples/{example}.json")))
    }

    /// Returns a job that has all of the node that the file at this path describes.
    pub fn at(node: PathBuf) -> Self {
        Self { site: Site::new(), node }.given("{}")
    }

    /// Returns a job that has all of the node that this JSON text describes.
    pub fn described(node: &str) -> Self {
        let site = Site::new();
        Self { node: site.write("node.json", node), site }.given("{}")
    }

    /// Replaces the job's allocation file with this JSON text.
    pub fn given(self, allocation: &str) -> Self {
        self.site.write("job.json", allocation);
        self
    }

    /// Sets a key in the test's config to a TOML value.
    pub fn set(self, key: &str, value: &str) -> Self {
        Self { site: self.site.set(key, value), ..self }
    }

    pub fn command(&self, flags: &str) -> Command {
        let mut command = self.site.steprun(&format!("--allocation job.json {flags}"));
        command.arg("--topology").arg(&self.node);
        command
    }

    pub fn run(&self, flags: &str) -> Outcome {
        self.command(flags).run()
    }

    /// Returns the plan of a step with these flags, as `steprun --json` prints it.
    #[track_caller]
    pub fn plan(&self, flags: &str) -> Value {
        self.run(&format!("--json {flags}")).json()
    }

    /// Returns the CPUs of each task of a step with these flags, as in `0-1 / 2-3`.
    #[track_caller]
    pub fn cpus(&self, flags: &str) -> String {
        self.each(flags, |task| task["cpus"].as_str().unwrap().to_owned())
    }

    /// Returns the GPUs of each task of a step with these flags, as in `0,1 / 2,3`.
    #[track_caller]
    pub fn gpus(&self, flags: &str) -> String {
        self.each(flags, |task| task["gpus"].to_string().trim_matches(['[', ']']).to_owned())
    }

    /// Returns the value of an environment variable in each task of a step, or `unset`, as in `0 /
    /// 1`.
    #[track_caller]
    pub fn variable(&self, flags: &str, name: &str) -> String {
        self.each(flags, |task| task["env"][name].as_str().unwrap_or("unset").to_owned())
    }

    #[track_caller]
    fn each(&self, flags: &str, show: impl Fn(&Value) -> String) -> String {
        let plan = self.plan(flags);
        plan["tasks"].as_array().unwrap().iter().map(show).collect::<Vec<_>>().join(" / ")
    }

    /// Asserts that a step with these flags is refused, with an error that has each of `phrases`.
    #[track_caller]
    pub fn refuses(&self, flags: &str, phrases: &[&str]) {
        self.run(flags).is_refused(phrases);
    }

    /// Asserts that a step with these flags is planned, and that steprun's output has each of
    /// `phrases`.
    #[track_caller]
    pub fn tells(&self, flags: &str, phrases: &[&str]) {
        let text = self.text(flags);
        for phrase in phrases {
            assert!(text.contains(phrase), "no {phrase:?} in\n{text}");
        }
    }

    /// Returns all that steprun prints for a step with these flags: the plan, and then any notices.
    #[track_caller]
    pub fn text(&self, flags: &str) -> String {
        let Outcome { stdout, stderr, .. } = self.run(flags).succeeds();
        stdout + &stderr
    }
}
