//! The gate at which forked tasks wait until all of them are set up.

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

/// Dropping a gate that was never opened kills those who wait at it.
pub struct Gate<'a> {
    defaults: &'a ChildDefaults,
    waiting: Vec<Pid>,
    /// Each child writes a byte to this when it is set up, and closes it.
    arrivals: (File, Option<File>),
    failures: (File, File),
    open: EventFd,
    /// Until a bare fork has failed.
    forks_bare: bool,
}

impl<'a> Gate<'a> {
    pub fn new(defaults: &'a ChildDefaults) -> Result<Self> {
        let (reader, writer) = pipe()?;
        let failures = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        Ok(Self {
            defaults,
            waiting: Vec::new(),
            arrivals: (reader, Some(writer)),
            failures: (failures.0.into(), failures.1.into()),
            open: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
            forks_bare: true,
        })
    }

    /// Forks the next rank's process. Allocates little: after a fork, each page that we write is copied.
    pub fn fork(&mut self, child: &Child<'_>, image: &Image<'_>) -> Result<()> {
        let rank = self.waiting.len();
        if let Some(pid) = self.fork_for(child).map_err(|errno| no_process(rank, errno))? {
            self.waiting.push(pid);
            return Ok(());
        }
        let ready = child.set_up(self.defaults, self.forks_bare).and_then(|()| self.wait());
        let (stage, errno) = ready.err().unwrap_or_else(|| image.exec(self.defaults));
        Failure { rank, stage, errno }.send(&self.failures.1);
        process::exit_now(exit::CANNOT_RUN)
    }

    #[expect(unsafe_code)]
    fn fork_for(&mut self, child: &Child<'_>) -> nix::Result<Option<Pid>> {
        let unified = child.cgroup_fds.and_then(|cgroup_fds| cgroup_fds.v2.as_ref());
        if self.forks_bare {
            // SAFETY: the child goes on in `Gate::fork`, which only makes system calls and never returns.
            let fork =
                || unsafe { process::fork_bare(unified.map(|(directory, _)| directory.as_fd())) };
            let is_first_in_cgroup = unified.is_some() && self.waiting.is_empty();
            match if is_first_in_cgroup { surviving(fork) } else { fork() } {
                // An old kernel, a seccomp filter, or a right that only the opened file has.
                Err(_) => self.forks_bare = false,
                forked => return forked,
            }
        }
        // SAFETY: the keeper has one thread.
        unsafe { steprun_sys::fork::fork() }
    }

    /// In the child.
    fn wait(&mut self) -> Result<(), (Stage, Errno)> {
        let _ = self.arrivals.1.take().map(|mut arrivals| arrivals.write(&[0]));
        let mut open = [PollFd::new(self.open.as_fd(), PollFlags::POLLIN)];
        poll(&mut open, PollTimeout::NONE).map(drop).map_err(|errno| (Stage::Process, errno))
    }

    /// Returns when every child is set up, or one has failed to be.
    pub fn gather(&mut self) -> Result<()> {
        self.arrivals.1 = None;
        let expected = self.waiting.len() as u64;
        if io::copy(&mut (&self.arrivals.0).take(expected), &mut io::sink())? == expected {
            return Ok(());
        }
        let killed = Refusal::cannot_start("a task was killed while it was being set up")
            .remedy("if there is a memory limit, raise it");
        Err(Failure::receive(&self.failures.0).map_or(killed, Failure::refusal).into())
    }

    pub fn open(mut self) -> Result<Released> {
        let failures = self.failures.0.try_clone()?;
        self.open.write(1).map_err(|errno| anyhow!("cannot release the tasks: {errno}"))?;
        Ok(Released::new(std::mem::take(&mut self.waiting), failures))
    }
}

/// Some kernels, 6.1.170 among them, kill each child of `CLONE_INTO_CGROUP` at birth if
/// `cgroup.kill` was ever written in its parent's cgroup. This makes that an error.
fn surviving(fork: impl FnOnce() -> nix::Result<Option<Pid>>) -> nix::Result<Option<Pid>> {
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
        self.waiting.iter().for_each(|&child| process::signal(child, libc::SIGKILL));
        self.waiting.iter().for_each(|&child| drop(process::reap(child)));
    }
}

/// A child's last word. Its rank is local.
#[derive(Clone, Copy)]
pub struct Failure {
    pub rank: usize,
    pub stage: Stage,
    pub errno: Errno,
}

impl Failure {
    /// Allocates nothing.
    pub fn send(self, mut pipe: &File) {
        let [a, b, c, d] = (self.rank as u32).to_ne_bytes();
        let _ = pipe.write(&[a, b, c, d, self.stage as u8, self.errno as u8]);
    }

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

pub fn no_process(rank: usize, errno: Errno) -> Refusal {
    Refusal::cannot_start(format!("cannot make a process for task {rank}: {}", errno.desc()))
        .remedy("run fewer tasks, or raise the limit on processes (ulimit -u, pids.max)")
}

pub struct Released {
    /// In the order of their ranks.
    pub pids: Vec<Pid>,
    failures: File,
    first_failure: Cell<Option<Failure>>,
}

impl Released {
    pub fn new(pids: Vec<Pid>, failures: File) -> Self {
        Self { pids, failures, first_failure: Cell::new(None) }
    }

    /// The first task whose exec has failed, if any has by now.
    pub fn failure(&self) -> Option<Failure> {
        self.first_failure.update(|first| first.or_else(|| Failure::receive(&self.failures)));
        self.first_failure.get()
    }
}
