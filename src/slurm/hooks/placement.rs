//! `slurm.place`: each task keeps the GPUs that Slurm gave it, and gets the step's CPUs beside them.
//!
//! Only a task knows its own GPUs. So each adds a line to a file that they share, which is our
//! standard input, and all make the same plan from it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::parent_id;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use steprun_discover::job::{self, CpuSource, Job};
use steprun_discover::machine::Machine;
use steprun_plan::message::Notice;
use steprun_plan::node::{Gpu, Node};
use steprun_plan::policy::{Cpu, CpuUnit, Policy};
use steprun_plan::request::Request;
use steprun_plan::units::CpuSet;
use steprun_plan::{Allocation, Enforceable, Inputs, Planner};

use super::{LOGGER, order};
use crate::config::Config;
use crate::multinode::outer::{self, variable};

const SHARED: &str = "/proc/self/fd/0";
const PATIENCE: Duration = Duration::from_secs(30);

/// What Slurm has given a task.
#[derive(Serialize, Deserialize)]
struct Given {
    cpus: CpuSet,
    /// Each one's identity, and the CPUs near it. Tasks behind filters may number them differently.
    gpus: Vec<(String, CpuSet)>,
}

/// Orders this task's move, if there are `flags` to place the step by. With `prints_cpus`, the task
/// prints its CPUs whether or not it has moved.
pub fn place(rank: usize, tasks: usize, flags: Option<&[(String, String)]>, prints_cpus: bool) {
    let is_verbose =
        prints_cpus || variable("SLURM_CPU_BIND_VERBOSE").is_some_and(|it| it == "verbose");
    let verbosity = if is_verbose { "verbose" } else { "quiet" };
    match flags.map(|flags| cpus_of_tasks(rank, tasks, flags)) {
        Some(Ok(all)) => {
            let words = Vec::from_iter(all[rank].words().iter().map(u64::to_string));
            order("cpus", words.join(" "));
            export_masks(&all, verbosity);
            if is_verbose {
                print_mask(rank, &all[rank]);
            }
            return;
        }
        Some(Err(error)) if rank == 0 => {
            let cause = format!("{error:#}");
            let cause = cause.lines().next().unwrap_or_default();
            LOGGER.say(&Notice::warning(format!("the tasks keep Slurm's CPUs: {cause}")));
        }
        Some(Err(_)) | None => {}
    }
    if prints_cpus && let Ok(cpus) = job::affinity() {
        print_mask(rank, &cpus);
    }
}

/// Replaces the variables in which Slurm has described its own binding of the node's tasks.
fn export_masks(all: &[CpuSet], verbosity: &str) {
    let masks = Vec::from_iter(all.iter().map(|cpus| format!("0x{}", cpus.to_mask()))).join(",");
    order("variable", format_args!("SLURM_CPU_BIND={verbosity},mask_cpu:{masks}"));
    order("variable", format_args!("SLURM_CPU_BIND_LIST={masks}"));
    order("variable", "SLURM_CPU_BIND_TYPE=mask_cpu:");
    order("variable", format_args!("SLURM_CPU_BIND_VERBOSE={verbosity}"));
}

/// Prints the line of `--cpu-bind=verbose` in Slurm's form, which users' scripts parse.
fn print_mask(local_rank: usize, cpus: &CpuSet) {
    let node = variable("SLURMD_NODENAME").unwrap_or_default();
    let rank = variable("SLURM_PROCID").unwrap_or_default();
    let task = format!("task {rank:>2} {local_rank:>2} [{}]", parent_id());
    order("print", format_args!("cpu-bind=MASK - {node}, {task}: mask 0x{} set", cpus.to_mask()));
}

/// The CPUs of each of this node's tasks, in the order of their ranks.
fn cpus_of_tasks(rank: usize, tasks: usize, flags: &[(String, String)]) -> Result<Vec<CpuSet>> {
    let found = look_around();
    // The others wait for a line even from a task that has failed.
    let own = found.as_ref().map(|(_, _, given)| given).map_err(|error| format!("{error:#}"));
    let all = exchange(rank, tasks, own)?;
    let (config, machine, _) = found?;

    let mut gpus: Vec<&(String, CpuSet)> = Vec::new();
    let mut masks = Vec::new();
    for task in &all {
        gpus.extend(Vec::from_iter(task.gpus.iter().filter(|gpu| !gpus.contains(gpu))));
        let own: CpuSet = (0..gpus.len()).filter(|&at| task.gpus.contains(gpus[at])).collect();
        masks.push(format!("0x{}", own.to_mask()));
    }
    let (count, binding) = (tasks.to_string(), format!("mask_gpu:{}", masks.join(",")));
    let mut words = vec![("ntasks", Some(count.as_str()))];
    words.extend(flags.iter().map(|(name, value)| (name.as_str(), Some(value.as_str()))));
    if all.iter().any(|task| task.gpus.len() < gpus.len()) {
        words.push(("gpu-bind", Some(&binding)));
    }
    let gpus = gpus.iter().map(|(_, cpus)| Gpu { cpus: cpus.clone(), ..Gpu::default() }).collect();
    let node = &Node { gpus, ..machine.node };
    let allocation = &Allocation { cpus: cpus_of_step(&all)?, ..Allocation::whole(node) };
    let (request, enforceable) = (&Request::new(&words, &[])?, &Enforceable::nothing(""));
    let plan = |unit| {
        let cpu = Cpu { unit, reserve_per_gpu: 0, ..config.cpu.clone() };
        let policy = &Policy { cpu, ..Policy::default() };
        let planner = Planner::new(Inputs { node, allocation, policy, request, enforceable });
        planner.map(|planner| {
            Vec::from_iter(planner.idle().tasks.iter().map(|task| task.cpus.clone()))
        })
    };
    // Slurm has already fitted these tasks in, perhaps by splitting cores.
    Ok(plan(config.cpu.unit).or_else(|_| plan(CpuUnit::Thread))?)
}

fn look_around() -> Result<(Config, Machine, Given)> {
    let config = Config::load(None, false)?;
    let node = Machine::discover_quickly(config.gpus.as_deref())?;
    let own = Job::find(&node, None, CpuSource::Process)?;
    let gpus = own.gpus.iter().map(|&gpu| (node.gpu_identity(gpu), node[gpu].cpus.clone()));
    let given = Given { cpus: job::affinity()?, gpus: gpus.collect() };
    Ok((config, node, given))
}

/// What every task has, in the order of their ranks.
fn exchange(rank: usize, tasks: usize, own: Result<&Given, String>) -> Result<Vec<Given>> {
    let line = serde_json::to_string(&(rank, own))? + "\n";
    File::options().append(true).open(SHARED)?.write_all(line.as_bytes())?;
    let (deadline, mut pause) = (Instant::now() + PATIENCE, Duration::from_micros(250));
    loop {
        let text = fs::read_to_string(SHARED)?;
        if text.matches('\n').count() >= tasks {
            let lines = text.lines().map(serde_json::from_str::<(usize, Result<Given, String>)>);
            let mut lines: Vec<_> = lines.collect::<Result<_, _>>()?;
            lines.sort_by_key(|(rank, _)| *rank);
            return lines.into_iter().map(|(_, it)| it.map_err(anyhow::Error::msg)).collect();
        }
        ensure!(Instant::now() < deadline, "a task has not started in {} s", PATIENCE.as_secs());
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

/// Its cpuset, under `ConstrainCores`. Otherwise only what Slurm has bound its tasks to is sure.
fn cpus_of_step(all: &[Given]) -> Result<CpuSet> {
    let count = outer::number(&["SLURM_CPUS_ON_NODE"])?.context("Slurm gives no count of CPUs")?;
    let (cpuset, bound) = (job::cpuset()?, all.iter().map(|task| &task.cpus).collect::<CpuSet>());
    if cpuset.len() <= count {
        return Ok(cpuset);
    }
    ensure!(bound != cpuset, "Slurm has not bound the step, so its CPUs are unknown");
    Ok(bound)
}
