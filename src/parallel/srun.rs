//! A step on several nodes of a Slurm job: `srun` starts one steprun on each, with our own words.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use steprun_discover::job::Job;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::NodeIndex;
use steprun_plan::request::Request;

use super::hosts::Hosts;
use super::task_counts::{idle_plan, job_layout};
use crate::facts::Facts;
use crate::options::{Item, News, Options, Start};
use crate::outer::{self, SrunHandoff};

/// `srun` would apply these to the copies: leave them a part of a node, or label lines twice.
const NOT_FOR_SRUN: &str = "\
    SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_CORE SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_NODE \
    SLURM_NTASKS_PER_SOCKET SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_CPUS_PER_GPU \
    SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_SOCKET SLURM_GPUS_PER_TASK SLURM_GPU_BIND \
    SLURM_GRES SLURM_STEP_GRES SLURM_GRES_FLAGS SLURM_TRES_PER_TASK SLURM_TRES_BIND SLURM_CPU_BIND \
    SLURM_MEM_BIND SLURM_HINT SLURM_DISTRIBUTION SLURM_DIST_PLANESIZE SLURM_OVERCOMMIT SLURM_EXACT \
    SLURM_EXCLUSIVE SLURM_LABELIO SLURM_REMOTE_CWD SLURM_WORKING_DIR SLURM_OVERLAP";

/// Whether Slurm may be asked for only what the step holds, and so choose its nodes. The step must
/// say `--exact`, as it would to `srun`, and need nothing that only this node has.
pub fn may_size(options: &Options, Facts { request, allocation, user, .. }: &Facts) -> bool {
    let names_its_own =
        request.names_cpus() || request.gpu_list.is_some() || request.gpu_part.is_some();
    let is_attached = options.task.pty || options.inputs.status_fd.is_some();
    let is_listened_to = options.item.is_some() || options.sweep.detach;
    let is_slurms = allocation.manager == Some("slurm") && user.is_none();
    is_slurms
        && request.exact
        && !(request.overlap || names_its_own || is_attached || is_listened_to)
}

/// The flags that ask for what `fullest` holds, on each node. Slurm lets no two steps share a GPU.
pub fn size(options: &Options, facts: &Facts, fullest: &Request) -> Option<Vec<String>> {
    let plan = may_size(options, facts).then(|| idle_plan(facts, fullest).ok())??;
    let kind = |gpu: &NodeIndex| &facts.node[*gpu].kind;
    let job_gpus = &facts.allocation.gpus;
    let is_one_kind = job_gpus.iter().all(|gpu| kind(gpu) == kind(&job_gpus[0]));
    // Slurm may know the types by other names.
    let counts =
        [&fullest.gpus, &fullest.gpus_per_node, &fullest.gpus_per_socket, &fullest.gpus_per_task];
    let names_kind =
        counts.into_iter().flatten().flat_map(|it| &it.value.0).any(|it| it.kind.is_some());
    let counts_cores = fullest.threads_per_core.as_ref().is_some_and(|threads| !threads.asked);
    let cpus = if counts_cores { &plan.cpus } else { &plan.hold.cpus };
    (plan.gpus == plan.hold.gpus && (is_one_kind || !names_kind) && !cpus.is_empty()).then(|| {
        vec![
            "--exact".into(),
            format!("--cpus-per-task={}", cpus.len()),
            if plan.gpus.is_empty() {
                "--gres=none".into()
            } else {
                format!("--gres=gpu:{}", plan.gpus.len())
            },
            // 0 leaves the job's memory to all its steps.
            format!("--mem={}", plan.hold.memory.0.div_ceil(1 << 20)),
        ]
    })
}

/// Replaces this process, or under `--dry-run` says with what.
pub fn call(
    options: &Options,
    request: &Request,
    allocation: &Job,
    tasks: &[usize],
    size: Option<Vec<String>>,
    hosts: &Hosts,
) -> Result<()> {
    let nodes = tasks.len();
    let mut flags = vec![format!("--nodes={nodes}"), format!("--ntasks={nodes}")];
    // The copies meet through PMI, so that a refusal on one node starts nothing on any.
    let fixed = ["--ntasks-per-node=1", "--cpu-bind=none", "--mpi=pmi2", "--export=ALL"];
    flags.extend(fixed.map(String::from));
    flags.push(format!("--job-name={}", options.job_name()));
    flags.extend(hosts.for_srun.clone());
    match size {
        Some(size) => flags.extend(size),
        None => flags.extend(["--whole".into()].into_iter().chain(all_gpus(allocation, nodes)?)),
    }
    let (ending, step, task) = (options.ending(), &options.step, &options.task);
    let chosen = [
        request.overlap.then(|| "--overlap".into()),
        task.unbuffered.then(|| "--unbuffered".into()),
        step.quiet.then(|| "--quiet".into()),
        step.immediate.map(|seconds| format!("--immediate={}", seconds.max(1))),
        ending.kill_on_bad_exit.map(|choice| format!("--kill-on-bad-exit={choice}")),
        ending.wait.map(|seconds| format!("--wait={seconds}")),
    ];
    flags.extend(chosen.into_iter().flatten());
    options
        .logger()
        .say(&Notice::detail(format!("on every node: srun {} steprun ...", flags.join(" "))));
    if options.is_dry_run() {
        return Ok(());
    }

    ensure!(
        !options.sweep.detach || options.item.is_some(),
        Refusal::bad_flag("--async is for a step on this node alone")
            .remedy("give -N1 and no -w, or use & and wait")
    );
    options.listener.tell(&News { job: None, step: String::new(), start: Some(Start::BySrun) });
    let mut srun = Command::new("srun");
    srun.envs(options.item.iter().flat_map(Item::variables));
    srun.args(flags).arg(std::env::current_exe()?);
    // These are for the copies to obey, and not for srun.
    for flag in &options.implied {
        srun.arg(&flag.word).env_remove(flag.variable);
    }
    srun.args(std::env::args_os().skip(1));
    NOT_FOR_SRUN.split_whitespace().fold(&mut srun, Command::env_remove);
    let handoff = SrunHandoff::new(tasks.into(), &allocation.inherited);
    let error = srun.env(SrunHandoff::VARIABLE, serde_json::to_string(&handoff)?).exec();
    Err(error).context("cannot run srun, which takes a step to the job's other nodes")
}

/// A step that names no GPUs is given the job's request for them. That is all of them, unless the
/// request counts by task or over more nodes than the step has.
fn all_gpus(allocation: &Job, nodes: usize) -> Result<Option<String>, Refusal> {
    let inherited = |flag| allocation.inherited.iter().find(|default| default.flag == flag);
    let by_task = inherited("gpus-per-task").or(inherited("ntasks-per-gpu")).is_some();
    let (gpus, layout) = (allocation.gpus.len(), job_layout()?);
    if gpus == 0 || (!by_task && nodes == allocation.nodes) {
        return Ok(None);
    }
    let here = layout.get(outer::number(&["SLURM_NODEID"])?.unwrap_or(0));
    Ok(Some(match here {
        Some(here) if nodes == allocation.nodes && layout.iter().any(|tasks| tasks != here) => {
            format!("--gpus={}", gpus * layout.iter().sum::<usize>() / here)
        }
        _ => format!("--gres=gpu:{gpus}"),
    }))
}
