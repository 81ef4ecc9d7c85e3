//! Where an allocation comes from: its file, managers' variables and the visibility variables.

use steprun_discover::job::{AllocationFile, CpuSource, Job};
use steprun_discover::machine::{Machine, inherited};
use steprun_plan::node::{Node, NodeIndex, visibility};
use steprun_plan::policy::GpuIds;

use crate::common::is_within;
use crate::invariants::Case;
use crate::support::{NODES, Variables, file_with, variables_in};

/// Whatever their values, these name the input's own file, so that no other is opened.
const FILE_VARIABLES: [&str; 5] =
    ["PBS_NODEFILE", "PBS_GPUFILE", "PE_HOSTFILE", "_CONDOR_MACHINE_AD", "_CONDOR_JOB_AD"];

pub fn allocation_file(input: &[u8]) {
    let Ok(file) = AllocationFile::parse(&String::from_utf8_lossy(input)) else { return };
    if let Ok((_, Some(user))) = steprun::step::facts::read_allocation(Some("".as_ref()), Some(input)) {
        let user = user.identity;
        let ids = [user.uid, user.gid].into_iter().chain(user.groups.iter().flatten().copied());
        assert!(ids.into_iter().all(|id| id != 0 && id != u32::MAX));
        assert!(user.limits.values().all(|(soft, hard)| soft <= hard));
    }
    if let Ok(allocation) = Job::find(&NODES[0], Some(file), CpuSource::Described) {
        check(&NODES[0], allocation);
    }
}

/// Two bytes choose the node and the GPUs that can be opened. Lines of `NAME=value` follow.
fn setting(input: &[u8]) -> Option<(&'static Machine, Vec<NodeIndex>, Variables)> {
    let (&[node, closed], rest) = input.split_first_chunk()?;
    let node = &NODES[usize::from(node & 0xf) % NODES.len()];
    let openable = node.gpu_indices().filter(|gpu| closed >> gpu.0 & 1 == 0).collect();
    Some((node, openable, variables_in(rest)))
}

/// After a `|` comes the text of the files that the variables name.
pub fn managers(input: &[u8]) {
    let mut parts = input.splitn(2, |&byte| byte == b'|');
    let Some((node, openable, mut variables)) = parts.next().and_then(setting) else { return };
    let file = file_with(parts.next().unwrap_or_default());
    for (_, value) in variables.iter_mut().filter(|it| FILE_VARIABLES.contains(&it.0.as_str())) {
        value.clone_from(&file);
    }
    let affinity = if input[0] & 0x40 == 0 { node.cpus() } else { "1-2,5".parse().unwrap() };
    if let Ok(allocation) = Job::supposing(node, "n1", &affinity, &openable, variables) {
        assert!(allocation.cpus.is_subset(&affinity) && is_within(&allocation.gpus, &openable));
        check(node, allocation);
    }
}

pub fn check(node: &Node, Job { allocation, inherited, .. }: Job) {
    assert!(!allocation.cpus.is_empty() && allocation.cpus.is_subset(&node.cpus()));
    assert!(is_within(&allocation.gpus, &allocation.openable_gpus));
    assert!(allocation.cpu_count.is_none_or(|count| (1..=allocation.cpus.len()).contains(&count)));
    assert!(allocation.memory <= node.memory);
    assert!(allocation.job.as_ref().is_none_or(|id| !id.is_empty() && !id.contains('/')));
    Case { allocation, inherited, ..Case::whole(node) }.try_usual_steps();
}

/// What we write for the GPUs that were left to us leaves the same GPUs, whatever else is set.
pub fn visibility(input: &[u8]) {
    let Some((node, openable, given)) = setting(input) else { return };
    let inherited = |name: &str| given.iter().find(|it| it.0 == name).map(|it| it.1.clone());
    let Ok(Some((left, _))) = inherited::inherited(node, &openable, &inherited) else { return };
    assert!(is_within(&left, &openable));
    for ids in [GpuIds::Index, GpuIds::Uuid] {
        let Ok(written) = visibility::variables(node, &openable, &left, ids) else { continue };
        let in_task = |name: &str| {
            written
                .iter()
                .find(|it| it.0 == name)
                .map_or_else(|| inherited(name), |it| it.1.clone())
        };
        let (shown, _) = inherited::inherited(node, &openable, &in_task).unwrap().unwrap();
        assert_eq!(shown, left, "{written:?}");
    }
}
