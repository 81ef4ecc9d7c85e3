//! Reads a Grid Engine job. This covers Sun, Son of, Univa and Altair Grid Engine, and Open Cluster
//! Scheduler.

use anyhow::{Context as _, Result};
use steprun_plan::message::Refusal;
use steprun_plan::units::CpuSet;

use crate::cgroups::Cgroups;
use crate::fact::Fact;
use crate::job::Context;
use crate::job::grant::Grant;
use crate::job::hosts::{HostSlots, host_file};
use crate::job::variables::{Variables, number, positive};
use crate::machine::hwloc_bitmap;

/// The usual names of the resource that stands for GPUs in Grid Engine. Each site chooses its own
/// name.
pub const GPU_RESOURCES: [&str; 6] = ["gpu", "GPU", "gpus", "gpu_card", "cuda", "NVIDIA_GPUS"];

pub fn job_key(variables: &Variables) -> Option<String> {
    job(variables).map(|job| job.value)
}

/// Returns the id of the Grid Engine job. `JOB_ID` alone is no proof of a job, since other programs
/// use that name too, and neither is `SGE_ROOT`, which login shells also have.
fn job(variables: &Variables) -> Option<Fact<String>> {
    let id = variables.text("JOB_ID")?;
    if !(variables.has("SGE_JOB_SPOOL_DIR") || variables.has("SGE_ROOT") && variables.has("NSLOTS"))
    {
        return None;
    }
    Some(match variables.get("SGE_TASK_ID").filter(|task| task != "undefined") {
        Some(task) => Fact::new(format!("{}.{task}", id.value), "JOB_ID and SGE_TASK_ID"),
        None => id,
    })
}

pub fn read(context: Context) -> Result<Grant> {
    let variables = context.variables;
    let (nodes, cpu_count) = match host_file(context, "PE_HOSTFILE")? {
        Some(Fact { value: text, source }) => {
            let lines = text.lines().filter(|line| !line.trim().is_empty());
            let slots = lines.map(host_and_slots).collect::<Result<Vec<_>>>()?;
            let share = HostSlots::among(context, slots, &source)?;
            (Some(share.nodes), Some(share.slots_here))
        }
        None => (variables.read("NHOSTS", positive)?, variables.read("NSLOTS", positive)?),
    };
    let cpus = binding(variables)?;
    let mut grant = Grant {
        job: job(variables),
        nodes,
        cpu_count: if cpus.is_some() { None } else { cpu_count },
        cpus,
        memory: Cgroups::of_this_process().memory_limit(),
        ..Grant::default()
    };
    // Grid Engine lists the ids of a granted resource in `SGE_HGR_<resource>`. Sites without that
    // feature usually run a prolog that exports `SGE_GPU`.
    let names = GPU_RESOURCES.map(|name| format!("SGE_HGR_{name}"));
    let names = names.iter().map(String::as_str).chain(["SGE_GPU"]);
    // If Grid Engine's GPU resource is a plain consumable, `SGE_HGR_<resource>` has an amount such
    // as 2.000000 and no ids.
    let mut lists = names.filter_map(|name| variables.text(name));
    match lists.find(|list| !list.value.contains('.') || list.value.parse::<f64>().is_err()) {
        Some(list) => grant.give_named_gpus(context, list)?,
        None => grant.give_visible_gpus_or_say(context, "Grid Engine")?,
    }
    Ok(grant)
}

/// Returns the CPUs that Grid Engine bound the job to. Open Cluster Scheduler sets only
/// `SGE_BINDING_CPUSET`, and sets it to `0x0` for a job with no binding.
fn binding(variables: &Variables) -> Result<Option<Fact<CpuSet>>, Refusal> {
    if let Some(cpus) = variables.read("SGE_BINDING", cpus_between_spaces)? {
        return Ok(Some(cpus));
    }
    Ok(variables.read("SGE_BINDING_CPUSET", hwloc_bitmap)?.filter(|cpus| !cpus.value.is_empty()))
}

/// Parses a line of `PE_HOSTFILE`, whose words are the host, its slots, the queue and the binding.
fn host_and_slots(line: &str) -> Result<(&str, usize)> {
    let mut words = line.split_whitespace();
    let entry = words.next().zip(words.next().and_then(|slots| number(slots).ok()));
    entry.with_context(|| {
        format!("PE_HOSTFILE: \"{line}\" does not start with a host and its slots")
    })
}

/// Parses CPU numbers with spaces between them, as in `2 3 4 5`.
fn cpus_between_spaces(list: &str) -> Result<CpuSet, String> {
    list.split_whitespace().collect::<Vec<_>>().join(",").parse()
}
