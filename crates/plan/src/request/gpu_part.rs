//! Parses the flags that ask for part of a GPU, or for GPUs by index: `--gpu-memory`,
//! `--gres=gpu:0.25` and `--gpu-list`.

use super::words::is_decimal;
use crate::limits::MAX_GPUS;
use crate::node::NodeIndex;
use crate::units::{Bytes, CpuSet};

/// How much of each GPU's memory a step reserves, when it shares its GPUs with other steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuPart {
    /// A fixed amount of GPU memory, from `--gpu-memory`.
    Memory(Bytes),
    /// A fraction of the GPU's memory, as a numerator and a larger denominator.
    Fraction(u32, u32),
}

impl GpuPart {
    /// Returns how many bytes this share of a GPU's memory comes to on a GPU of the given size. A
    /// fraction is rounded down, so that four quarters fit on one GPU.
    pub fn of(self, size: Bytes) -> Bytes {
        match self {
            Self::Memory(amount) => amount,
            Self::Fraction(numerator, denominator) => {
                let bytes = u128::from(size.0) * u128::from(numerator) / u128::from(denominator);
                Bytes(bytes.max(1) as u64)
            }
        }
    }
}

/// Parses the value of `--gpu-memory`.
pub fn parse_memory(text: &str) -> Result<GpuPart, String> {
    // A number with no unit is in megabytes, as in Slurm's sizes. A CUDA context alone takes a few
    // hundred megabytes, so a smaller number was meant as gigabytes.
    if let Ok(number @ 1..=255) = text.parse::<u32>() {
        return Err(format!("with no unit, that is only {number} megabytes; write {number}G"));
    }
    match text.parse()? {
        Bytes(0) => Err("a part of a GPU cannot be empty; for no GPU, write --gres=none".into()),
        amount => Ok(GpuPart::Memory(amount)),
    }
}

/// Whether `text` is written as a fraction, such as `0.25`, `1/4` or `25%`, whatever its value.
pub fn is_fraction(text: &str) -> bool {
    text.split_once(['.', '/', '%'])
        .is_some_and(|(before, after)| is_decimal(&format!("{before}{after}")))
}

/// Parses a fraction of a GPU, such as `0.25`, `1/4` or `25%`, which must be between 0 and 1.
pub fn parse_fraction(text: &str) -> Result<GpuPart, String> {
    match numerator_and_denominator(text) {
        Some((numerator, denominator)) if 0 < numerator && numerator < denominator => {
            Ok(GpuPart::Fraction(numerator, denominator))
        }
        _ => {
            Err("a part of a GPU is between 0 and 1, with up to 9 digits; write whole GPUs as 2"
                .into())
        }
    }
}

fn numerator_and_denominator(text: &str) -> Option<(u32, u32)> {
    if let Some((whole, decimals)) = text.split_once('.') {
        let numerator = format!("{whole}{decimals}").parse().ok()?;
        Some((numerator, 10u32.checked_pow(decimals.len() as u32)?))
    } else if let Some((numerator, denominator)) = text.split_once('/') {
        Some((numerator.parse().ok()?, denominator.parse().ok()?))
    } else {
        Some((text.strip_suffix('%')?.parse().ok()?, 100))
    }
}

/// Parses the value of `--gpu-list`, such as `2,3` or `0-3`, into ascending GPU indices.
pub fn parse_list(text: &str) -> Result<Vec<NodeIndex>, String> {
    // A list of GPUs is written in the same way as the kernel's lists of CPUs.
    match text.parse::<CpuSet>() {
        Ok(indices) if !indices.is_empty() && indices.iter().all(|index| index < MAX_GPUS) => {
            Ok(indices.iter().map(NodeIndex).collect())
        }
        _ => Err("write the GPUs' node indices, as in 2,3 or 0-3".into()),
    }
}
