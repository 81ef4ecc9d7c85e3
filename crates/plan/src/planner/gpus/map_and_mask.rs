//! `map_gpu` and `mask_gpu`: every fault in the list is reported at once, and nothing starts.

use crate::message::{Notice, Refusal, RefusalKind, counted, named, ranges};
use crate::node::NodeIndex;
use crate::planner::context::{Context, Findings};
use crate::planner::lists::{self, Fault, FaultKind};
use crate::policy::BadBinding;
use crate::request::{Given, List, StepIndex, asked};
use crate::units::CpuSet;

const MAX_WARNINGS: usize = 32;

pub fn apply(
    context: &Context,
    binding: &Given<&List>,
    tasks: usize,
    step: &[NodeIndex],
    findings: &mut Findings,
) -> Result<Vec<Vec<NodeIndex>>, Refusal> {
    let list = binding.value;
    let mut faults = lists::faults(list, tasks, "GPU", |index| index < step.len(), "out of range");
    // The job's list was written for the job's number of tasks, which a flag may override.
    let is_spare = |fault: &Fault| fault.kind == FaultKind::Spare;
    if !binding.asked && asked(&context.request.tasks).is_some() && faults.iter().any(is_spare) {
        faults.retain(|fault| !is_spare(fault));
        findings.say(Notice::note(format!("using {binding} as far as {}", counted(tasks, "task"))));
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
        findings.say(Notice::warning(format!("{binding}: {}; {outcome}", fault.text)));
    }
    if faults.len() > MAX_WARNINGS {
        let more = counted(faults.len() - MAX_WARNINGS, "more fault");
        findings.say(Notice::warning(format!("{binding}: and {more}")));
    }
    let lot = |members: &[usize]| {
        let gpus: Vec<_> = members.iter().filter_map(|&index| at(step, StepIndex(index))).collect();
        if gpus.is_empty() { vec![step[0]] } else { gpus }
    };
    Ok(list.spread(&lists::members(list).map(lot).collect::<Vec<_>>(), tasks))
}

/// `gpus` are the numbers that the list knows the step's GPUs by, ascending.
pub fn refusal(
    binding: &Given<&List>,
    tasks: usize,
    gpus: &[usize],
    faults: Vec<Fault>,
) -> Refusal {
    let size = format!("{}, {}", counted(tasks, "task"), named("GPU", gpus.iter().copied()));
    let remedy = match gpus.iter().copied().eq(0..gpus.len()) {
        true => remedy(binding, tasks, gpus.len(), &faults),
        false => "here a list has the node's own numbers: use those, or --gpus-per-task".into(),
    };
    lists::refusal(RefusalKind::BadGpuBinding, binding, &size, faults).remedy(remedy)
}

fn at(step: &[NodeIndex], index: StepIndex) -> Option<NodeIndex> {
    step.get(index.0).copied()
}

fn remedy(binding: &Given<&List>, tasks: usize, gpus: usize, faults: &[Fault]) -> String {
    let list = binding.value;
    let mask = |members: CpuSet| format!("0x{}", members.to_mask());
    if !binding.asked {
        return "correct it, or override it with --gpu-bind".into();
    }
    if !lists::is_map(list) {
        return format!("use masks from 0x1 to {}, one for each task", mask((0..gpus).collect()));
    }
    let plain = format!("use indices {}, one for each task", ranges(0..gpus));
    if tasks > 1 || faults.iter().any(|fault| fault.kind != FaultKind::Spare) {
        return plain;
    }
    let named: CpuSet =
        lists::members(list).flatten().copied().filter(|&index| index < gpus).collect();
    let or_drop = if named.len() == gpus { ", or drop --gpu-bind" } else { "" };
    format!(
        "{plain}; to give one task all {}, use --gpu-bind=mask_gpu:{}{or_drop}",
        named.len(),
        mask(named.clone())
    )
}
