//! A Kubernetes pod, or another container. It is the job only when no manager's job is around.

use std::path::Path;

use anyhow::Result;

use crate::allocation::Context;
use crate::allocation::cgroup_limits::Cgroups;
use crate::allocation::grant::{Fact, Grant};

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
    // The runtime adds only the container's device files, unless it is privileged. Then this
    // variable is all that keeps it to its own. Other values name no device that we could find.
    match variables.text("NVIDIA_VISIBLE_DEVICES") {
        Some(list) if list.value == "none" => grant.give_no_gpus("NVIDIA_VISIBLE_DEVICES=none"),
        Some(list) if list.value.split(',').count() >= kernel.gpus.len() => {}
        Some(list) if list.value.split(',').all(is_uuid_or_index) => {
            grant.give_named_gpus(context, list)?;
        }
        _ => {}
    }
    let is_limited = grant.cpu_count.is_some() || grant.memory.is_some() || grant.gpus.is_some();
    grant.manager = if is_pod { Some("kubernetes") } else { is_limited.then_some("container") };
    Ok(grant)
}

fn is_uuid_or_index(name: &str) -> bool {
    name.starts_with("GPU-") || name.starts_with("MIG-") || name.parse::<u16>().is_ok()
}
