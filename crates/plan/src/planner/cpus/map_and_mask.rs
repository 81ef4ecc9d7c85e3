//! Applies the types of `--cpu-bind` that dictate each task's CPUs: maps, masks and `rank_ldom`.

use std::collections::BTreeMap;

use super::pool::CpuPool;
use crate::message::{Refusal, counted, named};
use crate::planner::context::{Context, Findings};
use crate::planner::lists;
use crate::request::{CpuBind, Given, List};
use crate::units::CpuSet;

/// Returns each task's CPUs under a `--cpu-bind` that dictates them, or refuses a binding that does
/// not fit the step.
pub fn apply(
    context: &Context,
    binding: &Given<CpuBind>,
    tasks: usize,
    pool: &CpuPool,
    findings: &mut Findings,
) -> Result<Vec<CpuSet>, Refusal> {
    if let CpuBind::Cpus(list) = &binding.value {
        return listed_cpus(binding, list, tasks, pool, findings);
    }
    let mut numa_nodes = BTreeMap::new();
    for (id, cpus) in context.topology.ldoms() {
        if cpus.intersects(&pool.usable) {
            numa_nodes.insert(id, &cpus & &pool.usable);
        }
    }
    if let CpuBind::Ldoms(list) = &binding.value {
        return cpus_of_listed_numa_nodes(binding, list, tasks, &numa_nodes, findings);
    }
    if numa_nodes.is_empty() {
        let cause = format!("{binding}: none of the step's CPUs is in a NUMA node");
        return Err(Refusal::bad_cpu_binding(cause));
    }
    Ok(numa_nodes.values().cycle().take(tasks).cloned().collect())
}

/// Returns each task's CPUs under `map_cpu` or `mask_cpu`.
fn listed_cpus(
    binding: &Given<CpuBind>,
    list: &List,
    tasks: usize,
    pool: &CpuPool,
    findings: &mut Findings,
) -> Result<Vec<CpuSet>, Refusal> {
    let faults =
        lists::faults(list, tasks, "CPU", |cpu| pool.allowed.contains(cpu), "not in this step");
    let step = format!("{}, {}", counted(tasks, "task"), named("CPU", pool.allowed.iter()));
    if let Err(refusal) = lists::check(binding, faults, &step, findings) {
        let remedy = format!("--cpu-bind={} would do", corrected(list, tasks, pool));
        return Err(pool.explain(refusal).remedy(remedy));
    }
    // An entry of the CPU map or mask beyond the step's last task was not checked, and may name a
    // number too large for a CPU set.
    let entries: Vec<CpuSet> = lists::members(list).map(|cpus| allowed_among(cpus, pool)).collect();
    Ok(list.spread(&entries, tasks))
}

/// Returns each task's CPUs under `map_ldom` or `mask_ldom`. `numa_nodes` has the step's CPUs in
/// each NUMA node, by the node's id.
fn cpus_of_listed_numa_nodes(
    binding: &Given<CpuBind>,
    list: &List,
    tasks: usize,
    numa_nodes: &BTreeMap<usize, CpuSet>,
    findings: &mut Findings,
) -> Result<Vec<CpuSet>, Refusal> {
    let faults = lists::faults(
        list,
        tasks,
        "NUMA node",
        |id| numa_nodes.contains_key(&id),
        "not in this step",
    );
    let names = named("NUMA node", numa_nodes.keys().copied());
    let step = format!("{}, {names}", counted(tasks, "task"));
    lists::check(binding, faults, &step, findings)
        .map_err(|refusal| refusal.remedy(format!("name only {names}")))?;
    let entries: Vec<CpuSet> = lists::members(list)
        .map(|ids| ids.iter().filter_map(|id| numa_nodes.get(id)).collect())
        .collect();
    Ok(list.spread(&entries, tasks))
}

fn allowed_among(cpus: &[usize], pool: &CpuPool) -> CpuSet {
    cpus.iter().copied().filter(|&cpu| pool.allowed.contains(cpu)).collect()
}

/// Returns a `map_cpu` or `mask_cpu` value that is like `list` and fits the step, to suggest in a
/// refusal. CPUs that the step lacks are dropped, and an entry that is left empty gets the next
/// CPUs that no entry names.
fn corrected(list: &List, tasks: usize, pool: &CpuPool) -> String {
    let mut unnamed = pool.usable.clone();
    for members in lists::members(list) {
        unnamed -= &allowed_among(members, pool);
    }
    let mut entries = Vec::new();
    for (entry, members) in list.entries.iter().zip(lists::members(list)) {
        if entry.task >= tasks {
            break;
        }
        let mut cpus = allowed_among(members, pool);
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
