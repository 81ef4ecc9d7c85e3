//! `cpu.reserve_per_gpu`. It depends on the job and the config alone, so all steps agree on it.

use super::near;
use super::slots::{self, Size};
use crate::config::CpuUnit;
use crate::message::Notice;
use crate::plan::context::{Context, Findings};
use crate::units::CpuSet;

/// The CPUs set aside for each GPU, by node index; or nothing.
pub fn reserves(context: &Context, findings: &mut Findings) -> Vec<CpuSet> {
    let (job, gpus) = (&context.allocation.cpus, &context.allocation.gpus);
    let each = context.config.cpu.reserve_per_gpu.min(job.len());
    // The parent's own placement has already respected the reserves.
    if each == 0 || gpus.is_empty() || context.is_nested() {
        return Vec::new();
    }
    let size = match context.config.cpu.unit {
        CpuUnit::Core => Size::CoresFor(each),
        CpuUnit::Thread => Size::Threads(each),
    };
    let lots: Vec<_> = gpus.iter().map(|&gpu| vec![gpu]).collect();
    let placed = slots::cut(&context.topology, job, size, gpus.len())
        .map(|slots| near::place(context, &slots, &lots, gpus.len(), |_| None));
    let total = context.allocation.cpu_count.unwrap_or(job.len());
    let Some(placed) = placed.filter(|sets| sets.iter().map(CpuSet::len).sum::<usize>() < total)
    else {
        findings.say(Notice::note(
            "cpu.reserve_per_gpu lapses: the reserves would leave the job no other CPU",
        ));
        return Vec::new();
    };
    let mut reserves = vec![CpuSet::new(); context.node.gpus.len()];
    gpus.iter().zip(placed).for_each(|(gpu, cpus)| reserves[gpu.0] = cpus);
    reserves
}
