//! What steprun's root process does while a step runs that a resource manager has started for a
//! user.
//!
//! Its child, the launcher, starts the tasks and runs as the user, who can therefore kill it or
//! stop it. The root process sees to it that the step's tasks end all the same, and that the
//! manager is told.

use std::fs;
use std::io::{self, PipeReader, Write};
use std::os::fd::{AsFd, RawFd};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use steprun_sys::fork;

use super::ManagerFlags;
use crate::REFUSED;
use crate::protocol::Channel;

/// steprun's exit status for a step that has run past its time limit.
const OUT_OF_TIME: u8 = 124;

/// What became of the child process that starts the step's tasks as the user.
enum LauncherEnd {
    /// The process that launched the step exited with this status, after it had ended the step's
    /// tasks.
    Exited(u8),
    /// The process that launched the step was killed, and may have left tasks running.
    Killed,
    /// The process that launched the step is still there, although the step's time limit is well
    /// past.
    Overdue,
}

/// Waits for the child process that launches the step (the launcher), ends what is left of its
/// step, and returns the step's exit status.
///
/// `tasks_started` is a pipe that the launcher closes when the step has stopped waiting for
/// resources. `other_children` are this process's children that are no part of the step.
pub fn until_end(
    launcher: Pid,
    tasks_started: PipeReader,
    flags: &ManagerFlags,
    other_children: &[Pid],
    session: &Channel,
) -> u8 {
    // If this root process cannot watch the child that launched the step, it must not leave the
    // step running unwatched.
    let end = pass_signals(launcher, tasks_started, flags.kill_after);
    let end = end.unwrap_or(LauncherEnd::Killed);

    // The tasks are known to have ended only if the process that launched them has exited by
    // itself.
    if !matches!(end, LauncherEnd::Exited(_)) {
        kill_descendants(other_children);
    }

    // The resource manager may remove its own cgroup as soon as this process exits, so the step's
    // cgroups are removed first.
    session.finish();

    let (status, cause) = match end {
        LauncherEnd::Exited(status) => return status,
        LauncherEnd::Killed => (REFUSED, "the step's launcher was killed"),
        LauncherEnd::Overdue => {
            (OUT_OF_TIME, "out of time (--time), and its launcher has not ended it")
        }
    };
    report(status, cause, flags.status_fd);
    status
}

/// Passes each signal that this root process gets to its child that launched the step, until that
/// child has ended or the step's time limit is well past.
fn pass_signals(
    launcher: Pid,
    tasks_started: PipeReader,
    kill_after: Option<Duration>,
) -> Result<LauncherEnd> {
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK)?;
    let mut has_started = false;
    let mut deadline: Option<Instant> = None;
    let mut last_passed = None;

    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        // Sleep until a signal comes, the tasks start or the deadline passes. An interrupted sleep
        // is harmless, since the loop looks at all three again.
        let mut sources = vec![PollFd::new(signals.as_fd(), PollFlags::POLLIN)];
        if !has_started {
            sources.push(PollFd::new(tasks_started.as_fd(), PollFlags::POLLIN));
        }
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let _ = ppoll(&mut sources, timeout.map(Into::into), None);

        // Time spent waiting for resources does not count against the step's time limit.
        if !has_started && sources[1].any() == Some(true) {
            has_started = true;
            deadline = kill_after.map(|limit| Instant::now() + limit);
        }

        let Some(received) = signals.read_signal()? else { continue };
        let signal = received.ssi_signo as i32;
        if signal != libc::SIGCHLD {
            fork::signal(launcher, signal);
            last_passed = Some(signal);
            // A shell that suspends a job waits for its own child to stop. That child is this
            // process, so this process has to stop as well as pass SIGTSTP on.
            if signal == libc::SIGTSTP {
                let _ = raise(Signal::SIGSTOP);
            }
            continue;
        }

        match waitpid(launcher, Some(WaitPidFlag::WNOHANG))? {
            // The SIGCHLD was for another child, or the child that launched the step has only been
            // stopped.
            WaitStatus::StillAlive => {}
            WaitStatus::Exited(_, status) => return Ok(LauncherEnd::Exited(status as u8)),
            // The child that launched the step was killed by a signal from the resource manager.
            // This process dies of the same signal, as the manager expects, and goes on only if the
            // manager had set the signal to be ignored.
            WaitStatus::Signaled(_, signal, _) if last_passed == Some(signal as i32) => {
                raise(signal)?;
                SigSet::from(signal).thread_unblock()?;
                return Ok(LauncherEnd::Exited(128 + signal as u8));
            }
            _ => return Ok(LauncherEnd::Killed),
        }
    }
    Ok(LauncherEnd::Overdue)
}

/// Returns the ids of this process's children.
pub fn children() -> Vec<Pid> {
    let list = fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    list.split_whitespace().filter_map(|id| id.parse().ok()).map(Pid::from_raw).collect()
}

/// Kills all of this process's descendants, except the children in `spared` and their descendants.
///
/// This process signals only its own children, whose ids cannot pass to another process until it
/// has reaped them. It is a subreaper, so a killed child's children are its own in the next round.
fn kill_descendants(spared: &[Pid]) {
    loop {
        let mut doomed = children();
        doomed.retain(|child| !spared.contains(child));
        if doomed.is_empty() {
            return;
        }
        for &child in &doomed {
            fork::signal(child, libc::SIGKILL);
        }
        for &child in &doomed {
            let _ = waitpid(child, Some(WaitPidFlag::WNOHANG));
        }
        sleep(Duration::from_millis(1));
    }
}

/// Tells the resource manager how the step ended, when the process that launched the step could
/// not.
fn report(status: u8, cause: &str, status_fd: Option<RawFd>) {
    let _ = writeln!(io::stderr(), "steprun: error: {cause}, so its tasks were killed");
    if let Some(number) = status_fd
        && let Ok(mut stream) = fork::duplicate(number)
    {
        // The line that reports the step's end goes out in one write, so that the resource manager
        // never reads half of it.
        let event = serde_json::json!({ "event": "end", "status": status, "version": 1 });
        let _ = stream.write_all(format!("{event}\n").as_bytes());
    }
}
