//! Defines the description of one GPU, and the types that identify it.

use std::fmt;
use std::ops::Not;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_GPUS, at_most};
use crate::units::{Bytes, CpuSet};

/// A GPU that a step can be given: a whole card, an NVIDIA MIG instance, an AMD partition or an
/// Intel tile.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a GPU, such as {\"type\": \"v100\"}")]
pub struct Gpu {
    /// The card's PCI address as sysfs writes it, such as `0000:04:00.0`. The MIG instances,
    /// partitions or tiles of one card share the address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pci: Option<String>,
    /// Which MIG instance, partition or tile of its card this GPU is. `None` means the whole card.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<Part>,
    /// The CPUs that are nearest to the GPU. The set is empty if they are unknown.
    pub cpus: CpuSet,
    pub vendor: Vendor,
    /// The GPU's type, such as `a100`, which is the `TYPE` of `--gres=gpu:TYPE:N`.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    /// A sort key for this GPU's place in the device numbering of its vendor's runtime, such as
    /// CUDA. A runtime counts GPUs by ascending `order`, then by PCI address, and then as the node
    /// lists them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<usize>,
    /// The size of the GPU's own memory, which several steps can share by each reserving some of
    /// it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Bytes>,
    /// The device files that a process must open to use the GPU. The MIG instances, partitions or
    /// tiles of one card share some of these files.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "at_most::<_, _, 16>")]
    pub devices: Vec<Device>,
    /// The other GPUs that this GPU has a direct link to, such as NVLink or xGMI.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "at_most::<_, _, MAX_GPUS>")]
    pub links: Vec<NodeIndex>,
    /// Whether the driver refused to describe the GPU, because this process's cgroup denies access
    /// to it.
    #[serde(skip_serializing_if = "Not::not")]
    pub denied: bool,
    /// Why no step can use the GPU, if that is so. A faulty GPU keeps its node index, since
    /// resource managers go on counting it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
}

/// Which subdivision of a physical card a GPU is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Part {
    /// An NVIDIA MIG device, identified by its GPU instance and its compute instance.
    Mig { gi: u32, ci: u32 },
    /// An AMD compute partition, which has a DRM render node of its own.
    Partition(usize),
    /// A tile of an Intel card. The tiles of one card share its DRM render node.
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

/// A GPU's maker, which decides the environment variables that show the GPU to a task.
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

/// A GPU's character device. The file may not exist yet, but a cgroup's device filter needs only
/// the major and minor numbers.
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

/// A GPU's position in its node's list of GPUs, [`Node::gpus`](super::Node::gpus). This is neither
/// the GPU's minor number nor its position among a step's GPUs.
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
    /// The [`fault`](Self::fault) of an NVIDIA card that is in MIG mode and has no MIG instance.
    pub const NO_INSTANCE: &str = "it is in MIG mode, and has no instance";
    /// The [`fault`](Self::fault) of a GPU whose device file is present but which belongs to
    /// another container.
    pub const HIDDEN: &str = "this container's /proc/driver/nvidia does not list it";

    /// Returns the GPU's PCI address, followed by its MIG instance, partition or tile if it has
    /// one, as in `0000:3a:00.0/tile1`.
    pub fn address(&self) -> Option<String> {
        let pci = self.pci.as_ref()?;
        Some(self.part.map_or_else(|| pci.clone(), |part| format!("{pci}/{part}")))
    }

    pub fn is_mig(&self) -> bool {
        matches!(self.part, Some(Part::Mig { .. }))
    }

    /// Whether the GPU belongs to another container, although its device file is present in the
    /// container that steprun runs in.
    pub fn is_hidden(&self) -> bool {
        self.fault.as_deref() == Some(Self::HIDDEN)
    }

    pub fn is_tile(&self) -> bool {
        matches!(self.part, Some(Part::Tile(_)))
    }

    /// Whether the GPU is Intel's integrated graphics, which is always device 2 of PCI bus 0.
    pub fn is_intel_integrated(&self) -> bool {
        self.vendor == Vendor::Intel
            && self.pci.as_ref().is_some_and(|pci| pci.starts_with("0000:00:02."))
    }

    /// Returns a key that sorts GPUs by PCI address. The length of the address comes first, because
    /// a PCI domain may have more than four digits.
    pub fn bus_order(&self) -> (usize, Option<&str>, Option<Part>) {
        (self.pci.as_ref().map_or(usize::MAX, String::len), self.pci.as_deref(), self.part)
    }

    /// Returns a copy of this card's description that stands for one MIG instance, partition or
    /// tile of it.
    pub fn part(&self, part: Part) -> Self {
        Self { part: Some(part), ..self.clone() }
    }

    /// Sets the GPU's model name, and sets its type to the short name for that model.
    pub fn with_model(self, model: Option<&str>) -> Self {
        let kind = model.and_then(super::type_of_model);
        Self { kind, model: model.map(str::to_owned), ..self }
    }
}
