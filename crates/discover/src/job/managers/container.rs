//! Reads the allocation of a Kubernetes pod or another container. The container counts as the job
//! only if this process is in no resource manager's job.

use std::fs;
use std::path::Path;

use anyhow::Result;
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};
use steprun_plan::message::Notice;
use steprun_plan::node::visibility::is_uuid;
use steprun_plan::node::{Gpu, Vendor};

use crate::cgroups::Cgroups;
use crate::fact::Fact;
use crate::job::Context;
use crate::job::grant::Grant;

/// The directory in which NVIDIA's device plugin for Kubernetes mounts a file for each of the pod's
/// GPUs, under its `volume-mounts` strategy.
const MOUNTED_LIST: &str = "/var/run/nvidia-container-devices";

/// Returns the container's limits and GPUs. Outside a container the result sets no limit, so the
/// job gets everything that this process may use.
pub fn read(context: Context) -> Result<Grant> {
    let Context { kernel, variables, .. } = context;
    let is_pod = variables.has("KUBERNETES_SERVICE_HOST");
    // Podman and systemd-nspawn set the variable `container`. Docker creates `/.dockerenv`.
    if !(is_pod || variables.has("container") || Path::new("/.dockerenv").exists()) {
        return Ok(Grant::default());
    }
    // A privileged pod sees the host's whole cgroup tree, so the top cgroup is not the pod's.
    let cgroups = if is_pod { Cgroups::of_this_process() } else { Cgroups::topmost() };
    let mut grant = Grant {
        // A cgroup's CPU quota is ignored unless it is for fewer CPUs than this process may run on.
        cpu_count: cgroups
            .cpu_quota()
            .filter(|count| (1..kernel.cpus.len()).contains(&count.value)),
        memory: cgroups.memory_limit(),
        ..Grant::default()
    };
    give_gpus(&mut grant, context, is_pod)?;
    let is_limited = grant.cpu_count.is_some() || grant.memory.is_some() || grant.gpus.is_some();
    if is_pod {
        grant.manager = Some("kubernetes");
        grant.job = Some(Fact::new(kernel.host.clone(), "the pod's host name"));
    } else if is_limited {
        grant.manager = Some("container");
    }
    Ok(grant)
}

/// Limits the job to the GPUs in `NVIDIA_VISIBLE_DEVICES`. An ordinary container has device files
/// for its own GPUs only. A privileged container has all the host's, so only that variable says
/// which GPUs are its own.
fn give_gpus(grant: &mut Grant, context: Context, is_pod: bool) -> Result<()> {
    let Context { node, kernel, variables } = context;
    let Some(Fact { value: list, source }) = variables.text("NVIDIA_VISIBLE_DEVICES") else {
        return Ok(());
    };
    let entries = match list.as_str() {
        MOUNTED_LIST => mounted_entries(),
        _ => list.split(',').map(str::to_owned).collect(),
    };
    // The Container Device Interface (CDI) writes GPU 5 as `nvidia.com/gpu=5`.
    let names: Vec<&str> = entries.iter().filter_map(|entry| entry.rsplit('=').next()).collect();
    let is_readable = !names.is_empty() && names.iter().all(|name| is_uuid_or_index(name));
    // If some GPUs cannot be opened or are missing from procfs, the container runtime has already
    // taken other containers' GPUs away.
    let is_narrowed =
        kernel.gpus.len() < node.gpus.len() || node.unlisted.iter().any(Gpu::is_hidden);
    if names == ["none"] {
        grant.give_no_gpus(format!("{source}={list}"));
    } else if is_readable && names.len() < kernel.gpus.len() {
        grant.give_named_gpus(context, Fact::new(names.join(","), source))?;
    } else if !is_readable && names != ["all"] && is_pod && !is_narrowed && is_privileged() {
        let (nvidia, others): (Vec<_>, _) =
            kernel.gpus.iter().partition(|&&gpu| node[gpu].vendor == Vendor::Nvidia);
        if !nvidia.is_empty() {
            grant.gpus = Some(Fact::new(others, format!("{source}={list}")));
            grant.notices.push(Notice::note(format!(
                "this pod is privileged, and {source}={list} does not say which NVIDIA GPUs are \
                 its own, so it has none; set it to their UUIDs, or to \"all\""
            )));
        }
    }
    Ok(())
}

fn mounted_entries() -> Vec<String> {
    let entries = fs::read_dir(MOUNTED_LIST).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

fn is_uuid_or_index(name: &str) -> bool {
    is_uuid(name) || name.parse::<u16>().is_ok()
}

/// Whether the container is privileged. A privileged container may have every capability, and other
/// containers are seldom allowed both `CAP_SYS_MODULE` and `CAP_SYS_ADMIN`.
fn is_privileged() -> bool {
    [CapabilitySet::SYS_MODULE, CapabilitySet::SYS_ADMIN]
        .into_iter()
        .all(|capability| capability_is_in_bounding_set(capability).unwrap_or(true))
}
