//! Carries out the config's `slurm.place`: each task keeps the GPUs that Slurm has given it, and moves
//! to those of the step's CPUs that are near these GPUs.
//!
//! Only a task knows its own GPUs. So each task adds a line to a file that all the node's tasks share,
//! and waits for the other lines. Every task then computes the same plan, and takes its own share.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::parent_id;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use steprun_discover::job::{self, CpuSource, Job};
use steprun_discover::machine::Machine;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::{Gpu, Node};
use steprun_plan::policy::{Cpu, CpuUnit, Policy};
use steprun_plan::request::Request;
use steprun_plan::units::CpuSet;
use steprun_plan::{Allocation, Enforceable, Inputs, Planner};

use super::{LOGGER, direct};
use crate::config::Config;
use crate::multinode::outer::{self, variable};

/// The file that the node's tasks share, to tell each other their CPUs and GPUs. The plugin passes
/// it to `stepctl` as standard input.
const SHARED_FILE: &str = "/proc/self/fd/0";
/// How long a task waits for the node's other tasks to write their CPUs and GPUs to the file that
/// they all share.
const TIMEOUT: Duration = Duration::from_secs(30);

/// The CPUs and GPUs that Slurm has given one task.
#[derive(Serialize, Deserialize)]
struct TaskResources {
    cpus: CpuSet,
    gpus: Vec<TaskGpu>,
}

/// One GPU of a task. It is not given by number, since tasks behind different device filters number
/// the same GPU differently.
#[derive(PartialEq, Serialize, Deserialize)]
struct TaskGpu {
    identity: String,
    nearby_cpus: CpuSet,
}

/// One line of the file that a node's tasks share: the CPUs and GPUs that Slurm has given a task,
/// or why it could not find that out.
#[derive(Serialize, Deserialize)]
struct TaskReport {
    rank: usize,
    resources: Result<TaskResources, String>,
}

/// Directs the Slurm plugin to move this task to CPUs near its GPUs. `flags` has the `srun` options
/// by which to choose the CPUs, and with `None` the task is not moved. With `prints_cpus`, the task
/// prints its CPUs whether or not it has been moved.
pub fn place(rank: usize, tasks: usize, flags: Option<&[(String, String)]>, prints_cpus: bool) {
    if let Some(flags) = flags {
        match cpus_of_tasks(rank, tasks, flags) {
            Ok(cpus) => return direct_move(rank, &cpus, prints_cpus),
            // Every task meets the same error in choosing its CPUs, and one warning for the node is
            // enough.
            Err(error) if rank == 0 => {
                let cause = format!("{error:#}");
                let cause = cause.lines().next().unwrap_or_default();
                LOGGER.say(&Notice::warning(format!("the tasks keep Slurm's CPUs: {cause}")));
            }
            Err(_) => {}
        }
    }
    if prints_cpus && let Ok(cpus) = job::affinity() {
        print_mask(rank, &cpus);
    }
}

/// Directs the Slurm plugin to pin this task to `cpus_of_tasks[rank]`, and to replace the variables
/// in which Slurm has described its own binding of the node's tasks.
fn direct_move(rank: usize, cpus_of_tasks: &[CpuSet], prints_cpus: bool) {
    let own = &cpus_of_tasks[rank];
    let words: Vec<String> = own.words().iter().map(u64::to_string).collect();
    direct("cpus", words.join(" "));

    let is_verbose =
        prints_cpus || variable("SLURM_CPU_BIND_VERBOSE").is_some_and(|value| value == "verbose");
    let verbosity = if is_verbose { "verbose" } else { "quiet" };
    let masks = list_of_masks(cpus_of_tasks);
    direct("variable", format_args!("SLURM_CPU_BIND={verbosity},mask_cpu:{masks}"));
    direct("variable", format_args!("SLURM_CPU_BIND_LIST={masks}"));
    direct("variable", "SLURM_CPU_BIND_TYPE=mask_cpu:");
    direct("variable", format_args!("SLURM_CPU_BIND_VERBOSE={verbosity}"));
    if is_verbose {
        print_mask(rank, own);
    }
}

/// Writes sets of numbers as `mask_cpu` and `mask_gpu` take them, such as `0x3,0xc`.
fn list_of_masks(sets: &[CpuSet]) -> String {
    let masks: Vec<String> = sets.iter().map(|set| format!("0x{}", set.to_mask())).collect();
    masks.join(",")
}

/// Has the task print the line of `--cpu-bind=verbose` in Slurm's form, which users' scripts parse.
fn print_mask(local_rank: usize, cpus: &CpuSet) {
    let node = variable("SLURMD_NODENAME").unwrap_or_default();
    let rank = variable("SLURM_PROCID").unwrap_or_default();
    let task = format!("task {rank:>2} {local_rank:>2} [{}]", parent_id());
    direct("print", format_args!("cpu-bind=MASK - {node}, {task}: mask 0x{} set", cpus.to_mask()));
}

/// Returns the CPUs that each of this node's tasks is to have, in the order of their ranks.
fn cpus_of_tasks(rank: usize, tasks: usize, flags: &[(String, String)]) -> Result<Vec<CpuSet>> {
    // The other tasks wait for this task's line in the file that they all share, so a line is
    // written even after a failure.
    let (config, machine, own) = match read_own_resources() {
        Ok(found) => found,
        Err(error) => {
            swap_reports(TaskReport { rank, resources: Err(format!("{error:#}")) }, tasks)?;
            return Err(error);
        }
    };
    let all = swap_reports(TaskReport { rank, resources: Ok(own) }, tasks)?;

    // Number the step's GPUs in the order in which the tasks have them.
    let mut step_gpus: Vec<&TaskGpu> = Vec::new();
    let mut gpus_of_tasks: Vec<CpuSet> = Vec::new();
    for task in &all {
        for gpu in &task.gpus {
            if !step_gpus.contains(&gpu) {
                step_gpus.push(gpu);
            }
        }
        let indices = (0..step_gpus.len()).filter(|&index| task.gpus.contains(step_gpus[index]));
        gpus_of_tasks.push(indices.collect());
    }

    // Build the steprun flags that describe this node's tasks, each bound to the GPUs that Slurm
    // has given it, as input for steprun's planner.
    let count = tasks.to_string();
    let binding = format!("mask_gpu:{}", list_of_masks(&gpus_of_tasks));
    let mut words = vec![("ntasks", Some(count.as_str()))];
    for (name, value) in flags {
        words.push((name, Some(value)));
    }
    if all.iter().any(|task| task.gpus.len() < step_gpus.len()) {
        words.push(("gpu-bind", Some(&binding)));
    }

    // Give the planner a made-up node that has only the step's GPUs, and let it use only the step's
    // CPUs.
    let gpus = step_gpus.iter().map(|gpu| Gpu { cpus: gpu.nearby_cpus.clone(), ..Gpu::default() });
    let node = Node { gpus: gpus.collect(), ..machine.node };
    let allocation = Allocation { cpus: cpus_of_step(&all)?, ..Allocation::whole(&node) };
    let request = Request::new(&words, &[])?;
    let cpu = Cpu { reserve_per_gpu: 0, ..config.cpu };
    if let Ok(cpus) = plan_cpus(&node, &allocation, &request, cpu.clone()) {
        return Ok(cpus);
    }
    // Slurm has already fitted these tasks into the step's CPUs. If whole cores do not suffice,
    // Slurm must have split cores, so plan again with single threads.
    Ok(plan_cpus(&node, &allocation, &request, Cpu { unit: CpuUnit::Thread, ..cpu })?)
}

/// Runs steprun's planner, and returns the CPUs that it gives each task.
fn plan_cpus(
    node: &Node,
    allocation: &Allocation,
    request: &Request,
    cpu: Cpu,
) -> Result<Vec<CpuSet>, Refusal> {
    let policy = &Policy { cpu, ..Policy::default() };
    let enforceable = &Enforceable::nothing("");
    let planner = Planner::new(Inputs { node, allocation, policy, request, enforceable })?;
    Ok(planner.idle().tasks.iter().map(|task| task.cpus.clone()).collect())
}

/// Reads the config, the node, and the CPUs and GPUs that Slurm has given this task.
fn read_own_resources() -> Result<(Config, Machine, TaskResources)> {
    let config = Config::load(None, false)?;
    let node = Machine::discover_quickly(config.gpus.as_deref())?;
    let mut gpus = Vec::new();
    for &gpu in &Job::find(&node, None, CpuSource::Process)?.gpus {
        gpus.push(TaskGpu {
            identity: node.gpu_identity(gpu),
            nearby_cpus: node[gpu].cpus.clone(),
        });
    }
    let resources = TaskResources { cpus: job::affinity()?, gpus };
    Ok((config, node, resources))
}

/// Adds this task's report to the file that the node's tasks share, and waits for the reports of
/// all the node's `tasks`. Returns what each task has been given, in the order of their ranks.
fn swap_reports(own: TaskReport, tasks: usize) -> Result<Vec<TaskResources>> {
    // The task's line is appended in one write, so that it cannot be mixed with another task's.
    let line = serde_json::to_string(&own)? + "\n";
    File::options().append(true).open(SHARED_FILE)?.write_all(line.as_bytes())?;

    let mut reports: Vec<TaskReport> = Vec::new();
    for line in read_when_complete(tasks)?.lines() {
        reports.push(serde_json::from_str(line)?);
    }
    reports.sort_by_key(|report| report.rank);
    reports.into_iter().map(|report| report.resources.map_err(anyhow::Error::msg)).collect()
}

/// Returns the text of the file in which the node's tasks list their CPUs and GPUs, once it has a
/// line from each of `tasks` tasks.
fn read_when_complete(tasks: usize) -> Result<String> {
    let deadline = Instant::now() + TIMEOUT;
    let mut pause = Duration::from_micros(250);
    loop {
        let text = fs::read_to_string(SHARED_FILE)?;
        if text.matches('\n').count() >= tasks {
            return Ok(text);
        }
        ensure!(Instant::now() < deadline, "a task has not started in {} s", TIMEOUT.as_secs());
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

/// Returns the CPUs that the step has on this node.
fn cpus_of_step(tasks: &[TaskResources]) -> Result<CpuSet> {
    // Under `ConstrainCores`, the step's CPUs are its cpuset.
    let count = outer::number(&["SLURM_CPUS_ON_NODE"])?.context("Slurm gives no count of CPUs")?;
    let cpuset = job::cpuset()?;
    if cpuset.len() <= count {
        return Ok(cpuset);
    }
    // The cpuset is larger than the step, so only the CPUs that Slurm has bound the tasks to are
    // known to be the step's.
    let bound: CpuSet = tasks.iter().map(|task| &task.cpus).collect();
    ensure!(bound != cpuset, "Slurm has not bound the step, so its CPUs are unknown");
    Ok(bound)
}
