//! What the kernel counted for a step. Any user may read it.

use std::path::Path;
use std::time::Duration;

use super::files;
use crate::units::Bytes;

/// What the kernel counted; `None` where it did not.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    pub cpu_time: Option<Duration>,
    pub peak_memory: Option<Bytes>,
    pub oom_kills: Option<u64>,
}

impl Counters {
    pub(super) fn read(unified: Option<&Path>, legacy_memory: Option<&Path>) -> Self {
        let (memory, peak, events) = match legacy_memory {
            Some(_) => (legacy_memory, "memory.max_usage_in_bytes", "memory.oom_control"),
            None => (unified, "memory.peak", "memory.events"),
        };
        let microseconds =
            unified.and_then(|cgroup| files::field(cgroup, "cpu.stat", "usage_usec"));
        let peak = memory.and_then(|cgroup| files::read(cgroup, peak).ok()?.parse().ok());
        Self {
            cpu_time: microseconds.map(Duration::from_micros),
            peak_memory: peak.map(Bytes),
            oom_kills: memory.and_then(|cgroup| files::field(cgroup, events, "oom_kill")),
        }
    }
}
