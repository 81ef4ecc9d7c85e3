//! The start gate: each forked task waits here, just before `exec`, until all of the step's tasks
//! are set up.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use anyhow::{Result, anyhow};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::unistd::{Pid, pipe2, read, write};
use steprun_plan::message::Refusal;
use steprun_sys::process;

use super::child::{Child, ChildDefaults, Image, Stage};
use super::streams::pipe;
use crate::exit;

/// Forks the tasks' processes and holds them back. Dropping a gate that was never opened kills the
/// processes that wait at it.
pub struct Gate<'a> {
    defaults: &'a ChildDefaults,
    /// The forked processes that wait to `exec` the tasks' programs, in the order of their local
    /// ranks.
    waiting: Vec<Pid>,
    /// Each child writes one byte to this pipe when it is set up, and then closes its end.
    arrivals_reader: File,
    arrivals_writer: Option<File>,
    /// A forked task whose set-up or `exec` fails writes a [`Failure`] to this pipe.
    failures_reader: File,
    failures_writer: File,
    /// The forked tasks wait, just before `exec`, until this eventfd becomes readable.
    open: EventFd,
    /// Whether to fork with a raw `clone3`, which can start the child inside its cgroup. This is
    /// turned off after the first failure.
    forks_bare: bool,
}

impl<'a> Gate<'a> {
    pub fn new(defaults: &'a ChildDefaults) -> Result<Self> {
        let (arrivals_reader, arrivals_writer) = pipe()?;
        let (failures_reader, failures_writer) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        Ok(Self {
            defaults,
            waiting: Vec::new(),
            arrivals_reader,
            arrivals_writer: Some(arrivals_writer),
            failures_reader: failures_reader.into(),
            failures_writer: failures_writer.into(),
            open: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
            forks_bare: true,
        })
    }

    /// Forks the process of the next local rank. Keep allocation between calls small: after a fork,
    /// the kernel copies each page that the parent writes to.
    pub fn fork(&mut self, child: &Child<'_>, image: &Image<'_>) -> Result<()> {
        let rank = self.waiting.len();
        if let Some(pid) = self.fork_for(child).map_err(|errno| no_process(rank, errno))? {
            self.waiting.push(pid);
            return Ok(());
        }
        // Only the child gets here. It must not allocate, and never returns.
        let ready =
            child.set_up(self.defaults, self.forks_bare).and_then(|()| self.wait_in_child());
        let (stage, errno) = match ready {
            Ok(()) => image.exec(self.defaults),
            Err(failure) => failure,
        };
        Failure { rank, stage, errno }.send(&self.failures_writer);
        process::exit_now(exit::CANNOT_RUN)
    }

    /// Forks. Returns the child's PID in the parent, and `None` in the child.
    #[expect(unsafe_code)]
    fn fork_for(&mut self, child: &Child<'_>) -> nix::Result<Option<Pid>> {
        if self.forks_bare {
            let unified = child.cgroup_fds.and_then(|cgroup_fds| cgroup_fds.v2.as_ref());
            let cgroup = unified.map(|(directory, _)| directory.as_fd());
            let forked = if cgroup.is_some() && self.waiting.is_empty() {
                // SAFETY: the child only makes system calls, here and in `Gate::fork`, and never returns.
                checking_survival(|| unsafe { process::fork_bare(cgroup) })
            } else {
                // SAFETY: the child only makes system calls, in `Gate::fork`, and never returns.
                unsafe { process::fork_bare(cgroup) }
            };
            if forked.is_ok() {
                return forked;
            }
            // Use a plain `fork` from now on. The kernel may be too old for `clone3`, a seccomp
            // filter may forbid that call, or this user may enter the cgroup only through the
            // `cgroup.procs` that `steprun-helper` has opened.
            self.forks_bare = false;
        }
        // SAFETY: this process has one thread.
        unsafe { steprun_sys::fork::fork() }
    }

    /// Tells the parent that this child is set up, and waits until the parent lets all the tasks
    /// `exec`.
    fn wait_in_child(&mut self) -> Result<(), (Stage, Errno)> {
        if let Some(mut arrivals) = self.arrivals_writer.take() {
            let _ = arrivals.write(&[0]);
        }
        let mut open = [PollFd::new(self.open.as_fd(), PollFlags::POLLIN)];
        poll(&mut open, PollTimeout::NONE).map_err(|errno| (Stage::Process, errno))?;
        Ok(())
    }

    /// Waits until every forked child is set up. Fails if a child has failed or was killed.
    pub fn gather(&mut self) -> Result<()> {
        self.arrivals_writer = None;
        let expected = self.waiting.len() as u64;
        let arrived = io::copy(&mut (&self.arrivals_reader).take(expected), &mut io::sink())?;
        if arrived == expected {
            return Ok(());
        }
        let refusal = match Failure::receive(&self.failures_reader) {
            Some(failure) => failure.refusal(),
            None => Refusal::cannot_start("a task was killed while it was being set up")
                .remedy("if there is a memory limit, raise it"),
        };
        Err(refusal.into())
    }

    /// Lets all the waiting children `exec` their programs.
    pub fn open(mut self) -> Result<Released> {
        let failures = self.failures_reader.try_clone()?;
        self.open.write(1).map_err(|errno| anyhow!("cannot release the tasks: {errno}"))?;
        Ok(Released::new(std::mem::take(&mut self.waiting), failures))
    }
}

/// Calls `fork`, and returns an error if the child dies before it runs. Some kernels, 6.1.170 among
/// them, kill each child of `CLONE_INTO_CGROUP` at once if `cgroup.kill` was ever written in the
/// parent's cgroup.
fn checking_survival(fork: impl FnOnce() -> nix::Result<Option<Pid>>) -> nix::Result<Option<Pid>> {
    let (reader, writer) = pipe2(OFlag::O_CLOEXEC)?;
    let Some(child) = fork()? else {
        let _ = write(writer, &[0]);
        return Ok(None);
    };
    drop(writer);
    if read(reader, &mut [0]) == Ok(0) {
        process::reap(child)?;
        return Err(Errno::ECHILD);
    }
    Ok(Some(child))
}

impl Drop for Gate<'_> {
    fn drop(&mut self) {
        for &child in &self.waiting {
            process::signal(child, libc::SIGKILL);
        }
        for &child in &self.waiting {
            let _ = process::reap(child);
        }
    }
}

/// What a forked child reports before it exits, if its set-up or its `exec` fails.
#[derive(Clone, Copy)]
pub struct Failure {
    /// The task's local rank.
    pub rank: usize,
    pub stage: Stage,
    pub errno: Errno,
}

impl Failure {
    /// Writes this failure to the pipe that the parent process reads. This does not allocate, so it
    /// is safe between `fork` and `exec`.
    pub fn send(self, mut pipe: &File) {
        let [a, b, c, d] = (self.rank as u32).to_ne_bytes();
        let _ = pipe.write(&[a, b, c, d, self.stage as u8, self.errno as u8]);
    }

    /// Reads one forked task's failure from the non-blocking pipe, if a task has written one.
    pub fn receive(mut pipe: &File) -> Option<Self> {
        let mut record = [0; 6];
        pipe.read_exact(&mut record).ok()?;
        let [a, b, c, d, stage, errno] = record;
        Some(Self {
            rank: u32::from_ne_bytes([a, b, c, d]) as usize,
            stage: *Stage::ALL.get(usize::from(stage))?,
            errno: Errno::from_raw(errno.into()),
        })
    }

    pub fn refusal(self) -> Refusal {
        Refusal::cannot_start(format!(
            "task {} could not {}: {}",
            self.rank,
            self.stage.action(),
            self.errno.desc()
        ))
    }
}

/// Returns the refusal for a failed fork of this rank's process.
pub fn no_process(rank: usize, errno: Errno) -> Refusal {
    Refusal::cannot_start(format!("cannot make a process for task {rank}: {}", errno.desc()))
        .remedy("run fewer tasks, or raise the limit on processes (ulimit -u, pids.max)")
}

/// The processes that were forked for the tasks, and have now been allowed to `exec`.
pub struct Released {
    /// The processes, in the order of their local ranks.
    pub pids: Vec<Pid>,
    failures: File,
    first_failure: Cell<Option<Failure>>,
}

impl Released {
    pub fn new(pids: Vec<Pid>, failures: File) -> Self {
        Self { pids, failures, first_failure: Cell::new(None) }
    }

    /// Returns the first failure of `exec` that any of the processes has reported so far.
    pub fn failure(&self) -> Option<Failure> {
        self.first_failure.update(|first| first.or_else(|| Failure::receive(&self.failures)));
        self.first_failure.get()
    }
}
