//! The step's settings on cgroup v1, where each controller has a hierarchy of its own.

use std::path::Path;

use anyhow::Result;

use crate::files::{self, read, write};
use crate::spec::list_within;
use crate::{CgroupSpec, Denied, obstacle};

/// What `devices.list` shows when all is allowed that is not denied.
pub const DENY_LIST: &str = "a *:* rwm";

pub fn set_cpuset(parent: &Path, cgroup: &Path, spec: &CgroupSpec) -> Result<()> {
    // `mount -t cpuset` gives the files bare names.
    let prefix = if parent.join("cpuset.cpus").exists() { "cpuset." } else { "" };
    // Beneath a balanced cpuset this flag changes nothing, except that while it is set the kernel
    // rebuilds its scheduling domains when the cpuset is filled, and again when it is removed.
    let balance = format!("{prefix}sched_load_balance");
    if read(parent, &balance)? == "1" {
        write(cgroup, &balance, "0")?;
    }
    for (name, asked) in [("mems", &spec.memory_nodes), ("cpus", &spec.cpus)] {
        let own = read(parent, &format!("{prefix}effective_{name}"))?;
        write(cgroup, &format!("{prefix}{name}"), &list_within(asked, own, name, parent)?)?;
    }
    Ok(())
}

pub fn set_memory(parent: &Path, cgroup: &Path, limit: &str) -> Result<()> {
    if read(parent, "memory.use_hierarchy")? == "0" && !parent.join("release_agent").exists() {
        let cause = format!("a cgroup in {} would escape its memory limit", parent.display());
        obstacle(cause, "set its memory.use_hierarchy, or confine.memory = false")?
    }
    write(cgroup, "memory.limit_in_bytes", limit)?;
    // This is inherited, and would leave a task hanging at our limit, which no manager watches.
    if files::field(cgroup, "memory.oom_control", "oom_kill_disable") == Some(1) {
        write(cgroup, "memory.oom_control", "0")?;
    }
    if cgroup.join("memory.memsw.limit_in_bytes").exists() {
        return write(cgroup, "memory.memsw.limit_in_bytes", limit);
    }
    // The kernel does not count swap, so the step must not overflow into it.
    write(cgroup, "memory.swappiness", "0")
}

pub fn deny(cgroup: &Path, denied: &Denied) -> Result<()> {
    let allowed = read(cgroup, "devices.list")?;
    for &(major, minor) in denied {
        if let Some(rule) = allowed.lines().find(|rule| is_wildcard_for(rule, major, minor)) {
            let cause = format!("cgroup v1 cannot deny device {major}:{minor} beneath `{rule}`");
            obstacle(cause, "allow the job's devices one by one, or use --confine-devices=none")?
        }
        write(cgroup, "devices.deny", &format!("c {major}:{minor} rwm"))?;
    }
    Ok(())
}

/// In a list of allowed devices, a denial removes only the rule with the very same numbers. The
/// kernel accepts it and leaves a wider rule as it was.
fn is_wildcard_for(rule: &str, major: u32, minor: u32) -> bool {
    let ["c", majors, minors, access] = rule.split([' ', ':']).collect::<Vec<_>>()[..] else {
        return false;
    };
    let covers = |numbers: &str, number| numbers == "*" || numbers.parse() == Ok(number);
    rule.contains('*') && access != "m" && covers(majors, major) && covers(minors, minor)
}
