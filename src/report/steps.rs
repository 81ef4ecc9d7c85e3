//! `stepctl steps`: who holds and who waits for what.

use serde_json::{Value, json};
use steprun_ledger::{StepView, describe, describe_wait, seconds_since_1970};
use steprun_plan::Resources;

use super::columns;
use super::usage::time;
use crate::logger::user_name;

pub fn text(steps: &[StepView]) -> String {
    let now = seconds_since_1970();
    let row = |step: &StepView| {
        [
            step.id.clone(),
            step.name.clone(),
            if step.uid == u32::MAX { "?".into() } else { user_name(step.uid) },
            step.state.into(),
            step.since.map_or("?".into(), |since| time(now.saturating_sub(since) as f64)),
            match &step.claim {
                None => "may hold anything".into(),
                Some(claim) if step.is_waiting => {
                    format!("waits for {}", describe_wait(claim, &step.uses))
                }
                Some(claim) if claim.is_empty() => format!("shares {}", describe(&step.uses)),
                Some(claim) => format!("holds {}", describe(claim)),
            },
        ]
    };
    columns(["STEP", "NAME", "USER", "STATE", "TIME", "RESOURCES"], steps.iter().map(row))
}

pub fn json(job: Option<&str>, steps: &[StepView]) -> Value {
    let resources = |resources: &Resources| {
        let Resources { cpus, gpus, memory } = resources;
        json!({"cpus": cpus, "gpus": gpus, "memory_bytes": memory.0})
    };
    let step = |step: &StepView| {
        let (waiting, running) = (step.is_waiting, !step.is_waiting);
        json!({
            "id": step.id,
            "name": step.name,
            "uid": step.uid,
            "state": step.state,
            "since": step.since,
            "pid": step.launcher.map(|pid| pid.as_raw()),
            "tasks": running.then_some(step.tasks),
            "uses": running.then(|| resources(&step.uses)),
            "holds": step.claim.as_ref().filter(|_| running).map(resources),
            "waits_for": step.claim.as_ref().filter(|_| waiting).map(resources),
        })
    };
    json!({"version": 1, "job": job, "steps": steps.iter().map(step).collect::<Vec<_>>()})
}
