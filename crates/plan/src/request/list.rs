//! Parses the lists in `map_*` and `mask_*` bindings, such as `--gpu-bind=map_gpu:0,1`. A list has
//! an entry for each task, and `*N` after an entry repeats it for N tasks.

use super::words::is_decimal;
use crate::limits::MAX_TASKS;
use crate::units::CpuSet;

const MAX_LIST_BYTES: usize = 1 << 20;

/// A `map_*` or `mask_*` list. Malformed entries are kept, so that they can be reported together
/// with the entries that do not fit the step.
#[derive(Clone, Debug, PartialEq)]
pub struct List {
    pub notation: Notation,
    /// The entries of the `map_*` or `mask_*` list, of which there is at least one.
    pub entries: Vec<ListEntry>,
}

/// How the entries of a `map_*` or `mask_*` list are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notation {
    /// Each entry of a `map_*` list is one number, in decimal or, after `0x`, in hexadecimal.
    Map,
    /// Each entry of a list such as `mask_cpu` is a hexadecimal bit mask, with or without `0x`.
    Mask,
    /// Each entry of a `mask_gpu` list is a hexadecimal bit mask. A mask that would mean something
    /// else in decimal, such as `10`, must start with `0x`.
    GpuMask,
}

/// One comma-separated entry of a `map_*` or `mask_*` list.
#[derive(Clone, Debug, PartialEq)]
pub struct ListEntry {
    /// The CPUs, GPUs or NUMA nodes that this entry of a map or mask names, ascending, or why the
    /// entry is malformed.
    pub members: Result<Vec<usize>, String>,
    /// The rank of the first task that this entry of a `map_*` or `mask_*` list applies to.
    pub task: usize,
    /// How many consecutive tasks this entry of a `map_*` or `mask_*` list applies to.
    pub repeat: usize,
}

impl List {
    /// Parses the list of a `map_*` or `mask_*` binding. Only a list that is too long is an error;
    /// a malformed entry is kept.
    pub fn parse(text: &str, notation: Notation) -> Result<Self, String> {
        if text.len() > MAX_LIST_BYTES || text.split(',').count() > MAX_TASKS {
            return Err(format!("the limit is {MAX_TASKS} entries in {MAX_LIST_BYTES} bytes"));
        }
        let mut entries = Vec::new();
        let mut task = 0;
        for entry in text.split(',') {
            let (value, repeat) = entry.split_once('*').unwrap_or((entry, "1"));
            let (members, repeat) = match parse_repeat_count(repeat.trim()) {
                Ok(repeat) => (parse_members(value.trim(), notation), repeat),
                Err(fault) => (Err(fault), 1),
            };
            entries.push(ListEntry { members, task, repeat });
            task += repeat;
        }
        Ok(Self { notation, entries })
    }

    /// Given a value for each entry of this map or mask, returns the value for each of `tasks`
    /// tasks. A list that is too short wraps around.
    pub fn spread<T: Clone>(&self, values: &[T], tasks: usize) -> Vec<T> {
        let repeated = self
            .entries
            .iter()
            .zip(values)
            .flat_map(|(entry, value)| std::iter::repeat_n(value, entry.repeat));
        repeated.cycle().take(tasks).cloned().collect()
    }
}

fn parse_repeat_count(text: &str) -> Result<usize, String> {
    match text.parse() {
        _ if !is_decimal(text) => Err(format!("\"*{text}\" is not a repeat count")),
        Ok(0) => Err("*0 repeats the entry for no task".into()),
        Ok(repeat) if repeat <= MAX_TASKS => Ok(repeat),
        _ => Err(format!("*{text} is past the limit of {MAX_TASKS} tasks")),
    }
}

fn parse_members(text: &str, notation: Notation) -> Result<Vec<usize>, String> {
    if text.is_empty() {
        return Err("it is empty".into());
    }
    match notation {
        Notation::Map => parse_number(text).map(|index| vec![index]),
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

fn parse_number(text: &str) -> Result<usize, String> {
    let hex = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    let (digits, radix) = hex.map_or((text, 10), |digits| (digits, 16));
    if digits.is_empty() || !digits.chars().all(|digit| digit.is_digit(radix)) {
        return Err(format!("\"{text}\" is not a number"));
    }
    let index = usize::from_str_radix(digits, radix);
    index.map_err(|_| format!("{text} is out of range on any node"))
}
