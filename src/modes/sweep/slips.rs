//! Notices about a sweep that is valid as it is written, but is probably not what its user meant.

use steprun_plan::message::{Notice, printable};

use super::items::Items;
use super::placeholders::words_with_placeholders;
use crate::spec::StepSpec;

/// Returns the notices to print before the sweep's first item starts.
pub fn notices(spec: &StepSpec, items: &Items) -> Vec<Notice> {
    let mut notices: Vec<Notice> =
        spec.sweep.param.iter().filter_map(|flag| odd_list(flag)).collect();
    notices.extend(unused_parameters(spec, items));
    if spec.sweep.lines_are_commands {
        notices.extend(line_that_picks_gpus(items));
    }
    notices
}

/// Warns of a `--param` whose values are listed as in Python or a shell. A list that has double quotes
/// gets no warning, since quotes are the way to say that a value is meant as it is.
fn odd_list(flag: &str) -> Option<Notice> {
    let (name, list) = flag.split_once('=')?;
    if list.contains('"') {
        return None;
    }
    let advice = if list.starts_with('[') && list.ends_with(']') && list.contains(',') {
        "the brackets are part of the first and last values; write a list as 0.1,0.01"
    } else if list.contains(", ") {
        "a space after a comma is part of the next value; write a list as 0.1,0.01"
    } else if list.split(',').any(is_range_with_dots) {
        "a range with two dots is taken as one value; write a range as 1-10"
    } else {
        return None;
    };
    Some(Notice::warning(format!("--param {}: {advice}", printable(name))))
}

fn is_range_with_dots(value: &str) -> bool {
    let Some((first, last)) = value.split_once("..") else { return false };
    first.parse::<u64>().is_ok() && last.parse::<u64>().is_ok()
}

/// Notes that nothing on a grid's command line uses a parameter, as when the user has written `$lr`
/// for `{lr}` and the shell has removed it.
fn unused_parameters(spec: &StepSpec, items: &Items) -> Option<Notice> {
    if !items.is_grid() || spec.command.is_empty() {
        return None;
    }
    let marks = items.iter().next()?.placeholders(spec.sweep.placeholder.as_deref());
    for word in words_with_placeholders(spec) {
        if marks.occur_in(&word) || word.to_string_lossy().contains("STEPRUN_") {
            return None;
        }
    }
    let first = marks.all().first()?;
    let mark = printable(&first.mark);
    Some(Notice::note(format!(
        "no word of the command has a placeholder such as {mark}, so the items get their values \
         only in variables such as {}",
        first.variable
    )))
}

/// Warns of the first line in a file of commands that sets `CUDA_VISIBLE_DEVICES`, as a
/// line does that was written for a machine with no queue.
fn line_that_picks_gpus(items: &Items) -> Option<Notice> {
    let item = items.iter().find(|item| picks_gpus(&item.text().to_string_lossy()))?;
    Some(Notice::warning(format!(
        "{} sets CUDA_VISIBLE_DEVICES, so it may use a GPU that another step holds; \
         leave that out, and give steprun -G1",
        item.public_label()
    )))
}

/// Whether a shell command sets `CUDA_VISIBLE_DEVICES` to GPUs that it names by number.
fn picks_gpus(line: &str) -> bool {
    let Some((_, value)) = line.split_once("CUDA_VISIBLE_DEVICES=") else { return false };
    value.trim_start_matches(['"', '\'']).starts_with(|first: char| first.is_ascii_digit())
}
