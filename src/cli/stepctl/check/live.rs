//! `stepctl check --live`: launches small real steps, and checks what their tasks can reach.
//!
//! The steps are launched by the `steprun` that is installed beside this `stepctl`. Each task runs
//! `stepctl check --probe-task`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;
use steprun_discover::job::Job;
use steprun_plan::Enforceable;
use steprun_plan::message::counted;
use steprun_plan::node::{Node, NodeIndex, Vendor, named_gpus};
use steprun_plan::policy::{DeviceScope, Visible};
use steprun_plan::units::CpuSet;

use super::judge::{Expected, Finding};
use super::probe_task::ProbeResult;
use crate::config::Config;

/// The time limit of each test step: two minutes. That is long enough to start a GPU whose
/// persistence mode is off, and ends a test step whose GPU driver hangs.
const TIME_LIMIT: &str = "--time=2";

/// The node and the config that `stepctl check --live` tests.
pub struct LiveCheck<'a> {
    pub config: &'a Config,
    /// The value of `--config`, which is passed on to each test step.
    pub config_file: Option<&'a Path>,
    pub node: &'a Node,
    pub enforceable: &'a Enforceable,
}

/// The findings on one test step.
#[derive(Serialize)]
pub struct LiveStep {
    /// The test step in words, such as `a step on GPU 2`.
    pub step: String,
    pub findings: Vec<Finding>,
}

/// A step to launch as a test, in an allocation that has only the step's CPUs and GPUs.
struct TestStep {
    title: String,
    cpus: CpuSet,
    /// The GPU of each task of the test step, by rank. A step with no GPUs has one task.
    gpus: Vec<NodeIndex>,
}

impl TestStep {
    fn tasks(&self) -> usize {
        self.gpus.len().max(1)
    }
}

impl LiveCheck<'_> {
    /// Launches the test steps one after another, within the resources of `job`.
    pub fn run(&self, job: &Job) -> Result<Vec<LiveStep>> {
        let stepctl = std::env::current_exe().context("cannot find this program's own file")?;
        let files = self.device_files();
        let mut results = Vec::new();
        for step in self.test_steps(job) {
            let output = self.launch(&step, &stepctl, &files)?;
            let findings = self.judge(&step, &files, &output);
            results.push(LiveStep { step: step.title, findings });
        }
        Ok(results)
    }

    /// Returns the steps to test with: a step with no GPU, a step for each GPU, and a step with a
    /// task on each GPU.
    fn test_steps(&self, job: &Job) -> Vec<TestStep> {
        // A test step gets a single CPU, which leaves as many other CPUs as possible for its task
        // to try to escape to.
        let cpus: CpuSet = job.cpus.iter().take(1).collect();
        let mut steps = Vec::new();
        steps.push(TestStep {
            title: "a step with no GPU".into(),
            cpus: cpus.clone(),
            gpus: vec![],
        });
        for &gpu in &job.gpus {
            let title = format!("a step on GPU {gpu}");
            steps.push(TestStep { title, cpus: cpus.clone(), gpus: vec![gpu] });
        }
        let gpus = self.gpus_to_map_backwards(job);
        if gpus.len() > 1 {
            let tasks = counted(gpus.len(), "task");
            let title = format!("{tasks} mapped backwards onto {}", named_gpus(&gpus));
            steps.push(TestStep { title, cpus, gpus });
        }
        steps
    }

    /// Returns the job's whole GPUs of one vendor, last first. In that order, a task cannot get the
    /// right GPU by merely taking the first GPU, or the GPU whose index is the task's rank.
    fn gpus_to_map_backwards(&self, job: &Job) -> Vec<NodeIndex> {
        let mut gpus: Vec<NodeIndex> = job.gpus.iter().rev().copied().collect();
        gpus.retain(|&gpu| self.node[gpu].part.is_none());
        let Some(&first) = gpus.first() else { return gpus };
        let vendor = self.node[first].vendor;
        // Intel's runtime cannot show a task all of its step's GPUs in reverse order.
        if vendor == Vendor::Intel && self.config.gres.visible == Visible::Step {
            return Vec::new();
        }
        gpus.retain(|&gpu| self.node[gpu].vendor == vendor);
        gpus
    }

    /// The files that each task tries to open: every GPU's device files, and `/dev/null`, which a
    /// device filter must always allow.
    fn device_files(&self) -> Vec<PathBuf> {
        let mut files = vec![PathBuf::from("/dev/null")];
        for gpu in &self.node.gpus {
            files.extend(gpu.devices.iter().map(|device| device.file.clone()));
        }
        files
    }

    /// Runs a test step to its end, and returns the step's output and exit status.
    fn launch(&self, step: &TestStep, stepctl: &Path, files: &[PathBuf]) -> Result<Output> {
        let steprun = stepctl.with_file_name("steprun");
        let mut command = Command::new(&steprun);
        command.args(["--allocation=-", "--overlap", "--overcommit", "--label", TIME_LIMIT]);
        if let Some(file) = self.config_file {
            command.arg("--config").arg(file);
        }
        command.arg(format!("--ntasks={}", step.tasks()));
        command.arg(format!("--gres=gpu:{}", step.gpus.len()));
        if step.gpus.len() > 1 {
            let map: Vec<String> = (0..step.gpus.len()).rev().map(|gpu| gpu.to_string()).collect();
            command.arg(format!("--gpu-bind=map_gpu:{}", map.join(",")));
        }
        command.arg(stepctl).args(["check", "--probe-task"]).args(files);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());

        let mut child =
            command.spawn().with_context(|| format!("cannot run {}", steprun.display()))?;
        if let Some(mut input) = child.stdin.take() {
            let allocation = json!({"version": 1, "cpus": step.cpus, "gpus": step.gpus});
            // Writing the allocation to steprun's standard input fails if steprun has already
            // refused the test step, and steprun's message then says why.
            let _ = write!(input, "{allocation}");
        }
        Ok(child.wait_with_output()?)
    }

    /// Returns the findings on all the tasks of a test step that has ended with `output`.
    fn judge(&self, step: &TestStep, files: &[PathBuf], output: &Output) -> Vec<Finding> {
        let results = probe_results(&output.stdout);
        let has_every_task = results.iter().map(|result| result.rank).eq(0..step.tasks());
        if !output.status.success() || !has_every_task {
            let message = String::from_utf8_lossy(&output.stderr);
            let message = message.split_whitespace().collect::<Vec<_>>().join(" ");
            return vec![Finding::failed(format!("it did not run ({}): {message}", output.status))];
        }
        let mut findings = Vec::new();
        for result in &results {
            for mut finding in self.expected(step, result.rank).judge(files, result) {
                if step.tasks() > 1 {
                    finding.text = format!("task {}: {}", result.rank, finding.text);
                }
                findings.push(finding);
            }
        }
        findings
    }

    /// What the task with this rank should observe. The expectation comes from the config alone,
    /// and not from steprun's plan for the step, because the planner is among the things tested.
    fn expected<'a>(&'a self, step: &'a TestStep, rank: usize) -> Expected<'a> {
        let own_gpu = step.gpus.get(rank..=rank).unwrap_or_default();
        let visible = match self.config.gres.visible {
            Visible::Task => own_gpu,
            Visible::Step => &step.gpus,
        };
        let openable = match self.config.confine.devices {
            DeviceScope::Task => own_gpu,
            DeviceScope::Step | DeviceScope::None => &step.gpus,
        };
        Expected {
            node: self.node,
            enforceable: self.enforceable,
            cpus: &step.cpus,
            visible,
            openable,
        }
    }
}

/// Reads what each task of `stepctl check --live` observed, sorted by rank, from output in which
/// `--label` has prefixed each line.
fn probe_results(stdout: &[u8]) -> Vec<ProbeResult> {
    let mut results: Vec<ProbeResult> = Vec::new();
    for line in String::from_utf8_lossy(stdout).lines() {
        if let Some((_label, json)) = line.split_once(": ")
            && let Ok(result) = serde_json::from_str(json)
        {
            results.push(result);
        }
    }
    results.sort_by_key(|result| result.rank);
    results
}
