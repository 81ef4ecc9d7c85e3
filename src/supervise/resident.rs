//! How much memory a step has, where no cgroup counts it.

use std::fs;

use nix::unistd::{Pid, SysconfVar, sysconf};

use super::descendants::{children, with_descendants};
use crate::units::Bytes;

/// The resident memory of our descendants, but for `helper`. A page that several share counts for each.
pub fn of_descendants(helper: Option<Pid>) -> Bytes {
    let ours = children().into_iter().filter(|&child| Some(child) != helper).collect();
    let pages = with_descendants(ours).filter_map(|pid| {
        let sizes = fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
        sizes.split(' ').nth(1)?.parse::<u64>().ok()
    });
    Bytes(pages.sum::<u64>() * sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(0) as u64)
}
