//! Finds the config keys that apply to steps started with `steprun`, but not to steps started with
//! plain `srun`, even where Slurm loads steprun's plugin.

use serde::Serialize;
use steprun_plan::policy::DeviceScope;

use crate::config::{Config, KEYS};

/// The config keys about which an admin needs no warning: either steprun's plugin applies the key
/// to plain `srun` too, or the key sets no rule for a step.
const NEEDS_NO_WARNING: [&str; 6] =
    ["gres.inherit", "gres.bad_binding", "confine.helper", "gpu", "state_dir", "report"];

/// For each of steprun's config keys that has a counterpart in Slurm, the nearest Slurm setting.
const SLURM_SETTINGS: [(&str, &str); 17] = [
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
    ("time.default", "DefaultTime of a partition"),
    ("time.max", "MaxTime of a partition"),
    ("confine.devices", "ConstrainDevices in cgroup.conf"),
    ("confine.cpus", "ConstrainCores in cgroup.conf"),
    ("confine.memory", "ConstrainRAMSpace in cgroup.conf"),
    ("confine.required", "ConstrainCores and ConstrainRAMSpace in cgroup.conf"),
    ("mpi.default", "MpiDefault"),
];

/// A key that the config sets, and that steps started with plain `srun` do not obey.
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

/// Returns the keys that `config` sets or locks and that plain `srun` does not obey.
pub fn unbound_keys(config: &Config) -> Vec<UnboundKey> {
    let mut unbound = Vec::new();
    for key in KEYS.iter().map(|key| key.name) {
        let is_configured = config.origin(key).is_some() || config.locked_by(key).is_some();
        // steprun's Slurm plugin gives plain `srun` a device filter for the whole step, but none
        // for each task.
        let is_step_filter =
            key == "confine.devices" && config.confine.devices != DeviceScope::Task;
        let needs_no_warning =
            NEEDS_NO_WARNING.contains(&key) || key.starts_with("slurm.") || is_step_filter;
        if is_configured && !needs_no_warning {
            let setting = SLURM_SETTINGS.iter().find(|(name, _)| *name == key);
            unbound.push(UnboundKey { key, slurm_setting: setting.map(|(_, setting)| *setting) });
        }
    }
    unbound
}
