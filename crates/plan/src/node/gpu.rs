//! A GPU, and the values that name it.

use std::fmt;
use std::ops::Not;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_GPUS, at_most};
use crate::units::{Bytes, CpuSet};

/// What a step can be given: a card, a MIG instance, a partition or a tile.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a GPU, such as {\"type\": \"v100\"}")]
pub struct Gpu {
    /// As sysfs writes it: `0000:04:00.0`. Parts of one card share it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pci: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<Part>,
    /// The CPUs nearest to it; empty when unknown.
    pub cpus: CpuSet,
    pub vendor: Vendor,
    /// The `TYPE` of `--gres=gpu:TYPE:N`.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    /// Its vendor's runtime counts GPUs in ascending `order`, then by PCI address, then as listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<usize>,
    /// Its size, which steps can hold parts of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Bytes>,
    /// What a process must open to use it. Parts of one card share some of these.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "at_most::<_, _, 16>")]
    pub devices: Vec<Device>,
    /// The GPUs that it has a direct link to.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "at_most::<_, _, MAX_GPUS>")]
    pub links: Vec<NodeIndex>,
    /// The driver would not describe it, because our cgroup denies it.
    #[serde(skip_serializing_if = "Not::not")]
    pub denied: bool,
    /// Why no step can use it. It keeps its node index, since managers go on counting it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
}

/// Which part of its card a GPU is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Part {
    /// NVIDIA: a compute instance of a GPU instance.
    Mig { gi: u32, ci: u32 },
    /// AMD: a compute partition, with a render node of its own.
    Partition(usize),
    /// Intel: the tiles of a card share its render node.
    Tile(usize),
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mig { gi, ci } => write!(f, "gi{gi}/ci{ci}"),
            Self::Partition(number) => write!(f, "partition{number}"),
            Self::Tile(number) => write!(f, "tile{number}"),
        }
    }
}

/// Decides which variables show a GPU to a task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    #[default]
    #[serde(alias = "NVIDIA")]
    Nvidia,
    #[serde(alias = "AMD")]
    Amd,
    #[serde(alias = "Intel")]
    Intel,
}

impl Vendor {
    pub const ALL: [Self; 3] = [Self::Nvidia, Self::Amd, Self::Intel];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nvidia => "NVIDIA",
            Self::Amd => "AMD",
            Self::Intel => "Intel",
        }
    }
}

/// A character device. The file may not exist yet; the numbers are what a filter goes by.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Device {
    pub file: PathBuf,
    pub major: u32,
    pub minor: u32,
}

impl Device {
    pub const NVIDIA_MAJOR: u32 = 195;
    pub const DRM_MAJOR: u32 = 226;

    pub fn numbers(&self) -> (u32, u32) {
        (self.major, self.minor)
    }
}

/// A GPU's place in [`Node::gpus`](super::Node::gpus). Not its minor number, nor its place in a step.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct NodeIndex(pub usize);

impl fmt::Display for NodeIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Gpu {
    /// Two values of `fault` that discovery gives.
    pub const NO_INSTANCE: &str = "it is in MIG mode, and has no instance";
    pub const HIDDEN: &str = "this container's /proc/driver/nvidia does not list it";

    /// The PCI address, and which part of the card: `0000:3a:00.0/tile1`.
    pub fn address(&self) -> Option<String> {
        let pci = self.pci.as_ref()?;
        Some(self.part.map_or_else(|| pci.clone(), |part| format!("{pci}/{part}")))
    }

    pub fn is_mig(&self) -> bool {
        matches!(self.part, Some(Part::Mig { .. }))
    }

    /// Whether its device file is there, but it is not this container's.
    pub fn is_hidden(&self) -> bool {
        self.fault.as_deref() == Some(Self::HIDDEN)
    }

    pub fn is_tile(&self) -> bool {
        matches!(self.part, Some(Part::Tile(_)))
    }

    /// Intel's integrated graphics is always device 2 of bus 0.
    pub fn is_intel_integrated(&self) -> bool {
        self.vendor == Vendor::Intel
            && self.pci.as_ref().is_some_and(|pci| pci.starts_with("0000:00:02."))
    }

    /// Sorts in PCI order. A domain may have more than four digits.
    pub fn bus_order(&self) -> (usize, Option<&str>, Option<Part>) {
        (self.pci.as_ref().map_or(usize::MAX, String::len), self.pci.as_deref(), self.part)
    }

    /// The GPU that is this part of this card.
    pub fn part(&self, part: Part) -> Self {
        Self { part: Some(part), ..self.clone() }
    }

    /// Sets `model`, and the type that it implies.
    pub fn with_model(self, model: Option<&str>) -> Self {
        let kind = model.and_then(super::type_of_model);
        Self { kind, model: model.map(str::to_owned), ..self }
    }
}
