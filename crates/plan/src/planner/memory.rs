//! Decides the step's memory limit, and how much of the job's memory the step holds.

use super::context::{Context, Findings};
use super::shape::{Shape, StepGpus};
use crate::message::{Notice, Refusal, counted};
use crate::node::NodeIndex;
use crate::request::{Given, Memory};
use crate::units::Bytes;

/// How much memory a step may use, and how much it reserves so that other steps cannot reserve it.
pub struct StepMemory {
    pub limit: Option<Bytes>,
    pub hold: Bytes,
}

/// The job's memory on the node, and the part of it that is set aside for each GPU.
struct JobMemory {
    /// All of the job's memory on the node. `None` if neither the job nor the node states a size.
    total: Option<Bytes>,
    reserve_per_gpu: Bytes,
}

impl JobMemory {
    fn of(context: &Context, findings: &mut Findings) -> Self {
        let total = context.allocation.memory.or(context.node.memory);
        Self { total, reserve_per_gpu: reserve_per_gpu(context, total, findings) }
    }

    /// Returns the job's memory less what `memory.reserve_per_gpu` sets aside for `gpus` GPUs, or
    /// `None` if the total is unknown.
    fn without_reserves_of(&self, gpus: usize) -> Option<Bytes> {
        Some(Bytes(self.total?.0 - self.reserve_per_gpu.times(gpus).0))
    }
}

/// Returns the memory limit of a step with `cpus` CPUs and these GPUs, and how much memory the step
/// reserves. If the step has to wait for memory, the shortage is recorded in `findings`.
pub fn for_step(
    context: &Context,
    shape: &Shape,
    cpus: usize,
    gpus: &[NodeIndex],
    findings: &mut Findings,
) -> Result<StepMemory, Refusal> {
    let request = context.request;
    let job_gpus = context.allocation.gpus.len();
    let job = JobMemory::of(context, findings);
    // A step that reserves a GPU also reserves the main memory that `memory.reserve_per_gpu` sets
    // aside for that GPU. Otherwise other steps could take that memory while the GPU is in use.
    let held_gpus = if shape.holds_gpus { gpus } else { &[] };
    let own_reserve = job.reserve_per_gpu.times(held_gpus.len());
    let ceiling = job.without_reserves_of(job_gpus - gpus.len());
    let has_reserves_to_keep_off = ceiling != job.total;

    let Some(flag) = &request.memory else {
        let limit = match (default_limit(context, shape, cpus, gpus.len()), ceiling) {
            (Some(default), Some(ceiling)) => Some(default.min(ceiling)),
            (None, _) if has_reserves_to_keep_off => ceiling,
            (default, _) => default,
        };
        return Ok(StepMemory { limit, hold: own_reserve });
    };
    let amount = amount_asked_for(flag, cpus, gpus.len())?;
    // As in srun, --mem=0 means all of the job's memory. All of a node's memory needs no limit.
    if amount.0 == 0 {
        let needs_limit = context.allocation.memory.is_some() || has_reserves_to_keep_off;
        let limit = if needs_limit { ceiling } else { None };
        return Ok(StepMemory { limit, hold: own_reserve });
    }

    let own_gpus = if request.overlap { gpus } else { held_gpus };
    ensure_fits_idle_job(context, &job, flag, amount, job_gpus - own_gpus.len())?;
    if request.overlap {
        return Ok(StepMemory { limit: Some(amount), hold: Bytes(0) });
    }
    if amount > own_reserve && !is_free_now(context, &job, amount, held_gpus) {
        findings.shortage.memory = amount;
    }
    Ok(StepMemory { limit: Some(amount), hold: amount.max(own_reserve) })
}

/// Returns the memory that `--mem`, `--mem-per-cpu` or `--mem-per-gpu` comes to for the whole step.
fn amount_asked_for(flag: &Given<Memory>, cpus: usize, gpus: usize) -> Result<Bytes, Refusal> {
    match flag.value {
        Memory::Step(size) => Ok(size),
        Memory::PerCpu(size) => Ok(size.times(cpus)),
        Memory::PerGpu(_) if gpus == 0 => {
            let cause = format!("{flag} counts memory by GPU, and this step has no GPUs");
            Err(Refusal::no_fit(cause).remedy("ask for GPUs with --gres, or use --mem"))
        }
        Memory::PerGpu(size) => Ok(size.times(gpus)),
    }
}

/// Refuses a step that asks for more memory than its job has left once `memory.reserve_per_gpu` is
/// set aside for each GPU that is not the step's own. `other_gpus` is the number of those GPUs.
fn ensure_fits_idle_job(
    context: &Context,
    job: &JobMemory,
    flag: &Given<Memory>,
    amount: Bytes,
    other_gpus: usize,
) -> Result<(), Refusal> {
    let Some(most) = job.without_reserves_of(other_gpus) else { return Ok(()) };
    if amount <= most {
        return Ok(());
    }
    let owner = context.owner();
    let mut refusal =
        Refusal::no_fit(format!("{flag} needs {amount}, and {owner} has {most} for the step"));
    if Some(most) != job.total {
        refusal = refusal.detail(format!(
            "{} for each of {} is kept by memory.reserve_per_gpu",
            job.reserve_per_gpu,
            counted(other_gpus, "GPU")
        ));
    }
    Err(refusal.remedy(format!("ask for at most {most} in all")))
}

/// Whether `amount` fits beside the memory that other steps have taken or wait for, and beside what
/// `memory.reserve_per_gpu` sets aside for the GPUs that are still free. `own_gpus` are the GPUs
/// that this step will take.
fn is_free_now(context: &Context, job: &JobMemory, amount: Bytes, own_gpus: &[NodeIndex]) -> bool {
    let held = context.held;
    let job_gpus = context.allocation.gpus.iter();
    let idle_gpus = job_gpus.filter(|gpu| !held.all.gpus.contains(gpu) && !own_gpus.contains(gpu));
    let wanted = amount.0.saturating_add(held.all.memory.0).saturating_add(held.awaited.memory.0);
    job.without_reserves_of(idle_gpus.count()).is_none_or(|room| wanted <= room.0)
}

/// Returns the memory that `memory.reserve_per_gpu` sets aside for each GPU. The setting lapses,
/// with a note, if the total is unknown or the reserves would take all of it.
fn reserve_per_gpu(context: &Context, total: Option<Bytes>, findings: &mut Findings) -> Bytes {
    let each = context.policy.memory.reserve_per_gpu;
    let all = each.times(context.allocation.gpus.len());
    // A step that a task of another step started has only that parent step's memory, to which
    // `memory.reserve_per_gpu` was already applied.
    if all.0 == 0 || context.is_nested() {
        return Bytes(0);
    }
    let reason = match total {
        Some(total) if all < total => return each,
        Some(_) => format!("the reserves would leave {} no other memory", context.owner()),
        None => "the node's memory is not known".to_owned(),
    };
    findings.add(Notice::note(format!("memory.reserve_per_gpu lapses: {reason}")));
    Bytes(0)
}

/// Returns the limit that the site's `memory.per_gpu` or `memory.per_cpu` gives a step with no
/// memory flag. These defaults apply only if the job itself states no amount of memory.
fn default_limit(context: &Context, shape: &Shape, cpus: usize, gpus: usize) -> Option<Bytes> {
    if context.allocation.memory.is_some() {
        return None;
    }
    let policy = &context.policy.memory;
    let asks_gpus = matches!(shape.gpus, StepGpus::Asked(_)) && gpus > 0;
    let limit = match policy.per_gpu {
        Some(each) if asks_gpus => each.times(gpus),
        _ => policy.per_cpu?.times(cpus),
    };
    if limit.0 == 0 { None } else { Some(limit) }
}
