//! The start gate: each forked task waits here, just before `exec`, until all of the step's tasks
//! are set up.
//!
//! A step's only task is not given a copy of its parent's memory, but shares it until `exec`. The
//! copy would be a tenth of the cost of a short step. The two processes then have one `errno`, so they take
//! turns: the parent waits while the task sets itself up, the task waits at the gate, and the parent
//! waits again while the task calls `exec`.

use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::rc::Rc;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, close, pipe2, read, write};
use steprun_plan::message::Refusal;
use steprun_sys::process;
use steprun_sys::shared_memory::ChildMemory;

use super::child::{Child, ChildDefaults, Image, Stage};
use super::failure::Failure;
use crate::exit;

/// How long [`Gate::wait_for_exec`] waits, in milliseconds.
const EXEC_PATIENCE: u16 = 1000;

/// Forks the tasks' processes and holds them back. Dropping a gate kills the processes that it has
/// not handed over.
pub struct Gate<'a> {
    defaults: &'a ChildDefaults,
    /// The forked processes. This field is dropped before `shared`, which they may be using.
    children: Children,
    /// The stack and the `exec` arguments of a task that shares this process's memory.
    shared: Option<Box<ChildMemory<'a>>>,
    /// Each child writes one byte to this pipe when it is set up, and then closes its end.
    arrivals: File,
    /// A forked task whose set-up or `exec` fails writes a [`Failure`] to this pipe.
    failures: File,
    /// The writing ends of `arrivals` and `failures`, until the last task has been forked.
    writers: Option<(OwnedFd, OwnedFd)>,
    /// The forked tasks wait, just before `exec`, until this eventfd becomes readable.
    open: EventFd,
    /// Whether to fork with a raw `clone3`, which can start the child inside its cgroup. This is
    /// turned off after the first failure.
    forks_bare: bool,
}

impl<'a> Gate<'a> {
    pub fn new(defaults: &'a ChildDefaults) -> Result<Self> {
        let (arrivals, arrivals_writer) = pipe2(OFlag::O_CLOEXEC)?;
        let (failures, failures_writer) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        Ok(Self {
            defaults,
            children: Children(Vec::new()),
            shared: None,
            arrivals: arrivals.into(),
            failures: failures.into(),
            writers: Some((arrivals_writer, failures_writer)),
            open: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
            forks_bare: true,
        })
    }

    /// Forks the process of the next local rank. Keep allocation between calls small: after a fork,
    /// the kernel copies each page that the parent writes to.
    pub fn fork(&mut self, child: &Child<'_>, image: &Image<'_>) -> Result<()> {
        let passage = self.next_passage()?;
        match self.fork_for(child).map_err(|errno| no_process(passage.rank, errno))? {
            Some(pid) => self.children.0.push(pid),
            None => {
                let set_up = child.set_up(self.defaults, self.forks_bare);
                process::exit_now(passage.pass(set_up, image))
            }
        }
        Ok(())
    }

    /// Like [`Self::fork`], for a step's only task, which shares this process's memory if it can.
    /// After [`Self::open`], this process must do nothing but [`Self::wait_for_exec`] until that
    /// succeeds, or else drop the gate.
    #[expect(unsafe_code)]
    pub fn fork_only_task(&mut self, child: &Child<'a>, image: &Rc<Image<'a>>) -> Result<()> {
        // A task that enters cgroups by itself needs memory of its own. When the OOM killer of
        // those cgroups kills a process, it also kills every process that shares its memory.
        if child.cgroup_fds.is_some() {
            return self.fork(child, image);
        }
        let passage = self.next_passage()?;
        let defaults = self.defaults;
        let settings = std::ptr::from_ref(child);
        let own_image = image.clone();
        let memory = self.shared.insert(ChildMemory::new(move || {
            // SAFETY: `fork_only_task` does not return until the child is set up or dead.
            let set_up = unsafe { &*settings }.set_up(defaults, false);
            passage.pass(set_up, &own_image)
        }));
        // SAFETY: the gate keeps `memory` until the child has called `exec` or has been reaped. The
        // child only makes system calls, and takes turns with this process as the module describes.
        let Ok(pid) = (unsafe { memory.start() }) else {
            // An emulator such as `qemu-user` refuses to share memory between processes.
            self.shared = None;
            return self.fork(child, image);
        };
        self.children.0.push(pid);
        self.gather().inspect_err(|_| self.children.kill())
    }

    /// Returns what the next task's process needs in order to pass this gate.
    fn next_passage(&self) -> Result<Passage> {
        let (arrivals, failures) = self.writers.as_ref().context("a task was forked too late")?;
        Ok(Passage {
            rank: self.children.0.len(),
            arrivals: arrivals.as_raw_fd(),
            failures: failures.as_raw_fd(),
            open: self.open.as_raw_fd(),
            signal_mask: self.defaults.signal_mask,
        })
    }

    /// Forks. Returns the child's PID in the parent, and `None` in the child.
    #[expect(unsafe_code)]
    fn fork_for(&mut self, child: &Child<'_>) -> nix::Result<Option<Pid>> {
        if self.forks_bare {
            let unified = child.cgroup_fds.and_then(|cgroup_fds| cgroup_fds.v2.as_ref());
            let cgroup = unified.map(|(directory, _)| directory.as_fd());
            let forked = if cgroup.is_some() && self.children.0.is_empty() {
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

    /// Waits until every forked child is set up. Fails if a child has failed or was killed. No task
    /// can be forked afterwards, and a second call does nothing.
    pub fn gather(&mut self) -> Result<()> {
        if self.writers.take().is_none() {
            return Ok(());
        }
        let mut one_byte_each = vec![0; self.children.0.len()];
        if self.arrivals.read_exact(&mut one_byte_each).is_ok() {
            return Ok(());
        }
        let refusal = match Failure::receive(&self.failures) {
            Some(failure) => failure.refusal(),
            None => Refusal::cannot_start("a task was killed while it was being set up")
                .remedy("if there is a memory limit, raise it"),
        };
        Err(refusal.into())
    }

    /// Lets all the waiting children `exec` their programs.
    pub fn open(&self) -> Result<()> {
        self.open.write(1).context("cannot release the tasks")?;
        Ok(())
    }

    /// Waits for up to a second until no task shares this process's memory, and returns whether
    /// that is so. An `exec` can take long if its program is on a file server.
    pub fn wait_for_exec(&self) -> Result<bool> {
        if self.shared.is_none() {
            return Ok(true);
        }
        // The kernel closes the task's end of the pipe, at `exec` or at exit, only after the task
        // has left this process's memory. `poll` reports that hang-up without being asked.
        let mut hang_up = [PollFd::new(self.failures.as_fd(), PollFlags::empty())];
        Ok(poll(&mut hang_up, EXEC_PATIENCE)? > 0)
    }

    /// Hands over the processes of a gate that has been opened.
    pub fn into_released(mut self) -> Released {
        let pids = std::mem::take(&mut self.children.0);
        Released { pids, failures: self.failures, first_failure: Cell::new(None) }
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

/// What a task's process needs in order to pass the start gate. Its descriptors are bare numbers,
/// because the parent closes its own copies while the task still uses them.
#[derive(Clone, Copy)]
struct Passage {
    /// The task's local rank.
    rank: usize,
    arrivals: RawFd,
    failures: RawFd,
    open: RawFd,
    /// The signals that are blocked when the task's program starts.
    signal_mask: SigSet,
}

impl Passage {
    /// In a task's process whose set-up has had the result `set_up`: waits at the gate and executes
    /// `image`. If anything fails, tells the parent and returns the status to exit with.
    #[expect(unsafe_code)]
    fn pass(self, set_up: Result<(), (Stage, Errno)>, image: &Image<'_>) -> u8 {
        // SAFETY: this process has inherited the three descriptors, and has closed none of them.
        let [arrivals, failures, open] = [self.arrivals, self.failures, self.open]
            .map(|number| unsafe { BorrowedFd::borrow_raw(number) });
        let (stage, errno) = match set_up {
            Err(failure) => failure,
            Ok(()) => {
                let _ = write(arrivals, &[0]);
                let _ = close(self.arrivals);
                match poll(&mut [PollFd::new(open, PollFlags::POLLIN)], PollTimeout::NONE) {
                    Ok(_) => (Stage::Exec, image.exec(&self.signal_mask)),
                    Err(errno) => (Stage::Process, errno),
                }
            }
        };
        Failure { rank: self.rank, stage, errno }.send(failures);
        exit::CANNOT_RUN
    }
}

/// The processes that have been forked for the tasks, in the order of their local ranks. Dropping
/// this value kills them.
struct Children(Vec<Pid>);

impl Children {
    /// Kills and reaps the processes.
    fn kill(&mut self) {
        for &child in &self.0 {
            process::signal(child, libc::SIGKILL);
        }
        for child in self.0.drain(..) {
            let _ = process::reap(child);
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Returns the refusal for a failed fork of this rank's process.
fn no_process(rank: usize, errno: Errno) -> Refusal {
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
    /// Returns the first failure of `exec` that any of the processes has reported so far.
    pub fn failure(&self) -> Option<Failure> {
        self.first_failure.update(|first| first.or_else(|| Failure::receive(&self.failures)));
        self.first_failure.get()
    }
}
