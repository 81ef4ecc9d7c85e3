//! The output of `stepctl steps`: what each step holds, and what each waiting step waits for.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use steprun_ledger::{StepView, SweepProgress, describe, describe_wait, seconds_since_1970, total};
use steprun_plan::Resources;

use super::columns;
use super::logger::user_name;
use super::usage::{clock_time, time};

const HEADER: [&str; 7] = ["STEP", "NAME", "USER", "STATE", "TIME", "LEFT", "RESOURCES"];

/// A step as `stepctl steps` lists it. If the step is a sweep, `items` has the steps that the sweep
/// has started or queued.
struct ListedStep<'a> {
    step: &'a StepView,
    items: Vec<&'a StepView>,
}

/// Puts each item of a sweep under its sweep. An item whose sweep has ended is listed by itself.
fn with_items_under_sweeps(steps: &[StepView]) -> Vec<ListedStep<'_>> {
    let present: HashSet<(u32, &str)> = steps.iter().map(|step| (step.uid, &*step.id)).collect();
    let mut items_by_sweep: HashMap<(u32, &str), Vec<&StepView>> = HashMap::new();
    let mut listed = Vec::new();
    for step in steps {
        match step.sweep.as_deref() {
            Some(sweep) if present.contains(&(step.uid, sweep)) => {
                items_by_sweep.entry((step.uid, sweep)).or_default().push(step);
            }
            _ => listed.push(ListedStep { step, items: Vec::new() }),
        }
    }
    for ListedStep { step, items } in &mut listed {
        *items = items_by_sweep.remove(&(step.uid, &*step.id)).unwrap_or_default();
    }
    listed
}

impl ListedStep<'_> {
    fn running_items(&self) -> impl Iterator<Item = &StepView> {
        self.items.iter().copied().filter(|item| !item.is_waiting)
    }

    /// The step's state. A sweep counts as waiting while all its items are waiting.
    fn state(&self) -> &'static str {
        let all_items_wait = !self.items.is_empty() && self.running_items().next().is_none();
        if self.step.state == "running" && all_items_wait { "waiting" } else { self.step.state }
    }

    /// The seconds until the step's `--time` runs out, or for a sweep an estimate from its pace.
    fn seconds_left(&self) -> Option<u64> {
        match &self.step.progress {
            Some(progress) => estimate_seconds_left(progress, seconds_in_state(self.step)?),
            None => seconds_left(self.step),
        }
    }

    fn resources(&self) -> String {
        let Some(progress) = &self.step.progress else { return resources(self.step) };
        let counts = item_counts(progress, self.running_items().count());
        let held = total(self.running_items().filter_map(|item| item.claim.as_ref()));
        match self.items.first() {
            Some(item) if held.is_empty() => format!("{counts}; {}", resources(item)),
            None => counts,
            Some(_) => format!("{counts}; holds {}", describe(&held)),
        }
    }

    /// The step's own row in `stepctl steps` and, for a sweep, a row for each item that is running.
    fn rows(&self) -> Vec<[String; 7]> {
        let mut rows = vec![self.row(name_with_label(self.step))];
        for item in self.running_items() {
            let label = item.label.as_ref().unwrap_or(&item.name);
            rows.push(ListedStep { step: item, items: Vec::new() }.row(format!("└ {label}")));
        }
        rows
    }

    fn row(&self, name: String) -> [String; 7] {
        [
            self.step.id.clone(),
            name,
            owner(self.step),
            self.state().into(),
            seconds_in_state(self.step).map_or("?".into(), duration),
            self.seconds_left().map_or("-".into(), duration),
            self.resources(),
        ]
    }

    fn json(&self) -> Value {
        let mut step = step_json(self.step);
        step["seconds_left"] = self.seconds_left().into();
        step["sweep"] = Value::Null;
        if let Some(SweepProgress { items, done, failed, limit, .. }) = &self.step.progress {
            let steps: Vec<Value> = self.items.iter().map(|item| step_json(item)).collect();
            step["sweep"] = json!({"items": items, "done": done, "failed": failed, "limit": limit, "steps": steps});
        }
        step
    }
}

/// Says what a step holds, shares or waits for, as in `holds GPU 0, CPUs 0-3`.
fn resources(step: &StepView) -> String {
    if let Some(dependency) = &step.dependency {
        return format!("waits for {dependency}");
    }
    match &step.claim {
        None => "may hold anything".into(),
        Some(claim) if step.is_waiting => wait_text(step, claim),
        Some(claim) if claim.is_empty() && step.uses.is_empty() => "holds nothing".into(),
        Some(claim) if claim.is_empty() => format!("shares {}", describe(&step.uses)),
        Some(claim) => format!("holds {}", describe(claim)),
    }
}

/// Says what a queued step waits for, why, and where the step stands, as in
/// `waits for 1 of GPUs 0-3 (held by steps 0, 1); next in the queue; expected by Jan 2 14:05`.
fn wait_text(step: &StepView, wanted: &Resources) -> String {
    let mut text = format!("waits for {}", describe_wait(wanted, &step.uses));
    if let Some(reason) = &step.reason {
        text += &format!(" ({reason})");
    }
    match step.position {
        Some(1) => text += "; next in the queue",
        Some(position) => text += &format!("; number {position} in the queue"),
        None => {}
    }
    if let Some(start) = step.expected_start {
        text += &format!("; expected by {}", clock_time(start));
    }
    text
}

/// The step's name, followed by its label if the step is an item of a sweep: `train, lr=0.1`.
pub fn name_with_label(step: &StepView) -> String {
    match &step.label {
        Some(label) => format!("{}, {label}", step.name),
        None => step.name.clone(),
    }
}

/// The name of the user who started the step, or `?` if the ledger does not know the user.
pub fn owner(step: &StepView) -> String {
    if step.uid == u32::MAX { "?".into() } else { user_name(step.uid) }
}

/// Writes a number of seconds as `12s`, `3m05s` or `26h03m`.
pub fn duration(seconds: u64) -> String {
    time(seconds as f64)
}

/// The seconds for which a running step has run, or a waiting step has waited.
pub fn seconds_in_state(step: &StepView) -> Option<u64> {
    Some(seconds_since_1970().saturating_sub(step.since?))
}

/// The seconds until a running step's `--time` runs out.
pub fn seconds_left(step: &StepView) -> Option<u64> {
    if step.is_waiting {
        return None;
    }
    let end = step.since?.saturating_add(step.time_limit?);
    Some(end.saturating_sub(seconds_since_1970()))
}

/// Estimates how many seconds a sweep's remaining items will take, from how many items have ended
/// in the `elapsed` seconds since the sweep started. `None` until an item has ended.
fn estimate_seconds_left(progress: &SweepProgress, elapsed: u64) -> Option<u64> {
    let ended = progress.done.saturating_add(progress.failed);
    let remaining = progress.items.saturating_sub(ended) as u64;
    let ended_in_this_run = ended.saturating_sub(progress.done_before) as u64;
    elapsed.saturating_mul(remaining).checked_div(ended_in_this_run)
}

fn item_counts(progress: &SweepProgress, running: usize) -> String {
    let SweepProgress { done, items, failed, limit, .. } = progress;
    let counts = format!("{done} of {items} done, {failed} failed, {running} running");
    match limit {
        Some(limit) => format!("{counts}, at most {limit} at once"),
        None => counts,
    }
}

/// Sums up a sweep that has run for `elapsed` seconds, as in
/// `12 of 40 done, 1 failed, 4 running, 3m10s left`.
pub fn sweep_text(progress: &SweepProgress, running: usize, elapsed: u64) -> String {
    let counts = item_counts(progress, running);
    match estimate_seconds_left(progress, elapsed) {
        Some(seconds) => format!("{counts}, {} left", duration(seconds)),
        None => counts,
    }
}

/// The table of `stepctl steps`.
pub fn text(steps: &[StepView]) -> String {
    columns(HEADER, with_items_under_sweeps(steps).iter().flat_map(ListedStep::rows))
}

/// The output of `stepctl steps --json`. `job` is the job's id, or `None` outside a job.
pub fn json(job: Option<&str>, steps: &[StepView]) -> Value {
    let listed: Vec<Value> = with_items_under_sweeps(steps).iter().map(ListedStep::json).collect();
    let mut all = json!({"version": 1, "job": job});
    all["steps"] = listed.into();
    all
}

fn step_json(step: &StepView) -> Value {
    let mut json = json!({
        "id": step.id,
        "name": step.name,
        "label": step.label,
        "uid": step.uid,
        "state": step.state,
        "since": step.since,
        "seconds_left": seconds_left(step),
        "pid": step.launcher.map(|pid| pid.as_raw()),
        "tasks": null,
        "uses": null,
        "holds": null,
        "waits_for": null,
        "dependency": step.dependency,
        "position": step.position,
        "reason": step.reason,
        "expected_start": step.expected_start,
    });
    let claim = step.claim.as_ref().map_or(Value::Null, resources_json);
    if step.is_waiting {
        json["waits_for"] = claim;
    } else {
        json["tasks"] = step.tasks.into();
        json["uses"] = resources_json(&step.uses);
        json["holds"] = claim;
    }
    json
}

fn resources_json(Resources { cpus, gpus, parts, memory }: &Resources) -> Value {
    let mut json = json!({"cpus": cpus, "gpus": gpus, "memory_bytes": memory.0});
    if !parts.is_empty() {
        json["part_bytes"] = gpus.iter().map(|gpu| parts.get(gpu).map(|part| part.0)).collect();
    }
    json
}
