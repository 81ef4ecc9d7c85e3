//! PBS Professional and OpenPBS. CPUs, memory and GPUs are the work of its cgroup hook.

use std::path::Path;

use anyhow::Result;

use super::torque;
use crate::input::{FileKind, read_text};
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
    // The node file has a line for each of `mpiprocs`, not for each CPU.
    if let Some(HostSlots { nodes, slots_here: ranks }) = host_slots(context)? {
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

fn host_slots(context: Context) -> Result<Option<HostSlots>> {
    if context.variables.has("PBS_NODEFILE") {
        return HostSlots::in_node_file(context, "PBS_NODEFILE");
    }
    let Some(hosts) = spooled_node_file(context.variables) else { return Ok(None) };
    let slots = hosts.split_whitespace().map(|host| (host, 1));
    Ok(Some(HostSlots::among(context, slots, "PBS's node file")?))
}

/// PBS gives `PBS_NODEFILE` to the tasks of pbsdsh on every node but the job's first. The file is
/// there too, in the `aux` directory of the node daemon's home, which `pbs.conf` names.
fn spooled_node_file(variables: &Variables) -> Option<String> {
    let config = variables.get("PBS_CONF_FILE").unwrap_or("/etc/pbs.conf".into());
    let config = read_text(config.as_ref(), FileKind::FROM_MANAGER).ok()?;
    let home = setting(&config, "PBS_MOM_HOME").or(setting(&config, "PBS_HOME"))?;
    let path = Path::new(home).join("aux").join(variables.get("PBS_JOBID")?);
    read_text(&path, FileKind::FROM_MANAGER).ok()
}

/// The value of the last line `NAME=value` in `pbs.conf`.
fn setting<'a>(config: &'a str, name: &str) -> Option<&'a str> {
    config.lines().rev().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix('='))
}
