//! The memory limit and CPU quota that cgroups put on this process, for the managers whose
//! variables do not state them.

use std::fs;
use std::path::{Path, PathBuf};

use steprun_plan::units::Bytes;

use super::grant::Fact;

const MOUNTS: &str = "/sys/fs/cgroup";

/// Cgroup v1 writes "no limit" as a number just under 2^63.
const NO_LIMIT: u64 = 1 << 62;

pub struct Cgroups {
    /// As `/proc/self/cgroup` gives them.
    memberships: String,
}

impl Cgroups {
    /// Ours, and all above them.
    pub fn ours() -> Self {
        Self { memberships: text_in("/proc/self/cgroup".as_ref()).unwrap_or_default() }
    }

    /// Only the top of what is mounted, which in a container is the container's own cgroup.
    pub fn topmost() -> Self {
        Self { memberships: "0::/\n1:cpu,memory:/".into() }
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.memberships.lines().filter_map(|line| line.splitn(3, ':').nth(2))
    }

    pub fn memory(&self) -> Option<Fact<Bytes>> {
        let unified = self.directories("").map(|cgroup| cgroup.join("memory.max"));
        let legacy = self.directories("memory").map(|cgroup| cgroup.join("memory.limit_in_bytes"));
        let limits = unified.chain(legacy).filter_map(|file| {
            let bytes = *numbers_in(&file)?.first().filter(|bytes| **bytes < NO_LIMIT)?;
            Some(Fact::new(Bytes(bytes), file.to_string_lossy()))
        });
        limits.min_by_key(|limit| limit.value)
    }

    /// The quota in CPUs, rounded up.
    pub fn cpu_count(&self) -> Option<Fact<usize>> {
        let unified = self.directories("").filter_map(|cgroup| {
            let file = cgroup.join("cpu.max");
            Some((numbers_in(&file)?, file))
        });
        let legacy = self.directories("cpu").filter_map(|cgroup| {
            let file = cgroup.join("cpu.cfs_quota_us");
            let both = [numbers_in(&file)?, numbers_in(&cgroup.join("cpu.cfs_period_us"))?];
            Some((both.concat(), file))
        });
        let counts = unified.chain(legacy).filter_map(|(numbers, file)| match numbers[..] {
            [quota, period] if period > 0 => {
                Some(Fact::new(quota.div_ceil(period) as usize, file.to_string_lossy()))
            }
            _ => None,
        });
        counts.min_by_key(|count| count.value)
    }

    /// In the v1 hierarchy of this controller, or with no name, in the v2 hierarchy.
    fn directories(&self, controller: &'static str) -> impl Iterator<Item = PathBuf> {
        let path = self.memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        });
        let levels = path.map(|path| Path::new(path.trim_start_matches('/')).ancestors());
        levels.into_iter().flatten().map(move |at| Path::new(MOUNTS).join(controller).join(at))
    }
}

/// `None` for a missing file, and for `max` and `-1`, which set no limit.
fn numbers_in(file: &Path) -> Option<Vec<u64>> {
    text_in(file)?.split_whitespace().map(|word| word.parse().ok()).collect()
}

/// A fuzzer's finding must not depend on the machine that it was made on, so it gives each
/// file as a variable.
fn text_in(file: &Path) -> Option<String> {
    if cfg!(fuzzing) {
        std::env::var(file.file_name()?).ok()
    } else {
        fs::read_to_string(file).ok()
    }
}
