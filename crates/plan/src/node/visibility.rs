//! Works out the environment variables, such as `CUDA_VISIBLE_DEVICES`, that tell each vendor's GPU
//! runtime which GPUs a task may use.

use super::{Gpu, Node, NodeIndex, Vendor};
use crate::message::Refusal;
use crate::policy::{AmdVariables, GpuIds};

/// The name of an environment variable, with the value to set it to, or `None` to remove it.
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

/// Every environment variable that selects GPUs. steprun removes from a task's environment each of
/// these that it does not set.
pub const SELECTORS: [&str; 5] = [CUDA, ROCR, HIP, OPENCL, LEVEL_ZERO];

/// Whether the environment variable of this name selects GPUs, or changes how such a variable is
/// read.
pub fn is_about_gpus(name: &str) -> bool {
    SELECTORS.contains(&name) || [CUDA_ORDER, LEVEL_ZERO_ORDER, HIERARCHY].contains(&name)
}

/// How one vendor's GPU runtime (CUDA, ROCm or Level Zero) is told which GPUs to use.
pub struct Runtime {
    pub vendor: Vendor,
    /// The name of the environment variable that lists the visible GPUs.
    list: &'static str,
    /// The value that hides every GPU when it is set in the runtime's variable, such as
    /// `CUDA_VISIBLE_DEVICES`.
    none: &'static str,
    takes_uuids: bool,
    /// Whether the runtime numbers the visible GPUs in the order in which a variable such as
    /// `CUDA_VISIBLE_DEVICES` lists them. If not, the runtime keeps its own order.
    pub follows_the_list: bool,
    /// Returns the other environment variables that a GPU runtime needs in order to read its list
    /// of visible GPUs as steprun means it, given the node and the number of GPUs in the list.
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
        companions: hip_indices,
    },
    Runtime {
        vendor: Vendor::Intel,
        list: LEVEL_ZERO,
        // Level Zero reads an empty mask as all GPUs, so an index that no GPU has is used instead.
        none: "10000",
        takes_uuids: false,
        follows_the_list: false,
        companions: level_zero_numbering,
    },
];

/// Returns a `HIP_VISIBLE_DEVICES` that selects all `count` GPUs. HIP counts from 0 among the GPUs
/// that `ROCR_VISIBLE_DEVICES` leaves.
fn hip_indices(_: &Node, count: usize) -> Vec<(&'static str, String)> {
    let indices: Vec<String> = (0..count).map(|index| index.to_string()).collect();
    vec![(HIP, indices.join(","))]
}

/// Returns the variables that make Level Zero number Intel GPUs and their tiles as steprun does.
fn level_zero_numbering(node: &Node, _: usize) -> Vec<(&'static str, String)> {
    let mut variables = Vec::new();
    if node.gpus.iter().any(Gpu::is_tile) {
        variables.push((HIERARCHY, "FLAT".into()));
    }
    // In strict PCI order, integrated graphics would come first, but only where Intel's Level Zero
    // runtime supports that chip. In Level Zero's default order the chip always comes last.
    let has_integrated = node.gpus.iter().chain(&node.unlisted).any(Gpu::is_intel_integrated);
    variables.push((LEVEL_ZERO_ORDER, if has_integrated { "0" } else { "1" }.into()));
    variables
}

/// Returns the GPU runtime (CUDA, ROCm or Level Zero) of each vendor that has a GPU in the node.
pub fn runtimes_of(node: &Node) -> impl Iterator<Item = &'static Runtime> {
    RUNTIMES.iter().filter(|runtime| node.gpus.iter().any(|gpu| gpu.vendor == runtime.vendor))
}

/// A GPU that a runtime such as CUDA counts when it numbers devices.
#[derive(Clone, Copy)]
pub struct Counted<'a> {
    /// The GPU's index among the node's GPUs, or `None` for a GPU that no step is given, such as
    /// integrated graphics.
    pub index: Option<NodeIndex>,
    pub gpu: &'a Gpu,
}

/// Returns the GPUs that `vendor`'s runtime finds in a process that can open the `openable` GPUs,
/// in the order in which the runtime numbers them.
pub fn counted<'a>(node: &'a Node, openable: &[NodeIndex], vendor: Vendor) -> Vec<Counted<'a>> {
    let mut is_open = vec![false; node.gpus.len()];
    for index in openable {
        is_open[index.0] = true;
    }
    let mut found = Vec::new();
    for index in node.gpu_indices() {
        if is_open[index.0] || escapes_device_filter(node, &node[index], openable) {
            found.push(Counted { index: Some(index), gpu: &node[index] });
        }
    }
    found.extend(node.unlisted.iter().map(|gpu| Counted { index: None, gpu }));
    found.retain(|counted| counted.gpu.vendor == vendor);
    found.sort_by_key(|Counted { gpu, .. }| {
        (gpu.order.unwrap_or(usize::MAX), gpu.is_intel_integrated(), gpu.bus_order())
    });
    found
}

/// Whether a device filter that allows only the `openable` GPUs would still fail to deny `gpu`. The
/// tiles of an Intel card share one device file, and the device file of a faulty GPU may be
/// unknown.
fn escapes_device_filter(node: &Node, gpu: &Gpu, openable: &[NodeIndex]) -> bool {
    let shares_an_open_card = gpu.is_tile()
        && gpu.pci.is_some()
        && openable.iter().any(|&open| node[open].pci == gpu.pci);
    shares_an_open_card || (gpu.fault.is_some() && gpu.devices.is_empty())
}

/// Whether a GPU runtime reads this entry of a list such as `CUDA_VISIBLE_DEVICES` as a UUID, and
/// not as an index.
pub fn is_uuid(entry: &str) -> bool {
    entry.starts_with("GPU-") || entry.starts_with("MIG-")
}

/// Returns the name of the environment variable that lists a vendor's visible GPUs.
pub fn list_variable(vendor: Vendor) -> Option<&'static str> {
    RUNTIMES.iter().find(|runtime| runtime.vendor == vendor).map(|runtime| runtime.list)
}

/// Returns the variables that hide GPUs from a task on a node that has no GPU to give to steps.
/// They hide the node's unlisted GPUs, such as integrated graphics, and with `every_vendor` also
/// any GPU that steprun failed to discover.
pub fn hidden(node: &Node, every_vendor: bool) -> Vec<Variable> {
    let mut variables = Vec::new();
    for runtime in &RUNTIMES {
        if every_vendor || node.unlisted.iter().any(|gpu| gpu.vendor == runtime.vendor) {
            variables.push((runtime.list, Some(runtime.none.into())));
        }
    }
    variables
}

/// Returns the variables that show exactly the `visible` GPUs, in that order, to a process that can
/// open the `openable` GPUs. For a node with no GPUs the list is empty; see [`hidden`].
pub fn variables(
    node: &Node,
    openable: &[NodeIndex],
    visible: &[NodeIndex],
    ids: GpuIds,
) -> Result<Vec<Variable>, Refusal> {
    let mut variables: Vec<Variable> = Vec::new();
    for runtime in runtimes_of(node) {
        let names = name_gpus(node, runtime, openable, visible, ids)?;
        let list = if names.is_empty() { runtime.none.into() } else { names.join(",") };
        variables.push((runtime.list, Some(list)));
        for (name, value) in (runtime.companions)(node, names.len()) {
            variables.push((name, Some(value)));
        }
    }
    for selector in SELECTORS {
        if !node.gpus.is_empty() && variables.iter().all(|(name, _)| *name != selector) {
            variables.push((selector, None));
        }
    }
    Ok(variables)
}

/// Returns the index or UUID by which `runtime` knows each of its vendor's GPUs among `visible`.
/// UUIDs are used if `ids` asks for them, or if an index might name the wrong GPU.
fn name_gpus(
    node: &Node,
    runtime: &Runtime,
    openable: &[NodeIndex],
    visible: &[NodeIndex],
    ids: GpuIds,
) -> Result<Vec<String>, Refusal> {
    let mut gpus = visible.to_vec();
    gpus.retain(|&index| node[index].vendor == runtime.vendor);
    if !runtime.follows_the_list && !gpus.is_sorted() {
        let cause = format!("{} cannot put GPUs in the order of the tasks", runtime.list);
        let remedy = "bind the tasks to GPUs in ascending order, or use --gpu-visible=task";
        return Err(Refusal::bad_node(cause).remedy(remedy));
    }
    let found = counted(node, openable, runtime.vendor);
    let doubt = found.iter().find_map(|counted| why_no_index(node, counted.gpu, found.len()));
    let mut names = Vec::with_capacity(gpus.len());
    for index in gpus {
        let Some(position) = found.iter().position(|counted| counted.index == Some(index)) else {
            return Err(Refusal::bad_node(format!("GPU {index} cannot be opened by this process")));
        };
        if doubt.is_some() || ids == GpuIds::Uuid {
            names.push(uuid(node, index, runtime, doubt)?);
        } else {
            names.push(position.to_string());
        }
    }
    Ok(names)
}

/// Whether a task on this node may have to be given its GPUs by UUID, whatever the config key
/// `gres.ids` says.
pub fn may_need_uuids(node: &Node) -> bool {
    node.gpus
        .iter()
        .chain(&node.unlisted)
        .any(|gpu| why_no_index(node, gpu, node.gpus.len()).is_some())
}

/// Returns the reason why GPUs cannot safely be named by index to a runtime that finds `count`
/// GPUs, of which `gpu` is one. Returns `None` if `gpu` gives no such reason.
fn why_no_index(node: &Node, gpu: &Gpu, count: usize) -> Option<&'static str> {
    let is_unplaced = node.live && gpu.pci.is_none() && gpu.uuid.is_some() && count > 1;
    if gpu.is_mig() {
        Some("with MIG on, CUDA takes nothing else")
    } else if gpu.fault.is_some() {
        Some("its index depends on whether the runtime counts a GPU that cannot be used")
    } else if is_unplaced {
        Some("the order of the GPUs is unknown")
    } else {
        None
    }
}

/// Applies the config key `gres.amd_variables`, by leaving a task's list of AMD GPUs only in the
/// variable that the key chooses: `ROCR_VISIBLE_DEVICES` or `HIP_VISIBLE_DEVICES`.
pub fn choose_amd(variables: &mut [Variable], choice: AmdVariables) {
    let (rocr, hip) = match choice {
        AmdVariables::Hip => (None, value_of(variables, ROCR)),
        // Without HIP_VISIBLE_DEVICES, HIP would follow CUDA_VISIBLE_DEVICES, which is meant for
        // the node's NVIDIA GPUs.
        AmdVariables::Rocr if value_of(variables, CUDA).is_none() => {
            (value_of(variables, ROCR), None)
        }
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

fn value_of(variables: &[Variable], name: &str) -> Option<String> {
    let (_, value) = variables.iter().find(|(other, _)| *other == name)?;
    value.clone()
}

/// Returns the UUID by which `runtime` knows a GPU, or a refusal if there is no usable UUID.
/// `doubt` is the reason why an index cannot be used instead, if there is one.
fn uuid(
    node: &Node,
    index: NodeIndex,
    runtime: &Runtime,
    doubt: Option<&str>,
) -> Result<String, Refusal> {
    let remedy = "use --gpu-ids=index";
    let variable = runtime.list;
    if !runtime.takes_uuids {
        return Err(Refusal::bad_node(format!("{variable} does not take UUIDs")).remedy(remedy));
    }
    match (&node[index].uuid, doubt) {
        (Some(uuid), _) if is_uuid(uuid) => Ok(uuid.clone()),
        // A GPU's UUID that lacks its `GPU-` or `MIG-` prefix is refused, because a runtime would
        // read its first digits as an index.
        (Some(uuid), _) => {
            let cause = format!("GPU {index} has the UUID {uuid}, which {variable} does not take");
            Err(Refusal::bad_node(cause)
                .remedy("in a node file, give it whole, with its GPU- or MIG-"))
        }
        (None, Some(doubt)) => {
            Err(Refusal::bad_node(format!("GPU {index} has no known UUID, and {doubt}")))
        }
        (None, None) => {
            Err(Refusal::bad_node(format!("GPU {index} has no known UUID")).remedy(remedy))
        }
    }
}
