//! Finds the types that Slurm gives the job's GPUs. A site may name types as it likes, such as
//! `a100l` for an A100 of 80G, and its users write those names in their flags.

use std::collections::{BTreeMap, BTreeSet};

use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::request::{GpuCounts, Request};
use steprun_plan::units::CpuSet;

use super::{JobRecord, SlurmJob, lists};
use crate::job::Job;
use crate::job::variables::Variables;
use crate::machine::gres_conf;
use crate::slurm_conf;

/// Slurm's type name for each GPU.
type Types = BTreeMap<NodeIndex, String>;

impl Job {
    /// In a Slurm job, fills in `gpu_types`, Slurm's type name for each GPU, if those names could
    /// change which GPUs `request` gets.
    ///
    /// The sources of the names are tried cheapest first, and only the last calls `slurmctld`.
    pub fn learn_gpu_types(&mut self, node: &Node, request: &Request) {
        let (Some(slurm), Some(&first)) = (&self.slurm, self.gpus.first()) else { return };
        let first = &node[first];
        let are_alike = self
            .gpus
            .iter()
            .all(|&gpu| node[gpu].kind == first.kind && node[gpu].model == first.model);
        let own_name = first.kind.as_deref().unwrap_or_default();
        if request.gpu_types().all(|name| are_alike && name.eq_ignore_ascii_case(own_name)) {
            return;
        }

        let mut types = in_gres_conf(node, slurm);
        // An exclusive job has all of a node's GPUs, whatever type it asked for. So the type that
        // the job asked for is believed only if the job's GPUs are all of one model.
        if !self.has_all_gpus_in(&types)
            && are_alike
            && let Some(name) = only_type_asked_for(&Variables::Ours)
        {
            types = self.gpus.iter().map(|&gpu| (gpu, name.clone())).collect();
        }
        if !self.has_all_gpus_in(&types)
            && let Some(id) = super::job(&Variables::Ours)
            && let Ok(record) = JobRecord::read(&id.value)
        {
            types.extend(in_job_record(&record, slurm));
        }
        types.retain(|gpu, _| self.gpus.contains(gpu));
        self.gpu_types = types;
    }

    fn has_all_gpus_in(&self, types: &Types) -> bool {
        self.gpus.iter().all(|gpu| types.contains_key(gpu))
    }
}

/// Returns the `Type=` that `gres.conf` gives each of the job's GPUs, if the file lists all the
/// node's GPUs. Under `AutoDetect` the file often lists none.
fn in_gres_conf(node: &Node, slurm: &SlurmJob) -> Types {
    let text = slurm_conf::lines_beside("gres.conf").join("\n");
    let entries = gres_conf::entries(&text, &slurm.node_name, node).unwrap_or_default();
    let mut types = Types::new();
    if entries.len() == node.gpus.len() {
        // The entries from gres.conf are in the order of Slurm's GPU numbers.
        for &(gpu, id) in &slurm.gpu_ids {
            if let Some(kind) = entries.get(id).and_then(|entry| entry.kind.clone()) {
                types.insert(gpu, kind);
            }
        }
    }
    types
}

/// Returns the GPU type that the job asked Slurm for, if its variables name exactly one type.
fn only_type_asked_for(variables: &Variables) -> Option<String> {
    const COUNTS: [&str; 4] =
        ["SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GPUS_PER_TASK"];
    let per_task = variables.get("SLURM_TRES_PER_TASK").and_then(|list| lists::gpus_in_tres(&list));
    let mut names = BTreeSet::new();
    for text in COUNTS.into_iter().filter_map(|name| variables.get(name)).chain(per_task) {
        let counts = GpuCounts::parse(&text).ok()?;
        names.extend(counts.0.into_iter().filter_map(|count| count.kind));
    }
    if names.len() == 1 { names.pop_first() } else { None }
}

/// Returns the type that Slurm's record of the job gives each of the job's GPUs on this node.
fn in_job_record(record: &JobRecord, slurm: &SlurmJob) -> Types {
    let mut types = Types::new();
    for entry in record.gpus_on(&slurm.node_name).unwrap_or_default() {
        let Some(kind) = entry.kind else { continue };
        // Slurm writes a list of GPU numbers as the kernel writes a list of CPUs.
        let Some(Ok(ids)) = entry.indices.map(str::parse::<CpuSet>) else { continue };
        for &(gpu, id) in &slurm.gpu_ids {
            if ids.contains(id) {
                types.insert(gpu, kind.into());
            }
        }
    }
    types
}
