//! Fuzzes the sources of a job's allocation: an allocation file, resource managers' environment
//! variables, and variables such as `CUDA_VISIBLE_DEVICES`.

use std::collections::HashMap;

use steprun_discover::job::{AllocationFile, CpuSource, Job};
use steprun_discover::machine::{Machine, inherited};
use steprun_plan::invariants::is_sorted_subset;
use steprun_plan::node::{Node, NodeIndex, visibility};
use steprun_plan::policy::GpuIds;

use crate::invariants::Case;
use crate::support::{NODES, Variables, file_with, variables_in};

/// Resource managers' variables that name a file. The fuzz target points them all at a file with
/// the fuzzer's text, so that no real file is opened.
const FILE_VARIABLES: [&str; 5] =
    ["PBS_NODEFILE", "PBS_GPUFILE", "PE_HOSTFILE", "_CONDOR_MACHINE_AD", "_CONDOR_JOB_AD"];

pub fn allocation_file(input: &[u8]) {
    let Ok(file) = AllocationFile::parse(&String::from_utf8_lossy(input)) else { return };
    if let Ok((_, Some(user))) =
        steprun::step::facts::read_allocation(Some("".as_ref()), Some(input))
    {
        let user = user.identity;
        let ids = [user.uid, user.gid].into_iter().chain(user.groups.iter().flatten().copied());
        assert!(ids.into_iter().all(|id| id != 0 && id != u32::MAX));
        assert!(user.limits.values().all(|(soft, hard)| soft <= hard));
    }
    if let Ok(allocation) = Job::find(&NODES[0], Some(file), CpuSource::Described) {
        check(&NODES[0], allocation);
    }
}

/// Splits an input into a node, the GPUs that can be opened there, and environment variables. Two
/// bytes choose the node and the GPUs, and lines of `NAME=value` follow.
fn split_input(input: &[u8]) -> Option<(&'static Machine, Vec<NodeIndex>, Variables)> {
    let (&[node, closed], rest) = input.split_first_chunk()?;
    let node = &NODES[usize::from(node & 0xf) % NODES.len()];
    let openable = node.gpu_indices().filter(|gpu| closed >> gpu.0 & 1 == 0).collect();
    Some((node, openable, variables_in(rest)))
}

/// Reads a job from a resource manager's variables. Any input after a `|` is the content of the
/// files that the variables name.
pub fn managers(input: &[u8]) {
    let mut parts = input.splitn(2, |&byte| byte == b'|');
    let Some((node, openable, mut variables)) = parts.next().and_then(split_input) else { return };
    let file = file_with(parts.next().unwrap_or_default());
    for (name, value) in &mut variables {
        if FILE_VARIABLES.contains(&name.as_str()) {
            value.clone_from(&file);
        }
    }
    let affinity = if input[0] & 0x40 == 0 { node.cpus() } else { "1-2,5".parse().unwrap() };
    if let Ok(allocation) = Job::supposing(node, "n1", &affinity, &openable, variables) {
        assert!(
            allocation.cpus.is_subset(&affinity) && is_sorted_subset(&allocation.gpus, &openable)
        );
        check(node, allocation);
    }
}

/// Checks that a job's allocation is within the node, and that ordinary steps can be planned in it.
pub fn check(node: &Node, Job { allocation, inherited, .. }: Job) {
    assert!(!allocation.cpus.is_empty() && allocation.cpus.is_subset(&node.cpus()));
    assert!(is_sorted_subset(&allocation.gpus, &allocation.openable_gpus));
    assert!(allocation.cpu_count.is_none_or(|count| (1..=allocation.cpus.len()).contains(&count)));
    assert!(allocation.memory <= node.memory);
    assert!(allocation.job.as_ref().is_none_or(|id| !id.is_empty() && !id.contains('/')));
    Case { allocation, inherited, ..Case::whole(node) }.try_usual_steps();
}

/// Reads the GPUs that inherited variables such as `CUDA_VISIBLE_DEVICES` leave to steprun. Checks
/// that the variables which steprun writes for those GPUs select the same GPUs again, whatever else
/// is set.
pub fn visibility(input: &[u8]) {
    let Some((node, openable, given)) = split_input(input) else { return };
    let mut environment: HashMap<String, String> = given.into_iter().collect();
    let Ok(Some((left, _))) =
        inherited::inherited(node, &openable, &|name| environment.get(name).cloned())
    else {
        return;
    };
    assert!(is_sorted_subset(&left, &openable));
    for ids in [GpuIds::Index, GpuIds::Uuid] {
        let Ok(written) = visibility::variables(node, &openable, &left, ids) else { continue };
        for (name, value) in &written {
            match value {
                Some(value) => environment.insert(name.to_string(), value.clone()),
                None => environment.remove(*name),
            };
        }
        let in_task = inherited::inherited(node, &openable, &|name| environment.get(name).cloned());
        let (shown, _) = in_task.unwrap().unwrap();
        assert_eq!(shown, left, "{written:?}");
    }
}
