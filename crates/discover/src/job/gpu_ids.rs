//! From a manager's names for GPUs to node indices: where a wrong guess is another job's GPU.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, anyhow};
use steprun_plan::message::{Notice, Refusal, counted};
use steprun_plan::node::visibility::{self, SELECTORS};
use steprun_plan::node::{Gpu, NodeIndex, Vendor, named_gpus};

use super::Context;
use super::grant::{Fact, Grant, gpu_at};
use super::variables::{Variables, numbers};
use crate::machine::Machine;
use crate::machine::inherited::{inherited, inherited_in_order};

/// What managers put in a visibility variable to say that there is none.
const NO_GPU: [&str; 4] = ["-1", "10000", "NoDevFiles", "none"];

impl Grant {
    pub fn give_no_gpus(&mut self, why: impl Into<String>) {
        self.gpus = Some(Fact::new(Vec::new(), why));
    }

    /// UUIDs, or node-wide numbers after any letters: `2`, `gpu2`, `CUDA2`.
    pub fn give_named_gpus(&mut self, context: Context, list: Fact<String>) -> Result<()> {
        let names = words(&list.value);
        let is_copy = |value: String| words(&value) == names;
        self.spend(|variable| context.variables.get(variable).is_some_and(is_copy));
        let number = |name: &&str| name.trim_start_matches(char::is_alphabetic).parse().ok();
        if let Some(ids) = names.iter().map(number).collect() {
            return self.give_numbered_gpus(context, Fact::new(ids, list.source));
        }
        let gpus = names.iter().map(|name| context.node.find_gpu(name)).collect::<Result<_>>();
        let gpus = gpus.with_context(|| format!("{} gives {}", list.source, list.value))?;
        self.gpus = Some(Fact::new(gpus, list.source));
        Ok(())
    }

    /// Numbers that count all the node's GPUs, whatever this process can open. The GPUs come out
    /// in the order of `ids`.
    pub fn give_numbered_gpus(&mut self, context: Context, ids: Fact<Vec<usize>>) -> Result<()> {
        let Context { node, kernel, variables } = context;
        let Fact { value: mut ids, source } = ids;
        let as_exported = ids.clone();
        let mut seen = BTreeSet::new();
        ids.retain(|id| seen.insert(*id));
        let from_zero: Vec<usize> = (0..ids.len()).collect();
        let holds = |variable: &str, list: &[usize]| {
            variables.get(variable).is_some_and(|value| numbers(&value).is_ok_and(|it| it == list))
        };
        // Our caller's own export of 0,1,... can only mean the job's GPUs too.
        self.spend(|variable| holds(variable, &as_exported) || holds(variable, &from_zero));
        let renumbering =
            SELECTORS.into_iter().find(|it| ids != from_zero && holds(it, &from_zero));

        let by_index = in_runtime_order(node, variables, &ids);
        let is_the_open_set = |gpus: &Vec<_>| {
            gpus.len() == kernel.gpus.len() && kernel.gpus.iter().all(|gpu| gpus.contains(gpu))
        };
        let all_open = kernel.gpus.len() == node.gpus.len();
        let readings = [by_index.as_ref().ok().cloned(), by_device_file(node, &ids)];
        let gpus = if let Some(gpus) = readings.into_iter().flatten().find(is_the_open_set) {
            gpus
        } else if kernel.gpus.len() == ids.len()
            && (renumbering.is_some() || self.within_task && !all_open)
        {
            // The manager counts from 0, so it has hidden the others, by a filter or a container.
            // With a filter for each task, Slurm 24.11 gives them all the first one's numbers.
            if !all_open && !self.within_task {
                self.notices.push(Notice::warning(format!(
                    "{source} gives {}, but this process can open {}; using what it can open",
                    spell_ids(&ids),
                    named_gpus(&kernel.gpus)
                )));
            }
            kernel.gpus.clone()
        } else {
            let gpus = by_index.with_context(|| format!("{source} gives {}", spell_ids(&ids)))?;
            // Within a filter around a whole step, counting from 0 can be right.
            if let Some(variable) = renumbering.filter(|_| context.shown_order_of(&gpus).is_none())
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

    /// For a manager that speaks only through the visibility variables.
    /// Returns whether it has spoken; if not, the job has no GPU.
    pub fn give_visible_gpus(&mut self, context: Context) -> Result<bool> {
        let visible = context.visible_to_a_manager()?;
        self.spend(|_| true);
        let has_spoken = visible.is_some();
        let (gpus, source) = visible.unwrap_or((Vec::new(), "no visibility variable is set"));
        self.notices.extend(context.lost_entries(source, &gpus));
        self.gpus = Some(Fact::new(gpus, source));
        Ok(has_spoken)
    }

    /// The same, where silence may only mean that the site hands out whole nodes.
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

    /// Managers copy one list into every vendor's variable, where it may be misread.
    fn spend(&mut self, is_spent: impl Fn(&str) -> bool) {
        self.spent_variables.extend(SELECTORS.into_iter().filter(|variable| is_spent(variable)));
    }
}

impl Context<'_> {
    /// Managers count as nvidia-smi does, whatever order CUDA would choose.
    fn visible_to_a_manager(self) -> Result<Option<(Vec<NodeIndex>, &'static str)>, Refusal> {
        let in_pci_order = |name: &str| match name {
            "CUDA_DEVICE_ORDER" => Some("PCI_BUS_ID".into()),
            _ => self.variables.raw(name),
        };
        inherited_in_order(self.node, &self.kernel.gpus, &in_pci_order)
    }

    /// Runtimes pass over what they cannot read without a word, and GPUs go missing.
    pub(super) fn lost_entries(self, variable: &str, shown: &[NodeIndex]) -> Option<Notice> {
        let list = self.variables.get(variable)?;
        let mut entries = words(&list);
        entries.retain(|entry| !NO_GPU.contains(entry));
        let is_one_gpu = |entry: &&str| {
            entry.starts_with(['G', 'M']) || entry.chars().all(|c| c.is_ascii_digit() || c == '.')
        };
        let fault = if !entries.iter().all(is_one_gpu) {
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

    /// The order in which the visibility variables list `gpus`, if as a manager would write them
    /// they name exactly those.
    pub(super) fn shown_order_of(self, gpus: &[NodeIndex]) -> Option<Vec<NodeIndex>> {
        let (shown, _) = self.visible_to_a_manager().ok()??;
        (shown.len() == gpus.len() && gpus.iter().all(|gpu| shown.contains(gpu))).then_some(shown)
    }
}

fn words(list: &str) -> Vec<&str> {
    list.split([',', ' ']).filter(|word| !word.is_empty()).collect()
}

fn runtime_variable(node: &Machine) -> Option<&'static str> {
    visibility::list_variable(node.gpus.first()?.vendor)
}

/// The GPUs that a manager means by these node-wide numbers, where it leaves all GPUs open.
pub fn numbered_gpus(node: &Machine, ids: &[usize]) -> Result<Vec<NodeIndex>> {
    in_runtime_order(node, &Variables::Ours, ids)
}

/// Other jobs hand these numbers straight to the vendor's runtime, so we must read them as it
/// does. For NVIDIA that is taken to be PCI order, which is the node's.
fn in_runtime_order(
    node: &Machine,
    variables: &Variables,
    ids: &[usize],
) -> Result<Vec<NodeIndex>> {
    let all: Vec<_> = node.gpu_indices().collect();
    let read = |id: usize| {
        if has_hidden_gpus(node) {
            return among_hidden_gpus(node, id);
        }
        let by_place = gpu_at(node, id).map_err(|fault| anyhow!(fault))?;
        if node[by_place].vendor == Vendor::Nvidia {
            return Ok(vec![by_place]);
        }
        let only = |name: &str| match name {
            _ if Some(name) == runtime_variable(node) => Some(id.to_string()),
            _ if SELECTORS.contains(&name) => None,
            setting => variables.raw(setting),
        };
        Ok(inherited(node, &all, &only)?.map_or(vec![by_place], |(gpus, _)| gpus))
    };
    Ok(ids.iter().copied().map(read).collect::<Result<Vec<_>>>()?.concat())
}

fn has_hidden_gpus(node: &Machine) -> bool {
    node.unlisted.iter().any(Gpu::is_hidden)
}

/// The manager also counts the GPUs that a container's procfs hides.
fn among_hidden_gpus(node: &Machine, id: usize) -> Result<Vec<NodeIndex>> {
    let only = |name: &str| match name {
        "CUDA_DEVICE_ORDER" => Some("PCI_BUS_ID".into()),
        _ => (Some(name) == visibility::list_variable(Vendor::Nvidia)).then(|| id.to_string()),
    };
    let named = inherited(node, &Vec::from_iter(node.gpu_indices()), &only);
    let gpus = named.ok().flatten().map(|(gpus, _)| gpus).filter(|gpus| !gpus.is_empty());
    gpus.with_context(|| {
        format!("GPU {id} cannot be shown to be one that this container was given")
    })
}

/// The reading of a site that lists its GPUs as `/dev/nvidia[0-3]`. A card's tiles share a file.
fn by_device_file(node: &Machine, ids: &[usize]) -> Option<Vec<NodeIndex>> {
    let minor = |gpu: &NodeIndex| node[*gpu].devices.first().map(|device| device.minor);
    if has_hidden_gpus(node) {
        let with_minor = |&id: &usize| node.gpu_indices().find(|it| minor(it) == Some(id as u32));
        return ids.iter().map(with_minor).collect();
    }
    let mut order: Vec<_> = node.gpu_indices().collect();
    order.sort_by_key(minor);
    let files: Vec<_> = order.chunk_by(|a, b| node[*a].is_tile() && minor(a) == minor(b)).collect();
    Some(ids.iter().map(|&id| files.get(id).copied()).collect::<Option<Vec<_>>>()?.concat())
}

fn spell_ids(ids: &[usize]) -> String {
    named_gpus(&ids.iter().copied().map(NodeIndex).collect::<Vec<_>>())
}
