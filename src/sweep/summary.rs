//! What a sweep says at its end.

use std::time::Duration;

use steprun_plan::message::{Notice, counted, ranges};

use super::Sweep;
use crate::report::usage::time;

const MAX_NAMED: usize = 10;

/// A sweep that has gone well says so only if it `is_watched`.
pub fn say(sweep: &Sweep, elapsed: Duration, is_watched: bool) {
    let (Sweep { progress, items, .. }, logger) = (sweep, sweep.options.logger());
    let total = counted(progress.items, "item");
    let done = format!("sweep {}: {} of {total} done", sweep.ticket.step_id, progress.done);
    if progress.done == progress.items {
        if is_watched || progress.done == progress.done_before {
            logger.say(&Notice::note(format!("{done}, in {}", time(elapsed.as_secs_f64()))));
        }
        return;
    } else if !sweep.has_news && sweep.failed.is_empty() {
        return;
    }
    let index = |place: &usize| items.indices[*place] as usize;
    let mut failed = sweep.failed.clone();
    failed.sort_unstable();
    let noun = if items.are_lines() { "line" } else { "item" };
    let mut lines = vec![match failed.len() {
        0 => done,
        1 => format!("{done}; {noun} {} failed", index(&failed[0])),
        _ => format!("{done}; {noun}s {} failed", ranges(failed.iter().map(index))),
    }];
    for number in failed.iter().map(index).take(MAX_NAMED).filter(|_| items.are_lines()) {
        lines.push(format!("line {number}: {:.200}", items.text(number as u32).to_string_lossy()));
    }
    let left = (0..progress.items).filter(|&place| !sweep.done[place]);
    let limit = items.most_at_once.map(|most| format!("%{most}")).unwrap_or_default();
    lines.push(match sweep.log {
        Some(_) => "to run the rest, give the same command with --resume".into(),
        None => {
            format!("to run the rest, give --array={}{limit}", ranges(left.map(|it| index(&it))))
        }
    });
    lines.into_iter().for_each(|line| logger.say(&Notice::warning(line)));
}
