//! The table of config keys. To add a key, add a field to [`Config`] and a row to [`KEYS`].

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde::de::Error as _;
use toml::de::{Error, ValueDeserializer};

use super::{Config, ContainerTimeout, HelperSocket, SlurmSteps, TimeLimit};

/// One config key, such as `gres.inherit`.
pub struct Key {
    pub name: &'static str,
    /// The environment variable that also sets this config key. A key has a variable only if a user
    /// may change the key in a step that a resource manager starts for that user.
    pub variable: Option<&'static str>,
    /// Parses a value and stores it in the config. Returns whether the stored value has changed.
    pub set: fn(&mut Config, ValueDeserializer<'_>) -> Result<bool, Error>,
}

/// Makes a [`Key`] from its name, its variable, its field in [`Config`] and the function that
/// parses its value.
macro_rules! key {
    ($name:literal, $variable:expr, $($field:ident).+, $read:expr) => {
        Key {
            name: $name,
            variable: $variable,
            set: |config, value| {
                let before = std::mem::replace(&mut config.$($field).+, $read(value)?);
                Ok(before != config.$($field).+)
            },
        }
    };
}

/// Every key that a config file may set.
pub const KEYS: &[Key] = &[
    key!("state_dir", None, state_dir, absolute_path),
    key!("report", None, report, plain),
    key!("gres.inherit", Some("STEPRUN_GRES_INHERIT"), gres.inherit, plain),
    key!("gres.bad_binding", None, gres.bad_binding, plain),
    key!("gres.visible", None, gres.visible, plain),
    key!("gres.ids", None, gres.ids, plain),
    key!("gres.amd_variables", None, gres.amd_variables, plain),
    key!("gres.outside_jobs", None, gres.outside_jobs, plain),
    key!("gres.outsiders", None, gres.outsiders, plain),
    key!("cpu.unit", None, cpu.unit, plain),
    key!("cpu.threads_per_core", None, cpu.threads_per_core, positive),
    key!("cpu.reserve_per_gpu", None, cpu.reserve_per_gpu, cpu_count),
    key!("cpu.l3_as_socket", None, cpu.l3_as_socket, plain),
    key!("memory.per_cpu", None, memory.per_cpu, plain),
    key!("memory.per_gpu", None, memory.per_gpu, plain),
    key!("memory.reserve_per_gpu", None, memory.reserve_per_gpu, plain),
    key!("time.default", None, time.default, time_limit),
    key!("time.max", None, time.max, time_limit),
    key!("confine.devices", None, confine.devices, plain),
    key!("confine.cpus", None, confine.cpus, plain),
    key!("confine.memory", None, confine.memory, plain),
    key!("confine.required", None, confine.required, plain),
    key!("confine.cgroup_parent", None, cgroup_parent, absolute_path),
    key!("confine.helper", None, helper, helper_socket),
    key!("mpi.default", None, mpi, plain),
    key!("slurm.place", None, slurm_place, plain),
    key!("slurm.steps", Some("STEPRUN_SLURM_STEPS"), slurm_steps, slurm_steps),
    key!("containers.timeout", None, container_timeout, container_timeout),
    key!("gpu", None, gpus, plain),
];

pub fn named(name: &str) -> Option<&'static Key> {
    KEYS.iter().find(|key| key.name == name)
}

/// Returns the keys of the TOML table called `name`, such as `gres`.
pub fn within(name: &str) -> impl Iterator<Item = &'static Key> {
    KEYS.iter().filter(move |key| key.name.split_once('.').is_some_and(|(table, _)| table == name))
}

/// Parses a value that needs no check beyond its type.
fn plain<'a, T: Deserialize<'a>>(value: ValueDeserializer<'a>) -> Result<T, Error> {
    T::deserialize(value)
}

fn positive(value: ValueDeserializer<'_>) -> Result<Option<usize>, Error> {
    match cpu_count(value)? {
        0 => Err(Error::custom("it must be 1 or more")),
        count => Ok(Some(count)),
    }
}

fn cpu_count(value: ValueDeserializer<'_>) -> Result<usize, Error> {
    const MOST: usize = steprun_plan::limits::MAX_CPUS;
    let count = usize::deserialize(value).ok().filter(|&count| count <= MOST);
    count.ok_or_else(|| Error::custom(format!("write a whole number up to {MOST}, with no quotes")))
}

/// Parses a time in any form that `--time` takes. A number with no quotes is minutes, as in Slurm.
fn time_limit(value: ValueDeserializer<'_>) -> Result<Option<Duration>, Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "write a time in quotes, such as \"30m\", \"12h\" or \"2d\"")]
    enum Written {
        Minutes(u32),
        Text(String),
    }
    let text = match Written::deserialize(value)? {
        Written::Minutes(minutes) => minutes.to_string(),
        Written::Text(text) => text,
    };
    let TimeLimit(limit) = text.parse().map_err(Error::custom)?;
    Ok(limit)
}

fn container_timeout(value: ValueDeserializer<'_>) -> Result<ContainerTimeout, Error> {
    let seconds = NonZeroU16::deserialize(value)
        .map_err(|_| Error::custom("write a number of seconds from 1 to 65535, with no quotes"))?;
    Ok(ContainerTimeout(Duration::from_secs(seconds.get().into())))
}

/// Parses a path that must be absolute. Steps start in different directories, and all must find the
/// same file.
fn absolute_path(value: ValueDeserializer<'_>) -> Result<Option<PathBuf>, Error> {
    let path = PathBuf::deserialize(value)?;
    if path.is_absolute() { Ok(Some(path)) } else { Err(Error::custom("write an absolute path")) }
}

fn helper_socket(value: ValueDeserializer<'_>) -> Result<HelperSocket, Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "write the absolute path of the helper's socket, or false")]
    enum Written {
        Switch(bool),
        Path(PathBuf),
    }
    match Written::deserialize(value)? {
        Written::Switch(true) => Ok(HelperSocket::default()),
        Written::Switch(false) => Ok(HelperSocket(None)),
        Written::Path(path) if path.is_absolute() => Ok(HelperSocket(Some(path))),
        Written::Path(_) => Err(Error::custom("write an absolute path")),
    }
}

/// Parses `true` or `false`. A variable or a flag gives the value as a string, so a string is
/// accepted too.
fn slurm_steps(value: ValueDeserializer<'_>) -> Result<SlurmSteps, Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Written {
        Boolean(bool),
        Text(String),
    }
    let choice = match Written::deserialize(value) {
        Ok(Written::Boolean(choice)) => Some(choice),
        Ok(Written::Text(text)) => text.parse().ok(),
        Err(_) => None,
    };
    choice.map(SlurmSteps).ok_or_else(|| Error::custom("write true or false"))
}
