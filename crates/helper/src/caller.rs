//! The process that has connected to the helper, or has sent it a request.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::Pid;
use steprun_cgroup::files;

/// A client's process, held in a way that tells it from a later process with the same id.
pub struct Caller {
    pub pid: Pid,
    /// The process's directory in `/proc`. Reads through this descriptor fail once the process has
    /// ended, even if its id is reused.
    directory: File,
}

impl Caller {
    /// Opens the process `pid`. Fails unless its real, effective, saved and file system uids are
    /// all `uid`, so that a user cannot have the helper move a setuid program's process to another
    /// cgroup.
    ///
    /// The client's process may already have ended, and left its id to another process. That gains
    /// a client nothing, because a process of another user is refused here, and the helper refuses
    /// a process in other cgroups than its client's.
    pub fn find(pid: Pid, uid: u32) -> Result<Self> {
        // The kernel gives a sender's id in the helper's PID namespace. It gives 0, which has no
        // directory, for a process that the helper cannot see.
        let directory = File::open(format!("/proc/{pid}")).context("the caller cannot be seen")?;
        let caller = Self { pid, directory };
        // A process chooses its own name, but `status` shows a newline in the name as `\n`. So a
        // user cannot forge the `Uid:` line.
        let expected = format!("Uid:\t{uid}\t{uid}\t{uid}\t{uid}");
        let status = caller.read("status")?;
        let has_uid = status.split(|&byte| byte == b'\n').any(|line| line == expected.as_bytes());
        ensure!(has_uid, "the caller is not a process of uid {uid} alone");
        Ok(caller)
    }

    /// Opens a file in the process's `/proc` directory.
    pub fn open(&self, name: &str) -> Result<File> {
        let file = openat(&self.directory, name, OFlag::O_CLOEXEC, Mode::empty());
        Ok(file.context("the caller has ended")?.into())
    }

    /// Reads a file in the process's `/proc` directory.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(2048);
        self.open(name)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Moves the process, with all its threads, into `cgroup`.
    pub fn move_into(&self, cgroup: &Path) -> Result<()> {
        // A cgroup takes a process only by its id. Reading any file through the process's open
        // `/proc` directory shows that the process is still alive, and so that the id is still its
        // own.
        self.read("comm")?;
        files::write(cgroup, "cgroup.procs", &self.pid.to_string())
    }
}
