//! `stepctl steps`: who holds and who waits for what.

use serde_json::{Value, json};
use steprun_ledger::{StepView, SweepProgress, describe, describe_wait, seconds_since_1970, total};
use steprun_plan::Resources;

use super::columns;
use super::usage::time;
use crate::render::logger::user_name;

/// A step, or a sweep and the steps of its items.
struct Row<'a> {
    step: &'a StepView,
    items: Vec<&'a StepView>,
}

fn rows(steps: &[StepView]) -> Vec<Row<'_>> {
    let is_item_of = |item: &StepView, sweep: &StepView| {
        item.uid == sweep.uid && item.sweep.as_ref() == Some(&sweep.id)
    };
    let own = steps
        .iter()
        .filter(|step| step.sweep.is_none() || !steps.iter().any(|it| is_item_of(step, it)));
    own.map(|step| Row { step, items: steps.iter().filter(|it| is_item_of(it, step)).collect() })
        .collect()
}

impl Row<'_> {
    fn progress(&self) -> Option<&SweepProgress> {
        self.step.progress.as_ref()
    }

    fn running(&self) -> impl Iterator<Item = &&StepView> {
        self.items.iter().filter(|item| !item.is_waiting)
    }

    fn seconds(&self) -> Option<u64> {
        self.step.since.map(|since| seconds_since_1970().saturating_sub(since))
    }

    fn seconds_left(&self) -> Option<u64> {
        self.progress().map_or(seconds_left(self.step), |it| estimate(it, self.seconds()?))
    }

    fn resources(&self) -> String {
        let Some(progress) = self.progress() else { return resources(self.step) };
        let held = total(self.running().filter_map(|item| item.claim.as_ref()));
        let counts = counts(progress, self.running().count());
        match self.items.first().filter(|_| held.is_empty()) {
            Some(item) => format!("{counts}; {}", resources(item)),
            None => format!("{counts}; holds {}", describe(&held)),
        }
    }
}

fn resources(step: &StepView) -> String {
    match &step.claim {
        None => "may hold anything".into(),
        Some(claim) if step.is_waiting => format!("waits for {}", describe_wait(claim, &step.uses)),
        Some(claim) if claim.is_empty() && step.uses.is_empty() => "holds nothing".into(),
        Some(claim) if claim.is_empty() => format!("shares {}", describe(&step.uses)),
        Some(claim) => format!("holds {}", describe(claim)),
    }
}

pub fn owner(step: &StepView) -> String {
    if step.uid == u32::MAX { "?".into() } else { user_name(step.uid) }
}

/// Until its `--time` runs out.
pub fn seconds_left(step: &StepView) -> Option<u64> {
    let end = step.since?.saturating_add(step.time_limit.filter(|_| !step.is_waiting)?);
    Some(end.saturating_sub(seconds_since_1970()))
}

/// How long the rest would take at the pace of the `seconds` so far.
fn estimate(progress: &SweepProgress, seconds: u64) -> Option<u64> {
    let ended = progress.done.saturating_add(progress.failed);
    let left = seconds.saturating_mul(progress.items.saturating_sub(ended) as u64);
    left.checked_div(ended.saturating_sub(progress.done_before) as u64)
}

fn counts(progress: &SweepProgress, running: usize) -> String {
    format!(
        "{} of {} done, {} failed, {running} running",
        progress.done, progress.items, progress.failed
    )
}

/// `12 of 40 done, 1 failed, 4 running, 3m10s left`.
pub fn sweep_text(progress: &SweepProgress, running: usize, seconds: u64) -> String {
    let left = estimate(progress, seconds).map(|left| format!(", {} left", time(left as f64)));
    counts(progress, running) + &left.unwrap_or_default()
}

pub fn text(steps: &[StepView]) -> String {
    let cells = |row: &Row| {
        let step = row.step;
        let is_stalled =
            step.state == "running" && !row.items.is_empty() && row.running().count() == 0;
        [
            step.id.clone(),
            step.name.clone(),
            owner(step),
            if is_stalled { "waiting" } else { step.state }.into(),
            row.seconds().map_or("?".into(), |seconds| time(seconds as f64)),
            row.seconds_left().map_or("-".into(), |seconds| time(seconds as f64)),
            row.resources(),
        ]
    };
    let header = ["STEP", "NAME", "USER", "STATE", "TIME", "LEFT", "RESOURCES"];
    columns(header, rows(steps).iter().map(cells))
}

pub fn json(job: Option<&str>, steps: &[StepView]) -> Value {
    let row = |row: &Row| {
        let mut step = one_step(row.step);
        step["seconds_left"] = row.seconds_left().into();
        step["sweep"] = row.progress().map_or(Value::Null, |it| {
            let steps = Vec::from_iter(row.items.iter().map(|item| one_step(item)));
            json!({"items": it.items, "done": it.done, "failed": it.failed, "steps": steps})
        });
        step
    };
    json!({"version": 1, "job": job, "steps": Vec::from_iter(rows(steps).iter().map(row))})
}

fn one_step(step: &StepView) -> Value {
    let resources = |Resources { cpus, gpus, parts, memory }: &Resources| {
        let mut resources = json!({"cpus": cpus, "gpus": gpus, "memory_bytes": memory.0});
        if !parts.is_empty() {
            resources["part_bytes"] =
                gpus.iter().map(|gpu| parts.get(gpu).map(|it| it.0)).collect();
        }
        resources
    };
    let (waiting, running) = (step.is_waiting, !step.is_waiting);
    json!({
        "id": step.id,
        "name": step.name,
        "uid": step.uid,
        "state": step.state,
        "since": step.since,
        "seconds_left": seconds_left(step),
        "pid": step.launcher.map(|pid| pid.as_raw()),
        "tasks": running.then_some(step.tasks),
        "uses": running.then(|| resources(&step.uses)),
        "holds": step.claim.as_ref().filter(|_| running).map(resources),
        "waits_for": step.claim.as_ref().filter(|_| waiting).map(resources),
    })
}
