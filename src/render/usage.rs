//! The figures and table cells that all usage reports share.

use chrono::{DateTime, Local};
use steprun_ledger::{EndedBy, Usage};
use steprun_plan::message::ranges;
use steprun_plan::units::Bytes;

/// The word that a report prints for a figure that could not be measured.
pub const UNKNOWN: &str = "unknown";

/// The titles of the table columns for what a step had and used, which [`cells`] fills.
pub const COLUMNS: [&str; 6] = ["STATUS", "TIME", "CPUS", "CPU USE", "PEAK MEM", "GPU USE"];

/// Returns a step's table cells for the titles in [`COLUMNS`].
pub fn cells(usage: &Usage) -> [String; 6] {
    [
        status(usage),
        time(usage.seconds),
        usage.cpus.to_string(),
        percent(cpu_efficiency(usage)),
        size(usage.peak_memory_bytes),
        gpu_loads(usage),
    ]
}

/// Puts groups of table cells side by side in one row, which must come to exactly `N` cells.
pub fn joined<Cell: Clone, const N: usize>(groups: &[&[Cell]]) -> [Cell; N] {
    let cells = groups.concat();
    debug_assert_eq!(cells.len(), N);
    std::array::from_fn(|column| cells[column].clone())
}

/// Formats one indented line of a report, such as `  CPUs    had 16`.
pub fn labelled(label: &str, value: &str) -> String {
    format!("  {label:<7} {value}\n")
}

/// Formats a step's exit status with what ended the step, such as `0` or `143 (cancelled)`.
pub fn status(usage: &Usage) -> String {
    let cause = match usage.ended_by {
        None => return usage.status.to_string(),
        Some(EndedBy::Lost) => return "lost".into(),
        Some(EndedBy::Cancel) => "cancelled",
        Some(EndedBy::TimeLimit) => "out of time",
        Some(EndedBy::JobTimeLimit) => "job out of time",
        Some(EndedBy::Manager) => "cancelled by the manager",
        Some(EndedBy::Kill) => "killed",
        Some(EndedBy::Signal) => "signalled",
    };
    format!("{} ({cause})", usage.status)
}

/// Formats the load of each of a step's GPUs after its index on the node, such as `0:93% 1:0%`.
/// If no load was measured, the GPUs share one entry, such as `0-7:unknown`.
pub fn gpu_loads(usage: &Usage) -> String {
    if usage.gpus.is_empty() {
        return "-".into();
    }
    if usage.gpus.iter().all(|gpu| gpu.busy.is_none()) {
        return format!("{}:{UNKNOWN}", ranges(usage.gpus.iter().map(|gpu| gpu.index.0)));
    }
    let loads: Vec<String> =
        usage.gpus.iter().map(|gpu| format!("{}:{}", gpu.index, percent(gpu.busy))).collect();
    loads.join(" ")
}

/// Returns a step's CPU time as a share of its wall time on all of its CPUs.
pub fn cpu_efficiency(usage: &Usage) -> Option<f64> {
    share(usage.cpu_seconds?, usage.seconds * usage.cpus as f64)
}

/// Returns `used` divided by `had`, capped at 1. Returns `None` if `had` is zero.
pub fn share(used: f64, had: f64) -> Option<f64> {
    if had > 0.0 { Some((used / had).min(1.0)) } else { None }
}

/// Formats a share from 0 to 1 as a whole percentage.
pub fn percent(share: Option<f64>) -> String {
    share.map_or(UNKNOWN.into(), |share| format!("{:.0}%", share * 100.0))
}

/// Formats a number of bytes with a unit, such as `1.2G`.
pub fn size(bytes: Option<u64>) -> String {
    bytes.map_or(UNKNOWN.into(), |bytes| Bytes(bytes).rounded())
}

/// Formats a moment in the local time zone, such as `Jan 2 14:05`.
pub fn clock_time(seconds_since_1970: u64) -> String {
    let seconds = i64::try_from(seconds_since_1970).unwrap_or(i64::MAX);
    match DateTime::from_timestamp(seconds, 0) {
        Some(moment) => moment.with_timezone(&Local).format("%b %-d %H:%M").to_string(),
        None => UNKNOWN.into(),
    }
}

/// Formats a duration, such as `0.25s`, `3m05s` or `26h03m`.
pub fn time(seconds: f64) -> String {
    match seconds as u64 {
        0..60 => format!("{}s", (seconds * 100.0).round() / 100.0),
        whole @ 60..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}
