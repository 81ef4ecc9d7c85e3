//! Reads the `--allocation` file, in which whoever runs steprun states in JSON which CPUs, GPUs and
//! memory the job has.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Deserializer, de};
use steprun_plan::InheritedFlag;
use steprun_plan::limits::{MAX_CPUS, MAX_GPUS, MAX_TASKS, bounded_list};
use steprun_plan::message::{Refusal, RefusalKind};
use steprun_plan::node::NodeIndex;
use steprun_plan::units::{Bytes, CpuSet};

use super::grant::{Grant, gpu_at};
use crate::fact::Fact;
use crate::input::{FileKind, read_text, text_of};
use crate::machine::Machine;
use crate::refusal::OrRefuse;

/// A parsed `--allocation` file.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AllocationFile {
    /// What messages call the `--allocation` file: its path, or "standard input".
    #[serde(skip)]
    name: String,
    #[serde(rename = "version", deserialize_with = "known_version")]
    _version: (),
    job: Option<NumberOrName>,
    #[serde(deserialize_with = "not_null")]
    cpus: Option<CpuSet>,
    #[serde(deserialize_with = "gpu_list")]
    gpus: Option<Vec<NumberOrName>>,
    memory: Option<Bytes>,
    tasks: Option<Count<1, MAX_TASKS>>,
    cpus_per_task: Option<Count<1, MAX_CPUS>>,
    threads_per_core: Option<Count<1, MAX_CPUS>>,
    gpus_per_task: Option<Count<0, MAX_GPUS>>,
    gpu_bind: Option<String>,
    /// Present if the step is to run as another user. The contents are parsed by the code that
    /// becomes that user.
    #[serde(deserialize_with = "not_null")]
    pub user: Option<de::IgnoredAny>,
}

impl AllocationFile {
    /// Reads and parses the file at `path`, where `-` is standard input. If the file was already
    /// read while running as root, its bytes are passed as `contents` and the file is not opened.
    ///
    /// Also returns the file's text, from which the calling function reads the `user` object.
    pub fn read(path: &Path, contents: Option<&[u8]>) -> Result<(Self, String), Refusal> {
        let name = if path == Path::new("-") {
            "standard input".into()
        } else {
            path.display().to_string()
        };
        let text = match contents {
            Some(bytes) => {
                text_of(bytes, FileKind::ALLOCATION).with_context(|| format!("cannot read {name}"))
            }
            None => read_text(path, FileKind::ALLOCATION),
        };
        let text = text.or_refuse(RefusalKind::BadJob)?;
        let file = Self::parse(&text)
            .with_context(|| format!("bad allocation in {name}"))
            .or_refuse(RefusalKind::BadJob)?;
        Ok((Self { name, ..file }, text))
    }

    /// Returns the refusal for a fault in a part of the `--allocation` file that the calling code
    /// parses itself.
    pub fn refusal(&self, fault: impl fmt::Display) -> Refusal {
        Refusal::bad_job(format!("bad allocation in {}: {fault}", self.name))
    }

    pub fn parse(text: &str) -> Result<Self> {
        ensure!(!text.trim().is_empty(), "it is empty; for the whole node, write {{}}");
        // Serde would read `[]` as an `--allocation` file with no keys, which would grant the whole
        // node.
        ensure!(
            text.trim_start().starts_with('{'),
            "it is not a JSON object: it must start with {{, as in {{\"cpus\": \"0-3\", \"gpus\": [0, 1]}}"
        );
        let file: Self = serde_json::from_str(text)?;
        ensure!(file.memory != Some(Bytes(0)), "\"memory\" is 0; leave it out to set no limit");
        Ok(file)
    }

    /// Returns what the `--allocation` file says that the job has on `node`.
    pub(super) fn grant(&self, node: &Machine) -> Result<Grant> {
        let mut grant = Grant {
            manager: Some("file"),
            job: self.job.as_ref().map(|job| Fact::new(job.to_string(), self.source("job"))),
            cpus: self.cpus.clone().map(|cpus| Fact::new(cpus, self.source("cpus"))),
            memory: self.memory.map(|memory| Fact::new(memory, self.source("memory"))),
            ..Grant::default()
        };
        if let Some(names) = &self.gpus {
            let gpus = resolve(node, names).with_context(|| self.source("gpus"))?;
            grant.gpus = Some(Fact::new(gpus, self.source("gpus")));
        }
        let defaults = [
            ("ntasks", "tasks", self.tasks.map(Count::text)),
            ("cpus-per-task", "cpus_per_task", self.cpus_per_task.map(Count::text)),
            ("threads-per-core", "threads_per_core", self.threads_per_core.map(Count::text)),
            ("gpus-per-task", "gpus_per_task", self.gpus_per_task.map(Count::text)),
            ("gpu-bind", "gpu_bind", self.gpu_bind.clone()),
        ];
        for (flag, key, value) in defaults {
            if let Some(value) = value {
                grant.inherited.push(InheritedFlag { flag, value, source: self.source(key) });
            }
        }
        Ok(grant)
    }

    /// Returns the words by which messages refer to one key of the `--allocation` file.
    fn source(&self, key: &str) -> String {
        format!("\"{key}\" in {}", self.name)
    }
}

/// Finds the node's GPUs that the `--allocation` file lists by index, UUID or PCI address.
fn resolve(node: &Machine, names: &[NumberOrName]) -> Result<Vec<NodeIndex>> {
    let mut gpus = Vec::new();
    for name in names {
        let gpu = match name {
            NumberOrName::Number(index) => gpu_at(node, *index as usize).map_err(|e| anyhow!(e))?,
            NumberOrName::Name(name) => {
                let is_number = name.parse::<u16>().is_ok();
                ensure!(!is_number, "write the node index {name} without quotes");
                node.find_gpu(name)?
            }
        };
        ensure!(!gpus.contains(&gpu), "GPU {gpu} is listed twice");
        gpus.push(gpu);
    }
    Ok(gpus)
}

/// Reads a key of the `--allocation` file that may be absent but must not be `null`. An absent key
/// means "everything", and some JSON encoders write `null` for an empty list, which means
/// "nothing".
fn not_null<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

fn known_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(), D::Error> {
    match serde_json::Value::deserialize(deserializer)? {
        version if version == 1 => Ok(()),
        other => Err(de::Error::custom(format!("this steprun reads version 1, not {other}"))),
    }
}

fn gpu_list<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<NumberOrName>>, D::Error> {
    let expected = "a list of node indices, UUIDs or PCI addresses, such as [0, 1]";
    bounded_list(deserializer, MAX_GPUS, expected).map(Some)
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a whole number or a string")]
enum NumberOrName {
    Number(u64),
    Name(String),
}

impl fmt::Display for NumberOrName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

/// A JSON number that is whole and lies between `LEAST` and `MOST`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "serde_json::Number")]
struct Count<const LEAST: usize, const MOST: usize>(usize);

impl<const LEAST: usize, const MOST: usize> Count<LEAST, MOST> {
    fn text(self) -> String {
        self.0.to_string()
    }
}

impl<const LEAST: usize, const MOST: usize> TryFrom<serde_json::Number> for Count<LEAST, MOST> {
    type Error = String;

    fn try_from(number: serde_json::Number) -> Result<Self, String> {
        match number.as_u64() {
            Some(count) if (LEAST..=MOST).contains(&(count as usize)) => Ok(Self(count as usize)),
            _ => Err(format!("{number} is not a count from {LEAST} to {MOST}")),
        }
    }
}
