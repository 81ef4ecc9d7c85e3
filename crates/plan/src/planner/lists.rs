//! What is wrong with a `map_*` or `mask_*` list, entry by entry.

use std::fmt::Display;

use super::context::Findings;
use crate::message::{Notice, Refusal, RefusalKind, counted, named};
use crate::request::{List, Notation};

pub struct Fault {
    pub kind: FaultKind,
    /// `entry 4 (task 3): GPU 4 is out of range`.
    pub text: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FaultKind {
    Malformed,
    /// It names nothing, or something that the step lacks.
    Stray,
    /// There is no task for it.
    Spare,
}

/// `has` says which numbers the step has, and `lacking` completes "GPU 4 is ..." of the others.
pub fn faults(
    list: &List,
    tasks: usize,
    noun: &str,
    has: impl Fn(usize) -> bool,
    lacking: &str,
) -> Vec<Fault> {
    let mut faults = Vec::new();
    for (number, entry) in (1..).zip(&list.entries) {
        let end = entry.task + entry.repeat;
        let mut fault = |kind, text: &str| {
            let served = (entry.task < tasks).then(|| named("task", entry.task..end.min(tasks)));
            let served = served.map(|served| format!(" ({served})")).unwrap_or_default();
            faults.push(Fault { kind, text: format!("entry {number}{served}: {text}") });
        };
        let members = match &entry.members {
            Ok(members) => members,
            Err(cause) => {
                fault(FaultKind::Malformed, cause);
                continue;
            }
        };
        if entry.task >= tasks {
            fault(FaultKind::Spare, "there is no task for it");
            continue;
        }
        let strays: Vec<usize> = members.iter().copied().filter(|&member| !has(member)).collect();
        if members.is_empty() {
            fault(FaultKind::Stray, &format!("the mask is zero, and names no {noun}"));
        } else if !strays.is_empty() {
            let verb = if strays.len() == 1 { "is" } else { "are" };
            fault(FaultKind::Stray, &format!("{} {verb} {lacking}", named(noun, strays)));
        }
        if end > tasks {
            let spare = counted(end - tasks, "repeat");
            fault(FaultKind::Spare, &format!("there is no task for the last {spare}"));
        }
    }
    faults
}

/// What each entry names, and nothing for a malformed one.
pub fn members(list: &List) -> impl Iterator<Item = &[usize]> {
    list.entries.iter().map(|entry| entry.members.as_deref().unwrap_or_default())
}

pub fn is_map(list: &List) -> bool {
    list.notation == Notation::Map
}

/// For CPUs and NUMA nodes, where a spare entry is only a warning.
pub fn check(
    flag: &dyn Display,
    faults: Vec<Fault>,
    step: impl FnOnce() -> String,
    findings: &mut Findings,
) -> Result<(), Refusal> {
    if faults.iter().any(|fault| fault.kind != FaultKind::Spare) {
        return Err(refusal(RefusalKind::BadCpuBinding, flag, &step(), faults));
    }
    if let Some(first) = faults.first() {
        let more = if faults.len() > 1 { ", nor for those after it" } else { "" };
        findings.say(Notice::warning(format!("{flag}: {}{more}", first.text)));
    }
    Ok(())
}

pub fn refusal(kind: RefusalKind, flag: &dyn Display, step: &str, faults: Vec<Fault>) -> Refusal {
    let refusal = Refusal::new(kind, format!("{flag} does not fit this step ({step})"));
    faults.into_iter().fold(refusal, |refusal, fault| refusal.detail(fault.text))
}
