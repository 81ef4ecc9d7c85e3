//! Finds each task's NUMA nodes, and turns `--mem-bind` into a memory policy for each task.

use std::collections::{BTreeMap, BTreeSet};

use super::context::{Context, Findings};
use super::lists;
use crate::message::{Notice, Refusal, counted, named};
use crate::request::{Given, List, MemBind, MemNodes};
use crate::{MemoryPolicy, Task};

/// Sets each task's `numa` to the ids of the NUMA nodes that its CPUs are in.
pub fn find_numa(context: &Context, tasks: &mut [Task]) {
    // Many tasks can have the same CPUs, so each distinct set of CPUs is looked up once.
    let mut known = BTreeMap::new();
    for Task { cpus, numa, .. } in tasks.iter_mut() {
        numa.clone_from(
            known.entry(cpus.words()).or_insert_with(|| context.topology.numa_ids(cpus)),
        );
    }
}

/// Sets each task's memory policy from `--mem-bind`. Each task's NUMA nodes (its `numa` field) must
/// be set already.
pub fn apply(
    context: &Context,
    tasks: &mut [Task],
    findings: &mut Findings,
) -> Result<(), Refusal> {
    let Some(binding) = &context.request.mem_bind else { return Ok(()) };
    let nodes: Vec<Vec<usize>> = match &binding.value.nodes {
        MemNodes::Local => tasks.iter().map(|task| task.numa.clone()).collect(),
        MemNodes::Rank => nodes_by_rank(context, tasks.len()),
        MemNodes::List(list) => listed_nodes(context, binding, list, tasks.len(), findings)?,
    };
    if nodes.iter().any(Vec::is_empty) {
        let warning = format!("{binding} does not bind tasks whose CPUs are in no NUMA node");
        findings.add(Notice::warning(warning));
    }
    for (task, nodes) in tasks.iter_mut().zip(nodes) {
        task.memory_policy = match nodes.first() {
            None => None,
            Some(&first) if binding.value.prefer => Some(MemoryPolicy::Prefer(first)),
            Some(_) => Some(MemoryPolicy::Bind(nodes)),
        };
    }
    Ok(())
}

/// Returns each task's NUMA node under `--mem-bind=rank`, where tasks take the job's NUMA nodes in
/// turn.
fn nodes_by_rank(context: &Context, tasks: usize) -> Vec<Vec<usize>> {
    let ids = context.topology.numa_ids(&context.allocation.cpus);
    if ids.is_empty() {
        return vec![Vec::new(); tasks];
    }
    ids.iter().cycle().take(tasks).map(|&id| vec![id]).collect()
}

/// Returns each task's NUMA nodes under `map_mem` or `mask_mem`, or refuses a list with faults.
fn listed_nodes(
    context: &Context,
    binding: &Given<MemBind>,
    list: &List,
    tasks: usize,
    findings: &mut Findings,
) -> Result<Vec<Vec<usize>>, Refusal> {
    let mut ids: BTreeSet<usize> = context.node.numa.iter().map(|numa| numa.id).collect();
    ids.extend(&context.node.memory_only_numa);
    let faults =
        lists::faults(list, tasks, "NUMA node", |id| ids.contains(&id), "not on this node");
    let step = format!("{}, {}", counted(tasks, "task"), named("NUMA node", ids));
    lists::check(binding, faults, &step, findings)
        .map_err(|refusal| refusal.remedy("name only NUMA nodes that `stepctl node` lists"))?;
    let entries: Vec<Vec<usize>> = lists::members(list).map(<[usize]>::to_vec).collect();
    Ok(list.spread(&entries, tasks))
}
