//! Reads a job of PBS Professional or OpenPBS. PBS limits a job's CPUs, memory and GPUs only where
//! the site has turned on its cgroup hook.

use std::path::Path;

use anyhow::Result;

use super::torque;
use crate::cgroups::Cgroups;
use crate::input::{FileKind, read_text};
use crate::job::Context;
use crate::job::grant::Grant;
use crate::job::hosts::HostSlots;
use crate::job::variables::{Variables, positive};

pub fn job_key(variables: &Variables) -> Option<String> {
    if torque::job_key(variables).is_some() {
        return None;
    }
    variables.get("PBS_JOBID")
}

pub fn read(context: Context) -> Result<Grant> {
    let Context { node, kernel, variables } = context;
    let mut grant = Grant {
        job: variables.text("PBS_JOBID"),
        memory: Cgroups::of_this_process().memory_limit(),
        ..Grant::default()
    };
    // PBS's node file has a line for each MPI rank (`mpiprocs`), not for each CPU.
    if let Some(HostSlots { nodes, slots_here: ranks }) = host_slots(context)? {
        // PBS sets NCPUS to `ompthreads`, which is at most the CPUs of a `select` chunk, so it is
        // only a lower bound on the job's CPUs. It is used only where no cpuset shows the job's
        // real CPUs.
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

/// Reads the job's node file from the `aux` directory of `pbs_mom`, whose home `pbs.conf` names.
/// This is needed on the job's first node, where PBS does not set `PBS_NODEFILE` for the tasks of
/// `pbsdsh`.
fn spooled_node_file(variables: &Variables) -> Option<String> {
    let config = variables.get("PBS_CONF_FILE").unwrap_or("/etc/pbs.conf".into());
    let config = read_text(config.as_ref(), FileKind::FROM_MANAGER).ok()?;
    let home = setting(&config, "PBS_MOM_HOME").or(setting(&config, "PBS_HOME"))?;
    let path = Path::new(home).join("aux").join(variables.get("PBS_JOBID")?);
    read_text(&path, FileKind::FROM_MANAGER).ok()
}

/// Returns the value of the last line of `pbs.conf` that starts with `name=`.
fn setting<'a>(config: &'a str, name: &str) -> Option<&'a str> {
    config.lines().rev().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix('='))
}
