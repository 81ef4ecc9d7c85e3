//! `stepctl steps`: who holds and who waits for what.

use serde_json::{Value, json};

use super::columns::columns;
use super::usage::time;
use crate::hold::{StepView, describe, seconds_since_1970};
use crate::message::user_name;
use crate::plan::Resources;

pub fn text(steps: &[StepView]) -> String {
    let now = seconds_since_1970();
    let row = |step: &StepView| {
        let claim = describe(&step.claim);
        [
            step.id.clone(),
            step.name.clone(),
            user_name(step.uid),
            state(step).into(),
            time(now.saturating_sub(step.since) as f64),
            match (step.is_waiting, step.claim.is_empty()) {
                (true, _) => format!("waits for {claim}"),
                (false, false) => format!("holds {claim}"),
                (false, true) => format!("shares {}", describe(&step.uses)),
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
            "state": state(step),
            "since": step.since,
            "pid": step.launcher.map(|pid| pid.as_raw()),
            "tasks": running.then_some(step.tasks),
            "uses": running.then(|| resources(&step.uses)),
            "holds": running.then(|| resources(&step.claim)),
            "waits_for": waiting.then(|| resources(&step.claim)),
        })
    };
    json!({"version": 1, "job": job, "steps": steps.iter().map(step).collect::<Vec<_>>()})
}

fn state(step: &StepView) -> &'static str {
    if step.is_waiting { "waiting" } else { "running" }
}
