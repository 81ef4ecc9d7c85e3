//! The facts that are slow to get, fetched only for a step whose plan turns on them.

use std::path::Path;

use anyhow::Result;
use steprun_discover::job::{Job, node_daemon};
use steprun_discover::machine::Machine;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::{Gpu, NodeIndex, Vendor, visibility};
use steprun_plan::policy::{GpuIds, OutsideJobs, Outsiders};
use steprun_plan::{Allocation, Enforceable, Inputs, Planner};

use super::Facts;
use crate::config::Config;
use crate::containers::runtimes::Runtime;
use crate::containers::variables::can_reach_daemon;
use crate::spec::StepSpec;
use crate::spec::export_list::assignments;
use crate::step::user::User;

/// How many GPUs the step would take. `None` until an outer launcher's count of tasks is known, or
/// for a step that the planner will refuse.
fn gpu_count(facts: &Facts) -> Option<usize> {
    steprun_plan::gpu_count(facts.inputs(&facts.request, &Enforceable::nothing(""))).ok()
}

/// Whether the step could not run on those of the job's GPUs that have no fault.
pub fn needs_faulty_gpus(facts: &Facts) -> bool {
    let mut sound: Allocation = facts.allocation.allocation.clone();
    sound.gpus.retain(|&gpu| facts.node[gpu].fault.is_none());
    // Without the faults, which would have the planner ask for UUIDs that are not known yet.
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

/// Leaves the job only GPUs that the step can use, with all that it takes to choose and name them.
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
    // Sizes matter to a part, and to the choice between cards of different models.
    if request.gpu_part.is_some() || has_different_models(node, allocation) {
        let notice = node.learn_sizes(&allocation.gpus);
        allocation.notices.extend(notice);
    }
    let binds_gpus = request.gpu_bind.is_some() && config.gres.outsiders == Outsiders::Avoid;
    if may_have_failed_card(node, binds_gpus) {
        allocation.notices.extend(node.learn_failed_cards());
    }
    // Links choose among GPUs, so they matter to a step that takes several, but not all.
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

/// A card that failed to start has no UUID in procfs, but nor has any card before its first use.
/// So it is suspect only beside cards that have one, or where a shifted index would misbind a task.
fn may_have_failed_card(node: &Machine, binds_gpus: bool) -> bool {
    let cards: Vec<&Gpu> = node.gpus.iter().filter(|gpu| node.nvml_knows(gpu)).collect();
    let unnamed = cards.iter().filter(|card| card.uuid.is_none()).count();
    unnamed > 0 && (unnamed < cards.len() || binds_gpus)
}

/// A container's GPUs are named by UUID. So are a task's behind a device filter, if it can reach a
/// container daemon: the daemon would read an index as one of the whole node's.
fn learn_for_containers(
    config: &mut Config,
    node: &mut Machine,
    allocation: &Job,
    user: Option<&User>,
    spec: &StepSpec,
) {
    let reaches_daemon = can_reach_daemon(|name| {
        let exported = spec.task.export.iter().flat_map(|list| assignments(list));
        let exported = exported.into_iter().find(|(other, _)| other == name).map(|it| it.1);
        exported.or_else(|| match user {
            Some(user) => user.env.get(name).map(Into::into),
            None => std::env::var_os(name),
        })
    });
    let is_runtime = Runtime::run_by(&spec.command).is_some();
    if !node.live || !(reaches_daemon || is_runtime) {
        return;
    }
    // A step that starts no container can do without them, and one that does is refused later.
    let _ = node.learn_uuids(&allocation.gpus);
    let has_uuid = |&gpu: &NodeIndex| {
        let gpu = &node[gpu];
        let is_named = gpu.uuid.as_deref().is_some_and(visibility::is_uuid);
        gpu.fault.is_some() || is_named && gpu.vendor != Vendor::Intel
    };
    config.gres.uuids_behind_filter = reaches_daemon
        && config.origin("gres.ids").is_none()
        && allocation.gpus.iter().all(has_uuid);
}

/// An MPS client's indices count its daemon's GPUs, and not those that it can open.
fn may_be_mps_client(
    node: &Machine,
    allocation: &Job,
    user: &Option<User>,
    spec: &StepSpec,
) -> bool {
    const VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
    const DEFAULT_SOCKET: &str = "/tmp/nvidia-mps/control";
    let has_uuid = |gpu: &Gpu| gpu.uuid.is_some() || node.nvml_knows(gpu);
    let mut gpus = allocation.gpus.iter().map(|&gpu| &node[gpu]).filter(|gpu| gpu.fault.is_none());
    let is_set = match user {
        Some(user) => user.env.contains_key(VARIABLE),
        None => std::env::var_os(VARIABLE).is_some(),
    };
    let is_exported = spec.task.export.iter().any(|it| it.to_string_lossy().contains(VARIABLE));
    gpus.all(|gpu| gpu.vendor == Vendor::Nvidia && has_uuid(gpu))
        && (is_set || is_exported || Path::new(DEFAULT_SOCKET).exists())
}

/// A step that counts its GPUs chooses among the sound ones. One that takes a job's as they come
/// is refused: with fewer, its tasks and its `--gpu-bind` list would land on other GPUs.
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
