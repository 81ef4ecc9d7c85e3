//! What a task of `stepctl check --live` saw, held against what it was promised.

use std::io;
use std::path::PathBuf;

use serde::Serialize;
use steprun_discover::gpu_runtime::{ShownGpu, Unanswered};
use steprun_plan::Enforceable;
use steprun_plan::node::{Gpu, Node, NodeIndex, Vendor, named_gpus, visibility};
use steprun_plan::units::CpuSet;

use super::probe_task::{ProbeResult, RUNTIMES};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Nothing keeps the task in, and nothing claimed to.
    Advisory,
    Unchecked,
    Failed,
}

impl Verdict {
    pub fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Advisory => "advisory",
            Self::Unchecked => "unchecked",
            Self::Failed => "FAILED",
        }
    }

    fn about(self, text: impl Into<String>) -> Finding {
        Finding { verdict: self, text: text.into() }
    }

    fn of_escape(enforceable: &Result<(), String>) -> Self {
        if enforceable.is_ok() { Self::Failed } else { Self::Advisory }
    }
}

#[derive(Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub text: String,
}

impl Finding {
    pub fn failed(text: String) -> Self {
        Verdict::Failed.about(text)
    }
}

pub struct Expected<'a> {
    pub node: &'a Node,
    pub enforceable: &'a Enforceable,
    pub cpus: &'a CpuSet,
    /// In the order in which the runtime should count them.
    pub visible: &'a [NodeIndex],
    pub openable: &'a [NodeIndex],
}

impl Expected<'_> {
    /// `files` are those that the task tried to open.
    pub fn judge(&self, files: &[PathBuf], result: &ProbeResult) -> Vec<Finding> {
        let tried: Vec<_> = files.iter().zip(result.errors.iter().copied()).collect();
        let mut findings = vec![self.cpus(result)];
        findings.extend(self.devices(&tried));
        for vendor in Vendor::ALL {
            if self.node.gpus.iter().any(|gpu| gpu.vendor == vendor) {
                findings.push(self.runtime(vendor, result));
            }
        }
        findings
    }

    fn cpus(&self, ProbeResult { cpus, widest_cpus, .. }: &ProbeResult) -> Finding {
        if cpus != self.cpus {
            Finding::failed(format!("starts on CPUs {cpus}, not {}", self.cpus))
        } else if widest_cpus != cpus {
            let text = format!("starts on CPU {cpus}, and can move to CPUs {widest_cpus}");
            Verdict::of_escape(&self.enforceable.cpus).about(text)
        } else {
            Verdict::Ok.about(format!("cannot leave CPU {cpus}"))
        }
    }

    fn devices(&self, tried: &[(&PathBuf, Option<i32>)]) -> Vec<Finding> {
        let has = |gpu: NodeIndex, file: &PathBuf| {
            self.node[gpu].devices.iter().any(|it| it.file == *file)
        };
        let mut findings = Vec::new();
        let (mut denied, mut open) = (Vec::new(), Vec::new());
        for &(file, error) in tried {
            let why =
                |error| format!("{}: {}", file.display(), io::Error::from_raw_os_error(error));
            let is_own = self.openable.iter().any(|&gpu| has(gpu, file));
            let others = self.node.gpu_indices().filter(|&gpu| !is_own && has(gpu, file));
            let others: Vec<NodeIndex> = others.collect();
            match error {
                None => open.extend(others),
                Some(error) if others.is_empty() => {
                    findings.push(Finding::failed(format!("cannot open {}", why(error))));
                }
                Some(libc::EPERM) => denied.extend(others),
                Some(error) => {
                    let text = format!("no filter was asked about {}", why(error));
                    findings.push(Verdict::Unchecked.about(text));
                }
            }
        }
        if !self.openable.is_empty() && findings.iter().all(|it| it.verdict != Verdict::Failed) {
            findings.push(Verdict::Ok.about(format!("opens {}", named_gpus(self.openable))));
        }
        if !denied.is_empty() {
            findings.push(Verdict::Ok.about(format!("is denied {}", named_gpus(&denied))));
        }
        if !open.is_empty() {
            let text = format!("can open {} too", named_gpus(&open));
            findings.push(Verdict::of_escape(&self.enforceable.devices).about(text));
        }
        findings
    }

    fn runtime(&self, vendor: Vendor, result: &ProbeResult) -> Finding {
        let Some((_, runtime)) = RUNTIMES.iter().find(|(other, _)| *other == vendor) else {
            return Verdict::Unchecked.about(format!("{}'s runtime was not asked", vendor.name()));
        };
        let name = runtime.name;
        let visible = self.visible.iter().map(|&gpu| &self.node[gpu]);
        let wanted: Vec<&Gpu> = visible.filter(|gpu| gpu.vendor == vendor).collect();
        let is_real = |gpu: &Gpu| gpu.vendor == vendor && gpu.pci.is_some();
        if !self.node.gpus.iter().any(is_real) || !wanted.iter().all(|gpu| is_real(gpu)) {
            return Verdict::Unchecked.about(format!("{name} does not know the [[gpu]] files"));
        }
        let answer = result.answers.iter().find(|(other, _)| *other == vendor);
        let shown = match answer.map(|(_, answer)| answer) {
            Some(Ok(shown)) => shown,
            Some(Err(Unanswered::NotInstalled)) => {
                return Verdict::Unchecked.about(format!("{name}'s library was not found"));
            }
            Some(Err(Unanswered::Failed(why))) => return Finding::failed(format!("{name}: {why}")),
            None => {
                let variable = visibility::list_variable(vendor).unwrap_or_default();
                return Finding::failed(format!("{variable} is not set"));
            }
        };
        let sees = format!("{name} sees {}", names(shown.iter().map(shown_name)));
        if shown.len() == wanted.len() && wanted.iter().zip(shown).all(|(a, b)| is_same(a, b)) {
            return Verdict::Ok.about(sees);
        }
        let wanted = wanted.iter().filter_map(|gpu| gpu.uuid.clone().or_else(|| gpu.pci.clone()));
        Finding::failed(format!("{sees}, and should see {}", names(wanted)))
    }
}

/// By UUID where both sides have one, and else by PCI address.
fn is_same(gpu: &Gpu, shown: &ShownGpu) -> bool {
    let digits = gpu.uuid.as_ref().and_then(|uuid| uuid.split_once('-')).map(|(_, digits)| digits);
    if let (Some(digits), Some(uuid)) = (digits, &shown.uuid) {
        return digits.eq_ignore_ascii_case(&dashed(uuid));
    }
    // Runtimes differ in how many digits a domain has, and give partitions a function each.
    let card = |pci: &'_ str| pci.trim_start_matches('0').split('.').next().map(str::to_owned);
    gpu.pci.as_deref().and_then(card) == card(&shown.pci)
}

fn shown_name(shown: &ShownGpu) -> String {
    shown.uuid.map_or(shown.pci.clone(), |uuid| format!("{} at {}", dashed(&uuid), shown.pci))
}

fn dashed(uuid: &[u8; 16]) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(*uuid));
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-")
}

fn names(gpus: impl Iterator<Item = String>) -> String {
    let names: Vec<String> = gpus.collect();
    if names.is_empty() { "no GPU".into() } else { names.join(", ") }
}
