//! The step's memory limit, and how much it holds.

use super::context::{Context, Findings};
use super::shape::{Shape, StepGpus};
use crate::message::{Notice, Refusal, counted};
use crate::node::NodeIndex;
use crate::request::Memory;
use crate::units::Bytes;

pub struct StepMemory {
    pub limit: Option<Bytes>,
    pub hold: Bytes,
}

pub fn for_step(
    context: &Context,
    shape: &Shape,
    cpus: usize,
    gpus: &[NodeIndex],
    findings: &mut Findings,
) -> Result<StepMemory, Refusal> {
    let (request, job_gpus) = (context.request, &context.allocation.gpus);
    let total = context.allocation.memory.or(context.node.memory);
    let reserve = reserve_per_gpu(context, total, findings);
    let without = |gpus: usize| total.map(|total| Bytes(total.0 - reserve.times(gpus).0));
    // Holding a GPU holds its reserve, or other steps would take that while the GPU is in use.
    let held_gpus = if shape.holds_gpus { gpus.len() } else { 0 };
    let own_reserve = reserve.times(held_gpus);
    let ceiling = without(job_gpus.len() - gpus.len());

    let Some(flag) = &request.memory else {
        let limit = default_limit(context, shape, cpus, gpus.len());
        let limit = limit.map(|limit| ceiling.map_or(limit, |ceiling| limit.min(ceiling)));
        return Ok(StepMemory {
            limit: limit.or(ceiling.filter(|_| ceiling != total)),
            hold: own_reserve,
        });
    };
    let amount = match flag.value {
        Memory::Step(size) => size,
        Memory::PerCpu(size) => size.times(cpus),
        Memory::PerGpu(_) if gpus.is_empty() => {
            return Err(Refusal::no_fit(format!(
                "{flag} counts memory by GPU, and this step has no GPUs"
            ))
            .remedy("ask for GPUs with --gres, or use --mem"));
        }
        Memory::PerGpu(size) => size.times(gpus.len()),
    };
    if amount.0 == 0 {
        let is_stated = context.allocation.memory.is_some() || ceiling != total;
        return Ok(StepMemory { limit: ceiling.filter(|_| is_stated), hold: own_reserve });
    }

    let others_gpus = job_gpus.len() - if request.overlap { gpus.len() } else { held_gpus };
    if let Some(most) = without(others_gpus).filter(|&most| amount > most) {
        let mut refusal = Refusal::no_fit(format!(
            "{flag} needs {amount}, and {} has {most} for it",
            context.owner()
        ));
        if Some(most) != total {
            let gpus = counted(others_gpus, "GPU");
            refusal = refusal
                .detail(format!("{reserve} for each of {gpus} is kept by memory.reserve_per_gpu"));
        }
        return Err(refusal.remedy(format!("ask for at most {most} in all")));
    }
    if request.overlap {
        return Ok(StepMemory { limit: Some(amount), hold: Bytes(0) });
    }
    let held = context.held;
    let is_idle =
        |gpu: &&NodeIndex| !(held.all.gpus.contains(gpu) || shape.holds_gpus && gpus.contains(gpu));
    let wanted = amount.0.saturating_add(held.all.memory.0).saturating_add(held.awaited.memory.0);
    let room = without(job_gpus.iter().filter(is_idle).count());
    if amount > own_reserve && room.is_some_and(|room| wanted > room.0) {
        findings.short.memory = amount;
    }
    Ok(StepMemory { limit: Some(amount), hold: amount.max(own_reserve) })
}

fn reserve_per_gpu(context: &Context, total: Option<Bytes>, findings: &mut Findings) -> Bytes {
    let each = context.policy.memory.reserve_per_gpu;
    let all = each.times(context.allocation.gpus.len());
    match total {
        _ if all.0 == 0 || context.is_nested() => Bytes(0),
        Some(total) if all < total => each,
        Some(_) => {
            findings.say(Notice::note(
                "memory.reserve_per_gpu lapses: the reserves would leave the job no other memory",
            ));
            Bytes(0)
        }
        None => {
            findings
                .say(Notice::note("memory.reserve_per_gpu lapses: the node's memory is not known"));
            Bytes(0)
        }
    }
}

fn default_limit(context: &Context, shape: &Shape, cpus: usize, gpus: usize) -> Option<Bytes> {
    let policy = &context.policy.memory;
    let asks_gpus = matches!(shape.gpus, StepGpus::Asked(_)) && gpus > 0;
    let by_gpu = policy.per_gpu.filter(|_| asks_gpus).map(|each| each.times(gpus));
    let limit = by_gpu.or(policy.per_cpu.map(|each| each.times(cpus)));
    limit.filter(|limit| limit.0 > 0 && context.allocation.memory.is_none())
}
