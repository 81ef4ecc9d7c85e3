//! Part of a GPU, and GPUs by index: `--gpu-memory`, `--gres=gpu:0.25` and `--gpu-list`.

use super::words::is_decimal;
use crate::limits::MAX_GPUS;
use crate::node::NodeIndex;
use crate::units::{Bytes, CpuSet};

/// How much of each of its GPUs' memory a step holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuPart {
    Memory(Bytes),
    /// The first number over the second, which is larger.
    Fraction(u32, u32),
}

impl GpuPart {
    /// On a GPU of this size. A fraction is rounded down, so that four quarters fit.
    pub fn of(self, size: Bytes) -> Bytes {
        match self {
            Self::Memory(amount) => amount,
            Self::Fraction(some, all) => {
                Bytes((u128::from(size.0) * u128::from(some) / u128::from(all)).max(1) as u64)
            }
        }
    }
}

pub fn memory(text: &str) -> Result<GpuPart, String> {
    match text.parse()? {
        Bytes(0) => Err("a part cannot be empty; for no GPU, write --gres=none".into()),
        amount => Ok(GpuPart::Memory(amount)),
    }
}

/// `0.25`, `1/4` or `25%`. `None` for anything that is not written as a fraction.
pub fn fraction(text: &str) -> Option<Result<GpuPart, String>> {
    let (at, sign) = text.char_indices().find(|(_, sign)| "./%".contains(*sign))?;
    let (first, second) = (&text[..at], &text[at + 1..]);
    if !is_decimal(&format!("{first}{second}")) {
        return None;
    }
    let numbers = match sign {
        '.' => format!("{first}{second}").parse().ok().zip(10u32.checked_pow(second.len() as u32)),
        '/' => first.parse().ok().zip(second.parse().ok()),
        _ => first.parse().ok().zip(second.is_empty().then_some(100)),
    };
    let numbers = numbers.filter(|&(some, all)| 0 < some && some < all);
    let cause = "a part of a GPU is between 0 and 1, with up to 9 digits; write whole GPUs as 2";
    Some(numbers.map(|(some, all)| GpuPart::Fraction(some, all)).ok_or(cause.into()))
}

/// `2,3` or `0-3`, ascending.
pub fn list(text: &str) -> Result<Vec<NodeIndex>, String> {
    let set = text.parse::<CpuSet>().ok().filter(|it| it.first().is_some());
    let set = set.filter(|it| it.iter().all(|index| index < MAX_GPUS));
    let set = set.ok_or("write the GPUs' node indices, as in 2,3 or 0-3")?;
    Ok(set.iter().map(NodeIndex).collect())
}
