//! The `--cpu-bind` types that name each task's CPUs: maps, masks and `rank_ldom`.

use super::pool::Pool;
use crate::message::{Refusal, counted, named};
use crate::planner::context::{Context, Findings};
use crate::planner::lists;
use crate::request::{CpuBind, Given, List};
use crate::units::CpuSet;

pub fn apply(
    context: &Context,
    binding: &Given<CpuBind>,
    tasks: usize,
    pool: &Pool,
    findings: &mut Findings,
) -> Result<Vec<CpuSet>, Refusal> {
    let size = |has: String| format!("{}, {has}", counted(tasks, "task"));
    if let CpuBind::Cpus(list) = &binding.value {
        let faults =
            lists::faults(list, tasks, "CPU", |cpu| pool.allowed.contains(cpu), "not in this step");
        lists::check(binding, faults, || size(named("CPU", pool.allowed.iter())), findings)
            .map_err(|refusal| {
                pool.explain(refusal)
                    .remedy(format!("--cpu-bind={} would do", corrected(list, tasks, pool)))
            })?;
        // A spare entry is not checked, and may name any number.
        let within = |cpus: &[usize]| {
            cpus.iter().copied().filter(|&cpu| pool.allowed.contains(cpu)).collect()
        };
        return Ok(list.spread(&lists::members(list).map(within).collect::<Vec<_>>(), tasks));
    }

    let mut ldoms = context.topology.ldoms();
    ldoms.iter_mut().for_each(|(_, cpus)| *cpus = &*cpus & &pool.usable);
    ldoms.retain(|(_, cpus)| !cpus.is_empty());
    let CpuBind::Ldoms(list) = &binding.value else {
        if ldoms.is_empty() {
            return Err(Refusal::bad_cpu_binding(format!(
                "{binding}: none of the step's CPUs is in a NUMA node"
            )));
        }
        return Ok(ldoms.into_iter().map(|(_, cpus)| cpus).cycle().take(tasks).collect());
    };
    let cpus_of = |id: usize| ldoms.iter().find(|(other, _)| *other == id).map(|(_, cpus)| cpus);
    let ids = || named("NUMA node", ldoms.iter().map(|(id, _)| *id));
    let faults =
        lists::faults(list, tasks, "NUMA node", |id| cpus_of(id).is_some(), "not in this step");
    lists::check(binding, faults, || size(ids()), findings)
        .map_err(|refusal| refusal.remedy(format!("name only {}", ids())))?;
    let union = |ids: &[usize]| ids.iter().filter_map(|&id| cpus_of(id)).collect();
    Ok(list.spread(&lists::members(list).map(union).collect::<Vec<_>>(), tasks))
}

/// The list without the CPUs that the step lacks. An entry left with none gets the next unnamed.
fn corrected(list: &List, tasks: usize, pool: &Pool) -> String {
    let has = |cpu: &usize| pool.allowed.contains(*cpu);
    let mut unnamed = &pool.usable - &lists::members(list).flatten().copied().filter(has).collect();
    let mut entries = Vec::new();
    for (entry, members) in
        list.entries.iter().zip(lists::members(list)).filter(|(entry, _)| entry.task < tasks)
    {
        let mut cpus: CpuSet = members.iter().copied().filter(has).collect();
        if cpus.is_empty() {
            let source = if unnamed.is_empty() { &pool.usable } else { &unnamed };
            let from = members.first().copied().unwrap_or(0);
            let onward = source.iter().filter(|&cpu| cpu >= from).chain(source.iter());
            cpus = onward.take(members.len().max(1)).collect();
            unnamed -= &cpus;
        }
        let value = if lists::is_map(list) { cpus.to_string() } else { cpus.to_mask() };
        entries.push(match entry.repeat.min(tasks - entry.task) {
            1 => value,
            repeat => format!("{value}*{repeat}"),
        });
    }
    format!("{}:{}", if lists::is_map(list) { "map_cpu" } else { "mask_cpu" }, entries.join(","))
}
