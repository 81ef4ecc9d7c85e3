//! A job on a described node, and the plans of its steps.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::{Outcome, Run, Site, project};

pub struct Job {
    site: Site,
    node: PathBuf,
}

impl Job {
    /// All of a node in `examples/`.
    pub fn on(example: &str) -> Self {
        Self::at(project(&format!("examples/{example}.json")))
    }

    pub fn at(node: PathBuf) -> Self {
        Self { site: Site::new(), node }.given("{}")
    }

    pub fn described(node: &str) -> Self {
        let site = Site::new();
        Self { node: site.write("node.json", node), site }.given("{}")
    }

    pub fn given(self, allocation: &str) -> Self {
        self.site.write("job.json", allocation);
        self
    }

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

    #[track_caller]
    pub fn plan(&self, flags: &str) -> Value {
        self.run(&format!("--json {flags}")).json()
    }

    /// Each task's CPUs, as in `0-1 / 2-3`.
    #[track_caller]
    pub fn cpus(&self, flags: &str) -> String {
        self.each(flags, |task| task["cpus"].as_str().unwrap().to_owned())
    }

    /// Each task's GPUs, as in `0,1 / 2,3`.
    #[track_caller]
    pub fn gpus(&self, flags: &str) -> String {
        self.each(flags, |task| task["gpus"].to_string().trim_matches(['[', ']']).to_owned())
    }

    /// A variable in each task, or `unset`.
    #[track_caller]
    pub fn variable(&self, flags: &str, name: &str) -> String {
        self.each(flags, |task| task["env"][name].as_str().unwrap_or("unset").to_owned())
    }

    #[track_caller]
    fn each(&self, flags: &str, show: impl Fn(&Value) -> String) -> String {
        let plan = self.plan(flags);
        plan["tasks"].as_array().unwrap().iter().map(show).collect::<Vec<_>>().join(" / ")
    }

    #[track_caller]
    pub fn refuses(&self, flags: &str, phrases: &[&str]) {
        self.run(flags).is_refused(phrases);
    }

    /// The step is planned, and the table or the notices have each of `phrases`.
    #[track_caller]
    pub fn tells(&self, flags: &str, phrases: &[&str]) {
        let text = self.text(flags);
        phrases
            .iter()
            .for_each(|phrase| assert!(text.contains(phrase), "no {phrase:?} in\n{text}"));
    }

    #[track_caller]
    pub fn text(&self, flags: &str) -> String {
        let Outcome { stdout, stderr, .. } = self.run(flags).succeeds();
        stdout + &stderr
    }
}
