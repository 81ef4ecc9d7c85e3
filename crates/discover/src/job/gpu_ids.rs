//! Translates the names and numbers that managers give GPUs into the node's own GPU indices. A
//! wrong translation would hand a step another job's GPU.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, anyhow};
use steprun_plan::message::{Notice, Refusal, counted};
use steprun_plan::node::visibility::{self, SELECTORS};
use steprun_plan::node::{Gpu, NodeIndex, Vendor, named_gpus};

use super::Context;
use super::grant::{Grant, gpu_at};
use super::variables::{Variables, numbers};
use crate::fact::Fact;
use crate::machine::Machine;
use crate::machine::inherited::{inherited, inherited_in_order};

/// The values that managers put in a variable such as `CUDA_VISIBLE_DEVICES` to mean "no GPU".
const NO_GPU: [&str; 4] = ["-1", "10000", "NoDevFiles", "none"];

impl Grant {
    /// Records that the job has no GPU. `why` tells the user how that is known.
    pub fn give_no_gpus(&mut self, why: impl Into<String>) {
        self.gpus = Some(Fact::new(Vec::new(), why));
    }

    /// Gives the job the GPUs in a manager's list. The list has UUIDs, or node-wide numbers that
    /// may follow some letters, as in `2`, `gpu2` and `CUDA2`.
    pub fn give_named_gpus(&mut self, context: Context, list: Fact<String>) -> Result<()> {
        let names = words(&list.value);
        for variable in SELECTORS {
            if context.variables.get(variable).is_some_and(|value| words(&value) == names) {
                self.ignored_variables.push(variable);
            }
        }
        if let Some(ids) = names.iter().map(|name| number_after_letters(name)).collect() {
            return self.give_numbered_gpus(context, Fact::new(ids, list.source));
        }
        let gpus = names.iter().map(|name| context.node.find_gpu(name)).collect::<Result<_>>();
        let gpus = gpus.with_context(|| format!("{} gives {}", list.source, list.value))?;
        self.gpus = Some(Fact::new(gpus, list.source));
        Ok(())
    }

    /// Gives the job the GPUs with these numbers, in the same order. The numbers count all the
    /// node's GPUs, including any that this process cannot open.
    pub fn give_numbered_gpus(&mut self, context: Context, ids: Fact<Vec<usize>>) -> Result<()> {
        let Context { node, kernel, variables } = context;
        let Fact { value: as_exported, source } = ids;
        let ids = without_repeats(&as_exported);
        let from_zero: Vec<usize> = (0..ids.len()).collect();

        // A variable such as `CUDA_VISIBLE_DEVICES` must not take GPUs from the job if it only
        // lists the resource manager's own numbers for the job's GPUs, or just counts those GPUs
        // from 0.
        let mut renumbering_variable = None;
        for variable in SELECTORS {
            let Some(Ok(listed)) = variables.get(variable).map(|value| numbers(&value)) else {
                continue;
            };
            if listed == as_exported || listed == from_zero {
                self.ignored_variables.push(variable);
            }
            if listed == from_zero && ids != from_zero {
                renumbering_variable.get_or_insert(variable);
            }
        }

        // Sites number GPUs either as the GPU runtime, such as CUDA, does or by device file. If
        // either numbering gives exactly the GPUs that this process can open, that numbering is the
        // site's.
        let by_index = in_runtime_order(node, variables, &ids);
        let readings = [by_index.as_ref().ok().cloned(), by_device_file(node, &ids)];
        let confirmed =
            readings.into_iter().flatten().find(|gpus| are_same_gpus(gpus, &kernel.gpus));
        let can_open_all = kernel.gpus.len() == node.gpus.len();
        let gpus = if let Some(gpus) = confirmed {
            gpus
        } else if kernel.gpus.len() == ids.len()
            && (renumbering_variable.is_some() || self.within_task && !can_open_all)
        {
            // The resource manager has hidden the GPUs outside the job with a device filter or a
            // container, so the GPUs that can be opened are the job's. The GPU numbers in a task's
            // variables cannot be trusted: with a device filter for each task, Slurm 24.11 gives
            // every task the first task's GPU numbers.
            if !can_open_all && !self.within_task {
                self.notices.push(Notice::warning(format!(
                    "{source} gives {}, but this process can open {}; using what it can open",
                    spell_ids(&ids),
                    named_gpus(&kernel.gpus)
                )));
            }
            kernel.gpus.clone()
        } else {
            let gpus = by_index.with_context(|| format!("{source} gives {}", spell_ids(&ids)))?;
            // If one cgroup device filter covers all of a step's tasks, a `CUDA_VISIBLE_DEVICES`
            // that counts from 0 may still name exactly the job's GPUs. In that case the user is
            // not warned that steprun ignores that variable.
            if let Some(variable) = renumbering_variable
                && context.shown_order_of(&gpus).is_none()
            {
                self.notices.push(Notice::warning(format!(
                    "{variable} counts from 0, but {source} gives {} and this process can open {}; \
                     using the job's",
                    named_gpus(&gpus),
                    named_gpus(&kernel.gpus)
                )));
            }
            gpus
        };
        self.gpus = Some(Fact::new(gpus, source));
        Ok(())
    }

    /// Gives the job the GPUs in `CUDA_VISIBLE_DEVICES` and the like, for a manager that names GPUs
    /// in no other way. Returns whether any such variable is set. If none is, the job has no GPU.
    pub fn give_visible_gpus(&mut self, context: Context) -> Result<bool> {
        let visible = context.visible_to_a_manager()?;
        self.ignored_variables.extend(SELECTORS);
        let is_any_set = visible.is_some();
        let (gpus, source) = visible.unwrap_or((Vec::new(), "no visibility variable is set"));
        self.notices.extend(context.lost_entries(source, &gpus));
        self.gpus = Some(Fact::new(gpus, source));
        Ok(is_any_set)
    }

    /// Gives the job the GPUs in `CUDA_VISIBLE_DEVICES` and the like, as
    /// [`Self::give_visible_gpus`] does, and adds a note for the user if no such variable is set.
    /// Under `manager`, an unset variable may only mean that the site hands out whole nodes.
    pub fn give_visible_gpus_or_say(&mut self, context: Context, manager: &str) -> Result<()> {
        if !self.give_visible_gpus(context)?
            && let Some(variable) = runtime_variable(context.node)
        {
            self.notices.push(Notice::note(format!(
                "{manager} names no GPU for this job, so it has none; if some are the job's, list \
                 them in {variable}"
            )));
        }
        Ok(())
    }
}

impl Context<'_> {
    /// Reads `CUDA_VISIBLE_DEVICES` and the like as a resource manager means them. Managers number
    /// GPUs in PCI order, as `nvidia-smi` does, whatever order CUDA would choose.
    fn visible_to_a_manager(self) -> Result<Option<(Vec<NodeIndex>, &'static str)>, Refusal> {
        let in_pci_order = |name: &str| match name {
            "CUDA_DEVICE_ORDER" => Some("PCI_BUS_ID".into()),
            _ => self.variables.raw(name),
        };
        inherited_in_order(self.node, &self.kernel.gpus, &in_pci_order)
    }

    /// Returns a warning if some entries of a visibility variable name no GPU. GPU runtimes skip
    /// such entries silently, so the user would otherwise just find GPUs missing.
    pub(super) fn lost_entries(self, variable: &str, shown: &[NodeIndex]) -> Option<Notice> {
        let list = self.variables.get(variable)?;
        let mut entries = words(&list);
        entries.retain(|entry| !NO_GPU.contains(entry));
        let fault = if !entries.iter().all(|entry| is_index_or_uuid(entry)) {
            "has an entry that is neither an index nor a UUID".to_owned()
        } else if BTreeSet::from_iter(&entries).len() < entries.len() {
            "repeats an entry".to_owned()
        } else if entries.len() > shown.len() {
            let open = counted(self.kernel.gpus.len(), "GPU");
            format!("lists more than this process finds among the {open} it can open")
        } else {
            return None;
        };
        Some(Notice::warning(format!("{variable}={list} {fault}; using {}", named_gpus(shown))))
    }

    /// If `CUDA_VISIBLE_DEVICES` and the like, with their numbers read in PCI order, name exactly
    /// `gpus`, returns those GPUs in the variables' order.
    pub(super) fn shown_order_of(self, gpus: &[NodeIndex]) -> Option<Vec<NodeIndex>> {
        let (shown, _) = self.visible_to_a_manager().ok()??;
        if are_same_gpus(&shown, gpus) { Some(shown) } else { None }
    }
}

/// Whether two lists have the same GPUs, in any order.
fn are_same_gpus(first: &[NodeIndex], second: &[NodeIndex]) -> bool {
    first.len() == second.len() && second.iter().all(|gpu| first.contains(gpu))
}

fn without_repeats(ids: &[usize]) -> Vec<usize> {
    let mut seen = BTreeSet::new();
    let mut unique = Vec::new();
    for &id in ids {
        if seen.insert(id) {
            unique.push(id);
        }
    }
    unique
}

fn number_after_letters(name: &str) -> Option<usize> {
    name.trim_start_matches(char::is_alphabetic).parse().ok()
}

/// Whether an entry of a visibility variable looks like `2`, `0.1`, `GPU-...` or `MIG-...`.
fn is_index_or_uuid(entry: &str) -> bool {
    entry.starts_with(['G', 'M']) || entry.chars().all(|c| c.is_ascii_digit() || c == '.')
}

/// Splits a list of GPUs at commas and spaces.
fn words(list: &str) -> Vec<&str> {
    list.split([',', ' ']).filter(|word| !word.is_empty()).collect()
}

/// Returns the variable in which the runtime of the node's GPU vendor reads a list of GPUs.
fn runtime_variable(node: &Machine) -> Option<&'static str> {
    visibility::list_variable(node.gpus.first()?.vendor)
}

/// Returns the GPUs that a manager means by these node-wide numbers, on a node where the manager
/// lets every job open every GPU.
pub fn numbered_gpus(node: &Machine, ids: &[usize]) -> Result<Vec<NodeIndex>> {
    in_runtime_order(node, &Variables::Ours, ids)
}

/// Returns the GPUs that the vendor's runtime would take these numbers to mean. Other jobs pass
/// such numbers straight to the runtime, so reading the numbers in any other way could give this
/// job their GPUs.
fn in_runtime_order(
    node: &Machine,
    variables: &Variables,
    ids: &[usize],
) -> Result<Vec<NodeIndex>> {
    let mut gpus = Vec::new();
    for &id in ids {
        gpus.extend(with_runtime_number(node, variables, id)?);
    }
    Ok(gpus)
}

/// Returns the GPU that has this number in the vendor's runtime, or all of a card's tiles if the
/// number means a card that is divided into tiles.
fn with_runtime_number(node: &Machine, variables: &Variables, id: usize) -> Result<Vec<NodeIndex>> {
    if has_hidden_gpus(node) {
        return among_hidden_gpus(node, id);
    }
    let in_pci_order = gpu_at(node, id).map_err(|fault| anyhow!(fault))?;
    // Managers number NVIDIA's GPUs in PCI order, which is also the order of steprun's GPU indices.
    if node[in_pci_order].vendor == Vendor::Nvidia {
        return Ok(vec![in_pci_order]);
    }
    let with_only_this_id = |name: &str| match name {
        _ if Some(name) == runtime_variable(node) => Some(id.to_string()),
        _ if SELECTORS.contains(&name) => None,
        setting => variables.raw(setting),
    };
    let all: Vec<_> = node.gpu_indices().collect();
    Ok(inherited(node, &all, &with_only_this_id)?.map_or(vec![in_pci_order], |(gpus, _)| gpus))
}

fn has_hidden_gpus(node: &Machine) -> bool {
    node.unlisted.iter().any(Gpu::is_hidden)
}

/// Returns the NVIDIA GPU with a manager's number `id`, in a container whose procfs hides some of
/// the node's GPUs. The manager counts the hidden GPUs too.
fn among_hidden_gpus(node: &Machine, id: usize) -> Result<Vec<NodeIndex>> {
    let only = |name: &str| match name {
        "CUDA_DEVICE_ORDER" => Some("PCI_BUS_ID".into()),
        visibility::CUDA => Some(id.to_string()),
        _ => None,
    };
    let named = inherited(node, &Vec::from_iter(node.gpu_indices()), &only);
    let gpus = named.ok().flatten().map(|(gpus, _)| gpus).filter(|gpus| !gpus.is_empty());
    gpus.with_context(|| {
        format!("GPU {id} cannot be shown to be one that this container was given")
    })
}

/// Returns the GPUs that `ids` mean at a site that numbers its GPUs by device file, as in
/// `/dev/nvidia[0-3]`. The tiles of one card share a file, and so share a number.
fn by_device_file(node: &Machine, ids: &[usize]) -> Option<Vec<NodeIndex>> {
    let mut gpus = Vec::new();
    if has_hidden_gpus(node) {
        for &id in ids {
            gpus.push(node.gpu_indices().find(|&gpu| minor_of(&node[gpu]) == Some(id as u32))?);
        }
        return Some(gpus);
    }
    let mut order: Vec<_> = node.gpu_indices().collect();
    order.sort_by_key(|&gpu| minor_of(&node[gpu]));
    let files: Vec<_> = order
        .chunk_by(|&a, &b| node[a].is_tile() && minor_of(&node[a]) == minor_of(&node[b]))
        .collect();
    for &id in ids {
        gpus.extend_from_slice(files.get(id)?);
    }
    Some(gpus)
}

/// Returns the minor number of the GPU's own device file.
fn minor_of(gpu: &Gpu) -> Option<u32> {
    gpu.devices.first().map(|device| device.minor)
}

fn spell_ids(ids: &[usize]) -> String {
    named_gpus(&ids.iter().copied().map(NodeIndex).collect::<Vec<_>>())
}
