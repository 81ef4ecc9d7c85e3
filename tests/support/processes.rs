//! The processes in an isolated test's PID namespace.

use std::fs;

use nix::unistd::{Pid, getpid};

pub struct Process {
    pub pid: Pid,
    pub name: String,
    /// As `ps` shows it: `T` is stopped.
    pub state: char,
}

/// All that are alive, but the namespace's init and the test.
pub fn processes() -> Vec<Process> {
    let read = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        Some(Process { pid, name: name.to_owned(), state: rest.chars().next()? })
    };
    let all = fs::read_dir("/proc").unwrap().flatten().filter_map(read);
    all.filter(|each| each.pid.as_raw() != 1 && each.pid != getpid() && each.state != 'Z').collect()
}

pub fn other_processes() -> Vec<String> {
    processes().into_iter().map(|process| process.name).collect()
}
