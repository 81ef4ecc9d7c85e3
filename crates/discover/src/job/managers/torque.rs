//! Torque, which shares most of its variables' names with PBS, but not their meanings.

use std::path::Path;

use anyhow::{Context as _, Result};

use crate::job::Context;
use crate::job::cgroup_limits::Cgroups;
use crate::job::grant::{Fact, Grant};
use crate::job::hosts::{HostSlots, this_host};
use crate::job::variables::{Variables, number, positive};

pub fn mark(variables: &Variables) -> Option<String> {
    let id = variables.get("PBS_JOBID")?;
    let says_so = variables.get("PBS_VERSION").is_some_and(|version| version.starts_with("TORQUE"));
    (says_so || variables.has("PBS_GPUFILE") || variables.has("PBS_NUM_PPN")).then_some(id)
}

pub fn read(context: Context) -> Result<Grant> {
    let variables = context.variables;
    // Only the job's first node has the two files.
    let share = HostSlots::in_node_file(context, "PBS_NODEFILE")?;
    let gpu_file = variables.get("PBS_GPUFILE").filter(|_| share.is_some());
    let (nodes, cpu_count) = match share {
        Some(share) => (Some(share.nodes), Some(share.slots_here)),
        None => {
            (variables.read("PBS_NUM_NODES", positive)?, variables.read("PBS_NUM_PPN", positive)?)
        }
    };
    let (job, memory) = (variables.text("PBS_JOBID"), Cgroups::ours().memory());
    let mut grant = Grant { job, nodes, cpu_count, memory, ..Grant::default() };
    match gpu_file {
        // The variable is set for every job, and the file is written only for those with GPUs.
        Some(path) if !Path::new(&path).exists() => grant.give_no_gpus("PBS_GPUFILE names no file"),
        Some(_) => grant.give_numbered_gpus(context, gpus_in_file(context)?)?,
        None => match variables.text("CUDA_VISIBLE_DEVICES") {
            Some(node_wide) => grant.give_named_gpus(context, node_wide)?,
            None => drop(grant.give_visible_gpus(context)?),
        },
    }
    Ok(grant)
}

/// Lines of `host-gpuN`.
fn gpus_in_file(context: Context) -> Result<Fact<Vec<usize>>> {
    let text = context.variables.file("PBS_GPUFILE")?.map(|file| file.value).unwrap_or_default();
    let is_here = this_host(context);
    let mut ids = Vec::new();
    for line in text.split_whitespace() {
        let entry = line.rsplit_once("-gpu").and_then(|(host, id)| Some((host, number(id).ok()?)));
        let (host, id) =
            entry.with_context(|| format!("PBS_GPUFILE: \"{line}\" does not read HOST-gpuN"))?;
        ids.extend(is_here(host).then_some(id));
    }
    Ok(Fact::new(ids, "PBS_GPUFILE"))
}
