//! The variables through which a task's GPUs reach any container that it starts.

use std::ffi::OsString;
use std::path::Path;

use nix::unistd::{AccessFlags, access};
use steprun_plan::node::visibility::{self, CUDA};
use steprun_plan::node::{Node, NodeIndex, Vendor};
use steprun_plan::policy::DeviceScope;
use steprun_plan::{Plan, Task};

use super::runtimes::{ContainerRuntime, RUNTIMES};

/// The variable that tells Enroot, `apptainer --nvccli` and NVIDIA's runtime for Docker which GPUs
/// to give a container.
pub const NVIDIA_RUNTIME: &str = "NVIDIA_VISIBLE_DEVICES";

/// The variables that steprun sets for a step that holds a part of a GPU, to keep frameworks within
/// that part.
pub const PART_VARIABLES: [&str; 5] = [
    "PYTORCH_ALLOC_CONF",
    "TF_FORCE_GPU_ALLOW_GROWTH",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
];

/// The variables that point a Docker or podman client to a daemon.
const DAEMON_VARIABLES: [&str; 4] =
    ["DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST", "CONTAINER_CONNECTION"];

/// The sockets of Docker's and podman's daemons, relative to `/run` for root's daemons and to
/// `$XDG_RUNTIME_DIR` for a user's own.
const DAEMON_SOCKETS: [&str; 2] = ["docker.sock", "podman/podman.sock"];

/// Returns the variables that pass a task's GPUs to container runtimes. A variable with no value is
/// to be removed. `with_copies` adds the prefixed copies that survive Apptainer's `--cleanenv` (see
/// [`needs_copies`]).
pub fn of_task(node: &Node, task: &Task, with_copies: bool) -> Vec<(String, Option<String>)> {
    let mut variables = prefixed_selectors(task, with_copies);
    variables.push(("STEPRUN_GPU_UUIDS".into(), uuids(node, &task.gpus)));
    // The planner sets `CUDA_VISIBLE_DEVICES` on every node that has an NVIDIA GPU, whether or not
    // the task gets one.
    if let Some((_, Some(for_cuda))) = task.env.iter().find(|(name, _)| *name == CUDA) {
        let mut gpus = task.visible_gpus.clone();
        gpus.retain(|&gpu| node[gpu].vendor == Vendor::Nvidia);
        // Without UUIDs, use CUDA's indices: a runtime that the task starts numbers the GPUs as
        // CUDA does in that task.
        let list = uuids(node, &gpus).unwrap_or_else(|| for_cuda.clone());
        let list = if gpus.is_empty() { "none".into() } else { list };
        variables.push((NVIDIA_RUNTIME.into(), Some(list)));
    }
    variables
}

/// Returns the GPUs' UUIDs, separated by commas, or `None` if one of them is unknown.
fn uuids(node: &Node, gpus: &[NodeIndex]) -> Option<String> {
    let known: Option<Vec<&str>> = gpus.iter().map(|&gpu| node[gpu].uuid.as_deref()).collect();
    Some(known?.join(","))
}

/// Whether a task needs the copies of its GPU variables that survive Apptainer's `--cleanenv`.
///
/// A copy overrides what a script sets for a container, and leaks into the jobs that a script
/// submits. So a script gets copies only if it has GPUs, and a container would otherwise see other
/// GPUs or another order. `openable` has the GPUs that can be opened outside the step's own device
/// filter.
pub fn needs_copies(
    command: &[OsString],
    node: &Node,
    openable: &[NodeIndex],
    plan: &Plan,
    task: &Task,
) -> bool {
    if ContainerRuntime::run_by(command)
        .is_some_and(|runtime| !runtime.variable_prefixes.is_empty())
    {
        return true;
    }
    if task.visible_gpus.is_empty() {
        return false;
    }
    let openable = match plan.confinement.devices {
        DeviceScope::Task => &task.visible_gpus,
        DeviceScope::Step => &plan.unfiltered_gpus()[..],
        DeviceScope::None => openable,
    };
    visibility::runtimes_of(node).any(|runtime| {
        let found = visibility::counted(node, openable, runtime.vendor);
        let visible = task.visible_gpus.iter().filter(|&&gpu| node[gpu].vendor == runtime.vendor);
        !found.iter().map(|gpu| gpu.index).eq(visible.map(|&gpu| Some(gpu)))
    })
}

/// Returns copies of the task's GPU variables under the names that survive Apptainer's
/// `--cleanenv`. Without `with_copies` those names get no value, since inherited copies would name
/// another task's GPUs.
fn prefixed_selectors(task: &Task, with_copies: bool) -> Vec<(String, Option<String>)> {
    let mut copies = Vec::new();
    for (name, value) in task.env.iter().filter(|(name, _)| visibility::is_about_gpus(name)) {
        let value = if with_copies { value.clone() } else { None };
        copies.extend(prefixed_names(name).map(|name| (name, value.clone())));
    }
    copies
}

/// Returns the prefixed names, such as `APPTAINERENV_NAME`, under which runtimes pass the variable
/// `name` into a container.
pub fn prefixed_names(name: &str) -> impl Iterator<Item = String> {
    let prefixes = RUNTIMES.iter().flat_map(|runtime| runtime.variable_prefixes);
    prefixes.map(move |prefix| format!("{prefix}{name}"))
}

/// Whether a task could have a daemon start a container. `variable` looks up the task's
/// environment. This matters because a daemon is outside the task's device filter, and so numbers
/// all of the node's GPUs.
pub fn can_reach_daemon(variable: impl Fn(&str) -> Option<OsString>) -> bool {
    if DAEMON_VARIABLES.iter().any(|name| variable(name).is_some()) {
        return true;
    }
    let mut directories = vec![OsString::from("/run")];
    directories.extend(variable("XDG_RUNTIME_DIR"));
    for directory in &directories {
        for socket in DAEMON_SOCKETS {
            if access(&Path::new(directory).join(socket), AccessFlags::W_OK).is_ok() {
                return true;
            }
        }
    }
    false
}
