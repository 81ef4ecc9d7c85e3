//! When a test panics, kills the processes that the test started and removes their cgroups.
//!
//! This happens in the panic hook, before any value is dropped. A `drop` that waits for a step
//! would otherwise wait for ever if the test had stopped that step, and hide the failure.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::{Duration, Instant};
use std::{fs, panic, process, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::cgroups::remove_tree;
use crate::processes;

/// How long to go on killing a failed test's processes. Only a process that is stuck in the kernel
/// lasts that long.
const KILL_LIMIT: Duration = Duration::from_secs(10);

thread_local! {
    /// The scratch directory of each `Site` that the test on this thread has made.
    static SITES: RefCell<Vec<PathBuf>> = const { RefCell::new(Vec::new()) };
}

/// Arranges that a panic on this thread ends the processes that were started from the test's
/// scratch directory, `directory`.
pub fn on_panic(directory: &Path) {
    static HOOK: Once = Once::new();
    HOOK.call_once(install_hook);
    SITES.with_borrow_mut(|sites| sites.push(directory.to_owned()));
}

fn install_hook() {
    let test_process = process::id();
    let print_message = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        print_message(info);
        // Some tests fork. A panic in a forked child cleans nothing up, since the parent process
        // decides whether that panic fails the test.
        if process::id() == test_process {
            end_processes_of(&SITES.with_borrow(Vec::clone));
        }
    }));
}

fn end_processes_of(sites: &[PathBuf]) {
    let deadline = Instant::now() + KILL_LIMIT;
    let mut cgroups = BTreeSet::new();
    // A process may fork before it is killed, so look again until none of the test's processes is
    // left.
    loop {
        let victims = processes_of(sites);
        if victims.is_empty() || Instant::now() > deadline {
            break;
        }
        for &pid in &victims {
            cgroups.extend(step_cgroups_of(pid));
        }
        for &pid in &victims {
            let _ = kill(pid, Signal::SIGKILL);
        }
        thread::sleep(Duration::from_millis(10));
    }
    for cgroup in cgroups {
        remove_tree(&cgroup);
    }
}

/// Returns the processes whose environment names one of the test directories `sites`, and all their
/// descendants. Every command that a test starts has the test's directory in `STEPRUN_CONFIG`.
fn processes_of(sites: &[PathBuf]) -> BTreeSet<Pid> {
    let all = processes();
    let mut found = BTreeSet::new();
    for process in &all {
        let environment = fs::read(format!("/proc/{}/environ", process.pid)).unwrap_or_default();
        let environment = String::from_utf8_lossy(&environment);
        if sites.iter().any(|site| environment.contains(&*site.to_string_lossy())) {
            found.insert(process.pid);
        }
    }
    while let Some(child) =
        all.iter().find(|process| found.contains(&process.parent) && !found.contains(&process.pid))
    {
        found.insert(child.pid);
    }
    found
}

/// Returns, for each hierarchy, the outermost cgroup that steprun made around the process.
/// The cgroup of a step that runs the tests themselves does not count.
fn step_cgroups_of(pid: Pid) -> Vec<PathBuf> {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let memberships = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let mut cgroups = Vec::new();
    for line in memberships.lines() {
        let [_, controller, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let mut cgroup = Path::new("/sys/fs/cgroup").join(controller);
        if controller.is_empty() && cgroup.join("unified").is_dir() {
            cgroup.push("unified");
        }
        for name in path.split('/') {
            cgroup.push(name);
            if name.starts_with("steprun-") && !own.contains(name) {
                cgroups.push(cgroup);
                break;
            }
        }
    }
    cgroups
}
