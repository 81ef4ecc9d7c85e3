//! A Kubernetes pod, or another container. It is the job only when no manager's job is around.

use std::fs;
use std::path::Path;

use anyhow::Result;
use steprun_plan::message::Notice;
use steprun_plan::node::visibility::is_uuid;
use steprun_plan::node::{Gpu, Vendor};

use crate::job::Context;
use crate::job::cgroup_limits::Cgroups;
use crate::job::grant::{Fact, Grant};
use crate::processes::Process;

/// With the device plugin's `volume-mounts` strategy, this directory has a file for each GPU.
const MOUNTED_LIST: &str = "/var/run/nvidia-container-devices";

pub fn read(context: Context) -> Result<Grant> {
    let Context { kernel, variables, .. } = context;
    let is_pod = variables.has("KUBERNETES_SERVICE_HOST");
    // Podman and systemd-nspawn set the variable; Docker leaves the file.
    if !(is_pod || variables.has("container") || Path::new("/.dockerenv").exists()) {
        return Ok(Grant::default());
    }
    // A privileged pod sees the host's whole tree of cgroups.
    let cgroups = if is_pod { Cgroups::ours() } else { Cgroups::topmost() };
    let mut grant = Grant {
        job: is_pod.then(|| Fact::new(kernel.host.clone(), "the pod's host name")),
        // A quota may exceed the CPUs that there are, and is then no limit.
        cpu_count: cgroups
            .cpu_count()
            .filter(|count| (1..kernel.cpus.len()).contains(&count.value)),
        memory: cgroups.memory(),
        ..Grant::default()
    };
    give_gpus(&mut grant, context, is_pod)?;
    let is_limited = grant.cpu_count.is_some() || grant.memory.is_some() || grant.gpus.is_some();
    grant.manager = if is_pod { Some("kubernetes") } else { is_limited.then_some("container") };
    Ok(grant)
}

/// The runtime adds only the container's device files, unless it is privileged. Then the list that
/// the runtime was given is all that keeps it to its own.
fn give_gpus(grant: &mut Grant, context: Context, is_pod: bool) -> Result<()> {
    let Context { node, kernel, variables } = context;
    let Some(Fact { value: list, source }) = variables.text("NVIDIA_VISIBLE_DEVICES") else {
        return Ok(());
    };
    let entries = match list.as_str() {
        MOUNTED_LIST => mounted_entries(),
        _ => list.split(',').map(str::to_owned).collect(),
    };
    // CDI writes `nvidia.com/gpu=5`.
    let names: Vec<&str> = entries.iter().filter_map(|entry| entry.rsplit('=').next()).collect();
    let is_readable = !names.is_empty() && names.iter().all(|name| is_uuid_or_index(name));
    // Then the runtime has left out the devices, or the procfs entries, of other containers.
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

/// A privileged container may have every capability. Others are seldom allowed these two together.
fn is_privileged() -> bool {
    const SYS_MODULE_AND_SYS_ADMIN: u64 = 1 << 16 | 1 << 21;
    let allowed = Process::with_id(std::process::id()).and_then(|it| it.capability_bound());
    allowed.is_none_or(|allowed| !allowed & SYS_MODULE_AND_SYS_ADMIN == 0)
}
