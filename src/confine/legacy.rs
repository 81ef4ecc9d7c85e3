//! The step's settings on cgroup v1, where each controller has a hierarchy of its own.

use std::path::Path;

use anyhow::{Context, Result, bail};
use cgroups_rs::fs::devices::{DevicePermissions, DeviceType, DevicesController};
use cgroups_rs::fs::memory::MemController;

use super::files;
use super::filter::{Denied, DeviceNumber};
use crate::message::Refusal;
use crate::units::{Bytes, CpuSet};

/// What `devices.list` shows when all is allowed that is not denied.
pub const DENY_LIST: &str = "a *:* rwm";

/// Not by cgroups-rs, which does not know the bare names that `mount -t cpuset` gives the files.
pub fn set_cpus(parent: &Path, cgroup: &Path, cpus: &CpuSet) -> Result<()> {
    let prefix = if parent.join("cpuset.cpus").exists() { "cpuset." } else { "" };
    let [balance, mems, effective_mems, cpus_file] =
        ["sched_load_balance", "mems", "effective_mems", "cpus"]
            .map(|name| format!("{prefix}{name}"));
    // Beneath a balanced cpuset this flag changes nothing, except that while it is set the kernel
    // rebuilds its scheduling domains when the cpuset is filled, and again when it is removed.
    if read(parent, &balance)? == "1" {
        files::write(cgroup, &balance, "0")?;
    }
    files::write(cgroup, &mems, &read(parent, &effective_mems)?)?;
    files::write(cgroup, &cpus_file, &cpus.to_string())
}

pub fn set_memory(parent: &Path, cgroup: &Path, limit: Bytes) -> Result<()> {
    let is_root = || parent.join("release_agent").exists();
    if read(parent, "memory.use_hierarchy")? == "0" && !is_root() {
        let cause = format!("a cgroup in {} would escape its memory limit", parent.display());
        bail!(
            Refusal::new(cause).remedy("set its memory.use_hierarchy, or confine.memory = false")
        );
    }
    let limit = i64::try_from(limit.0).unwrap_or(i64::MAX);
    let memory = MemController::new(cgroup.into(), parent.into(), false);
    memory.set_limit(limit)?;
    // This is inherited, and would leave a task hanging at our limit, which no manager watches.
    if files::field(cgroup, "memory.oom_control", "oom_kill_disable") == Some(1) {
        files::write(cgroup, "memory.oom_control", "0")?;
    }
    if cgroup.join("memory.memsw.limit_in_bytes").exists() {
        Ok(memory.set_memswap_limit(limit)?)
    } else {
        // The kernel does not count swap, so the step must not overflow into it.
        Ok(memory.set_swappiness(0)?)
    }
}

pub fn deny(cgroup: &Path, denied: &Denied) -> Result<()> {
    let allowed = read(cgroup, "devices.list")?;
    let devices = DevicesController::new(cgroup.into(), cgroup.into());
    for &DeviceNumber { major, minor } in denied {
        if let Some(rule) = allowed.lines().find(|rule| is_wildcard_for(rule, major, minor)) {
            let cause = format!("cgroup v1 cannot deny device {major}:{minor} beneath `{rule}`");
            bail!(
                Refusal::new(cause)
                    .remedy("allow the job's devices one by one, or use --confine-devices=none")
            );
        }
        devices.deny_device(
            DeviceType::Char,
            major.into(),
            minor.into(),
            &DevicePermissions::all(),
        )?;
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

fn read(cgroup: &Path, name: &str) -> Result<String> {
    files::read(cgroup, name)
        .with_context(|| format!("cannot read {}", cgroup.join(name).display()))
}
