//! Everything that a task's process does between `fork` and `exec`. None of that may allocate, or
//! write anywhere but on the stack: the process may share its parent's memory, or come from a raw
//! `clone3`, which leaves the allocator's state unprepared.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyhow::{Result, bail};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, getppid, setpgid, setsid};
use steprun_plan::message::{Refusal, counted};
use steprun_plan::{MemoryPolicy, Task};
use steprun_sys::process::{self, StringArray};
use steprun_sys::{placement, terminal};

use super::program::Program;
use super::streams::Stdio;
use crate::step::confine::CgroupFds;

/// The process settings that are the same for all of a step's tasks.
pub struct ChildDefaults {
    /// The process that forks the tasks. A task is killed when that process dies.
    pub parent: Pid,
    /// The signal mask that steprun was started with, which the tasks get back.
    pub signal_mask: SigSet,
    /// The user's limit on open files, if steprun has raised its own and must restore it for the
    /// tasks.
    pub open_files: Option<OpenFileLimit>,
    /// steprun's controlling terminal, if it has one. Each task gives that terminal up.
    pub controlling_terminal: Option<File>,
}

/// The settings of one task's process.
pub struct Child<'a> {
    pub task: &'a Task,
    pub cgroup_fds: Option<&'a CgroupFds>,
    pub stdio: Stdio,
    /// Whether the task starts a new session with its standard input as the controlling terminal,
    /// as for `--pty`.
    pub on_terminal: bool,
    /// A further descriptor that the task keeps across `exec`, under the same number: its PMI
    /// socket.
    pub passed: Option<OwnedFd>,
}

/// The part of a task's start that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Cgroup,
    Affinity,
    MemoryPolicy,
    Streams,
    Process,
    Exec,
}

impl Stage {
    pub const ALL: [Self; 6] = [
        Self::Cgroup,
        Self::Affinity,
        Self::MemoryPolicy,
        Self::Streams,
        Self::Process,
        Self::Exec,
    ];

    /// Returns the words that complete "the task could not ...".
    pub fn action(self) -> &'static str {
        match self {
            Self::Cgroup => "enter its cgroup",
            Self::Affinity => "be pinned to its CPUs",
            Self::MemoryPolicy => "be bound to its memory",
            Self::Streams => "be given its input and output",
            Self::Process => "be set up as a process",
            Self::Exec => "run its program",
        }
    }
}

impl Child<'_> {
    /// Whether the parent has a descriptor open only for this task, which it can close once the
    /// task is forked.
    pub fn has_own_descriptors(&self) -> bool {
        self.passed.is_some() || self.stdio.iter().flatten().any(|file| Rc::strong_count(file) == 1)
    }

    /// Prepares the forked process for `exec`. `born_inside` says that `clone3` has already put the
    /// process in its v2 cgroup.
    pub fn set_up(
        &self,
        defaults: &ChildDefaults,
        born_inside: bool,
    ) -> Result<(), (Stage, Errno)> {
        self.start_process_group(defaults).map_err(|errno| (Stage::Process, errno))?;
        // Entering a cpuset resets the CPU affinity, so the cgroup comes first.
        if let Some(cgroup_fds) = self.cgroup_fds {
            cgroup_fds.enter(born_inside).map_err(|errno| (Stage::Cgroup, errno))?;
        }
        place(self.task)?;
        self.connect_streams().map_err(|errno| (Stage::Streams, errno))?;
        if let Some(limit) = defaults.open_files {
            limit.restore().map_err(|errno| (Stage::Process, errno))?;
        }
        Ok(())
    }

    /// Ties this process's life to its parent's, and makes it the leader of a new process group.
    fn start_process_group(&self, defaults: &ChildDefaults) -> nix::Result<()> {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        // The parent may have died before `PR_SET_PDEATHSIG` was set.
        if getppid() != defaults.parent {
            return Err(Errno::ESRCH);
        }
        if self.on_terminal {
            setsid()?;
            return Ok(());
        }
        // A task in a background process group that prompted for a password would be stopped with
        // no message. With no controlling terminal, the prompt fails and says so. Detaching fails
        // only if the terminal has hung up, and then there is nothing to give up.
        if let Some(terminal) = &defaults.controlling_terminal {
            let _ = terminal::detach(terminal);
        }
        setpgid(Pid::from_raw(0), Pid::from_raw(0))
    }

    fn connect_streams(&self) -> nix::Result<()> {
        let [input, output, errors] = self.stdio.each_ref().map(Option::as_deref);
        if let Some(input) = input {
            dup2_stdin(input)?;
        }
        if let Some(output) = output {
            dup2_stdout(output)?;
        }
        if let Some(errors) = errors {
            dup2_stderr(errors)?;
        }
        if self.on_terminal
            && let Some(input) = input
        {
            terminal::attach(input)?;
        }
        if let Some(passed) = &self.passed {
            fcntl(passed, FcntlArg::F_SETFD(FdFlag::empty()))?;
        }
        Ok(())
    }
}

/// The arguments of a task's `execve`, built before the fork so that the child need not allocate.
pub struct Image<'a> {
    path: &'a CStr,
    arguments: StringArray<'a>,
    environment: StringArray<'a>,
}

impl<'a> Image<'a> {
    pub fn new(program: &'a Program, environment: StringArray<'a>) -> Self {
        let words = program.arguments.iter().map(CString::as_c_str);
        Self { path: &program.path, arguments: StringArray::new(words, Vec::new()), environment }
    }

    /// Replaces this process by the program, which starts with the signals of `mask` blocked.
    /// Returns only if `execve` fails.
    pub fn exec(&self, mask: &SigSet) -> Errno {
        restore_signals(mask);
        process::exec(self.path, &self.arguments, &self.environment)
    }
}

/// Gives this process the task's CPUs and memory policy.
pub fn place(task: &Task) -> Result<(), (Stage, Errno)> {
    placement::set_affinity(task.cpus.words()).map_err(|errno| (Stage::Affinity, errno))?;
    match &task.memory_policy {
        Some(MemoryPolicy::Bind(nodes)) => placement::bind_memory(nodes),
        Some(MemoryPolicy::Prefer(node)) => placement::prefer_memory(*node),
        None => Ok(()),
    }
    .map_err(|errno| (Stage::MemoryPolicy, errno))
}

/// Gives this process the signal state that steprun was started with. steprun blocks all signals,
/// and Rust's runtime ignores `SIGPIPE`.
fn restore_signals(mask: &SigSet) {
    process::default_action(libc::SIGPIPE);
    let _ = mask.thread_set_mask();
}

/// The descriptors that steprun needs apart from those for tasks: for its state files, cgroups and
/// signals, and those that it inherited.
const SPARE_DESCRIPTORS: u64 = 48;

/// A saved value of `RLIMIT_NOFILE`.
#[derive(Clone, Copy)]
pub struct OpenFileLimit {
    soft: u64,
    hard: u64,
}

impl OpenFileLimit {
    /// Makes sure that this process can open `per_task` descriptors for each task. If that takes a
    /// higher soft limit, raises it and returns the original limit.
    pub fn make_room(tasks: usize, per_task: usize) -> Result<Option<Self>> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let needed = (tasks * per_task) as u64 + SPARE_DESCRIPTORS;
        if needed > hard {
            let cause = format!(
                "{} need {needed} open files, and the hard limit is {hard}",
                counted(tasks, "task")
            );
            bail!(Refusal::cannot_start(cause).remedy(
                "raise it (ulimit -Hn), or use -o out.%t and --input=none in place of -l and -u"
            ));
        }
        if needed * 2 <= soft {
            return Ok(None);
        }
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
        Ok(Some(Self { soft, hard }))
    }

    /// Sets the saved limit again. This does not allocate, so it is safe between `fork` and `exec`.
    pub fn restore(self) -> nix::Result<()> {
        setrlimit(Resource::RLIMIT_NOFILE, self.soft, self.hard)
    }
}
