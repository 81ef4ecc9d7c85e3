//! The variables through which each vendor's runtime is told which GPUs to use.

use super::{Gpu, Node, NodeIndex, Vendor};
use crate::message::Refusal;
use crate::policy::{AmdVariables, GpuIds};

/// A variable to set or, with no value, to remove.
pub type Variable = (&'static str, Option<String>);

pub const CUDA: &str = "CUDA_VISIBLE_DEVICES";
pub const CUDA_ORDER: &str = "CUDA_DEVICE_ORDER";
pub const BY_PCI_ADDRESS: &str = "PCI_BUS_ID";
pub const ROCR: &str = "ROCR_VISIBLE_DEVICES";
pub const HIP: &str = "HIP_VISIBLE_DEVICES";
pub const OPENCL: &str = "GPU_DEVICE_ORDINAL";
pub const LEVEL_ZERO: &str = "ZE_AFFINITY_MASK";
pub const LEVEL_ZERO_ORDER: &str = "ZE_ENABLE_PCI_ID_DEVICE_ORDER";
pub const HIERARCHY: &str = "ZE_FLAT_DEVICE_HIERARCHY";

/// Every variable that selects GPUs. Those that a task is not given are removed.
pub const SELECTORS: [&str; 5] = [CUDA, ROCR, HIP, OPENCL, LEVEL_ZERO];

/// Whether the variable selects GPUs, or says how a selector is to be read.
pub fn is_about_gpus(name: &str) -> bool {
    SELECTORS.contains(&name) || [CUDA_ORDER, LEVEL_ZERO_ORDER, HIERARCHY].contains(&name)
}

/// How one vendor's runtime is told its GPUs.
pub struct Runtime {
    pub vendor: Vendor,
    /// Lists the visible GPUs.
    list: &'static str,
    /// Its value for no GPU.
    none: &'static str,
    takes_uuids: bool,
    /// Whether it numbers the visible GPUs in the list's order, and not in its own.
    pub follows_the_list: bool,
    /// What else must be set for the list to mean what we mean, given the node and the list's length.
    companions: fn(&Node, usize) -> Vec<(&'static str, String)>,
}

const RUNTIMES: [Runtime; 3] = [
    Runtime {
        vendor: Vendor::Nvidia,
        list: CUDA,
        none: "",
        takes_uuids: true,
        follows_the_list: true,
        companions: |_, _| vec![(CUDA_ORDER, BY_PCI_ADDRESS.into())],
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
    },
];

/// Those of the vendors that the node has.
pub fn runtimes_of(node: &Node) -> impl Iterator<Item = &'static Runtime> {
    RUNTIMES.iter().filter(|runtime| node.gpus.iter().any(|gpu| gpu.vendor == runtime.vendor))
}

/// A GPU that a runtime counts. An unlisted one has no index.
#[derive(Clone, Copy)]
pub struct Counted<'a> {
    pub index: Option<NodeIndex>,
    pub gpu: &'a Gpu,
}

/// The GPUs that `vendor`'s runtime finds in a process that can open `openable`, in its order.
pub fn counted<'a>(node: &'a Node, openable: &[NodeIndex], vendor: Vendor) -> Vec<Counted<'a>> {
    let mut is_open = vec![false; node.gpus.len()];
    openable.iter().for_each(|index| is_open[index.0] = true);
    // No filter can part the tiles of a card.
    let shares_a_card = |gpu: &Gpu| {
        gpu.is_tile() && gpu.pci.is_some() && openable.iter().any(|&open| node[open].pci == gpu.pci)
    };
    // Nor can it deny a card whose driver would not tell its file.
    let has_unknown_file = |gpu: &Gpu| gpu.fault.is_some() && gpu.devices.is_empty();
    let listed = node
        .gpu_indices()
        .filter(|&it| is_open[it.0] || shares_a_card(&node[it]) || has_unknown_file(&node[it]))
        .map(|index| Counted { index: Some(index), gpu: &node[index] });
    let unlisted = node.unlisted.iter().map(|gpu| Counted { index: None, gpu });
    let mut all: Vec<_> = listed.chain(unlisted).filter(|it| it.gpu.vendor == vendor).collect();
    all.sort_by_key(|Counted { gpu, .. }| {
        (gpu.order.unwrap_or(usize::MAX), gpu.is_intel_integrated(), gpu.bus_order())
    });
    all
}

/// Whether a runtime reads this entry of its list as a UUID, and not as an index.
pub fn is_uuid(entry: &str) -> bool {
    entry.starts_with("GPU-") || entry.starts_with("MIG-")
}

/// The variable that lists a vendor's visible GPUs.
pub fn list_variable(vendor: Vendor) -> Option<&'static str> {
    RUNTIMES.iter().find(|runtime| runtime.vendor == vendor).map(|runtime| runtime.list)
}

/// For a node on which no step can have a GPU: hides those that it leaves unlisted and, with
/// `every_vendor`, any that discovery cannot see.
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
        let doubt = counted.iter().find_map(|it| doubt_from(node, it.gpu, counted.len()));
        let name = |&index: &NodeIndex| match counted.iter().position(|it| it.index == Some(index))
        {
            None => Err(Refusal::bad_node(format!("GPU {index} cannot be opened by this process"))),
            Some(_) if doubt.is_some() || ids == GpuIds::Uuid => uuid(node, index, runtime, doubt),
            Some(place) => Ok(place.to_string()),
        };
        let ours = visible.iter().filter(|&&index| node[index].vendor == runtime.vendor);
        if !runtime.follows_the_list && !ours.clone().is_sorted() {
            return Err(Refusal::bad_node(format!(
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

/// Whether a task on this node may have to be given UUIDs, whatever `gres.ids` says.
pub fn may_need_uuids(node: &Node) -> bool {
    node.gpus
        .iter()
        .chain(&node.unlisted)
        .any(|gpu| doubt_from(node, gpu, node.gpus.len()).is_some())
}

/// Why no index can be proved among `count` GPUs of which this is one.
fn doubt_from(node: &Node, gpu: &Gpu, count: usize) -> Option<&'static str> {
    let is_unplaced = node.live && gpu.pci.is_none() && gpu.uuid.is_some() && count > 1;
    if gpu.is_mig() {
        Some("with MIG on, CUDA takes nothing else")
    } else if gpu.fault.is_some() {
        Some("its index depends on whether the runtime counts a GPU that cannot be used")
    } else {
        is_unplaced.then_some("the order of the GPUs is unknown")
    }
}

/// Leaves the list of AMD GPUs in the one variable that the site chose.
pub fn choose_amd(variables: &mut [Variable], choice: AmdVariables) {
    let value = |name| variables.iter().find(|it| it.0 == name).and_then(|it| it.1.clone());
    let (rocr, hip) = match choice {
        AmdVariables::Hip => (None, value(ROCR)),
        // With no variable of its own, HIP would obey the one that is meant for CUDA.
        AmdVariables::Rocr if value(CUDA).is_none() => (value(ROCR), None),
        AmdVariables::Rocr | AmdVariables::Both => return,
    };
    for (name, value) in variables {
        match *name {
            ROCR => value.clone_from(&rocr),
            HIP => value.clone_from(&hip),
            _ => {}
        }
    }
}

fn uuid(
    node: &Node,
    index: NodeIndex,
    runtime: &Runtime,
    doubt: Option<&str>,
) -> Result<String, Refusal> {
    let remedy = "use --gpu-ids=index";
    match &node[index].uuid {
        _ if !runtime.takes_uuids => {
            Err(Refusal::bad_node(format!("{} does not take UUIDs", runtime.list)).remedy(remedy))
        }
        Some(uuid) if is_uuid(uuid) => Ok(uuid.clone()),
        // A runtime would read its first digits as an index.
        Some(uuid) => Err(Refusal::bad_node(format!(
            "GPU {index} has the UUID {uuid}, which {} does not take",
            runtime.list
        ))
        .remedy("in a node file, give it whole, with its GPU- or MIG-")),
        None => Err(match doubt {
            Some(doubt) => Refusal::bad_node(format!("GPU {index} has no known UUID, and {doubt}")),
            None => Refusal::bad_node(format!("GPU {index} has no known UUID")).remedy(remedy),
        }),
    }
}
