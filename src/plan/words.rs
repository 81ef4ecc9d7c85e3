//! Phrases that the stages' messages share.

use std::fmt::Display;
use std::path::Path;

use crate::message::{Refusal, ranges};
use crate::node::NodeIndex;

/// `GPU 2`, `GPUs 0-3`, `no GPU`.
pub fn named(noun: &str, numbers: impl IntoIterator<Item = usize>) -> String {
    let numbers: Vec<usize> = numbers.into_iter().collect();
    match numbers.len() {
        0 => format!("no {noun}"),
        1 => format!("{noun} {}", numbers[0]),
        _ => format!("{noun}s {}", ranges(numbers)),
    }
}

pub fn named_gpus(gpus: &[NodeIndex]) -> String {
    named("GPU", gpus.iter().map(|gpu| gpu.0))
}

pub fn locked(flag: impl Display, key: &str, file: &Path) -> Refusal {
    Refusal::new(format!("{flag} would change {key}, which is locked by {}", file.display()))
        .remedy("drop the flag, or ask the site's admin")
}
