//! The variables through which each vendor's runtime is told which GPUs to use.

mod inherited;

pub use inherited::inherited;

use super::{Gpu, Node, NodeIndex, Vendor};
use crate::config::GpuIds;
use crate::message::Refusal;

/// A variable to set or, with no value, to remove.
pub type Variable = (&'static str, Option<String>);

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const CUDA_ORDER: &str = "CUDA_DEVICE_ORDER";
const BY_PCI_ADDRESS: &str = "PCI_BUS_ID";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const OPENCL: &str = "GPU_DEVICE_ORDINAL";
const LEVEL_ZERO: &str = "ZE_AFFINITY_MASK";
const LEVEL_ZERO_ORDER: &str = "ZE_ENABLE_PCI_ID_DEVICE_ORDER";
const HIERARCHY: &str = "ZE_FLAT_DEVICE_HIERARCHY";

/// Every variable that selects GPUs. Those that a task is not given are removed.
pub const SELECTORS: [&str; 5] = [CUDA, ROCR, HIP, OPENCL, LEVEL_ZERO];

struct Runtime {
    vendor: Vendor,
    /// Lists the visible GPUs.
    list: &'static str,
    /// Its value for no GPU.
    none: &'static str,
    takes_uuids: bool,
    /// Whether it numbers the visible GPUs in the list's order, and not in its own.
    follows_the_list: bool,
    /// What else must be set for the list to mean what we mean, given the node and the list's length.
    companions: fn(&Node, usize) -> Vec<(&'static str, String)>,
    read: inherited::Reader,
}

const RUNTIMES: [Runtime; 3] = [
    Runtime {
        vendor: Vendor::Nvidia,
        list: CUDA,
        none: "",
        takes_uuids: true,
        follows_the_list: true,
        companions: |_, _| vec![(CUDA_ORDER, BY_PCI_ADDRESS.into())],
        read: inherited::as_cuda,
    },
    Runtime {
        vendor: Vendor::Amd,
        list: ROCR,
        none: "",
        takes_uuids: true,
        follows_the_list: true,
        companions: |_, count| {
            vec![(HIP, (0..count).map(|index| index.to_string()).collect::<Vec<_>>().join(","))]
        },
        read: inherited::as_rocm,
    },
    Runtime {
        vendor: Vendor::Intel,
        list: LEVEL_ZERO,
        // An empty mask means all.
        none: "10000",
        takes_uuids: false,
        follows_the_list: false,
        companions: |node, _| {
            let flat = node.gpus.iter().any(Gpu::is_tile).then(|| (HIERARCHY, "FLAT".into()));
            // Strict PCI order would count integrated graphics first, if the runtime supports it.
            let is_strict = !node.gpus.iter().chain(&node.unlisted).any(Gpu::is_intel_integrated);
            flat.into_iter().chain([(LEVEL_ZERO_ORDER, u8::from(is_strict).to_string())]).collect()
        },
        read: inherited::as_level_zero,
    },
];

fn runtimes_of(node: &Node) -> impl Iterator<Item = &'static Runtime> {
    RUNTIMES.iter().filter(|runtime| node.gpus.iter().any(|gpu| gpu.vendor == runtime.vendor))
}

/// A GPU that a runtime counts. An unlisted one has no index.
#[derive(Clone, Copy)]
struct Counted<'a> {
    index: Option<NodeIndex>,
    gpu: &'a Gpu,
}

/// The GPUs that `vendor`'s runtime finds in a process that can open `openable`, in its order.
fn counted<'a>(node: &'a Node, openable: &[NodeIndex], vendor: Vendor) -> Vec<Counted<'a>> {
    let mut is_open = vec![false; node.gpus.len()];
    openable.iter().for_each(|index| is_open[index.0] = true);
    // No filter can part the tiles of a card.
    let shares_a_card = |gpu: &Gpu| {
        gpu.is_tile() && gpu.pci.is_some() && openable.iter().any(|&open| node[open].pci == gpu.pci)
    };
    let listed = node
        .gpu_indices()
        .filter(|&index| is_open[index.0] || shares_a_card(&node[index]))
        .map(|index| Counted { index: Some(index), gpu: &node[index] });
    let unlisted = node.unlisted.iter().map(|gpu| Counted { index: None, gpu });
    let mut all: Vec<_> = listed.chain(unlisted).filter(|it| it.gpu.vendor == vendor).collect();
    all.sort_by_key(|Counted { gpu, .. }| {
        (gpu.order.unwrap_or(usize::MAX), gpu.is_intel_integrated(), gpu.bus_order())
    });
    all
}

/// The variable that lists a vendor's visible GPUs.
pub fn list_variable(vendor: Vendor) -> Option<&'static str> {
    RUNTIMES.iter().find(|runtime| runtime.vendor == vendor).map(|runtime| runtime.list)
}

/// For a node on which no step can have a GPU: hides those that it leaves unlisted and, with
/// `every_vendor`, any that discovery cannot see, as under WSL.
pub fn hidden(node: &Node, every_vendor: bool) -> Vec<Variable> {
    let is_at_risk = |runtime: &&Runtime| {
        every_vendor || node.unlisted.iter().any(|gpu| gpu.vendor == runtime.vendor)
    };
    RUNTIMES.iter().filter(is_at_risk).map(|it| (it.list, Some(it.none.into()))).collect()
}

/// What shows exactly `visible`, in that order, to a process that can open `openable`.
/// A node with no GPUs has no vendor whose variables these would be: see [`hidden`].
pub fn variables(
    node: &Node,
    openable: &[NodeIndex],
    visible: &[NodeIndex],
    ids: GpuIds,
) -> Result<Vec<Variable>, Refusal> {
    let mut variables: Vec<Variable> = Vec::new();
    for runtime in runtimes_of(node) {
        let counted = counted(node, openable, runtime.vendor);
        // A MIG instance has no index, and beside one a whole GPU's index is in doubt.
        let has_mig = counted.iter().any(|it| it.gpu.is_mig());
        let name = |&index: &NodeIndex| match counted.iter().position(|it| it.index == Some(index))
        {
            None => Err(Refusal::new(format!("GPU {index} cannot be opened by this process"))),
            Some(_) if has_mig || ids == GpuIds::Uuid => uuid(node, index, runtime, has_mig),
            Some(place) => Ok(place.to_string()),
        };
        let ours = visible.iter().filter(|&&index| node[index].vendor == runtime.vendor);
        if !runtime.follows_the_list && !ours.clone().is_sorted() {
            return Err(Refusal::new(format!(
                "{} cannot put GPUs in the order of the tasks",
                runtime.list
            ))
            .remedy("bind the tasks to GPUs in ascending order, or use --gpu-visible=task"));
        }
        let names = ours.map(name).collect::<Result<Vec<_>, _>>()?;
        let list = if names.is_empty() { runtime.none.into() } else { names.join(",") };
        variables.push((runtime.list, Some(list)));
        variables.extend(
            (runtime.companions)(node, names.len()).into_iter().map(|(name, it)| (name, Some(it))),
        );
    }
    for selector in SELECTORS {
        if !node.gpus.is_empty() && variables.iter().all(|(name, _)| *name != selector) {
            variables.push((selector, None));
        }
    }
    Ok(variables)
}

fn uuid(
    node: &Node,
    index: NodeIndex,
    runtime: &Runtime,
    has_mig: bool,
) -> Result<String, Refusal> {
    let remedy = "use --gpu-ids=index";
    match &node[index].uuid {
        _ if !runtime.takes_uuids => {
            Err(Refusal::new(format!("{} does not take UUIDs", runtime.list)).remedy(remedy))
        }
        Some(uuid) => Ok(uuid.clone()),
        None if has_mig => Err(Refusal::new(format!(
            "GPU {index} has no known UUID, and with MIG on, CUDA takes nothing else"
        ))),
        None => Err(Refusal::new(format!("GPU {index} has no known UUID")).remedy(remedy)),
    }
}
