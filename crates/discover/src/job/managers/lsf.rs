//! IBM Spectrum LSF.

use anyhow::Result;

use crate::job::Context;
use crate::job::cgroup_limits::Cgroups;
use crate::job::grant::{Fact, Grant};
use crate::job::hosts::HostSlots;
use crate::job::variables::{Variables, number, positive};

pub fn mark(variables: &Variables) -> Option<String> {
    job(variables).map(|job| job.value)
}

/// The elements of an array share `LSB_JOBID`; the index is 0 outside one.
fn job(variables: &Variables) -> Option<Fact<String>> {
    let id = variables.text("LSB_JOBID")?;
    Some(match variables.get("LSB_JOBINDEX").filter(|index| index != "0") {
        Some(index) => Fact::new(format!("{}[{index}]", id.value), "LSB_JOBID and LSB_JOBINDEX"),
        None => id,
    })
}

pub fn read(context: Context) -> Result<Grant> {
    let variables = context.variables;
    let mut grant = Grant {
        job: job(variables),
        cpus: variables.parse("LSB_BIND_CPU_LIST")?,
        memory: Cgroups::ours().memory(),
        ..Grant::default()
    };
    let slots = match variables.read("LSB_MCPU_HOSTS", hosts_and_slots)? {
        Some(Fact { value: hosts, source }) => {
            let slots = hosts.iter().map(|(host, slots)| (host.as_str(), *slots));
            let share = HostSlots::among(context, slots, &source)?;
            grant.nodes = Some(share.nodes);
            Some(share.slots_here)
        }
        None => variables.read("LSB_DJOB_NUMPROC", positive)?,
    };
    // With `affinity[core(4)]` a slot is four cores, so a binding outranks the slots.
    let is_bound = grant.cpus.is_some()
        || variables.has("LSB_AFFINITY_HOSTFILE") && context.kernel.cpus != context.node.cpus();
    grant.cpu_count = slots.filter(|_| !is_bound);
    match variables.text("CUDA_VISIBLE_DEVICES_ORIG") {
        Some(node_wide) => grant.give_named_gpus(context, node_wide)?,
        None => drop(grant.give_visible_gpus(context)?),
    }
    Ok(grant)
}

/// `hostA 4 hostB 2`.
fn hosts_and_slots(text: &str) -> Result<Vec<(String, usize)>, String> {
    let words: Vec<_> = text.split_whitespace().collect();
    let pair = |pair: &[&str]| match pair {
        [host, slots] => Ok((host.to_string(), number(slots)?)),
        _ => Err("the last host has no count of slots".to_owned()),
    };
    words.chunks(2).map(pair).collect()
}
