//! Compares what a task of `stepctl check --live` observed with what steprun promises such a task.

use std::io;
use std::path::{Path, PathBuf};

use serde::Serialize;
use steprun_discover::gpu_runtime::{ShownGpu, Unanswered};
use steprun_plan::Enforceable;
use steprun_plan::node::{Gpu, Node, NodeIndex, Vendor, named_gpus, visibility};
use steprun_plan::units::CpuSet;

use super::probe_task::{ProbeResult, RUNTIMES};

/// The result of one test of `stepctl check --live`.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// The task could get past a limit on its CPUs or GPUs, and `stepctl check` had said that the
    /// kernel does not enforce that limit here.
    Advisory,
    /// The test of `stepctl check --live` could not be made on this node.
    Unchecked,
    Failed,
}

impl Verdict {
    /// The word for the verdict in the text of `stepctl check`. Capitals mark a failed test.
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

    /// The verdict on a task that got past a limit on its CPUs or GPUs. That is a failure if the
    /// kernel was to enforce the limit.
    fn of_escape(enforceable: &Result<(), String>) -> Self {
        if enforceable.is_ok() { Self::Failed } else { Self::Advisory }
    }
}

/// A verdict, and a phrase about the task that gives the grounds, such as `cannot leave CPU 0`.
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

/// What one task of `stepctl check --live` should observe.
pub struct Expected<'a> {
    pub node: &'a Node,
    pub enforceable: &'a Enforceable,
    pub cpus: &'a CpuSet,
    /// The GPUs that a GPU runtime should show to the task, in the runtime's order.
    pub visible: &'a [NodeIndex],
    /// The GPUs whose device files the task should be able to open.
    pub openable: &'a [NodeIndex],
}

impl Expected<'_> {
    /// Returns the findings on one task. `files` are the device files that the task tried to open.
    pub fn judge(&self, files: &[PathBuf], result: &ProbeResult) -> Vec<Finding> {
        let mut findings = vec![self.cpus(result)];
        findings.extend(self.devices(files, &result.errors));
        for vendor in Vendor::ALL {
            if self.node.gpus.iter().any(|gpu| gpu.vendor == vendor) {
                findings.push(self.runtime(vendor, result));
            }
        }
        findings
    }

    /// Judges the CPUs on which the task started, and the CPUs to which the task could move.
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

    /// Judges which device files the task could open. `errors` has the `errno` for each of `files`.
    fn devices(&self, files: &[PathBuf], errors: &[Option<i32>]) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut denied = Vec::new();
        let mut wrongly_open = Vec::new();
        for (file, error) in files.iter().zip(errors) {
            let forbidden = self.forbidden_gpus_behind(file);
            let Some(error) = *error else {
                wrongly_open.extend(forbidden);
                continue;
            };
            let failure = format!("{}: {}", file.display(), io::Error::from_raw_os_error(error));
            if forbidden.is_empty() {
                findings.push(Finding::failed(format!("cannot open {failure}")));
            } else if error == libc::EPERM {
                denied.extend(forbidden);
            } else {
                // A cgroup's device filter answers EPERM. Opening the GPU's device file gave
                // another error, so the attempt failed before it reached the filter.
                let text = format!("no filter was asked about {failure}");
                findings.push(Verdict::Unchecked.about(text));
            }
        }
        let opens_its_own = findings.iter().all(|finding| finding.verdict != Verdict::Failed);
        if opens_its_own && !self.openable.is_empty() {
            findings.push(Verdict::Ok.about(format!("opens {}", named_gpus(self.openable))));
        }
        if !denied.is_empty() {
            findings.push(Verdict::Ok.about(format!("is denied {}", named_gpus(&denied))));
        }
        if !wrongly_open.is_empty() {
            let text = format!("can open {} too", named_gpus(&wrongly_open));
            findings.push(Verdict::of_escape(&self.enforceable.devices).about(text));
        }
        findings
    }

    /// Returns the GPUs that the device file `file` gives access to, if the task should be unable
    /// to open the file. The result is empty for a file that one of the task's own GPUs needs.
    fn forbidden_gpus_behind(&self, file: &Path) -> Vec<NodeIndex> {
        let mut gpus: Vec<NodeIndex> = self.node.gpu_indices().collect();
        gpus.retain(|&gpu| self.node[gpu].devices.iter().any(|device| device.file == file));
        if gpus.iter().any(|gpu| self.openable.contains(gpu)) { Vec::new() } else { gpus }
    }

    /// Judges which GPUs the runtime of `vendor`, such as CUDA, showed to the task.
    fn runtime(&self, vendor: Vendor, result: &ProbeResult) -> Finding {
        let Some((_, runtime)) = RUNTIMES.iter().find(|(other, _)| *other == vendor) else {
            return Verdict::Unchecked.about(format!("{}'s runtime was not asked", vendor.name()));
        };
        let name = runtime.name;
        let visible = self.visible.iter().map(|&gpu| &self.node[gpu]);
        let wanted: Vec<&Gpu> = visible.filter(|gpu| gpu.vendor == vendor).collect();
        // A GPU with no PCI address is a stand-in from the config, which no runtime can show.
        let has_real_gpus =
            self.node.gpus.iter().any(|gpu| gpu.vendor == vendor && gpu.pci.is_some());
        if !has_real_gpus || wanted.iter().any(|gpu| gpu.pci.is_none()) {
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

/// Whether a GPU that a runtime showed is the node's GPU `gpu`. The two are compared by UUID if
/// both have a UUID, and else by PCI address.
fn is_same(gpu: &Gpu, shown: &ShownGpu) -> bool {
    let digits = gpu.uuid.as_ref().and_then(|uuid| uuid.split_once('-')).map(|(_, digits)| digits);
    if let (Some(digits), Some(uuid)) = (digits, &shown.uuid) {
        return digits.eq_ignore_ascii_case(&dashed(uuid));
    }
    gpu.pci.as_deref().map(pci_card) == Some(pci_card(&shown.pci))
}

/// Reduces a PCI address to the part that names the card. Runtimes pad the PCI domain with
/// different numbers of zeros, and give each partition of a card its own PCI function.
fn pci_card(address: &str) -> &str {
    let address = address.trim_start_matches('0');
    address.split_once('.').map_or(address, |(card, _function)| card)
}

fn shown_name(shown: &ShownGpu) -> String {
    shown.uuid.map_or(shown.pci.clone(), |uuid| format!("{} at {}", dashed(&uuid), shown.pci))
}

/// Writes a UUID in the usual form, as five groups of hexadecimal digits.
fn dashed(uuid: &[u8; 16]) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(*uuid));
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-")
}

fn names(gpus: impl Iterator<Item = String>) -> String {
    let names: Vec<String> = gpus.collect();
    if names.is_empty() { "no GPU".into() } else { names.join(", ") }
}
