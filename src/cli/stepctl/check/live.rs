//! `stepctl check --live`: real steps, launched by the `steprun` beside this program.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;
use steprun_discover::job::Job;
use steprun_plan::Enforceable;
use steprun_plan::message::counted;
use steprun_plan::node::{Node, NodeIndex, Vendor, named_gpus};
use steprun_plan::policy::{DeviceScope, Visible};
use steprun_plan::units::CpuSet;

use super::findings::{Expected, Finding};
use super::probe_task::ProbeResult;
use crate::config::Config;

/// Long enough to start a GPU that has no persistence mode; it ends a driver that hangs.
const TIME_LIMIT: &str = "--time=2";

pub struct Trial<'a> {
    pub config: &'a Config,
    pub config_file: Option<&'a Path>,
    pub node: &'a Node,
    pub enforceable: &'a Enforceable,
}

#[derive(Serialize)]
pub struct LiveStep {
    pub step: String,
    pub findings: Vec<Finding>,
}

/// A step in a job of just these CPUs and GPUs.
struct Experiment {
    title: String,
    cpus: CpuSet,
    /// Each task's one GPU. With none, there is one task.
    gpus: Vec<NodeIndex>,
}

impl Trial<'_> {
    pub fn run(&self, job: &Job) -> Result<Vec<LiveStep>> {
        let stepctl = std::env::current_exe().context("cannot find this program's own file")?;
        let experiments = self.experiments(job).into_iter();
        experiments
            .map(|experiment| {
                let findings = self.conduct(&experiment, &stepctl)?;
                Ok(LiveStep { step: experiment.title, findings })
            })
            .collect()
    }

    fn experiments(&self, job: &Job) -> Vec<Experiment> {
        // One CPU leaves the most to break out to.
        let cpus: CpuSet = job.cpus.iter().take(1).collect();
        let on_one_cpu = |title, gpus| Experiment { title, cpus: cpus.clone(), gpus };
        let mut experiments = vec![on_one_cpu("a step with no GPU".into(), Vec::new())];
        let alone = |&gpu| on_one_cpu(format!("a step on GPU {gpu}"), vec![gpu]);
        experiments.extend(job.gpus.iter().map(alone));

        // Backwards, so that no task is right by merely taking the first GPU or its rank's.
        let whole = |gpu: &&NodeIndex| self.node[**gpu].part.is_none();
        let mut cards: Vec<NodeIndex> = job.gpus.iter().rev().filter(whole).copied().collect();
        let vendor = cards.first().map(|&gpu| self.node[gpu].vendor);
        cards.retain(|&gpu| Some(self.node[gpu].vendor) == vendor);
        // Intel's runtime cannot show a step's GPUs backwards.
        let is_refused = vendor == Some(Vendor::Intel) && self.config.gres.visible == Visible::Step;
        if cards.len() > 1 && !is_refused {
            let (tasks, gpus) = (counted(cards.len(), "task"), named_gpus(&cards));
            experiments.push(on_one_cpu(format!("{tasks} mapped backwards onto {gpus}"), cards));
        }
        experiments
    }

    fn conduct(&self, experiment: &Experiment, stepctl: &Path) -> Result<Vec<Finding>> {
        let steprun = stepctl.with_file_name("steprun");
        let (tasks, gpus) = (experiment.gpus.len().max(1), experiment.gpus.len());
        let map: Vec<String> = (0..gpus).rev().map(|index| index.to_string()).collect();
        let mut files: Vec<PathBuf> = vec!["/dev/null".into()];
        files.extend(self.node.gpus.iter().flat_map(|gpu| &gpu.devices).map(|it| it.file.clone()));

        let mut child = Command::new(&steprun)
            .args(["--allocation=-", "--overlap", "--overcommit", "--label", TIME_LIMIT])
            .args(self.config_file.iter().flat_map(|file| [Path::new("--config"), file]))
            .args([format!("--ntasks={tasks}"), format!("--gres=gpu:{gpus}")])
            .args((gpus > 1).then(|| format!("--gpu-bind=map_gpu:{}", map.join(","))))
            .arg(stepctl)
            .args(["check", "--probe-task"])
            .args(&files)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot run {}", steprun.display()))?;
        let allocation = json!({"version": 1, "cpus": experiment.cpus, "gpus": experiment.gpus});
        // If steprun has already refused, its message says why.
        let _ = child.stdin.take().map(|mut input| write!(input, "{allocation}"));
        let output = child.wait_with_output()?;

        let mut testimonies: Vec<ProbeResult> = String::from_utf8_lossy(&output.stdout)
            .lines()
            .filter_map(|line| serde_json::from_str(line.split_once(": ")?.1).ok())
            .collect();
        testimonies.sort_by_key(|result| result.rank);
        if !output.status.success() || !testimonies.iter().map(|it| it.rank).eq(0..tasks) {
            let said = String::from_utf8_lossy(&output.stderr);
            let said = said.split_whitespace().collect::<Vec<_>>().join(" ");
            return Ok(vec![Finding::failed(format!(
                "it did not run ({}): {said}",
                output.status
            ))]);
        }
        let judge = |result: &ProbeResult| {
            let mut findings = self.expected(experiment, result.rank).judge(&files, result);
            for finding in findings.iter_mut().filter(|_| tasks > 1) {
                finding.text = format!("task {}: {}", result.rank, finding.text);
            }
            findings
        };
        Ok(testimonies.iter().flat_map(judge).collect())
    }

    /// From the policy alone, and not from the plan, which is among what is on trial.
    fn expected<'a>(&'a self, experiment: &'a Experiment, rank: usize) -> Expected<'a> {
        let own = experiment.gpus.get(rank..=rank).unwrap_or_default();
        let visible = match self.config.gres.visible {
            Visible::Task => own,
            Visible::Step => &experiment.gpus,
        };
        let openable = match self.config.confine.devices {
            DeviceScope::Task => own,
            DeviceScope::Step | DeviceScope::None => &experiment.gpus,
        };
        Expected {
            node: self.node,
            enforceable: self.enforceable,
            cpus: &experiment.cpus,
            visible,
            openable,
        }
    }
}
