//! Each task's NUMA nodes, and the memory policy that `--mem-bind` makes of them.

use std::collections::{BTreeMap, BTreeSet};

use super::context::{Context, Findings};
use super::lists;
use crate::message::{Notice, Refusal, counted, named};
use crate::request::MemNodes;
use crate::{MemoryPolicy, Task};

pub fn find_numa(context: &Context, tasks: &mut [Task]) {
    let mut known = BTreeMap::new();
    for Task { cpus, numa, .. } in tasks.iter_mut() {
        numa.clone_from(
            known.entry(cpus.words()).or_insert_with(|| context.topology.numa_ids(cpus)),
        );
    }
}

pub fn apply(
    context: &Context,
    tasks: &mut [Task],
    findings: &mut Findings,
) -> Result<(), Refusal> {
    let Some(binding) = &context.request.mem_bind else { return Ok(()) };
    let with_cpus = context.node.numa.iter().map(|numa| numa.id);
    let ids: BTreeSet<usize> = with_cpus.chain(context.node.memory_only_numa.clone()).collect();
    let nodes: Vec<Vec<usize>> = match &binding.value.nodes {
        MemNodes::Local => tasks.iter().map(|task| task.numa.clone()).collect(),
        MemNodes::Rank => {
            let ids = context.topology.numa_ids(&context.allocation.cpus);
            let of = |rank: usize| ids.get(rank % ids.len().max(1)).copied();
            (0..tasks.len()).map(|rank| Vec::from_iter(of(rank))).collect()
        }
        MemNodes::List(list) => {
            let has = || named("NUMA node", ids.iter().copied());
            let faults = lists::faults(
                list,
                tasks.len(),
                "NUMA node",
                |id| ids.contains(&id),
                "not on this node",
            );
            let step = || format!("{}, {}", counted(tasks.len(), "task"), has());
            lists::check(binding, faults, step, findings).map_err(|refusal| {
                refusal.remedy("name only NUMA nodes that `stepctl node` lists")
            })?;
            list.spread(
                &lists::members(list).map(<[usize]>::to_vec).collect::<Vec<_>>(),
                tasks.len(),
            )
        }
    };
    if nodes.iter().any(Vec::is_empty) {
        let warning = format!("{binding} does not bind tasks whose CPUs are in no NUMA node");
        findings.say(Notice::warning(warning));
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
