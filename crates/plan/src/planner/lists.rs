//! Finds what is wrong with each entry of a `map_*` or `mask_*` list of CPUs, GPUs or NUMA nodes.

use std::fmt::Display;

use super::context::Findings;
use crate::message::{Notice, Refusal, RefusalKind, counted, named};
use crate::request::{List, ListEntry, Notation};

/// Something that is wrong with one entry of a `map_*` or `mask_*` list.
pub struct Fault {
    pub kind: FaultKind,
    /// The fault as a line of a message, such as `entry 4 (task 3): GPU 4 is out of range`.
    pub text: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FaultKind {
    /// The list entry cannot be parsed.
    Malformed,
    /// The list entry names nothing, or names a CPU, GPU or NUMA node that the step does not have.
    Stray,
    /// The map or mask has more entries than the step has tasks, and this entry has no task.
    Spare,
}

/// Returns every fault of a `map_*` or `mask_*` list for a step with `tasks` tasks. `noun` says
/// what the list names, and `step_has` whether the step has a given number. For a number that the
/// step lacks, the message is `noun`, the number, "is" and `lacking`, as in "GPU 4 is out of
/// range".
pub fn faults(
    list: &List,
    tasks: usize,
    noun: &str,
    step_has: impl Fn(usize) -> bool,
    lacking: &str,
) -> Vec<Fault> {
    let mut faults = Vec::new();
    for (number, entry) in (1..).zip(&list.entries) {
        for (kind, text) in faults_of_entry(entry, tasks, noun, &step_has, lacking) {
            let mut label = format!("entry {number}");
            if entry.task < tasks {
                let ranks = entry.task..tasks.min(entry.task + entry.repeat);
                label += &format!(" ({})", named("task", ranks));
            }
            faults.push(Fault { kind, text: format!("{label}: {text}") });
        }
    }
    faults
}

fn faults_of_entry(
    entry: &ListEntry,
    tasks: usize,
    noun: &str,
    step_has: impl Fn(usize) -> bool,
    lacking: &str,
) -> Vec<(FaultKind, String)> {
    let members = match &entry.members {
        Ok(members) => members,
        Err(cause) => return vec![(FaultKind::Malformed, cause.clone())],
    };
    if entry.task >= tasks {
        return vec![(FaultKind::Spare, "there is no task for it".into())];
    }
    let mut faults = Vec::new();
    let strays: Vec<usize> = members.iter().copied().filter(|&member| !step_has(member)).collect();
    if members.is_empty() {
        faults.push((FaultKind::Stray, format!("the mask is zero, and names no {noun}")));
    } else if !strays.is_empty() {
        let verb = if strays.len() == 1 { "is" } else { "are" };
        faults.push((FaultKind::Stray, format!("{} {verb} {lacking}", named(noun, strays))));
    }
    let end = entry.task + entry.repeat;
    if end > tasks {
        let spare = counted(end - tasks, "repeat");
        faults.push((FaultKind::Spare, format!("there is no task for the last {spare}")));
    }
    faults
}

/// Returns the numbers that each entry of a `map_*` or `mask_*` list names. A malformed entry names
/// no numbers.
pub fn members(list: &List) -> impl Iterator<Item = &[usize]> {
    list.entries.iter().map(|entry| entry.members.as_deref().unwrap_or_default())
}

/// Whether a list is a `map_*` list, whose entries are single numbers and not bit masks.
pub fn is_map(list: &List) -> bool {
    list.notation == Notation::Map
}

/// Refuses a list of CPUs or NUMA nodes that has faults. If its only faults are entries with no
/// task, adds a warning instead. `step` says what the step has, for the refusal.
pub fn check(
    flag: &dyn Display,
    faults: Vec<Fault>,
    step: &str,
    findings: &mut Findings,
) -> Result<(), Refusal> {
    if faults.iter().any(|fault| fault.kind != FaultKind::Spare) {
        return Err(refusal(RefusalKind::BadCpuBinding, flag, step, faults));
    }
    if let Some(first) = faults.first() {
        let more = if faults.len() > 1 { ", nor for those after it" } else { "" };
        findings.add(Notice::warning(format!("{flag}: {}{more}", first.text)));
    }
    Ok(())
}

/// Returns the refusal of a flag's `map_*` or `mask_*` list, with a line for each fault. `step`
/// says what the step has, such as `4 tasks, GPUs 0-3`.
pub fn refusal(kind: RefusalKind, flag: &dyn Display, step: &str, faults: Vec<Fault>) -> Refusal {
    let mut refusal = Refusal::new(kind, format!("{flag} does not fit this step ({step})"));
    refusal.details = faults.into_iter().map(|fault| fault.text).collect();
    refusal
}
