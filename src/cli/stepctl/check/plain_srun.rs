//! The config keys that bind steps of `steprun` and not those of plain `srun`, even with the plugin.

use serde::Serialize;
use steprun_plan::policy::DeviceScope;

use crate::config::{Config, KEYS};

/// The plugin applies these, or they make no rule for a step.
const NO_GAP: [&str; 6] =
    ["gres.inherit", "gres.bad_binding", "confine.helper", "gpu", "state_dir", "report"];

/// Slurm's nearest setting for each key that has one.
const SLURM_SETTINGS: [(&str, &str); 15] = [
    ("gres.ids", "Flags=env_uuid in gres.conf"),
    ("gres.amd_variables", "Flags=amd_gpu_env in gres.conf"),
    ("gres.outside_jobs", "pam_slurm_adopt"),
    ("cpu.unit", "SelectTypeParameters=CR_Core or CR_CPU"),
    ("cpu.threads_per_core", "SelectTypeParameters=CR_ONE_TASK_PER_CORE"),
    ("cpu.reserve_per_gpu", "RestrictedCoresPerGPU"),
    ("cpu.l3_as_socket", "SlurmdParameters=l3cache_as_socket"),
    ("memory.per_cpu", "DefMemPerCPU"),
    ("memory.per_gpu", "DefMemPerGPU"),
    ("memory.reserve_per_gpu", "MaxMemPerCPU"),
    ("confine.devices", "ConstrainDevices in cgroup.conf"),
    ("confine.cpus", "ConstrainCores in cgroup.conf"),
    ("confine.memory", "ConstrainRAMSpace in cgroup.conf"),
    ("confine.required", "ConstrainCores and ConstrainRAMSpace in cgroup.conf"),
    ("mpi.default", "MpiDefault"),
];

#[derive(Serialize)]
pub struct UnboundKey {
    key: &'static str,
    slurm_setting: Option<&'static str>,
}

impl UnboundKey {
    pub fn text(&self) -> String {
        match self.slurm_setting {
            Some(setting) => {
                format!("{} does not bind plain srun; see Slurm's {setting}", self.key)
            }
            None => format!("{} does not bind plain srun, and Slurm has no such setting", self.key),
        }
    }
}

/// Those that the config sets or locks.
pub fn unbound_keys(config: &Config) -> Vec<UnboundKey> {
    let mut unbound = Vec::new();
    for key in KEYS.iter().map(|key| key.name) {
        let is_configured = config.origin(key).is_some() || config.locked_by(key).is_some();
        // The plugin's filter surrounds a whole step, and never each task.
        let is_step_filter =
            key == "confine.devices" && config.confine.devices != DeviceScope::Task;
        let has_no_gap = NO_GAP.contains(&key) || key.starts_with("slurm.") || is_step_filter;
        if is_configured && !has_no_gap {
            let setting = SLURM_SETTINGS.iter().find(|(name, _)| *name == key);
            unbound.push(UnboundKey { key, slurm_setting: setting.map(|(_, setting)| *setting) });
        }
    }
    unbound
}
