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
    /// At any limit: the step's, its job's or the node's.
    pub oom_kills: Option<u64>,
    /// Only asked after such a kill.
    pub met_own_limit: Option<bool>,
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
        let oom_kills = memory.and_then(|cgroup| files::field(cgroup, events, "oom_kill"));
        let met_limit = |cgroup| match legacy_memory {
            Some(_) => ["memory.failcnt", "memory.memsw.failcnt"]
                .iter()
                .any(|name| files::read(cgroup, name).is_ok_and(|count| count != "0")),
            None => files::field(cgroup, events, "oom") > Some(0),
        };
        Self {
            cpu_time: microseconds.map(Duration::from_micros),
            peak_memory: peak.map(Bytes),
            oom_kills,
            met_own_limit: memory.filter(|_| oom_kills > Some(0)).map(met_limit),
        }
    }
}
