//! What a sweep says at its end.

use std::time::Duration;

use steprun_plan::message::{Notice, counted, ranges};

use super::coordinator::Coordinator;
use super::items::Items;
use super::tally::Tally;
use crate::render::logger::Logger;
use crate::render::usage::time;

/// How many failed lines are printed whole.
const MAX_QUOTED: usize = 10;

/// A sweep that has gone well says so only if it `is_watched`, or had nothing left to do.
pub fn say(sweep: &Coordinator, id: &str, elapsed: Duration, is_watched: bool, logger: Logger) {
    let Tally { progress, items, failed, with_killed_leftovers, .. } = &sweep.tally;
    if !with_killed_leftovers.is_empty() {
        logger.say(&Notice::warning(format!(
            "sweep {id}: what {} left running was ended after --grace, so its work may be unfinished",
            named(items, with_killed_leftovers)
        )));
    }
    let done = format!("sweep {id}: {} of {} done", progress.done, counted(progress.items, "item"));
    if progress.done == progress.items {
        if is_watched || progress.done == progress.done_before {
            logger.say(&Notice::note(format!("{done}, in {}", time(elapsed.as_secs_f64()))));
        }
        return;
    }
    if !sweep.is_sound && failed.is_empty() {
        return;
    }
    if failed.is_empty() {
        logger.say(&Notice::warning(done));
    } else {
        logger.say(&Notice::warning(format!("{done}; {} failed", named(items, failed))));
    }
    if items.are_lines() {
        for index in sorted_indices(items, failed).into_iter().take(MAX_QUOTED) {
            let text = items.text(index as u32);
            logger.say(&Notice::warning(format!("line {index}: {:.200}", text.to_string_lossy())));
        }
    }
    logger.say(&Notice::warning(how_to_go_on(&sweep.tally)));
}

fn how_to_go_on(Tally { items, log, done, .. }: &Tally) -> String {
    if log.is_some() {
        return "to run the rest, give the same command with --resume".into();
    }
    let left = Vec::from_iter((0..done.len()).filter(|&position| !done[position]));
    let limit = items.most_at_once.map(|most| format!("%{most}")).unwrap_or_default();
    format!("to run the rest, give --array={}{limit}", ranges(sorted_indices(items, &left)))
}

/// Names the items at these positions, as in "item 3" or "lines 3-4,6".
fn named(items: &Items, positions: &[usize]) -> String {
    let noun = if items.are_lines() { "line" } else { "item" };
    let plural = if positions.len() == 1 { "" } else { "s" };
    format!("{noun}{plural} {}", ranges(sorted_indices(items, positions)))
}

fn sorted_indices(items: &Items, positions: &[usize]) -> Vec<usize> {
    let mut indices = Vec::from_iter(positions.iter().map(|&at| items.indices[at] as usize));
    indices.sort_unstable();
    indices
}
