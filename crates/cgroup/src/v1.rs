//! Sets a step's limits on cgroup v1, where each controller has a hierarchy of its own.

use std::path::Path;

use anyhow::Result;

use crate::files::{self, read, write};
use crate::spec::list_within;
use crate::{CgroupSpec, Denied, obstacle};

/// The text of `devices.list` in a cgroup that allows every device that has not been denied.
pub const ALLOWS_BY_DEFAULT: &str = "a *:* rwm";

/// Gives `cgroup`, a new child of the cpuset `parent`, the CPUs and memory nodes of `spec`.
pub fn set_cpuset(parent: &Path, cgroup: &Path, spec: &CgroupSpec) -> Result<()> {
    // If the hierarchy was mounted with `mount -t cpuset`, its files have no prefix.
    let prefix = if parent.join("cpuset.cpus").exists() { "cpuset." } else { "" };

    // Beneath a parent cpuset that balances load, `sched_load_balance` has no effect on scheduling.
    // While it is set, though, the kernel rebuilds its scheduling domains when the cpuset is filled
    // or removed.
    let load_balance = format!("{prefix}sched_load_balance");
    if read(parent, &load_balance)? == "1" {
        write(cgroup, &load_balance, "0")?;
    }

    // A new v1 cpuset is empty, and takes no process until both its `cpus` and its `mems` have been
    // written.
    for (kind, asked) in [("mems", &spec.memory_nodes), ("cpus", &spec.cpus)] {
        let available = read(parent, &format!("{prefix}effective_{kind}"))?;
        let list = list_within(asked, available, kind, parent)?;
        write(cgroup, &format!("{prefix}{kind}"), &list)?;
    }
    Ok(())
}

/// Limits `cgroup`, a new child of the memory cgroup `parent`, to `bytes` of memory and swap.
pub fn set_memory(parent: &Path, cgroup: &Path, bytes: u64) -> Result<()> {
    // Without `use_hierarchy`, a child's memory is not counted against its parent's limit. That is
    // harmless only in the root cgroup, which has no limit and is the only one with `release_agent`.
    if read(parent, "memory.use_hierarchy")? == "0" && !parent.join("release_agent").exists() {
        let cause = format!("a cgroup in {} would escape its memory limit", parent.display());
        obstacle(cause, "set its memory.use_hierarchy, or confine.memory = false")?
    }

    let limit = bytes.to_string();
    write(cgroup, "memory.limit_in_bytes", &limit)?;

    // A resource manager may turn the OOM killer off to handle its own memory limit, and a child
    // cgroup inherits that. A task would then hang for ever at the step's limit, which the manager
    // does not watch.
    if files::field(cgroup, "memory.oom_control", "oom_kill_disable") == Some(1) {
        write(cgroup, "memory.oom_control", "0")?;
    }

    // The step must not get round its memory limit by swapping. If the kernel does not count swap,
    // the step is kept from swapping at all.
    if cgroup.join("memory.memsw.limit_in_bytes").exists() {
        write(cgroup, "memory.memsw.limit_in_bytes", &limit)
    } else {
        write(cgroup, "memory.swappiness", "0")
    }
}

/// Keeps the processes of the `devices` cgroup `cgroup` from opening the devices `denied`.
pub fn deny(cgroup: &Path, denied: &Denied) -> Result<()> {
    let allowed = read(cgroup, "devices.list")?;
    for &(major, minor) in denied {
        // In a cgroup that lists its allowed devices, a denial removes only the rule with exactly
        // the same numbers. The kernel reports success, and leaves a wildcard rule as it was.
        if let Some(rule) = allowed.lines().find(|rule| is_wildcard_for(rule, major, minor)) {
            let cause = format!("cgroup v1 cannot deny device {major}:{minor} beneath `{rule}`");
            obstacle(
                cause,
                "allow the parent cgroup's devices one by one, or use --confine-devices=none",
            )?
        }
        write(cgroup, "devices.deny", &format!("c {major}:{minor} rwm"))?;
    }
    Ok(())
}

/// Whether `rule`, a line of `devices.list` such as `c 195:* rwm`, uses a wildcard to let the
/// character device `major:minor` be opened.
fn is_wildcard_for(rule: &str, major: u32, minor: u32) -> bool {
    let fields: Vec<&str> = rule.split([' ', ':']).collect();
    let ["c", majors, minors, access] = fields[..] else { return false };
    // A device rule whose access is `m` allows only `mknod`, and does not let the device be opened.
    rule.contains('*') && access != "m" && covers(majors, major) && covers(minors, minor)
}

/// Whether `pattern`, which is `*` or one number, matches `number`.
fn covers(pattern: &str, number: u32) -> bool {
    pattern == "*" || pattern.parse() == Ok(number)
}
