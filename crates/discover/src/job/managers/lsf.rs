//! Reads a job of IBM Spectrum LSF.

use anyhow::Result;

use crate::cgroups::Cgroups;
use crate::fact::Fact;
use crate::job::Context;
use crate::job::grant::Grant;
use crate::job::hosts::HostSlots;
use crate::job::variables::{Variables, number, positive};

pub fn job_key(variables: &Variables) -> Option<String> {
    job(variables).map(|job| job.value)
}

/// Returns the id of the LSF job. The elements of a job array share `LSB_JOBID`, so the element's
/// index is added. Outside an array, `LSB_JOBINDEX` is 0.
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
        memory: Cgroups::of_this_process().memory_limit(),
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
    // With `affinity[core(4)]` each slot is four cores. So for a job that is bound to CPUs, the
    // number of slots is not the number of CPUs.
    let is_bound = grant.cpus.is_some()
        || variables.has("LSB_AFFINITY_HOSTFILE") && context.kernel.cpus != context.node.cpus();
    if !is_bound {
        grant.cpu_count = slots;
    }
    match variables.text("CUDA_VISIBLE_DEVICES_ORIG") {
        Some(node_wide) => grant.give_named_gpus(context, node_wide)?,
        None => {
            grant.give_visible_gpus(context)?;
        }
    }
    Ok(grant)
}

/// Parses `LSB_MCPU_HOSTS`, in which each host is followed by its slots: `hostA 4 hostB 2`.
fn hosts_and_slots(text: &str) -> Result<Vec<(String, usize)>, String> {
    let mut words = text.split_whitespace();
    let mut hosts = Vec::new();
    while let Some(host) = words.next() {
        let slots = words.next().ok_or("the last host has no count of slots")?;
        hosts.push((host.to_owned(), number(slots)?));
    }
    Ok(hosts)
}
