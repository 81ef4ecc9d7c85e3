//! The machine's CPUs, memory, GPUs and network cards, discovered or read from a description.
//!
//! Discovery reads sysfs and procfs (`sysfs`), which is cheap enough for every launch. What only a
//! GPU driver knows is fetched later, when a step needs it (`details`, `activity`), and always
//! through a child process (`driver`).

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
use steprun_plan::node::{Gpu, Node};
use steprun_plan::units::{Bytes, CpuSet};

pub use self::access::forbidden_file;
pub use self::hwloc::bitmap as hwloc_bitmap;
use self::sysfs::Effort;
use self::tree::Tree;
use crate::input::{FileKind, read_text};
use crate::refusal::OrRefuse;

/// A node's CPUs, memory and GPUs, with the state that is needed to ask the GPU drivers for more
/// facts. It dereferences to [`Node`], the description from which tasks are placed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub node: Node,
    /// Whether some GPU is marked as faulty only because its driver did not answer in time.
    pub has_late_gpus: bool,
    pub nvml: nvml::Answers,
    /// Messages about GPUs that are present but cannot be used.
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
    /// Reads this machine. If the config has `[[gpu]]` entries, they are passed as `configured` and
    /// replace the GPUs that would be discovered.
    pub fn discover(configured: Option<&[GpuEntry]>) -> Result<Self, Refusal> {
        sysfs::machine(&Tree::live(), configured, Effort::Launch).or_refuse(RefusalKind::BadNode)
    }

    /// Reads this machine as [`Self::discover`] does, but marks a GPU that is slow to answer as
    /// faulty instead of waiting for it.
    pub fn discover_quickly(configured: Option<&[GpuEntry]>) -> Result<Self, Refusal> {
        sysfs::machine(&Tree::live(), configured, Effort::Quick).or_refuse(RefusalKind::BadNode)
    }

    /// Reads this machine with everything that its GPU drivers can tell, however long they take.
    pub fn survey(configured: Option<&[GpuEntry]>) -> Result<Self, Refusal> {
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

    /// Fills in the network cards. Discovery leaves them out, since only `--nic-bind` needs them.
    pub fn learn_nics(&mut self) -> Result<(), Refusal> {
        if self.live {
            self.node.nics =
                nics::in_sysfs(&Tree::live(), &self.node).or_refuse(RefusalKind::BadNode)?;
        }
        Ok(())
    }

    /// Reads the description that `--topology` names: steprun's JSON, hwloc's XML, or a directory
    /// with a recorded copy of sysfs and procfs.
    pub fn load(path: &Path) -> Result<Self, Refusal> {
        let node = if path.is_dir() {
            Tree::recorded(path).and_then(|tree| sysfs::machine(&tree, None, Effort::Survey))
        } else {
            Self::parse(&read_text(path, FileKind::TOPOLOGY).or_refuse(RefusalKind::BadNode)?)
        };
        node.with_context(|| format!("topology {}", path.display())).or_refuse(RefusalKind::BadNode)
    }

    /// Parses a description of a node, in steprun's JSON or hwloc's XML.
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
    // The format version of a node's JSON description is read first, so that the new keys of a
    // later version are not reported as mistakes.
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<u32>,
    }
    let version = serde_json::from_str::<Versioned>(text)?.version.unwrap_or(1);
    ensure!(version == 1, "it has version {version}, and this steprun reads 1");
    Ok(serde_json::from_str(text)?)
}

/// Joins the lines of a message, so that the message can be quoted inside another.
fn one_line(text: impl ToString) -> String {
    text.to_string().replace('\n', "; ")
}

/// One `[[gpu]]` table of the config, in which a site describes a GPU by its device file.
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

/// An index from each CPU to the group that contains the CPU, where the groups are a node's
/// sockets, caches or NUMA nodes.
pub struct CpuGroups(HashMap<usize, usize>);

impl CpuGroups {
    /// Indexes groups of CPUs that do not overlap.
    pub fn of<'a>(groups: impl IntoIterator<Item = &'a CpuSet>) -> Self {
        let mut group_of_cpu = HashMap::new();
        for (position, group) in groups.into_iter().enumerate() {
            group_of_cpu.extend(group.iter().map(|cpu| (cpu, position)));
        }
        Self(group_of_cpu)
    }

    /// Returns the position of the group that contains the lowest CPU of `cpus`.
    pub fn first_of(&self, cpus: &CpuSet) -> Option<usize> {
        self.0.get(&cpus.first()?).copied()
    }
}

/// Forgets every UUID that more than one of the GPUs has, since such a UUID identifies none.
fn forget_shared_uuids(mut gpus: Vec<&mut Gpu>) {
    let uuids: Vec<Option<String>> = gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
    for gpu in &mut gpus {
        if uuids.iter().filter(|&uuid| *uuid == gpu.uuid).count() > 1 {
            gpu.uuid = None;
        }
    }
}
