//! What the kernel counted for a step. Any user may read it.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use cgroups_rs::fs::flat_keyed_to_hashmap;
use cgroups_rs::fs::memory::MemController;
use steprun_cgroup::CgroupPaths;
use steprun_plan::units::Bytes;

/// `None` where it did not count.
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
    /// For cgroups that have the step's memory limit themselves.
    pub(super) fn read(step: &CgroupPaths) -> Self {
        Self::read_with_limit(step, |cgroup| cgroup)
    }

    /// Slurm puts a step's memory limit on the parent of its tasks' cgroups.
    pub(super) fn read_slurm_task(task: &CgroupPaths) -> Self {
        Self::read_with_limit(task, |cgroup| cgroup.parent().unwrap_or(cgroup))
    }

    /// `limited` leads from the memory cgroup of `step` to the cgroup that has the limit.
    fn read_with_limit(step: &CgroupPaths, limited: fn(&Path) -> &Path) -> Self {
        let microseconds = step.v2.as_ref().and_then(|it| field(it, "cpu.stat", "usage_usec"));
        let cpu_time = microseconds.map(Duration::from_micros);
        let is_v2 = step.v1_memory.is_none();
        let events = if is_v2 { "memory.events" } else { "memory.oom_control" };
        let counted = |cgroup| Some((cgroup, field(cgroup, events, "oom_kill")?));
        let Some((cgroup, kills)) =
            step.v1_memory.as_deref().or(step.v2.as_deref()).and_then(counted)
        else {
            return Self { cpu_time, ..Self::default() };
        };
        let cgroup = limited(cgroup);
        let memory = MemController::new(cgroup.into(), cgroup.into(), is_v2);
        let stat = memory.memory_stat();
        let met_own_limit = (kills > 0).then(|| match is_v2 {
            true => field(cgroup, events, "oom") > Some(0),
            false => stat.fail_cnt + memory.memswap().fail_cnt > 0,
        });
        // It gives 0 for a file that this kernel lacks.
        let peak_memory = Some(Bytes(stat.max_usage_in_bytes)).filter(|peak| peak.0 > 0);
        Self { cpu_time, peak_memory, oom_kills: Some(kills), met_own_limit }
    }
}

fn field(cgroup: &Path, name: &str, key: &str) -> Option<u64> {
    let fields = flat_keyed_to_hashmap(File::open(cgroup.join(name)).ok()?).ok()?;
    fields.get(key).map(|&value| value as u64)
}
