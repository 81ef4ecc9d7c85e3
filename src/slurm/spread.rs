//! The caller of a step that has other nodes: it becomes `srun`, and each copy plans for itself.

use std::os::unix::process::CommandExt;

use anyhow::{Context, Result, ensure};
use steprun_plan::Plan;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::policy::DeviceScope;
use steprun_plan::request::{Memory, value};

use super::call::SrunCall;
use super::gpus::{self, GpuRequest};
use super::limits;
use crate::multinode::parallel::nodes::Spread;
use crate::spec::StepSpec;
use crate::step::Step;
use crate::step::confine::Confiner;
use crate::step::facts::Facts;

/// The call that starts the step. Its hand-off says what Slurm will enforce.
pub fn call(
    spec: &StepSpec,
    facts: &Facts,
    confiner: &Confiner,
    spread: &Spread,
) -> Result<SrunCall> {
    let Spread { tasks, fullest, request, .. } = spread;
    let mut call = SrunCall::new(spec, facts, tasks.clone());
    call.add(format!("--ntasks={}", tasks.len()));
    call.add("--ntasks-per-node=1");
    // The copies meet through PMI, so that a refusal on one node starts nothing on any.
    call.add("--mpi=pmi2");
    for flag in &spread.host_flags {
        call.add(flag);
    }

    call.keep_narrowing(facts);
    let (gpus, is_exact) = gpus_to_ask_for(facts, confiner, spread)?;
    let exact_size = size(facts, spread);
    if let Some((cpus, gpus)) = &exact_size {
        call.add("--exact");
        call.add(format!("--cpus-per-task={cpus}"));
        call.ask_for_gpus(gpus);
    } else {
        call.add("--whole");
        call.ask_for_gpus(&gpus);
    }
    call.handoff.limits.devices =
        (is_exact || exact_size.is_some()) && limits::denies_other_gpus(facts);

    // Slurm takes one amount of memory for all the step's nodes.
    let is_for_node = matches!(value(&request.memory), Some(Memory::Step(_)));
    let is_same_on_all = spread.is_even() || is_for_node;
    let limit = fullest.memory.filter(|_| facts.config.confine.memory && is_same_on_all);
    let asked = if exact_size.is_some() { Some(fullest.hold.memory) } else { limit };
    if let Some(amount) = asked {
        call.ask_for_memory(amount);
    }
    call.handoff.limits.memory =
        limit.is_some() && asked == limit && limits::limits_memory(confiner);

    // Steps that hold something on several nodes could each get one node, and wait for ever for the
    // other. So Slurm makes those take turns. A step that holds nothing must never wait.
    if request.overlap || fullest.hold.is_empty() {
        call.add("--overlap");
    }
    add_flags_for_all_nodes(&mut call, spec);
    Ok(call)
}

/// What a step that gets whole nodes asks for, and whether that is just the GPUs that it will have.
fn gpus_to_ask_for(
    facts: &Facts,
    confiner: &Confiner,
    spread: &Spread,
) -> Result<(GpuRequest, bool)> {
    let plan = &spread.fullest;
    let of_job = gpus::count_of_job(facts);
    let may_deny = facts.config.confine.devices != DeviceScope::None;
    if plan.gpus.is_empty() && of_job > 0 && may_deny {
        return Ok((GpuRequest::None, true));
    }
    // With a filter of its own, each copy chooses among all the job's GPUs on its node.
    let needs_slurms_filter = may_deny && confiner.offer.devices.is_err();
    let is_counted = !plan.hold.gpus.is_empty() || plan.gpus.len() < of_job;
    let is_same_on_all = spread.is_even() || spread.request.gpus_per_node.is_some();
    if needs_slurms_filter
        && is_counted
        && is_same_on_all
        && let Some(request) = GpuRequest::like(plan, &spread.request, facts)
    {
        return Ok((request, true));
    }
    Ok((GpuRequest::all(facts, spread.tasks.len())?, !is_counted))
}

/// For an `--exact` step, the CPUs and GPUs to ask for on each node.
fn size(facts: &Facts, spread: &Spread) -> Option<(usize, GpuRequest)> {
    let Spread { fullest: plan, request, .. } = spread;
    let gpus = GpuRequest::like(plan, request, facts)?;
    // The job's own count of threads per core makes Slurm count cores.
    let counts_cores = request.threads_per_core.as_ref().is_some_and(|threads| !threads.asked);
    let Plan { cpus, hold, .. } = plan;
    let cpus = if counts_cores { cpus } else { &hold.cpus };
    // Slurm lets no two steps share a GPU, so the step must hold all that it has.
    (spread.may_be_sized && plan.gpus == hold.gpus && !cpus.is_empty())
        .then_some((cpus.len(), gpus))
}

/// Whether Slurm will be asked for just what the step holds, and so may choose its nodes.
pub fn is_sized(facts: &Facts, spread: &Spread) -> bool {
    size(facts, spread).is_some()
}

/// Adds the step's flags that only `srun` can apply across the nodes.
fn add_flags_for_all_nodes(call: &mut SrunCall, spec: &StepSpec) {
    if spec.task.unbuffered {
        call.add("--unbuffered");
    }
    if let Some(seconds) = spec.step.immediate {
        call.add(format!("--immediate={}", seconds.max(1)));
    }
    let ending = spec.ending();
    if let Some(choice) = ending.kill_on_bad_exit {
        call.add(format!("--kill-on-bad-exit={choice}"));
    }
    if let Some(seconds) = ending.wait {
        call.add(format!("--wait={seconds}"));
    }
}

/// For `--dry-run`, whose picture is of the plan that this node would make with all the job's GPUs.
pub fn describe(facts: &Facts, confiner: &Confiner, spread: &Spread) -> Result<Option<Notice>> {
    let (_, is_exact) = gpus_to_ask_for(facts, confiner, spread)?;
    let is_chosen = (1..gpus::count_of_job(facts)).contains(&spread.fullest.gpus.len());
    let text = if is_sized(facts, spread) {
        "Slurm chooses the step's nodes, CPUs and GPUs, so they may be others than these"
    } else if is_exact && is_chosen {
        "Slurm chooses the step's GPUs, so they may be others than these"
    } else {
        return Ok(None);
    };
    Ok(Some(Notice::note(text)))
}

/// Replaces this process with `srun`. It returns only an error.
pub fn exec(step: Step<'_>, call: &SrunCall) -> Result<u8> {
    let spec = step.spec;
    ensure!(
        !spec.sweep.detach || step.item.is_some(),
        Refusal::bad_flag("--async is for a step on this node alone")
            .remedy("give -N1 and no -w, or use & and wait")
    );
    step.observer.leaving_for_srun();
    let mut srun = call.command(spec)?;
    srun.envs(step.item.iter().flat_map(|item| item.item.variables()));
    steprun_discover::machine::driver::release();
    Err(srun.exec()).context("cannot run srun, which takes a step to the job's other nodes")
}
