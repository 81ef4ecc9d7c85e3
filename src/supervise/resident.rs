//! How much memory a step has, where no cgroup counts it.

use std::fs;

use nix::unistd::{Pid, SysconfVar, getpid, sysconf};

use crate::units::Bytes;

/// The resident memory of our descendants, but for `helper`. A page that several share counts for each.
pub fn of_descendants(helper: Option<Pid>) -> Bytes {
    let (mut pages, mut unvisited) = (0, children_of(getpid()));
    unvisited.retain(|&child| Some(child) != helper);
    while let Some(pid) = unvisited.pop() {
        let sizes = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap_or_default();
        pages += sizes.split(' ').nth(1).and_then(|resident| resident.parse().ok()).unwrap_or(0);
        unvisited.extend(children_of(pid));
    }
    Bytes(pages * sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(0) as u64)
}

fn children_of(pid: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String = threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    lists.split_whitespace().filter_map(|child| child.parse().ok()).map(Pid::from_raw).collect()
}
