//! The start gate: each forked task waits here, just before `exec`, until all of the step's tasks
//! are set up.
//!
//! Copying the parent's memory for a task is a tenth of the cost of a short step. So a task that is
//! its step's only one on this node, and inherits its cgroups, shares that memory until its `exec`.
//! The two processes then take turns: the parent waits while the task sets itself up, the task waits
//! at the gate, and the parent waits again while the task calls `exec`.

use std::cell::Cell;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, pipe2, read, write};
use steprun_plan::message::Refusal;
use steprun_sys::{process, shared_memory};

use super::child::{Child, ChildDefaults, Image, Stage};
use super::failure::TaskFailure;
use super::streams::pipe;
use crate::exit;

/// How many milliseconds the parent waits for the `exec` of a task that shares its memory. A task that
/// takes longer is held up inside the kernel, as by a file server, and the parent must get on with
/// signals and the time limit. The task uses nothing of the C library but `errno` from then on, so at
/// worst one of the two processes reports the other's error number.
const EXEC_PATIENCE: u16 = 1000;

/// Forks the tasks' processes and holds them back. Dropping a gate that was never opened kills the
/// processes that wait at it.
pub struct Gate<'a> {
    defaults: &'a ChildDefaults,
    children: Children,
    /// Whether the one child shares this process's memory.
    shares_memory: bool,
    /// Each child writes one byte to this pipe when it is set up, and then closes its end.
    arrivals: File,
    /// A forked task whose set-up or `exec` fails writes a [`TaskFailure`] to this pipe.
    failures: File,
    /// The writing ends of `arrivals` and `failures`, until the last task has been forked.
    writers: Option<(File, OwnedFd)>,
    /// The forked tasks wait, just before `exec`, until this eventfd becomes readable.
    open: EventFd,
    /// Whether to fork with a raw `clone3`, which can start the child inside its cgroup. This is
    /// turned off after the first failure.
    forks_bare: bool,
}

impl<'a> Gate<'a> {
    pub fn new(defaults: &'a ChildDefaults) -> Result<Self> {
        let (arrivals, arrivals_writer) = pipe()?;
        let (failures, failures_writer) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        Ok(Self {
            defaults,
            children: Children(Vec::new()),
            shares_memory: false,
            arrivals,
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

    /// Like [`Self::fork`], for a step's only task on this node, which shares this process's memory
    /// if it can. What `image` borrows must never be freed, since a slow `exec` can outlast the gate.
    #[expect(unsafe_code)]
    pub fn fork_only_task(&mut self, child: &Child<'_>, image: &Rc<Image<'_>>) -> Result<()> {
        // A task that enters cgroups by itself needs memory of its own. When the OOM killer of
        // those cgroups kills a process, it also kills every process that shares its memory.
        if child.cgroup_fds.is_some() || shared_memory::may_have_preloaded_library() {
            return self.fork(child, image);
        }
        let passage = self.next_passage()?;
        let defaults = self.defaults;
        let settings = std::ptr::from_ref(child);
        let own_image = image.clone();
        let in_child = move || {
            // SAFETY: `fork_only_task` does not return until the child is set up or dead.
            let set_up = unsafe { &*settings }.set_up(defaults, false);
            passage.pass(set_up, &own_image)
        };
        // Room for the child's id is made now, since this process must not allocate while the child
        // sets itself up in the same memory.
        self.children.0.reserve(1);
        // SAFETY: this process starts no other task. Once the child is set up, it reads only what
        // `in_child` owns or `image` borrows. The two take turns as the module's comment describes.
        let Ok(pid) = (unsafe { shared_memory::spawn(in_child) }) else {
            // An emulator such as `qemu-user` refuses to share memory between processes.
            return self.fork(child, image);
        };
        self.shares_memory = true;
        self.children.0.push(pid);
        self.gather()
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
        for _ in &self.children.0 {
            if read(&self.arrivals, &mut [0]) != Ok(1) {
                bail!(self.cause_of_absence());
            }
        }
        Ok(())
    }

    /// Returns why a forked child has ended without saying that it is set up.
    fn cause_of_absence(&self) -> Refusal {
        match TaskFailure::receive(&self.failures) {
            Some(failure) => failure.refusal(),
            None => Refusal::cannot_start("a task was killed while it was being set up")
                .remedy("if there is a memory limit, raise it"),
        }
    }

    /// Lets all the waiting children `exec` their programs.
    pub fn open(mut self) -> Result<Released> {
        self.open.write(1).context("cannot release the tasks")?;
        if self.shares_memory {
            self.wait_for_exec();
        }
        let pids = std::mem::take(&mut self.children.0);
        Ok(Released { pids, failures: self.failures, first_failure: Cell::new(None) })
    }

    /// Waits for the task that shares this process's memory to leave that memory, by `exec` or by
    /// exit. Gives up if the task is too slow.
    fn wait_for_exec(&self) {
        // The kernel closes the task's end of the pipe only after the task has left this process's
        // memory. `poll` reports that hang-up without being asked.
        let mut hang_up = [PollFd::new(self.failures.as_fd(), PollFlags::empty())];
        let _ = poll(&mut hang_up, EXEC_PATIENCE);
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
        let (stage, errno) = match set_up.and_then(|()| self.arrive_and_wait()) {
            Ok(()) => (Stage::Exec, image.exec(&self.signal_mask)),
            Err(failure) => failure,
        };
        // SAFETY: this process has inherited the descriptor, and never closes it.
        let failures = unsafe { BorrowedFd::borrow_raw(self.failures) };
        TaskFailure { rank: self.rank, stage, errno }.send(failures);
        exit::CANNOT_RUN
    }

    /// Tells the parent that this task is set up, and waits until the parent lets all the tasks
    /// `exec`. The parent runs meanwhile, so the calls go through `rustix`, which bypasses the C
    /// library.
    #[expect(unsafe_code)]
    fn arrive_and_wait(self) -> Result<(), (Stage, Errno)> {
        use rustix::event::{PollFd, PollFlags, poll};

        // SAFETY: this process has inherited both descriptors, and does not use them again.
        let open = unsafe {
            let _ = rustix::io::write(BorrowedFd::borrow_raw(self.arrivals), &[0]);
            rustix::io::close(self.arrivals);
            BorrowedFd::borrow_raw(self.open)
        };
        match poll(&mut [PollFd::new(&open, PollFlags::IN)], None) {
            Ok(_) => Ok(()),
            Err(errno) => Err((Stage::Process, Errno::from_raw(errno.raw_os_error()))),
        }
    }
}

/// The processes that have been forked for the tasks, in the order of their local ranks. Dropping
/// this value kills them.
struct Children(Vec<Pid>);

impl Drop for Children {
    fn drop(&mut self) {
        for &child in &self.0 {
            process::signal(child, libc::SIGKILL);
        }
        for &child in &self.0 {
            let _ = process::reap(child);
        }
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
    first_failure: Cell<Option<TaskFailure>>,
}

impl Released {
    /// Returns the first failure of `exec` that any of the processes has reported so far.
    pub fn failure(&self) -> Option<TaskFailure> {
        self.first_failure.update(|first| first.or_else(|| TaskFailure::receive(&self.failures)));
        self.first_failure.get()
    }
}
