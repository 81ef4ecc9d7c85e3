//! The value of `--array`, which is read as `sbatch` reads it.

use steprun_plan::message::Refusal;

use super::MAX_ITEMS;

const REMEDY: &str = "write indices and ranges, as in 1-40, 0,8-20:4 or 1-40%4";

/// A parsed `--array=INDICES%N`.
#[derive(Default)]
pub struct Array {
    /// The indices of `--array` in ascending order, each once. `None` for `--array=%N`.
    pub indices: Option<Vec<u32>>,
    /// How many items may run at once: the `N` of `--array=...%N`. As for `sbatch`, `%0` is no
    /// limit.
    pub most_at_once: Option<usize>,
}

impl Array {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        parse_array(text).map_err(|cause| {
            Refusal::bad_flag(format!("--array={text:.80}: {cause}")).remedy(REMEDY)
        })
    }
}

/// The refusal of `--array=%N` in a sweep that has no other source of items.
pub fn has_only_a_limit() -> Refusal {
    Refusal::bad_flag("--array has a limit, but it has no index").remedy(REMEDY)
}

fn parse_array(text: &str) -> Result<Array, String> {
    let Some((list, limit)) = text.split_once('%') else {
        return Ok(Array { indices: Some(parse_indices(text)?), most_at_once: None });
    };
    let most_at_once = match parse_number(limit)? {
        0 => None,
        limit => Some(limit as usize),
    };
    let indices = if list.is_empty() { None } else { Some(parse_indices(list)?) };
    Ok(Array { indices, most_at_once })
}

fn parse_indices(list: &str) -> Result<Vec<u32>, String> {
    let inside_brackets = list.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let mut indices = Vec::new();
    for entry in inside_brackets.unwrap_or(list).split(',') {
        let (range, stride) = entry.split_once(':').unwrap_or((entry, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first = parse_number(first)?;
        let last = parse_number(last)?;
        let stride = parse_number(stride)? as usize;
        if first > last || stride == 0 {
            return Err(format!("{entry} has no index"));
        }
        if indices.len() + (last - first) as usize / stride >= MAX_ITEMS {
            return Err(format!("the limit is {MAX_ITEMS} items"));
        }
        indices.extend((first..=last).step_by(stride));
    }
    indices.sort_unstable();
    indices.dedup();
    Ok(indices)
}

fn parse_number(word: &str) -> Result<u32, String> {
    match word.trim().parse() {
        Ok(number) if !word.contains('+') => Ok(number),
        _ => Err(format!("\"{word:.20}\" is not a number up to {}", u32::MAX)),
    }
}
