//! Reads a Torque job. Torque's variables mostly have the same names as PBS's, but other meanings.

use std::path::Path;

use anyhow::{Context as _, Result};

use crate::cgroups::Cgroups;
use crate::fact::Fact;
use crate::job::Context;
use crate::job::grant::Grant;
use crate::job::hosts::{HostSlots, ThisHost};
use crate::job::variables::{Variables, number, positive};

pub fn job_key(variables: &Variables) -> Option<String> {
    let id = variables.get("PBS_JOBID")?;
    let says_so = variables.get("PBS_VERSION").is_some_and(|version| version.starts_with("TORQUE"));
    let is_torque = says_so || variables.has("PBS_GPUFILE") || variables.has("PBS_NUM_PPN");
    if is_torque { Some(id) } else { None }
}

pub fn read(context: Context) -> Result<Grant> {
    let variables = context.variables;
    // `PBS_NODEFILE` and `PBS_GPUFILE` exist only on the job's first node.
    let share = HostSlots::in_node_file(context, "PBS_NODEFILE")?;
    let gpu_file = if share.is_some() { variables.get("PBS_GPUFILE") } else { None };
    let (nodes, cpu_count) = match share {
        Some(share) => (Some(share.nodes), Some(share.slots_here)),
        None => {
            (variables.read("PBS_NUM_NODES", positive)?, variables.read("PBS_NUM_PPN", positive)?)
        }
    };
    let job = variables.text("PBS_JOBID");
    let memory = Cgroups::of_this_process().memory_limit();
    let mut grant = Grant { job, nodes, cpu_count, memory, ..Grant::default() };
    match gpu_file {
        // Torque sets `PBS_GPUFILE` for every job, but writes the file only for jobs that have
        // GPUs.
        Some(path) if !Path::new(&path).exists() => grant.give_no_gpus("PBS_GPUFILE names no file"),
        Some(_) => grant.give_numbered_gpus(context, gpus_in_file(context)?)?,
        None => match variables.text("CUDA_VISIBLE_DEVICES") {
            Some(node_wide) => grant.give_named_gpus(context, node_wide)?,
            None => {
                grant.give_visible_gpus(context)?;
            }
        },
    }
    Ok(grant)
}

/// Returns the numbers of this host's GPUs in `PBS_GPUFILE`, whose lines read `HOST-gpuN`.
fn gpus_in_file(context: Context) -> Result<Fact<Vec<usize>>> {
    let text = context.variables.file("PBS_GPUFILE")?.map(|file| file.value).unwrap_or_default();
    let this_host = ThisHost::new(context);
    let mut ids = Vec::new();
    for line in text.split_whitespace() {
        let entry = line.rsplit_once("-gpu").and_then(|(host, id)| Some((host, number(id).ok()?)));
        let (host, id) =
            entry.with_context(|| format!("PBS_GPUFILE: \"{line}\" does not read HOST-gpuN"))?;
        if this_host.is(host) {
            ids.push(id);
        }
    }
    Ok(Fact::new(ids, "PBS_GPUFILE"))
}
