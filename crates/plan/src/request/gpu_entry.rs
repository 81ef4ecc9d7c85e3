//! Parses Slurm's ways of writing a count of GPUs, for all of steprun's crates.
//!
//! | written by | example |
//! | --- | --- |
//! | `--gres` | `gpu`, `gpu:2`, `gpu:a100`, `gpu:a100:2` |
//! | `--gpus` and its relatives | `2`, `a100:2` |
//! | `--tres-per-task`, `sacct` | `gres/gpu=2`, `gres/gpu:a100=2` |
//! | Slurm before 23.02 | `gres:gpu:a100:2` |
//! | `scontrol --details show job` | `gpu:a100:2(IDX:0,3)` |

use std::fmt;

use super::gpu_part::is_fraction;
use super::words::{is_decimal, number};
use crate::limits::MAX_GPUS;

/// One entry of a list of GPUs, split into its type and its amount. Neither has been checked yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuEntry<'a> {
    /// The type of GPU as it was written, such as `a100`. `None` means any type.
    pub kind: Option<&'a str>,
    /// The number of GPUs as it was written in an entry such as `gpu:a100:2`, or `1` if the entry
    /// gives no number.
    pub amount: &'a str,
    /// Slurm's numbers for the GPUs, such as the `0,3` of `scontrol`'s `(IDX:0,3)`.
    pub indices: Option<&'a str>,
}

impl<'a> GpuEntry<'a> {
    /// Parses an entry that names its resource, such as `gpu:a100:2` or `gres/gpu=2`. Returns
    /// `None` if the entry is for another resource, such as `gres/gpumem=4`.
    pub fn parse(entry: &'a str) -> Option<Self> {
        let rest = strip_gpu_name(entry)?;
        let Some((before, last)) = rest.rsplit_once([':', '=']) else {
            return Some(Self::new(None, "1"));
        };
        if let Some(kind) = before.strip_prefix(':') {
            Some(Self::new(Some(kind), last))
        } else if rest.starts_with('=') || is_amount(last) {
            Some(Self::new(None, &rest[1..]))
        } else {
            Some(Self::new(Some(last), "1"))
        }
    }

    /// Parses `[TYPE:]N`, the form of `--gpus` and `SLURM_GPUS`, which does not name the resource.
    pub fn parse_unnamed(entry: &'a str) -> Self {
        match entry.rsplit_once(':') {
            Some((kind, amount)) => Self::new(Some(kind), amount),
            None => Self::new(None, entry),
        }
    }

    /// Returns the entries for GPUs in a comma-separated list that Slurm wrote, such as
    /// `cpu=2,gres/gpu=1` or `gpu:v100:2(IDX:0,2),nic:1(IDX:0)`. Other resources are skipped.
    pub fn all_in(list: &'a str) -> Vec<Self> {
        let mut entries = Vec::new();
        for text in split_outside_parentheses(list) {
            let (text, indices) = match text.trim().split_once("(IDX:") {
                Some((text, indices)) => (text, Some(indices.trim_end_matches(')'))),
                None => (text.trim(), None),
            };
            if let Some(entry) = Self::parse(text) {
                entries.push(Self { indices, ..entry });
            }
        }
        entries
    }

    /// Returns the amount in an entry such as `gpu:a100:2` as a whole number of GPUs, or a message
    /// that says why it is not one.
    pub fn count(&self) -> Result<usize, String> {
        number(self.amount, "GPUs", usize::MAX)
    }

    /// Returns the amount in an entry such as `gpu:a100:2` as a whole number of GPUs, or an error
    /// if it is no such number or is more than one node could have.
    pub(super) fn count_within_limit(&self) -> Result<usize, String> {
        number(self.amount, "GPUs", MAX_GPUS)
    }

    /// Whether the amount is the word `all`, as in `--gres=gpu:all`.
    pub fn is_all(&self) -> bool {
        self.amount.eq_ignore_ascii_case("all")
    }

    fn new(kind: Option<&'a str>, amount: &'a str) -> Self {
        Self { kind, amount, indices: None }
    }
}

/// Writes a GPU entry as `[TYPE:]N`, the form that `--gpus-per-task` takes.
impl fmt::Display for GpuEntry<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Some(kind) => write!(f, "{kind}:{}", self.amount),
            None => f.write_str(self.amount),
        }
    }
}

/// Returns what follows `gpu`, `gres/gpu` or `gres:gpu` in an entry of a GRES or TRES list, with
/// its leading `:` or `=`. Returns `None` if the entry is for another resource.
pub fn strip_gpu_name(entry: &str) -> Option<&str> {
    let name = entry.strip_prefix("gres/").or(entry.strip_prefix("gres:")).unwrap_or(entry);
    let rest = name.strip_prefix("gpu")?;
    if rest.is_empty() || rest.starts_with([':', '=']) { Some(rest) } else { None }
}

/// Whether the `X` of `gpu:X` is an amount, and not a type. The first character does not tell,
/// because types such as `1g.5gb` and `2080ti` begin with a digit too.
fn is_amount(word: &str) -> bool {
    let digits = word.trim_start_matches('-').trim_end_matches(['k', 'K']);
    is_decimal(digits) || is_fraction(word) || word.eq_ignore_ascii_case("all")
}

/// Splits a list at its commas, except those inside parentheses, as in `(IDX:0,2)`.
fn split_outside_parentheses(list: &str) -> Vec<&str> {
    let mut pieces = Vec::new();
    let mut start = 0;
    let mut is_inside = false;
    for (position, character) in list.char_indices() {
        match character {
            '(' => is_inside = true,
            ')' => is_inside = false,
            ',' if !is_inside => {
                pieces.push(&list[start..position]);
                start = position + 1;
            }
            _ => {}
        }
    }
    pieces.push(&list[start..]);
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_slurms_gives_its_type_and_count() {
        for (text, kind, count) in [
            ("gpu", None, 1),
            ("gpu:2", None, 2),
            ("gpu:1k", None, 1024),
            ("gpu:a100", Some("a100"), 1),
            ("gpu:2080ti", Some("2080ti"), 1),
            ("gpu:1g.5gb:3", Some("1g.5gb"), 3),
            ("gres/gpu=4096", None, 4096),
            ("gres/gpu:a100=2", Some("a100"), 2),
            ("gres:gpu:A100:2", Some("A100"), 2),
        ] {
            let entry = GpuEntry::parse(text).unwrap();
            assert_eq!((entry.kind, entry.count()), (kind, Ok(count)), "{text}");
        }
        for other in ["gres/gpumem=4", "gpus:2", "shard:2", "cpu=2", ""] {
            assert_eq!(GpuEntry::parse(other), None, "{other}");
        }
    }

    #[test]
    fn a_list_from_scontrol_keeps_each_entrys_indices() {
        let list = "gpu:v100:2(IDX:0,2),nic:2(IDX:0-1),gpu:(null):1(IDX:3),gpu:0(IDX:)";
        let entries = GpuEntry::all_in(list);
        let counts: Vec<String> = entries.iter().map(GpuEntry::to_string).collect();
        let indices: Vec<Option<&str>> = entries.iter().map(|entry| entry.indices).collect();
        assert_eq!(counts, ["v100:2", "(null):1", "0"]);
        assert_eq!(indices, [Some("0,2"), Some("3"), Some("")]);
    }
}
