//! Applies `--gpu-bind=map_gpu` and `mask_gpu`. Every fault in the list is reported at once, and no
//! task starts.

use crate::message::{Notice, Refusal, RefusalKind, counted, named, ranges};
use crate::node::NodeIndex;
use crate::planner::context::{Context, Findings};
use crate::planner::lists::{self, Fault, FaultKind};
use crate::policy::BadBinding;
use crate::request::{Given, List, StepIndex, asked};
use crate::units::CpuSet;

/// The most faults of one GPU map or mask that get a warning each, under `gres.bad_binding =
/// "warn"`.
const MAX_WARNINGS: usize = 32;

/// Returns each task's GPUs under a GPU map or mask, whose numbers count the GPUs in `step`. A list
/// with faults is refused, unless `gres.bad_binding = "warn"` asks for srun's behaviour.
pub fn apply(
    context: &Context,
    binding: &Given<&List>,
    tasks: usize,
    step: &[NodeIndex],
    findings: &mut Findings,
) -> Result<Vec<Vec<NodeIndex>>, Refusal> {
    let list = binding.value;
    let mut faults = lists::faults(list, tasks, "GPU", |index| index < step.len(), "out of range");
    // The job's default GPU map or mask was written for the job's number of tasks. If --ntasks asks
    // for fewer tasks, the list's extra entries are no fault.
    if !binding.asked
        && asked(&context.request.tasks).is_some()
        && faults.iter().any(|fault| fault.kind == FaultKind::Spare)
    {
        faults.retain(|fault| fault.kind != FaultKind::Spare);
        findings.add(Notice::note(format!("using {binding} as far as {}", counted(tasks, "task"))));
    }
    let tolerated = context.policy.gres.bad_binding == BadBinding::Warn
        && faults.iter().all(|fault| fault.kind != FaultKind::Malformed);
    if !faults.is_empty() && !tolerated {
        return Err(refusal(binding, tasks, &Vec::from_iter(0..step.len()), faults));
    }
    for fault in faults.iter().take(MAX_WARNINGS) {
        let outcome = match fault.kind {
            FaultKind::Stray if lists::is_map(list) => "using the first GPU",
            FaultKind::Stray => "using the rest of the mask, or else the first GPU",
            _ => "ignoring it",
        };
        findings.add(Notice::warning(format!("{binding}: {}; {outcome}", fault.text)));
    }
    if faults.len() > MAX_WARNINGS {
        let more = counted(faults.len() - MAX_WARNINGS, "more fault");
        findings.add(Notice::warning(format!("{binding}: and {more}")));
    }
    let entries: Vec<Vec<NodeIndex>> =
        lists::members(list).map(|indices| gpus_of_entry(step, indices)).collect();
    Ok(list.spread(&entries, tasks))
}

/// Returns the refusal of a GPU map or mask that has `faults`. `gpus` has the numbers by which the
/// list names the step's GPUs, ascending.
pub fn refusal(
    binding: &Given<&List>,
    tasks: usize,
    gpus: &[usize],
    faults: Vec<Fault>,
) -> Refusal {
    let size = format!("{}, {}", counted(tasks, "task"), named("GPU", gpus.iter().copied()));
    let remedy = if gpus.iter().copied().eq(0..gpus.len()) {
        remedy(binding, tasks, gpus.len(), &faults)
    } else {
        "here a list has the node's own numbers: use those, or --gpus-per-task".into()
    };
    lists::refusal(RefusalKind::BadGpuBinding, binding, &size, faults).remedy(remedy)
}

/// Returns the GPUs that one entry of a map or mask names. As in srun, indices that are out of
/// range are dropped, and an entry that is left empty gets the step's first GPU.
fn gpus_of_entry(step: &[NodeIndex], indices: &[usize]) -> Vec<NodeIndex> {
    let gpus: Vec<_> = indices.iter().filter_map(|&index| gpu_at(step, StepIndex(index))).collect();
    if gpus.is_empty() { vec![step[0]] } else { gpus }
}

fn gpu_at(step: &[NodeIndex], index: StepIndex) -> Option<NodeIndex> {
    step.get(index.0).copied()
}

/// Returns advice on how to correct a GPU map or mask for a step with `tasks` tasks and `gpus`
/// GPUs.
fn remedy(binding: &Given<&List>, tasks: usize, gpus: usize, faults: &[Fault]) -> String {
    let list = binding.value;
    if !binding.asked {
        return "correct the list, or override it with --gpu-bind".into();
    }
    if !lists::is_map(list) {
        let all: CpuSet = (0..gpus).collect();
        return format!("use masks from 0x1 to 0x{}, one for each task", all.to_mask());
    }
    let plain = format!("use indices {}, one for each task", ranges(0..gpus));
    if tasks > 1 || faults.iter().any(|fault| fault.kind != FaultKind::Spare) {
        return plain;
    }
    // A `map_gpu` list with several entries in a step of one task was probably meant to give that
    // task all the listed GPUs.
    let named: CpuSet =
        lists::members(list).flatten().copied().filter(|&index| index < gpus).collect();
    let or_drop = if named.len() == gpus { ", or drop --gpu-bind" } else { "" };
    format!(
        "{plain}; to give one task all {}, use --gpu-bind=mask_gpu:0x{}{or_drop}",
        named.len(),
        named.to_mask()
    )
}
