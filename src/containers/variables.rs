//! The variables through which a task's GPUs reach any container that it starts.

use std::ffi::OsString;
use std::path::Path;

use nix::unistd::{AccessFlags, access};
use steprun_plan::Task;
use steprun_plan::node::visibility::{self, CUDA};
use steprun_plan::node::{Node, NodeIndex, Vendor};

use super::runtimes::RUNTIMES;

/// Enroot, `apptainer --nvccli` and NVIDIA's runtime for Docker give a container these GPUs.
pub const NVIDIA_RUNTIME: &str = "NVIDIA_VISIBLE_DEVICES";

/// What steprun sets for a step that has a part of a GPU, to keep frameworks within that.
pub const PART_VARIABLES: [&str; 4] = [
    "TF_FORCE_GPU_ALLOW_GROWTH",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
];

/// Each of these sends a client to a daemon.
const DAEMON_VARIABLES: [&str; 4] =
    ["DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST", "CONTAINER_CONNECTION"];

/// Where daemons listen: root's in `/run`, and a user's own in `$XDG_RUNTIME_DIR`.
const DAEMON_SOCKETS: [&str; 2] = ["docker.sock", "podman/podman.sock"];

/// The variables to set for a task or, with no value, to remove.
pub fn of_task(node: &Node, task: &Task) -> Vec<(String, Option<String>)> {
    let mut variables = prefixed_selectors(task);
    variables.push(("STEPRUN_GPU_UUIDS".into(), uuids(node, &task.gpus)));
    // The planner sets CUDA's variable on every node that has an NVIDIA GPU to show or to hide.
    if let Some((_, Some(for_cuda))) = task.env.iter().find(|(name, _)| *name == CUDA) {
        let mut gpus = task.visible_gpus.clone();
        gpus.retain(|&gpu| node[gpu].vendor == Vendor::Nvidia);
        // A runtime that the task starts counts the same GPUs as CUDA does there.
        let list = uuids(node, &gpus).unwrap_or_else(|| for_cuda.clone());
        let list = if gpus.is_empty() { "none".into() } else { list };
        variables.push((NVIDIA_RUNTIME.into(), Some(list)));
    }
    variables
}

/// `None` unless all are known.
fn uuids(node: &Node, gpus: &[NodeIndex]) -> Option<String> {
    let known: Option<Vec<&str>> = gpus.iter().map(|&gpu| node[gpu].uuid.as_deref()).collect();
    Some(known?.join(","))
}

/// Copies of the variables that choose the task's GPUs, which survive Apptainer's `--cleanenv`.
fn prefixed_selectors(task: &Task) -> Vec<(String, Option<String>)> {
    let mut copies = Vec::new();
    for (name, value) in task.env.iter().filter(|(name, _)| visibility::is_about_gpus(name)) {
        copies.extend(prefixed_names(name).map(|name| (name, value.clone())));
    }
    copies
}

/// The names under which a runtime passes a variable into a container that inherits none.
pub fn prefixed_names(name: &str) -> impl Iterator<Item = String> {
    let prefixes = RUNTIMES.iter().flat_map(|runtime| runtime.variable_prefixes);
    prefixes.map(move |prefix| format!("{prefix}{name}"))
}

/// Whether a task with these variables could have a daemon start a container. A daemon is outside
/// the task's device filter, so it counts all of the node's GPUs.
pub fn can_reach_daemon(variable: impl Fn(&str) -> Option<OsString>) -> bool {
    if DAEMON_VARIABLES.iter().any(|name| variable(name).is_some()) {
        return true;
    }
    let directories = [Some("/run".into()), variable("XDG_RUNTIME_DIR")];
    directories.iter().flatten().any(|directory| {
        let sockets = DAEMON_SOCKETS.map(|socket| Path::new(directory).join(socket));
        sockets.iter().any(|socket| access(socket, AccessFlags::W_OK).is_ok())
    })
}
