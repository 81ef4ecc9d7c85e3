//! How the figures of usage reports are worked out and written.

use steprun_ledger::{EndedBy, Usage};
use steprun_plan::units::Bytes;

pub const UNKNOWN: &str = "unknown";

/// One line of a report's block.
pub fn labelled(label: &str, value: &str) -> String {
    format!("  {label:<7} {value}\n")
}

/// `0`, or `143 (cancelled)`.
pub fn status(usage: &Usage) -> String {
    match usage.ended_by {
        Some(cause) => format!("{} ({})", usage.status, ending(cause)),
        None => usage.status.to_string(),
    }
}

/// `0:93% 1:0%`, by node index.
pub fn gpu_loads(usage: &Usage) -> String {
    if usage.gpus.is_empty() {
        return "-".into();
    }
    let loads = usage.gpus.iter().map(|gpu| format!("{}:{}", gpu.index, percent(gpu.busy)));
    Vec::from_iter(loads).join(" ")
}

fn ending(cause: EndedBy) -> &'static str {
    match cause {
        EndedBy::Cancel => "cancelled",
        EndedBy::TimeLimit => "out of time",
        EndedBy::JobTimeLimit => "job out of time",
        EndedBy::Manager => "cancelled by the manager",
        EndedBy::Kill => "killed",
        EndedBy::Signal => "signalled",
    }
}

pub fn cpu_efficiency(usage: &Usage) -> Option<f64> {
    share(usage.cpu_seconds?, usage.seconds * usage.cpus as f64)
}

pub fn share(used: f64, had: f64) -> Option<f64> {
    (had > 0.0).then(|| (used / had).min(1.0))
}

pub fn percent(share: Option<f64>) -> String {
    share.map_or(UNKNOWN.into(), |share| format!("{:.0}%", share * 100.0))
}

pub fn size(bytes: Option<u64>) -> String {
    bytes.map_or(UNKNOWN.into(), |bytes| Bytes(bytes).rounded())
}

/// `0.25s`, `3m05s`, `26h03m`.
pub fn time(seconds: f64) -> String {
    match seconds as u64 {
        0..60 => format!("{}s", (seconds * 100.0).round() / 100.0),
        whole @ 60..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}
