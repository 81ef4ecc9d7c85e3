//! Decides which steps a name in `--dependency` stands for, when several steps have that name.
//!
//! The steps that a loop submits form a batch, and all of them count, even if some have already
//! ended. An earlier run under the same name does not count, so that its failure blocks nothing.

use std::time::Duration;

use anyhow::Result;

use super::find::{self, DetachedStep};
use crate::step::lookup::Candidate;

/// Steps that are submitted at most this long after one another are taken to come from one loop,
/// even if one step has ended before the next is submitted.
const LOOP_GAP: Duration = Duration::from_secs(5);

/// Returns every step that `word` stands for when it is waited for. `found` are the steps that
/// [`find::each`] has found for `word`. An id stands for one step, and a name for all the steps
/// that were submitted together under that name.
pub fn of(job: Option<&str>, word: &str, found: Vec<DetachedStep>) -> Result<Vec<DetachedStep>> {
    if found[0].name() != word || found[0].id == word {
        return Ok(found);
    }
    Ok(around(&found[0], &find::all(job)?))
}

/// Returns the steps that were submitted together with `anchor` under the same name, as by one
/// loop, oldest first. `steps` are all the user's detached steps, oldest first. `anchor` is the
/// oldest unfinished step of its name or, if all have ended, the latest.
fn around(anchor: &DetachedStep, steps: &[DetachedStep]) -> Vec<DetachedStep> {
    let namesakes: Vec<&DetachedStep> =
        steps.iter().filter(|step| step.name() == anchor.name()).collect();
    let Some(mut first) = namesakes.iter().position(|step| step.id == anchor.id) else {
        return vec![anchor.clone()];
    };
    while first > 0 && are_from_one_loop(namesakes[first - 1], namesakes[first]) {
        first -= 1;
    }
    let batch_began = namesakes[first].folder.submitted_at();

    let mut batch = Vec::new();
    for (index, &step) in namesakes.iter().enumerate() {
        let is_in_batch = index >= first || step.folder.ended_at() > batch_began;
        if is_in_batch && !is_replaced(step, &namesakes[index + 1..]) {
            batch.push(step.clone());
        }
    }
    batch
}

fn are_from_one_loop(earlier: &DetachedStep, later: &DetachedStep) -> bool {
    match (earlier.folder.submitted_at(), later.folder.submitted_at()) {
        (Some(earlier), Some(later)) => later <= earlier + LOOP_GAP,
        _ => false,
    }
}

/// Whether one of `later_steps` is a rerun of `step`. A rerun that steprun refused replaces nothing.
fn is_replaced(step: &DetachedStep, later_steps: &[&DetachedStep]) -> bool {
    let Some((rerun_at, rerun)) = step.folder.rerun() else { return false };
    later_steps.iter().any(|later| {
        let invocation =
            later.submission.as_ref().and_then(|submission| submission.invocation.as_ref());
        invocation == Some(&rerun) && later.folder.submitted_at() >= Some(rerun_at)
    })
}
