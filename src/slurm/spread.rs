//! Starts a step that may run on other nodes of a Slurm job. This process becomes `srun`, and the
//! steprun that `srun` starts on each node makes its own plan.

use std::os::unix::process::CommandExt;

use anyhow::{Context, Result, ensure};
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::request::{Memory, value};

use super::call::SrunCall;
use super::gpus::{self, GpuRequest};
use super::limits;
use crate::multinode::parallel::nodes::Spread;
use crate::spec::StepSpec;
use crate::step::Step;
use crate::step::confine::Confiner;
use crate::step::facts::Facts;

/// The CPUs and GPUs that an `--exact` step asks Slurm for on each node. Such a step takes no more
/// than it holds, so Slurm can choose its nodes.
pub struct ExactSize {
    cpus: usize,
    gpus: GpuRequest,
}

impl ExactSize {
    /// Returns the CPUs and GPUs that an `--exact` step asks Slurm for on each node, or `None` if
    /// the step must ask for all that the job has on the step's nodes.
    pub fn of(facts: &Facts, spread: &Spread) -> Option<Self> {
        let Spread { fullest: plan, request, .. } = spread;
        // Slurm lets no two `--exact` steps share a GPU, so the step can be started with `--exact`
        // only if it reserves every GPU that it uses.
        if !spread.may_be_sized || plan.gpus != plan.hold.gpus {
            return None;
        }
        // In a job that has its own `--threads-per-core`, Slurm counts only the threads that the
        // tasks run on, and not the other threads of the cores that the step holds.
        let counts_cores = request.threads_per_core.as_ref().is_some_and(|threads| !threads.asked);
        let cpus = if counts_cores { plan.cpus.len() } else { plan.hold.cpus.len() };
        if cpus == 0 {
            return None;
        }
        Some(Self { cpus, gpus: GpuRequest::like(plan, request, facts)? })
    }
}

/// The call of `srun` that starts a step on its nodes.
pub struct SpreadCall {
    pub call: SrunCall,
    /// A note for `--dry-run`, if Slurm may give the step other resources than the printed plan
    /// shows.
    pub dry_run_note: Option<Notice>,
}

/// Builds the call of `srun` for the step. The call tells the stepruns that `srun` starts which
/// limits Slurm will enforce.
pub fn call(
    spec: &StepSpec,
    facts: &Facts,
    confiner: &Confiner,
    spread: &Spread,
    size: Option<ExactSize>,
) -> Result<SpreadCall> {
    let Spread { tasks, fullest, request, .. } = spread;
    let mut call = SrunCall::new(spec, facts, tasks.clone());
    call.add(format!("--ntasks={}", tasks.len()));
    call.add("--ntasks-per-node=1");
    // The stepruns that `srun` starts coordinate through PMI, so that a refusal on one node starts
    // nothing on any node.
    call.add("--mpi=pmi2");
    for flag in &spread.host_flags {
        call.add(flag);
    }
    call.keep_narrowing(facts);

    let is_sized = size.is_some();
    let (gpus, gets_only_own_gpus) = match size {
        Some(ExactSize { cpus, gpus }) => {
            call.add("--exact");
            call.add(format!("--cpus-per-task={cpus}"));
            (gpus, true)
        }
        None => {
            call.add("--whole");
            gpus_on_whole_nodes(facts, confiner, spread)?
        }
    };
    call.ask_for_gpus(gpus);
    call.handoff.limits.devices = gets_only_own_gpus && limits::denies_other_gpus(facts);

    // Slurm takes one amount of memory for all the step's nodes, so it can enforce the step's limit
    // only if that limit is the same on every node.
    let is_for_node = matches!(value(&request.memory), Some(Memory::Step(_)));
    let is_same_on_all = spread.is_even() || is_for_node;
    let limit = if facts.config.confine.memory && is_same_on_all { fullest.memory } else { None };
    let asked = if is_sized { Some(fullest.hold.memory) } else { limit };
    if let Some(amount) = asked {
        call.ask_for_memory(amount);
    }
    call.handoff.limits.memory =
        limit.is_some() && asked == limit && limits::limits_memory(confiner);

    // Two steps that hold resources on several nodes could each get one node, and wait forever for
    // the other node. Without `--overlap`, Slurm makes such steps take turns. A step that holds
    // nothing must never wait, so it overlaps.
    if request.overlap || fullest.hold.is_empty() {
        call.add("--overlap");
    }
    add_flags_for_all_nodes(&mut call, spec);

    let has_some_of_the_gpus = (1..gpus::count_of_job(facts)).contains(&fullest.gpus.len());
    let note = if is_sized {
        Some("Slurm chooses the step's nodes, CPUs and GPUs, so they may be others than these")
    } else if gets_only_own_gpus && has_some_of_the_gpus {
        Some("Slurm chooses the step's GPUs, so they may be others than these")
    } else {
        None
    };
    Ok(SpreadCall { call, dry_run_note: note.map(Notice::note) })
}

/// Returns the GPUs to ask for in a step that takes all the job's CPUs on its nodes, and whether
/// Slurm will then give the step only the GPUs that the step is meant to have.
fn gpus_on_whole_nodes(
    facts: &Facts,
    confiner: &Confiner,
    spread: &Spread,
) -> Result<(GpuRequest, bool)> {
    let plan = &spread.fullest;
    if GpuRequest::should_be_none(plan, facts) {
        return Ok((GpuRequest::None, true));
    }
    // If the steprun that `srun` starts can make a device filter itself, it is given all the job's
    // GPUs on its node, and chooses among them. Otherwise only Slurm can keep the step to some of
    // the GPUs.
    let needs_slurms_filter = gpus::may_deny_gpus(facts) && confiner.offer.devices.is_err();
    let is_counted = !plan.hold.gpus.is_empty() || plan.gpus.len() < gpus::count_of_job(facts);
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

/// Replaces this process with `srun`. The function returns only if that fails.
pub fn exec(step: Step<'_>, call: &SrunCall) -> Result<u8> {
    let spec = step.spec;
    ensure!(
        !spec.sweep.detach || step.item.is_some(),
        Refusal::bad_flag("--async is for a step on this node alone")
            .remedy("give -N1 and no -w, or use & and wait")
    );
    let mut srun = call.command(spec)?;
    srun.envs(step.item.iter().flat_map(|item| item.item.variables_for_srun()));
    steprun_discover::machine::driver::release();
    Err(srun.exec()).context("cannot run srun, which takes a step to the job's other nodes")
}
