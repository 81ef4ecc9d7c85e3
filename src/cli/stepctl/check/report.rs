//! The report of `stepctl check`: what was found, as JSON and as text.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;
use steprun_cgroup::{Obstacle, OfferedParent};
use steprun_discover::machine::Machine;
use steprun_ledger::Location;
use steprun_plan::message::printable;
use steprun_plan::node::{NodeIndex, named_gpus};
use steprun_plan::policy::{DeviceScope, Origin};

use super::hook::{Hook, HookState};
use super::judge::Verdict;
use super::live::LiveStep;
use super::plain_srun::{self, UnboundKey};
use super::{health, plugin, starters};
use crate::config::Config;
use crate::step::confine::{Confiner, Maker};

/// Everything that `stepctl check` found. The fields are the keys of `stepctl check --json`.
#[derive(Serialize)]
pub struct CheckReport {
    version: u32,
    config: ConfigSummary,
    /// The number of GPUs that were found. JSON leaves this out, as `stepctl node --json` lists them.
    #[serde(skip)]
    gpu_count: usize,
    confinement: Confinement,
    ledger: LedgerSummary,
    hooks: Vec<Hook>,
    /// The reasons for which steps would be refused on this node.
    problems: Vec<String>,
    /// A sentence for each thing that is installed or configured on this node and does not work.
    faults: Vec<String>,
    /// On a host with Slurm, the configured keys that plain `srun` does not obey.
    unbound_in_srun: Vec<UnboundKey>,
    /// The NVIDIA GPUs that are slow to open, because their persistence mode is off.
    gpus_without_persistence: Vec<NodeIndex>,
    /// The test steps that `--live` launched, with their findings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live: Option<Vec<LiveStep>>,
}

#[derive(Serialize)]
struct ConfigSummary {
    /// The config files that set at least one key.
    files: Vec<String>,
    /// Each config key that users cannot override, with the file that locks the key.
    locked: BTreeMap<&'static str, String>,
}

/// Whether the kernel will keep a step's tasks to the step's CPUs, GPUs and memory.
#[derive(Serialize)]
struct Confinement {
    cpus: Enforcement,
    devices: Enforcement,
    memory: Enforcement,
}

/// Whether the kernel enforces one kind of limit on a step.
#[derive(Serialize)]
#[serde(tag = "state", rename_all = "lowercase")]
enum Enforcement {
    /// The program `by` makes a cgroup for each step beneath the cgroup `parent`.
    Enforced { cgroup_version: u8, parent: String, by: &'static str },
    /// No cgroup can be made, so only CPU affinity and variables such as `CUDA_VISIBLE_DEVICES`
    /// keep the tasks to their resources.
    Advisory { reason: String, remedy: String },
    /// The config tells steprun not to have the kernel enforce this limit on a step's resources.
    Off,
}

/// The directory in which steps record the resources that they hold, and whether all users share
/// that directory.
#[derive(Serialize)]
struct LedgerSummary {
    directory: String,
    shared: bool,
    /// The directory that root would have to create so that each user's steps see which resources
    /// other users' steps have reserved.
    #[serde(skip)]
    to_share: String,
}

impl Enforcement {
    fn new(is_on: bool, place: &Result<OfferedParent, Obstacle>, by: &'static str) -> Self {
        if !is_on {
            return Self::Off;
        }
        match place.clone() {
            Ok(OfferedParent { cgroup_version, parent }) => {
                Self::Enforced { cgroup_version, parent, by }
            }
            Err(why) => Self::Advisory { reason: why.cause, remedy: why.remedy },
        }
    }

    fn print(&self, out: &mut dyn Write, name: &str) -> io::Result<()> {
        match self {
            Self::Enforced { cgroup_version, parent, by } => row(
                out,
                name,
                "enforced",
                &format!("by {by}, in cgroup v{cgroup_version} beneath {parent}"),
            ),
            Self::Advisory { reason, remedy } => {
                row(out, name, "advisory", reason)?;
                row(out, "", "", &format!("to enforce it, {remedy}"))
            }
            Self::Off => row(out, name, "off", &format!("by confine.{name}")),
        }
    }
}

impl Confinement {
    fn new(config: &Config, confiner: &Confiner) -> Self {
        let policy = &config.confine;
        let offer = &confiner.offer;
        let by =
            if matches!(confiner.maker, Maker::Helper(_)) { "steprun-helper" } else { "steprun" };
        Self {
            cpus: Enforcement::new(policy.cpus, &offer.cpus, by),
            devices: Enforcement::new(policy.devices != DeviceScope::None, &offer.devices, by),
            memory: Enforcement::new(policy.memory, &offer.memory, by),
        }
    }

    /// Returns the reasons for which steps would be refused because they cannot be confined.
    fn problems(&self, config: &Config, node: &Machine, confiner: &Confiner) -> Vec<String> {
        let mut problems = Vec::new();
        if let Maker::Ourselves(host) = &confiner.maker
            && let Some(Err(unusable)) = &host.named_parent
        {
            problems.push(unusable.cause.clone());
        }
        if !config.confine.required {
            return problems;
        }
        let can_tell = !health::is_outside_the_jobs(node);
        let limits_memory = config.memory.per_cpu.is_some() || config.memory.per_gpu.is_some();
        for (name, enforcement, is_used) in [
            ("cpus", &self.cpus, can_tell),
            ("devices", &self.devices, !node.gpus.is_empty()),
            ("memory", &self.memory, limits_memory && can_tell),
        ] {
            if is_used && matches!(enforcement, Enforcement::Advisory { .. }) {
                problems.push(format!("confine.required is set, and {name} cannot be enforced"));
            }
        }
        problems
    }
}

impl CheckReport {
    pub fn new(config: &Config, node: &Machine, confiner: &Confiner) -> Self {
        let confinement = Confinement::new(config, confiner);
        let location = Location::find(config.state_dir.as_deref());
        let ledger = LedgerSummary::new(config, &location);
        let mut problems = confinement.problems(config, node, confiner);
        problems.extend(location.problem);

        let plugin = plugin::find();
        let has_slurm = plugin.is_some();
        let hooks = plugin.into_iter().chain(starters::find()).collect();
        Self {
            version: 1,
            config: ConfigSummary::new(config),
            gpu_count: node.gpus.len(),
            confinement,
            ledger,
            hooks,
            problems,
            faults: health::faults(config, node, confiner),
            unbound_in_srun: if has_slurm { plain_srun::unbound_keys(config) } else { Vec::new() },
            gpus_without_persistence: node.gpus_without_persistence(),
            live: None,
        }
    }

    /// Whether nothing that was found is a fault, so that `stepctl check` exits with status 0.
    pub fn passes(&self) -> bool {
        let mut findings = self.live.iter().flatten().flat_map(|step| &step.findings);
        self.problems.is_empty()
            && self.faults.is_empty()
            && self.hooks.iter().all(|hook| hook.state != HookState::Wrong)
            && findings.all(|finding| finding.verdict != Verdict::Failed)
    }

    pub fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        let files = self.config.files.join(", ");
        row(out, "config", "valid", if files.is_empty() { "all defaults" } else { &files })?;
        for (key, file) in &self.config.locked {
            row(out, "", "", &format!("{key} is locked by {file}"))?;
        }
        if self.gpu_count == 0 {
            row(out, "gpus", "none", "so no step gets a GPU, and no GPU is denied to a step")?;
            row(out, "", "", "if this node has GPUs, list them as [[gpu]]: see steprun.toml(5)")?;
        } else {
            row(out, "gpus", &format!("{} found", self.gpu_count), "`stepctl node` lists them")?;
        }
        self.confinement.cpus.print(out, "cpus")?;
        self.confinement.devices.print(out, "devices")?;
        self.confinement.memory.print(out, "memory")?;
        self.ledger.print(out)?;
        for Hook { manager, state, text } in &self.hooks {
            row(out, "hook", state.word(), &format!("{manager}: {text}"))?;
        }
        for key in &self.unbound_in_srun {
            row(out, "srun", "not bound", &key.text())?;
        }
        if !self.gpus_without_persistence.is_empty() {
            let gpus = named_gpus(&self.gpus_without_persistence);
            let text =
                format!("persistence mode is off on {gpus}, which can add seconds to a launch");
            row(out, "driver", "slow", &text)?;
            row(out, "", "", "to turn it on, enable the service nvidia-persistenced")?;
        }
        for fault in &self.faults {
            row(out, "node", "BROKEN", fault)?;
        }
        for problem in &self.problems {
            row(out, "steps", "REFUSED", problem)?;
        }
        for step in self.live.iter().flatten() {
            writeln!(out, "\n{}", step.step)?;
            for finding in &step.findings {
                writeln!(out, "  {:<10} {}", finding.verdict.word(), printable(&finding.text))?;
            }
        }
        Ok(())
    }
}

impl ConfigSummary {
    fn new(config: &Config) -> Self {
        let mut files = Vec::new();
        for (_, origin) in &config.origins {
            if let Origin::SiteFile(file) | Origin::UserFile(file) = origin {
                files.push(file.display().to_string());
            }
        }
        files.dedup();
        let locked = config.locks.iter().map(|(key, file)| (*key, file.display().to_string()));
        Self { files, locked: locked.collect() }
    }
}

impl LedgerSummary {
    fn new(config: &Config, location: &Location) -> Self {
        let directory = location.path.display().to_string();
        let to_share =
            if config.state_dir.is_some() { directory.clone() } else { "/run/steprun".into() };
        Self { directory, shared: location.is_shared, to_share }
    }

    fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.shared {
            return row(out, "ledger", "shared", &self.directory);
        }
        row(out, "ledger", "single-user", &self.directory)?;
        row(out, "", "", &format!("to share it, run as root: install -d -m 1777 {}", self.to_share))
    }
}

/// Prints one line of the report: what was checked, a word for the result, and the details.
fn row(out: &mut dyn Write, name: &str, state: &str, text: &str) -> io::Result<()> {
    writeln!(out, "{name:<8} {state:<12} {}", printable(text))
}
