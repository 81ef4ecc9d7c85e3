//! The processes on this machine, as far as `/proc` shows them. The `procfs` crate parses the
//! files.
//!
//! A process may end or be hidden at any moment, so every question here can go unanswered.

use std::io::Read;

use nix::unistd::Pid;
use procfs::process::{FDTarget, LimitValue, Status};
use procfs::{FromRead, WithCurrentSystemInfo};
use steprun_plan::units::{Bytes, CpuSet};

/// A process that was running when `/proc/ID/stat` was read. The value keeps no descriptor open.
pub struct Process {
    pub id: u32,
    parent: u32,
    /// The kernel's short name for the process (`comm`), of at most 15 bytes.
    pub program: String,
}

/// The upper 32 bits of the `RLIMIT_RTTIME` value by which steprun recognises the processes in a
/// step's container. See [`container_tag`].
const CONTAINER_TAG: u64 = 0x57e9;

/// Returns the value of `RLIMIT_RTTIME` that marks a container's processes as belonging to the step
/// whose `steprun` command has the process id `launcher`.
///
/// A container's processes descend from its daemon, not from steprun. A resource limit is used
/// because children inherit it, it survives `env -i`, and any user can read it. As a limit on
/// real-time CPU time the value is three years, so it restricts nothing.
pub fn container_tag(launcher: u32) -> u64 {
    CONTAINER_TAG << 32 | u64::from(launcher)
}

/// Returns the parent of this process, then its parent, and so on.
pub fn ancestors() -> impl Iterator<Item = Process> {
    let parent_id = std::os::unix::process::parent_id();
    // What a fuzzer finds must not depend on the processes that started the fuzzer.
    let parent = if cfg!(fuzzing) { None } else { Process::with_id(parent_id) };
    parent.into_iter().flat_map(Process::with_ancestors)
}

/// Returns the id of every process that `/proc` lists.
pub fn all_ids() -> impl Iterator<Item = Pid> {
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    all.map(|process| Pid::from_raw(process.pid))
}

/// Returns the children of the calling thread, or `None` on a kernel that was built without
/// `CONFIG_PROC_CHILDREN`.
pub fn children_of_thread() -> Option<Vec<Pid>> {
    let this_process = procfs::process::Process::myself().ok()?;
    let thread = this_process.task_from_tid(nix::unistd::gettid().as_raw()).ok()?;
    Some(thread.children().ok()?.into_iter().map(as_pid).collect())
}

/// Returns the children of all the threads of a process.
pub fn children_of(pid: Pid) -> Vec<Pid> {
    threads_of(pid).flat_map(|thread| thread.children()).flatten().map(as_pid).collect()
}

/// Returns the ids of all the threads of a process.
pub fn thread_ids(pid: Pid) -> Vec<Pid> {
    threads_of(pid).map(|thread| Pid::from_raw(thread.tid)).collect()
}

/// Returns the resident memory of a process, including the pages that it shares with others.
pub fn resident_bytes(pid: Pid) -> Option<Bytes> {
    let stat = procfs::process::Process::new(pid.as_raw()).ok()?.stat().ok()?;
    Some(Bytes(stat.rss_bytes().get()))
}

/// Returns the names that `memfd_create` was given for the memory files that a process has open.
pub fn memory_files_of(pid: Pid) -> Vec<String> {
    let descriptors = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.fd());
    let mut names = Vec::new();
    for descriptor in descriptors.into_iter().flatten().flatten() {
        if let FDTarget::MemFD(name) = descriptor.target {
            names.extend(name.strip_suffix(" (deleted)").map(String::from));
        }
    }
    names
}

fn threads_of(pid: Pid) -> impl Iterator<Item = procfs::process::Task> {
    let threads = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.tasks());
    threads.into_iter().flatten().flatten()
}

fn as_pid(id: u32) -> Pid {
    Pid::from_raw(id as i32)
}

impl Process {
    /// Returns the process with this id, if `/proc` shows one.
    pub fn with_id(id: u32) -> Option<Self> {
        Self::from_directory(procfs::process::Process::new(id as i32).ok()?)
    }

    /// Returns every process that `/proc` shows.
    pub fn all() -> impl Iterator<Item = Self> {
        let directories = procfs::process::all_processes().into_iter().flatten().flatten();
        directories.filter_map(Self::from_directory)
    }

    fn from_directory(directory: procfs::process::Process) -> Option<Self> {
        let stat = directory.stat().ok()?;
        Some(Self { id: stat.pid as u32, parent: stat.ppid as u32, program: stat.comm })
    }

    pub fn parent(&self) -> Option<Self> {
        Self::with_id(self.parent)
    }

    /// Returns this process, then its parent, and so on up to init.
    pub fn with_ancestors(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), Self::parent)
    }

    /// Returns the children of the process's first thread, which takes no search of `/proc`.
    pub fn children_of_first_thread(&self) -> Vec<Self> {
        let thread = self.directory().and_then(|directory| directory.task_main_thread().ok());
        let ids = thread.and_then(|thread| thread.children().ok()).unwrap_or_default();
        ids.into_iter().filter_map(Self::with_id).collect()
    }

    /// Returns all the children of the process, by a search of `/proc`.
    pub fn children(&self) -> impl Iterator<Item = Self> {
        Self::all().filter(|process| process.parent == self.id)
    }

    /// Whether the process is named `program`, or `program` with a suffix, as `flux-broker-0` is.
    pub fn runs(&self, program: &str) -> bool {
        self.program
            .strip_prefix(program)
            .is_some_and(|suffix| suffix.is_empty() || suffix.starts_with('-'))
    }

    /// Returns the CPUs that the process's first thread may run on.
    pub fn affinity(&self) -> Option<CpuSet> {
        let ranges = self.status()?.cpus_allowed_list?;
        Some(ranges.into_iter().flat_map(|(first, last)| first as usize..=last as usize).collect())
    }

    pub fn real_uid(&self) -> Option<u32> {
        Some(self.status()?.ruid)
    }

    /// Whether the process has installed a handler for the signal.
    pub fn catches(&self, signal: i32) -> bool {
        self.status().is_some_and(|status| status.sigcgt >> (signal - 1) & 1 == 1)
    }

    /// For a process in a step's container, returns the process id of the `steprun` command that
    /// started the step. See [`container_tag`].
    pub fn container_launcher(&self) -> Option<u32> {
        match self.directory()?.limits().ok()?.max_realtime_timeout.soft_limit {
            LimitValue::Value(limit) if limit >> 32 == CONTAINER_TAG => Some(limit as u32),
            _ => None,
        }
    }

    /// Whether the process belongs to the step whose supervising process has the id `keeper`.
    ///
    /// That is so if the process descends from that supervising process, or runs in a container
    /// that a daemon started for that step or for a step nested in that step.
    pub fn is_of_step(self, keeper: u32) -> bool {
        let launcher = self.container_launcher();
        if self.reaches_ancestor(keeper) {
            return true;
        }
        let Some(launcher) = launcher else { return false };
        Self::with_id(keeper).is_some_and(|keeper| keeper.parent == launcher)
            || Self::with_id(launcher).is_some_and(|launcher| launcher.reaches_ancestor(keeper))
    }

    /// Whether this process, or any process above it, has the id `ancestor`.
    fn reaches_ancestor(self, ancestor: u32) -> bool {
        self.with_ancestors().any(|process| process.id == ancestor)
    }

    /// Returns the variables that the process started with, as `NAME=value` each ended by a NUL.
    pub fn environment(&self) -> Option<String> {
        self.lossy_text("environ")
    }

    /// Returns the command line that `ps` shows for the process, with a NUL after each word.
    pub fn title(&self) -> Option<String> {
        self.lossy_text("cmdline")
    }

    fn status(&self) -> Option<Status> {
        Status::from_read(self.lossy_text("status")?.as_bytes()).ok()
    }

    /// Reads a file of the process's directory, and replaces the bytes that are not UTF-8. `procfs`
    /// itself fails on such bytes, which any process can put in its name or arguments.
    fn lossy_text(&self, file: &str) -> Option<String> {
        let mut bytes = Vec::new();
        self.directory()?.open_relative(file).ok()?.read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn directory(&self) -> Option<procfs::process::Process> {
        procfs::process::Process::new(self.id as i32).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_cannot_hide_its_owner_or_parent_behind_an_odd_name() {
        nix::sys::prctl::set_name(c"\xff) S 1\nUid: 7").unwrap();
        let this_thread = Process::with_id(nix::unistd::gettid().as_raw() as u32).unwrap();
        assert_eq!(this_thread.program, "\u{fffd}) S 1\nUid: 7");
        assert_eq!(this_thread.parent, std::os::unix::process::parent_id());
        assert_eq!(this_thread.real_uid(), Some(nix::unistd::getuid().as_raw()));
    }
}
