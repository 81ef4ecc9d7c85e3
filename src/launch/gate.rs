//! The gate at which forked tasks wait until all of them are set up.

use std::cell::Cell;
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::unistd::{Pid, pipe2};

use super::child::{Child, Heritage, Stage, restore_signals};
use super::program::Program;
use super::streams::pipe;
use crate::exit;
use crate::message::Refusal;
use crate::sys::process::{self, StringArray};

/// Dropping a gate that was never opened kills those who wait at it.
pub struct Gate<'a> {
    heritage: &'a Heritage,
    waiting: Vec<Pid>,
    /// Each child writes a byte to this when it is set up, and closes it.
    arrivals: (File, Option<File>),
    failures: (File, File),
    open: EventFd,
    fork_into_cgroups: bool,
}

/// A child's last word. Its rank is local.
#[derive(Clone, Copy)]
pub struct Failure {
    pub rank: usize,
    pub stage: Stage,
    pub errno: Errno,
}

/// Tasks that have been let through, in the order of their ranks.
pub struct Released {
    pub pids: Vec<Pid>,
    failures: File,
    first_failure: Cell<Option<Failure>>,
}

impl<'a> Gate<'a> {
    pub fn new(heritage: &'a Heritage) -> Result<Self> {
        let (reader, writer) = pipe()?;
        let failures = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        Ok(Self {
            heritage,
            waiting: Vec::new(),
            arrivals: (reader, Some(writer)),
            failures: (failures.0.into(), failures.1.into()),
            open: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
            fork_into_cgroups: true,
        })
    }

    /// Forks the next rank's process.
    pub fn fork<'e>(
        &mut self,
        child: &Child<'_>,
        program: &Program,
        environment: impl Iterator<Item = &'e CStr>,
    ) -> Result<()> {
        let arguments: StringArray<'_> = program.arguments.iter().map(AsRef::as_ref).collect();
        let environment: StringArray<'_> = environment.collect();
        let rank = self.waiting.len();
        let forked = self.fork_for(child).map_err(|errno| {
            Refusal::new(format!("cannot make a process for task {rank}: {}", errno.desc()))
                .remedy("run fewer tasks, or raise the limit on processes (ulimit -u, pids.max)")
        })?;
        if let Some(pid) = forked {
            self.waiting.push(pid);
            return Ok(());
        }
        let born_inside = self.fork_into_cgroups;
        let (stage, errno) = child
            .set_up(self.heritage, born_inside)
            .and_then(|()| self.wait())
            .err()
            .unwrap_or_else(|| {
                restore_signals(&self.heritage.signal_mask);
                (Stage::Exec, process::exec(&program.path, &arguments, &environment))
            });
        let [a, b, c, d] = (rank as u32).to_ne_bytes();
        let _ = self.failures.1.write(&[a, b, c, d, stage as u8, errno as u8]);
        process::exit_now(exit::CANNOT_RUN)
    }

    fn fork_for(&mut self, child: &Child<'_>) -> nix::Result<Option<Pid>> {
        let unified = child.entrance.and_then(|entrance| entrance.unified.as_ref());
        if let Some(unified) = unified.filter(|_| self.fork_into_cgroups) {
            match process::fork_into_cgroup(unified.directory.as_fd()) {
                // An old kernel, a seccomp filter, or a right that only the opened file has.
                Err(_) => self.fork_into_cgroups = false,
                forked => return forked,
            }
        }
        process::fork()
    }

    /// In the child.
    fn wait(&mut self) -> Result<(), (Stage, Errno)> {
        let _ = self.arrivals.1.take().map(|mut arrivals| arrivals.write(&[0]));
        let mut open = [PollFd::new(self.open.as_fd(), PollFlags::POLLIN)];
        poll(&mut open, PollTimeout::NONE).map(drop).map_err(|errno| (Stage::Process, errno))
    }

    /// Returns when every child is set up, or one has failed to be.
    pub fn gather(&mut self) -> Result<&[Pid]> {
        self.arrivals.1 = None;
        let expected = self.waiting.len() as u64;
        if io::copy(&mut (&self.arrivals.0).take(expected), &mut io::sink())? == expected {
            return Ok(&self.waiting);
        }
        let Failure { rank, stage, errno } = next_failure(&self.failures.0).context(
            "a task was killed while it was being set up\nif there is a memory limit, raise it",
        )?;
        bail!("task {rank} could not {}: {}", stage.action(), errno.desc())
    }

    pub fn open(mut self) -> Result<Released> {
        let failures = self.failures.0.try_clone()?;
        self.open.write(1).map_err(|errno| anyhow!("cannot release the tasks: {errno}"))?;
        Ok(Released {
            pids: std::mem::take(&mut self.waiting),
            failures,
            first_failure: Cell::new(None),
        })
    }
}

impl Drop for Gate<'_> {
    fn drop(&mut self) {
        self.waiting.iter().for_each(|&child| process::signal(child, libc::SIGKILL));
        self.waiting.iter().for_each(|&child| drop(process::reap(child)));
    }
}

impl Released {
    /// The first task whose exec has failed, if any has by now.
    pub fn failure(&self) -> Option<Failure> {
        self.first_failure.update(|first| first.or_else(|| next_failure(&self.failures)));
        self.first_failure.get()
    }
}

fn next_failure(mut pipe: &File) -> Option<Failure> {
    let mut record = [0; 6];
    pipe.read_exact(&mut record).ok()?;
    let [a, b, c, d, stage, errno] = record;
    Some(Failure {
        rank: u32::from_ne_bytes([a, b, c, d]) as usize,
        stage: *Stage::ALL.get(usize::from(stage))?,
        errno: Errno::from_raw(errno.into()),
    })
}
