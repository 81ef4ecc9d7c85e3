//! What `stepctl check` found, as JSON and as text.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;
use steprun_cgroup::{Obstacle, Place};
use steprun_discover::machine::Machine;
use steprun_ledger::Location;
use steprun_plan::message::printable;
use steprun_plan::node::{NodeIndex, named_gpus};
use steprun_plan::policy::{DeviceScope, Origin};

use super::findings::Verdict;
use super::health;
use super::hooks::{self, Hook};
use super::live::LiveStep;
use super::plain_srun::{self, UnboundKey};
use super::plugin;
use crate::config::Config;
use crate::step::confine::{Confiner, Maker};

#[derive(Serialize)]
pub struct Survey {
    version: u32,
    config: ConfigSummary,
    confinement: Confinement,
    ledger: LedgerSummary,
    hooks: Vec<Hook>,
    /// Why steps would be refused here.
    problems: Vec<String>,
    /// What is installed or configured, and does not work.
    faults: Vec<String>,
    /// On a host with Slurm, the configured keys that plain `srun` does not obey.
    unbound_in_srun: Vec<UnboundKey>,
    /// NVIDIA's GPUs that are slow to open, because their persistence mode is off.
    gpus_without_persistence: Vec<NodeIndex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live: Option<Vec<LiveStep>>,
}

#[derive(Serialize)]
struct ConfigSummary {
    /// The files that set a key.
    files: Vec<String>,
    /// Each locked key, and the file that locks it.
    locked: BTreeMap<&'static str, String>,
}

#[derive(Serialize)]
struct Confinement {
    cpus: State,
    devices: State,
    memory: State,
}

#[derive(Serialize)]
#[serde(tag = "state", rename_all = "lowercase")]
enum State {
    Enforced { cgroup_version: u8, parent: String, by: &'static str },
    Advisory { reason: String, remedy: String },
    Off,
}

#[derive(Serialize)]
struct LedgerSummary {
    directory: String,
    shared: bool,
    /// The directory that would be the shared one.
    #[serde(skip)]
    to_share: String,
}

impl State {
    fn new(is_on: bool, place: &Result<Place, Obstacle>, by: &'static str) -> Self {
        match place.clone() {
            _ if !is_on => Self::Off,
            Ok(Place { cgroup_version, parent }) => Self::Enforced { cgroup_version, parent, by },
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

impl Survey {
    pub fn new(config: &Config, node: &Machine, confiner: &Confiner) -> Self {
        let (policy, offer) = (&config.confine, &confiner.offer);
        let by =
            if matches!(confiner.maker, Maker::Helper(_)) { "steprun-helper" } else { "steprun" };
        let confinement = Confinement {
            cpus: State::new(policy.cpus, &offer.cpus, by),
            devices: State::new(policy.devices != DeviceScope::None, &offer.devices, by),
            memory: State::new(policy.memory, &offer.memory, by),
        };
        let mut problems = Vec::new();
        if let Maker::Ourselves(host) = &confiner.maker
            && let Some(Err(unusable)) = &host.named_parent
        {
            problems.push(unusable.cause.clone());
        }
        let can_tell = !health::is_outside_the_jobs(node);
        let limits_memory = config.memory.per_cpu.or(config.memory.per_gpu).is_some();
        for (name, part, is_used) in [
            ("cpus", &confinement.cpus, can_tell),
            ("devices", &confinement.devices, !node.gpus.is_empty()),
            ("memory", &confinement.memory, limits_memory && can_tell),
        ] {
            if policy.required && is_used && matches!(part, State::Advisory { .. }) {
                problems.push(format!("confine.required is set, and {name} cannot be enforced"));
            }
        }
        let Location { path, is_shared, problem } = Location::find(config.state_dir.as_deref());
        problems.extend(problem);
        let directory = path.display().to_string();
        let to_share = if config.state_dir.is_some() { &directory } else { "/run/steprun" }.into();
        let ledger = LedgerSummary { directory, shared: is_shared, to_share };
        let plugin = plugin::find();
        let has_slurm = plugin.is_some();
        let hooks = plugin.into_iter().chain(hooks::find_starters()).collect();
        Self {
            version: 1,
            config: ConfigSummary::new(config),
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

    pub fn passes(&self) -> bool {
        let mut findings = self.live.iter().flatten().flat_map(|step| &step.findings);
        self.problems.is_empty()
            && self.faults.is_empty()
            && self.hooks.iter().all(|hook| hook.state != hooks::State::Wrong)
            && findings.all(|finding| finding.verdict != Verdict::Failed)
    }

    pub fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        let files = self.config.files.join(", ");
        row(out, "config", "valid", if files.is_empty() { "all defaults" } else { &files })?;
        for (key, file) in &self.config.locked {
            row(out, "", "", &format!("{key} is locked by {file}"))?;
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
        let mut files: Vec<String> = (config.origins.iter())
            .filter_map(|(_, origin)| match origin {
                Origin::SiteFile(file) | Origin::UserFile(file) => Some(file.display().to_string()),
                Origin::Variable(_) | Origin::Flag(_) => None,
            })
            .collect();
        files.dedup();
        let locked = config.locks.iter().map(|(key, file)| (*key, file.display().to_string()));
        Self { files, locked: locked.collect() }
    }
}

impl LedgerSummary {
    fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.shared {
            return row(out, "ledger", "shared", &self.directory);
        }
        row(out, "ledger", "single-user", &self.directory)?;
        row(out, "", "", &format!("to share it, run as root: install -d -m 1777 {}", self.to_share))
    }
}

fn row(out: &mut dyn Write, name: &str, state: &str, text: &str) -> io::Result<()> {
    writeln!(out, "{name:<8} {state:<12} {}", printable(text))
}
