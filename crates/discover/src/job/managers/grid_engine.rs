//! Grid Engine, in its Sun, Son of, Univa, Altair and Cluster Scheduler lines.

use anyhow::{Context as _, Result};
use steprun_plan::message::Refusal;
use steprun_plan::units::CpuSet;

use crate::job::Context;
use crate::job::cgroup_limits::Cgroups;
use crate::job::grant::{Fact, Grant};
use crate::job::hosts::{HostSlots, host_file};
use crate::job::variables::{Variables, number, positive};
use crate::machine::hwloc_bitmap;

/// Each site names its own resource.
pub const GPU_RESOURCES: [&str; 6] = ["gpu", "GPU", "gpus", "gpu_card", "cuda", "NVIDIA_GPUS"];

pub fn mark(variables: &Variables) -> Option<String> {
    job(variables).map(|job| job.value)
}

/// `JOB_ID` could be anyone's variable, and a login shell has `SGE_ROOT`.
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
        cpu_count: cpu_count.filter(|_| cpus.is_none()),
        cpus,
        memory: Cgroups::ours().memory(),
        ..Grant::default()
    };
    // The last is what the usual prolog exports.
    let names = GPU_RESOURCES.map(|name| format!("SGE_HGR_{name}"));
    let names = names.iter().map(String::as_str).chain(["SGE_GPU"]);
    // A plain consumable of the same name has its amount there, such as 2.000000, and no ids.
    let mut lists = names.filter_map(|name| variables.text(name));
    match lists.find(|list| !list.value.contains('.') || list.value.parse::<f64>().is_err()) {
        Some(list) => grant.give_named_gpus(context, list)?,
        None => grant.give_visible_gpus_or_say(context, "Grid Engine")?,
    }
    Ok(grant)
}

/// Cluster Scheduler sets only the second, to `0x0` for a job that has no binding.
fn binding(variables: &Variables) -> Result<Option<Fact<CpuSet>>, Refusal> {
    let spaced = |list: &str| list.split_whitespace().collect::<Vec<_>>().join(",").parse();
    if let Some(cpus) = variables.read("SGE_BINDING", spaced)? {
        return Ok(Some(cpus));
    }
    Ok(variables.read("SGE_BINDING_CPUSET", hwloc_bitmap)?.filter(|cpus| !cpus.value.is_empty()))
}

/// `host slots queue binding`.
fn host_and_slots(line: &str) -> Result<(&str, usize)> {
    let mut words = line.split_whitespace();
    let entry = words.next().zip(words.next().and_then(|slots| number(slots).ok()));
    entry.with_context(|| {
        format!("PE_HOSTFILE: \"{line}\" does not start with a host and its slots")
    })
}
