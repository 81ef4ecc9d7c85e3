//! Reads the limits that cgroups put on this process, and what the kernel has counted for a step. The
//! files are parsed by `cgroups-rs`.
//!
//! Making and changing cgroups is the work of the `steprun-cgroup` crate, which root also runs.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cgroups_rs::fs::cgroup::get_cgroups_relative_paths;
use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::memory::MemController;
use cgroups_rs::fs::{MaxValue, flat_keyed_to_hashmap, parse_max_value};
use steprun_plan::units::Bytes;

use crate::fact::Fact;

const MOUNT_POINT: &str = "/sys/fs/cgroup";

/// The controller name under which `/proc/self/cgroup` lists the cgroup v2 hierarchy.
const V2: &str = "";

/// Cgroup v1 writes "no memory limit" as a number just under 2^63.
const NO_LIMIT: i64 = 1 << 62;

/// A set of cgroups, one in each hierarchy. A job's memory and CPU limits are read from these
/// cgroups if the resource manager's variables do not state those limits.
pub(crate) struct Cgroups {
    /// The path of one cgroup in each cgroup hierarchy, keyed by controller name.
    paths: HashMap<String, String>,
}

impl Cgroups {
    /// Returns the cgroups that this process is in.
    pub fn of_this_process() -> Self {
        // What a fuzzer finds must not depend on the machine that the fuzzer runs on.
        if cfg!(fuzzing) {
            return Self { paths: HashMap::new() };
        }
        Self { paths: get_cgroups_relative_paths().unwrap_or_default() }
    }

    /// Returns the top cgroup of each mounted hierarchy. In a container that is the container's own
    /// cgroup.
    pub fn topmost() -> Self {
        if cfg!(fuzzing) {
            return Self { paths: HashMap::new() };
        }
        Self { paths: [V2, "cpu", "memory"].map(|name| (name.into(), "/".into())).into() }
    }

    /// Returns the cgroup's path within each hierarchy, as `/proc/self/cgroup` writes paths.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.paths.values().map(String::as_str)
    }

    /// Returns the tightest memory limit on these cgroups or on any cgroup above them.
    pub fn memory_limit(&self) -> Option<Fact<Bytes>> {
        let mut limits = Vec::new();
        for (controller, name) in [(V2, "memory.max"), ("memory", "memory.limit_in_bytes")] {
            for cgroup in self.with_ancestors(controller) {
                // Only the cgroup's file with the memory limit is read. The `MemController` of
                // `cgroups-rs` would read a dozen files for the same figure, and a launch in a
                // container would pay for that.
                let file = cgroup.join(name);
                if let Ok(text) = fs::read_to_string(&file)
                    && let Ok(MaxValue::Value(bytes @ 0..NO_LIMIT)) = parse_max_value(&text)
                {
                    limits.push(Fact::new(Bytes(bytes as u64), file.to_string_lossy()));
                }
            }
        }
        limits.into_iter().min_by_key(|limit| limit.value)
    }

    /// Returns the tightest CPU quota on these cgroups or above them, rounded up to whole CPUs.
    pub fn cpu_quota(&self) -> Option<Fact<usize>> {
        let mut quotas = Vec::new();
        for (controller, file) in [(V2, "cpu.max"), ("cpu", "cpu.cfs_quota_us")] {
            for cgroup in self.with_ancestors(controller) {
                if let Some(cpus) = quota_in_cpus(&cgroup, controller == V2) {
                    quotas.push(Fact::new(cpus, cgroup.join(file).to_string_lossy()));
                }
            }
        }
        quotas.into_iter().min_by_key(|quota| quota.value)
    }

    /// Returns the directory of the cgroup in one controller's hierarchy, then those above it.
    fn with_ancestors(&self, controller: &str) -> Vec<PathBuf> {
        let Some(path) = self.paths.get(controller) else { return Vec::new() };
        let hierarchy = Path::new(MOUNT_POINT).join(controller);
        let levels = Path::new(path.trim_start_matches('/')).ancestors();
        levels.map(|level| hierarchy.join(level)).collect()
    }
}

/// Returns how many CPUs' worth of time one cgroup may use, or `None` if it has no quota.
fn quota_in_cpus(cgroup: &Path, is_v2: bool) -> Option<usize> {
    let controller = CpuController::new(cgroup.into(), cgroup.into(), is_v2);
    // A cgroup with no quota has a quota of -1.
    let quota = u64::try_from(controller.cfs_quota().ok()?).ok()?;
    let period = controller.cfs_period().ok().filter(|&period| period > 0)?;
    Some(quota.div_ceil(period) as usize)
}

/// What the kernel counted for a step's cgroups. A field is `None` if the kernel did not count it.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    pub cpu_time: Option<Duration>,
    pub peak_memory: Option<Bytes>,
    /// How many of the step's processes the OOM killer ended, whether the memory that ran out was
    /// the step's, the job's or the node's.
    pub oom_kills: Option<u64>,
    /// Whether the step reached its own memory limit. This is read only after an OOM kill.
    pub met_own_limit: Option<bool>,
}

/// Which cgroup carries a step's memory limit.
#[derive(Clone, Copy)]
pub enum MemoryLimitOn {
    /// The step's memory limit is on the cgroup whose counters are read, as when steprun made the
    /// step's cgroups.
    SameCgroup,
    /// The step's memory limit is on the parent of the cgroup whose counters are read. Slurm limits
    /// the parent of its tasks' cgroups.
    Parent,
}

impl Counters {
    /// Reads the counters of a step, given its directories in the cgroup v2 hierarchy and in cgroup
    /// v1's memory hierarchy. Any user may read them.
    pub fn read(v2: Option<&Path>, v1_memory: Option<&Path>, limit: MemoryLimitOn) -> Self {
        let microseconds = v2.and_then(|cgroup| keyed_value(cgroup, "cpu.stat", "usage_usec"));
        let mut counters =
            Self { cpu_time: microseconds.map(Duration::from_micros), ..Self::default() };

        let Some(cgroup) = v1_memory.or(v2) else { return counters };
        let is_v2 = v1_memory.is_none();
        let events = if is_v2 { "memory.events" } else { "memory.oom_control" };
        let Some(kills) = keyed_value(cgroup, events, "oom_kill") else { return counters };
        counters.oom_kills = Some(kills);

        let limited = match limit {
            MemoryLimitOn::SameCgroup => cgroup,
            MemoryLimitOn::Parent => cgroup.parent().unwrap_or(cgroup),
        };
        let controller = MemController::new(limited.into(), limited.into(), is_v2);
        let memory = controller.memory_stat();
        // `cgroups-rs` gives 0 for the peak on a kernel that does not record peaks.
        if memory.max_usage_in_bytes > 0 {
            counters.peak_memory = Some(Bytes(memory.max_usage_in_bytes));
        }
        if kills > 0 {
            counters.met_own_limit = Some(if is_v2 {
                keyed_value(limited, events, "oom") > Some(0)
            } else {
                memory.fail_cnt + controller.memswap().fail_cnt > 0
            });
        }
        counters
    }
}

/// Returns the value of `key` in a cgroup's file of `key value` lines.
fn keyed_value(cgroup: &Path, file: &str, key: &str) -> Option<u64> {
    let values = flat_keyed_to_hashmap(File::open(cgroup.join(file)).ok()?).ok()?;
    values.get(key).map(|&value| value as u64)
}
