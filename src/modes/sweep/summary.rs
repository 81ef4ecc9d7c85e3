//! What a sweep prints when it ends: how many items are done, which failed, and how to go on.

use std::time::Duration;

use steprun_plan::message::{Notice, counted, ranges};

use super::tally::Tally;
use crate::render::usage::time;
use crate::spec::ItemContent;

/// How many failed items have their line or parameters printed in a sweep's final summary.
const MAX_QUOTED_ITEMS: usize = 10;

/// Returns the lines that a sweep prints when it ends. A sweep whose items have all succeeded says
/// so only if it `is_watched` on a terminal or in a log, or had nothing left to do.
pub fn summarise(
    tally: &Tally,
    sweep_id: &str,
    elapsed: Duration,
    is_watched: bool,
) -> Vec<Notice> {
    let mut notices = Vec::new();
    if !tally.with_killed_leftovers.is_empty() {
        notices.push(Notice::warning(format!(
            "sweep {sweep_id}: what {} left running was ended after --grace, so its work may be \
             unfinished",
            name_items(tally, &tally.with_killed_leftovers)
        )));
    }
    let progress = &tally.progress;
    let items = counted(progress.items, "item");
    let mut headline = format!("sweep {sweep_id}: {} of {items} done", progress.done);
    if progress.done == progress.items {
        if is_watched || progress.done == progress.done_before {
            notices.push(Notice::note(format!("{headline}, in {}", time(elapsed.as_secs_f64()))));
        }
        return notices;
    }
    if !tally.failed.is_empty() {
        headline += &format!("; {} failed", name_items(tally, &tally.failed));
    }
    notices.push(Notice::warning(headline));
    for position in sorted_by_index(tally, &tally.failed).into_iter().take(MAX_QUOTED_ITEMS) {
        let item = tally.items.values(position);
        if !matches!(item.content, ItemContent::Number) {
            notices.push(Notice::warning(item.label()));
        }
    }
    notices.push(Notice::warning(how_to_go_on(tally)));
    notices
}

fn how_to_go_on(tally: &Tally) -> String {
    if tally.log.is_some() {
        return "to run the rest, give the same command with --resume".into();
    }
    let not_done: Vec<usize> = (0..tally.done.len()).filter(|&at| !tally.done[at]).collect();
    let mut advice = format!("to run the rest, give --array={}", index_ranges(tally, &not_done));
    if let Some(limit) = tally.items.most_at_once {
        advice += &format!("%{limit}");
    }
    advice
}

/// Names the items at these positions in a sweep's list, as in "item 3" or "lines 3-4,6".
/// `positions` must not be empty.
fn name_items(tally: &Tally, positions: &[usize]) -> String {
    let noun = tally.items.values(positions[0]).noun();
    let plural = if positions.len() == 1 { "" } else { "s" };
    format!("{noun}{plural} {}", index_ranges(tally, positions))
}

fn index_ranges(tally: &Tally, positions: &[usize]) -> String {
    let sorted = sorted_by_index(tally, positions);
    ranges(sorted.into_iter().map(|position| tally.items.index(position) as usize))
}

fn sorted_by_index(tally: &Tally, positions: &[usize]) -> Vec<usize> {
    let mut sorted = positions.to_vec();
    sorted.sort_unstable_by_key(|&position| tally.items.index(position));
    sorted
}
