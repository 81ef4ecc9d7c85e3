//! PBS Professional and OpenPBS. CPUs, memory and GPUs are the work of its cgroup hook.

use anyhow::Result;

use super::torque;
use crate::job::Context;
use crate::job::cgroup_limits::Cgroups;
use crate::job::grant::Grant;
use crate::job::hosts::HostSlots;
use crate::job::variables::{Variables, positive};

pub fn mark(variables: &Variables) -> Option<String> {
    variables.get("PBS_JOBID").filter(|_| torque::mark(variables).is_none())
}

pub fn read(context: Context) -> Result<Grant> {
    let Context { node, kernel, variables } = context;
    let mut grant = Grant {
        job: variables.text("PBS_JOBID"),
        memory: Cgroups::ours().memory(),
        ..Grant::default()
    };
    // The file has a line for each of `mpiprocs`, not for each CPU. A task of pbsdsh has none.
    if let Some(HostSlots { nodes, slots_here: ranks }) =
        HostSlots::in_node_file(context, "PBS_NODEFILE")?
    {
        // NCPUS is `ompthreads`, which defaults to the whole chunk's CPUs. So it gives only the
        // least that the job can have, and a cpuset is the better witness.
        if kernel.cpus == node.cpus() {
            let threads = variables.read("NCPUS", positive)?;
            grant.cpu_count = threads.into_iter().chain([ranks.clone()]).max_by_key(|it| it.value);
        }
        grant.nodes = Some(nodes);
        grant.inherited.push(ranks.as_default("ntasks"));
    }
    grant.give_visible_gpus_or_say(context, "PBS")?;
    Ok(grant)
}
