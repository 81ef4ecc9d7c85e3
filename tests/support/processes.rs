//! Lists processes. In a test that runs under `isolated`, these are only the test's own.

use std::fs;

use nix::unistd::{Pid, getpid};

/// A live process, as `/proc/PID/stat` describes it.
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub name: String,
    /// The state letter that `ps` shows. `T` means stopped.
    pub state: char,
}

/// Returns every live process in the PID namespace, except its init and the test itself.
pub fn processes() -> Vec<Process> {
    let mut alive = Vec::new();
    for entry in fs::read_dir("/proc").unwrap().flatten() {
        let Some(process) = read_process(&entry) else { continue };
        if process.pid.as_raw() != 1 && process.pid != getpid() && process.state != 'Z' {
            alive.push(process);
        }
    }
    alive
}

/// Returns the names of the processes that [`processes`] lists.
pub fn other_processes() -> Vec<String> {
    processes().into_iter().map(|process| process.name).collect()
}

/// Reads the process that an entry of `/proc` describes. Returns `None` if the entry is not a
/// process, or if the process has just ended.
fn read_process(entry: &fs::DirEntry) -> Option<Process> {
    let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
    let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let mut fields = rest.split(' ');
    let state = fields.next()?.chars().next()?;
    let parent = Pid::from_raw(fields.next()?.parse().ok()?);
    Some(Process { pid, parent, name: name.to_owned(), state })
}
