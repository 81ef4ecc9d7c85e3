//! The facts about GPUs that are slow to get, such as UUIDs, sizes and links. Each is fetched only for
//! a step whose plan depends on it.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use steprun_discover::job::{Job, node_daemon};
use steprun_discover::machine::Machine;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::{Gpu, Vendor, visibility};
use steprun_plan::policy::{GpuIds, OutsideJobs, Outsiders};
use steprun_plan::{Allocation, Enforceable, Inputs, Planner};

use super::Facts;
use crate::config::Config;
use crate::containers::runtimes::ContainerRuntime;
use crate::containers::variables::can_reach_daemon;
use crate::spec::StepSpec;
use crate::spec::export_list::assignments;
use crate::step::user::User;

/// Returns how many GPUs the step would take. `None` if that depends on a task count which `mpirun`
/// or the like has yet to supply, or if the planner will refuse the step.
fn gpu_count(facts: &Facts) -> Option<usize> {
    steprun_plan::gpu_count(facts.inputs(&facts.request, &Enforceable::nothing(""))).ok()
}

/// Whether the job's GPUs that have no fault are too few, or of the wrong kind, for the step.
pub fn needs_faulty_gpus(facts: &Facts) -> bool {
    let mut sound: Allocation = facts.allocation.allocation.clone();
    sound.gpus.retain(|&gpu| facts.node[gpu].fault.is_none());
    // Check whether the step fits on a copy of the node with no GPU marked as faulty. If one were
    // marked, the planner would need the GPUs' UUIDs, which have not been fetched yet.
    let mut node = facts.node.node.clone();
    for gpu in &mut node.gpus {
        gpu.fault = None;
    }
    let enforceable = &Enforceable::nothing("");
    let inputs =
        Inputs { node: &node, allocation: &sound, ..facts.inputs(&facts.request, enforceable) };
    match gpu_count(facts) {
        Some(0) => false,
        Some(count) => count > sound.gpus.len() || Planner::new(inputs).is_err(),
        None => true,
    }
}

/// Fetches whatever the planner needs in order to choose and name this step's GPUs, and removes faulty
/// GPUs from the job.
pub fn learn_of_gpus(facts: &mut Facts, spec: &StepSpec) -> Result<(), Refusal> {
    let count = if facts.allocation.gpus.is_empty() { Some(0) } else { gpu_count(facts) };
    if count == Some(0) {
        return Ok(());
    }
    let Facts { config, node, allocation, user, request, .. } = facts;
    if config.gres.outside_jobs == OutsideJobs::Refuse
        && let Some(daemon) = node_daemon::around(allocation, node)
    {
        return Err(Refusal::bad_job(format!(
            "{daemon} gives this node's GPUs to jobs, and this step is in none"
        ))
        .detail("if no job uses them, gres.outside_jobs = \"allow\" in the config says so")
        .remedy("start the step in a job, or add --gres=none"));
    }
    allocation.notices.extend(node.learn_mig_modes());
    allocation.learn_gpu_types(node, request);
    // The GPUs' memory sizes matter for a part of a GPU, and for choosing between different models.
    if request.gpu_part.is_some() || has_different_models(node, allocation) {
        let notice = node.learn_sizes(&allocation.gpus);
        allocation.notices.extend(notice);
    }
    let binds_gpus = request.gpu_bind.is_some() && config.gres.outsiders == Outsiders::Avoid;
    if may_have_failed_card(node, binds_gpus) {
        allocation.notices.extend(node.learn_failed_cards());
    }
    // NVLink connections matter only when there is a choice: the step takes several GPUs, but not all.
    if count.is_some_and(|count| (2..allocation.gpus.len()).contains(&count)) {
        allocation.notices.extend(node.learn_links());
    }
    if config.origin("gres.ids").is_none() && may_be_mps_client(node, allocation, user, spec) {
        config.gres.ids = GpuIds::Uuid;
    }
    learn_for_containers(config, node, allocation, user.as_ref(), spec);
    if config.gres.ids == GpuIds::Uuid || visibility::may_need_uuids(node) {
        node.learn_uuids(&allocation.gpus)?;
    }
    leave_out_faulty_gpus(facts, count)
}

fn has_different_models(node: &Machine, allocation: &Job) -> bool {
    let sound = allocation.gpus.iter().map(|&gpu| &node[gpu]).filter(|gpu| gpu.fault.is_none());
    let models: Vec<_> = sound.map(|gpu| (gpu.vendor, &gpu.model)).collect();
    models.windows(2).any(|pair| pair[0] != pair[1])
}

/// Whether to ask NVML if an NVIDIA card has failed to start. Such a card has no UUID in `/proc`, but
/// neither has a healthy card before its first use. So a missing UUID is suspect only if other cards
/// have theirs, or if a shifted index would bind a task to the wrong GPU.
fn may_have_failed_card(node: &Machine, binds_gpus: bool) -> bool {
    let cards: Vec<&Gpu> = node.gpus.iter().filter(|gpu| node.nvml_knows(gpu)).collect();
    let unnamed = cards.iter().filter(|card| card.uuid.is_none()).count();
    unnamed > 0 && (unnamed < cards.len() || binds_gpus)
}

/// Fetches the GPUs' UUIDs if the step starts a container, or could. Behind a device filter, GPU 0 is
/// the task's first GPU, but a container daemon would take 0 for the node's first GPU. So a task that
/// can reach such a daemon gets UUIDs in `CUDA_VISIBLE_DEVICES`.
fn learn_for_containers(
    config: &mut Config,
    node: &mut Machine,
    allocation: &Job,
    user: Option<&User>,
    spec: &StepSpec,
) {
    let reaches_daemon = can_reach_daemon(|name| tasks_variable(name, user, spec));
    let is_runtime = ContainerRuntime::run_by(&spec.command).is_some();
    if !node.live || !(reaches_daemon || is_runtime) {
        return;
    }
    // A failure to get the UUIDs is ignored here. A step that needs them for a container is refused later.
    let _ = node.learn_uuids(&allocation.gpus);
    config.gres.uuids_behind_filter = reaches_daemon
        && config.origin("gres.ids").is_none()
        && allocation
            .gpus
            .iter()
            .all(|&gpu| node[gpu].fault.is_some() || can_be_named_by_uuid(&node[gpu]));
}

/// Whether `gpu` has a UUID that its runtime accepts in place of an index. Intel's runtime accepts none.
fn can_be_named_by_uuid(gpu: &Gpu) -> bool {
    gpu.vendor != Vendor::Intel && gpu.uuid.as_deref().is_some_and(visibility::is_uuid)
}

/// Returns the value that the variable `name` will have in the tasks, by `--export` or by inheritance.
fn tasks_variable(name: &str, user: Option<&User>, spec: &StepSpec) -> Option<OsString> {
    let exported = spec.task.export.as_deref().map(assignments).unwrap_or_default();
    if let Some((_, value)) = exported.into_iter().find(|(other, _)| other == name) {
        return Some(value);
    }
    match user {
        Some(user) => user.env.get(name).map(Into::into),
        None => std::env::var_os(name),
    }
}

/// Whether the tasks may be clients of an NVIDIA MPS daemon. A client's `CUDA_VISIBLE_DEVICES` indexes
/// the daemon's GPUs, not the GPUs that the client can open, so such a task needs UUIDs.
fn may_be_mps_client(
    node: &Machine,
    allocation: &Job,
    user: &Option<User>,
    spec: &StepSpec,
) -> bool {
    const VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
    const DEFAULT_SOCKET: &str = "/tmp/nvidia-mps/control";
    let mut gpus = allocation.gpus.iter().map(|&gpu| &node[gpu]).filter(|gpu| gpu.fault.is_none());
    let is_set = match user {
        Some(user) => user.env.contains_key(VARIABLE),
        None => std::env::var_os(VARIABLE).is_some(),
    };
    let is_exported = spec.task.export.iter().any(|it| it.to_string_lossy().contains(VARIABLE));
    gpus.all(|gpu| gpu.vendor == Vendor::Nvidia && (gpu.uuid.is_some() || node.nvml_knows(gpu)))
        && (is_set || is_exported || Path::new(DEFAULT_SOCKET).exists())
}

/// Removes the faulty GPUs from the job. A step that asks for a number of GPUs then chooses among the
/// rest. A step that takes all of a manager's job's GPUs is refused, because with fewer GPUs its tasks
/// and its `--gpu-bind` list would land on other GPUs than its user meant.
fn leave_out_faulty_gpus(facts: &mut Facts, count: Option<usize>) -> Result<(), Refusal> {
    let faults = facts.node.faults_of(facts.allocation.gpus.iter().copied());
    let Some((first, others)) = faults.split_first() else { return Ok(()) };
    facts.allocation.gpus.retain(|&gpu| facts.node[gpu].fault.is_none());
    let left = facts.allocation.gpus.len();
    if left > 0 && (!facts.allocation.names_gpus || gpu_count(facts) == count) {
        facts.allocation.notices.extend(faults.into_iter().map(Notice::note));
        return Ok(());
    }
    let refusal = others.iter().fold(Refusal::bad_node(first), Refusal::detail);
    Err(refusal.remedy(match left {
        0 => "put that right, or do without GPUs: --gres=none".into(),
        _ => format!("put that right, or ask for the rest: --gres=gpu:{left}"),
    }))
}
