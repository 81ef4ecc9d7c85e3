//! The machine: its CPUs, memory and GPUs, discovered or read from a description.

mod access;
pub mod activity;
mod amd_memory;
mod details;
pub mod driver;
pub mod gres_conf;
mod hwloc;
pub mod inherited;
pub mod meter;
mod names;
mod nics;
mod nvml;
mod nvml_cache;
mod pci;
mod sysfs;
mod tree;

use std::collections::HashMap;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use steprun_plan::message::{Notice, Refusal, RefusalKind};
use steprun_plan::node::Node;
use steprun_plan::units::{Bytes, CpuSet};

pub use self::access::forbidden_file;
pub use self::hwloc::bitmap as hwloc_bitmap;
use self::sysfs::Effort;
use self::tree::Tree;
use crate::input::{FileKind, read_text};
use crate::refusal::OrRefuse;

/// A [`Node`], whose fields it lends, and what it takes to ask its drivers for more.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub node: Node,
    /// Some GPU has a fault only because its driver did not answer in time.
    pub has_late_gpus: bool,
    pub nvml: nvml::Answers,
    /// GPUs that are there but cannot be used, and why.
    pub notices: Vec<Notice>,
}

impl Deref for Machine {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl From<Node> for Machine {
    fn from(node: Node) -> Self {
        Self { node, ..Self::default() }
    }
}

impl Machine {
    /// This machine. `configured` GPUs replace the discovered ones.
    pub fn discover(configured: Option<&[GpuEntry]>) -> Result<Self> {
        Ok(sysfs::machine(&Tree::live(), configured, Effort::Launch)
            .or_refuse(RefusalKind::BadNode)?)
    }

    /// The same, but a GPU that is slow to answer is taken to have a fault.
    pub fn discover_quickly(configured: Option<&[GpuEntry]>) -> Result<Self> {
        Ok(sysfs::machine(&Tree::live(), configured, Effort::Quick)
            .or_refuse(RefusalKind::BadNode)?)
    }

    /// This machine, with all that its drivers can tell, however long they take.
    pub fn survey(configured: Option<&[GpuEntry]>) -> Result<Self> {
        let mut node = sysfs::machine(&Tree::live(), configured, Effort::Survey)
            .or_refuse(RefusalKind::BadNode)?;
        let failure = match node.learn_from_nvml("check the GPUs") {
            Ok(()) => node.learn_links(),
            Err(refusal) => Some(Notice::warning(one_line(refusal))),
        };
        let faults = node.faults_of(node.gpu_indices()).into_iter().map(Notice::warning);
        node.notices.extend(failure.into_iter().chain(faults));
        Ok(node)
    }

    /// A launch reads them only if it binds them.
    pub fn learn_nics(&mut self) -> Result<()> {
        if self.live {
            self.node.nics =
                nics::in_sysfs(&Tree::live(), &self.node).or_refuse(RefusalKind::BadNode)?;
        }
        Ok(())
    }

    /// What `--topology` names: JSON, hwloc XML or a recorded tree.
    pub fn load(path: &Path) -> Result<Self> {
        let node = if path.is_dir() {
            Tree::recorded(path).and_then(|tree| sysfs::machine(&tree, None, Effort::Survey))
        } else {
            Self::parse(&read_text(path, FileKind::TOPOLOGY).or_refuse(RefusalKind::BadNode)?)
        };
        Ok(node
            .with_context(|| format!("topology {}", path.display()))
            .or_refuse(RefusalKind::BadNode)?)
    }

    /// A description, in JSON or hwloc's XML.
    pub fn parse(text: &str) -> Result<Self> {
        const REMEDY: &str = "write one with `stepctl node --json` or `lstopo --of xml`";
        let node = match text.trim_start().chars().next() {
            Some('{') => from_json(text)?,
            Some('<') => hwloc::read(text)?,
            Some(first) => {
                let cause = format!("it starts with {first:?}, so it is neither JSON nor XML");
                bail!(Refusal::bad_node(cause).remedy(REMEDY))
            }
            None => bail!(Refusal::bad_node("it is empty").remedy(REMEDY)),
        };
        Ok(node.checked()?.into())
    }
}

fn from_json(text: &str) -> Result<Node> {
    // First on its own, so that a later version's keys are not reported as mistakes.
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<u32>,
    }
    let version = serde_json::from_str::<Versioned>(text)?.version.unwrap_or(1);
    ensure!(version == 1, "it has version {version}, and this steprun reads 1");
    Ok(serde_json::from_str(text)?)
}

fn one_line(text: impl ToString) -> String {
    text.to_string().replace('\n', "; ")
}

/// One `[[gpu]]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct GpuEntry {
    pub file: PathBuf,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub cpus: Option<CpuSet>,
    pub vendor: Option<String>,
    pub memory: Option<Bytes>,
}

/// Which of a node's sockets, caches or NUMA nodes each CPU is in.
pub struct Places(HashMap<usize, usize>);

impl Places {
    pub fn of<'a>(disjoint: impl IntoIterator<Item = &'a CpuSet>) -> Self {
        let sets = disjoint.into_iter().enumerate();
        Self(sets.flat_map(|(place, set)| set.iter().map(move |cpu| (cpu, place))).collect())
    }

    /// The place of the set that has the first of `cpus`.
    pub fn first_of(&self, cpus: &CpuSet) -> Option<usize> {
        self.0.get(&cpus.first()?).copied()
    }
}
