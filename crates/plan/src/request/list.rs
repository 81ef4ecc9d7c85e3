//! The `map_*` and `mask_*` lists: one entry for each task, where `*N` repeats an entry.

use super::words::is_decimal;
use crate::limits::MAX_TASKS;
use crate::units::CpuSet;

const MAX_LIST_BYTES: usize = 1 << 20;

/// A malformed entry is kept, so that it is reported together with those that do not fit the step.
#[derive(Clone, Debug, PartialEq)]
pub struct List {
    pub notation: Notation,
    /// Not empty.
    pub entries: Vec<Entry>,
}

/// How an entry is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notation {
    /// One number: decimal, or hex after `0x`.
    Map,
    /// Hex, with or without `0x`.
    Mask,
    /// The same, but digits that also read as another decimal number need the `0x`.
    GpuMask,
}

/// The text between two commas.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The numbers that it names, ascending, or what is wrong with it.
    pub members: Result<Vec<usize>, String>,
    /// The first task that it is for.
    pub task: usize,
    pub repeat: usize,
}

impl List {
    pub fn parse(text: &str, notation: Notation) -> Result<Self, String> {
        if text.len() > MAX_LIST_BYTES || text.split(',').count() > MAX_TASKS {
            return Err(format!("the limit is {MAX_TASKS} entries in {MAX_LIST_BYTES} bytes"));
        }
        let mut next_task = 0;
        let entry = |text: &str| {
            let (value, repeat) = text.split_once('*').unwrap_or((text, "1"));
            let (members, repeat) = match repeat_count(repeat.trim()) {
                Ok(repeat) => (members(value.trim(), notation), repeat),
                Err(fault) => (Err(fault), 1),
            };
            next_task += repeat;
            Entry { members, task: next_task - repeat, repeat }
        };
        Ok(Self { notation, entries: text.split(',').map(entry).collect() })
    }

    /// One of `values`, which match the entries, for each task. A short list wraps around.
    pub fn spread<T: Clone>(&self, values: &[T], tasks: usize) -> Vec<T> {
        let repeated = self
            .entries
            .iter()
            .zip(values)
            .flat_map(|(entry, value)| std::iter::repeat_n(value, entry.repeat));
        repeated.cycle().take(tasks).cloned().collect()
    }
}

fn repeat_count(text: &str) -> Result<usize, String> {
    match text.parse() {
        _ if !is_decimal(text) => Err(format!("\"*{text}\" is not a repeat count")),
        Ok(0) => Err("*0 repeats it for no task".into()),
        Ok(repeat) if repeat <= MAX_TASKS => Ok(repeat),
        _ => Err(format!("*{text} is past the limit of {MAX_TASKS} tasks")),
    }
}

fn members(text: &str, notation: Notation) -> Result<Vec<usize>, String> {
    if text.is_empty() {
        return Err("it is empty".into());
    }
    match notation {
        Notation::Map => index(text).map(|index| vec![index]),
        Notation::GpuMask if is_decimal(text) && text.trim_start_matches('0').len() > 1 => {
            let decimal = text.parse::<u128>().map(|mask| format!(" or 0x{mask:x}"));
            Err(format!(
                "{text} reads differently in hex and in decimal; write 0x{text}{}",
                decimal.unwrap_or_default()
            ))
        }
        Notation::Mask | Notation::GpuMask => Ok(CpuSet::from_mask(text)?.iter().collect()),
    }
}

fn index(text: &str) -> Result<usize, String> {
    let hex = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    let (digits, radix) = hex.map_or((text, 10), |digits| (digits, 16));
    if digits.is_empty() || !digits.chars().all(|digit| digit.is_digit(radix)) {
        return Err(format!("\"{text}\" is not a number"));
    }
    let index = usize::from_str_radix(digits, radix);
    index.map_err(|_| format!("{text} is out of range on any node"))
}
