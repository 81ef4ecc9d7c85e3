//! All that a task's process does between fork and exec. Nothing here allocates.

use std::ffi::CStr;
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

/// What is the same for all of a step's tasks.
pub struct ChildDefaults {
    pub parent: Pid,
    /// The signal mask that we were started with.
    pub signal_mask: SigSet,
    pub open_files: Option<OpenFileLimit>,
    pub controlling_terminal: Option<File>,
}

pub struct Child<'a> {
    pub task: &'a Task,
    pub cgroup_fds: Option<&'a CgroupFds>,
    pub stdio: Stdio,
    /// Its standard input is to be its controlling terminal.
    pub on_terminal: bool,
    /// One more descriptor of ours that it keeps, under the same number.
    pub passed: Option<OwnedFd>,
}

/// Where a task's start went wrong.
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
    /// Whether we keep a descriptor open for it alone until it is forked.
    pub fn has_own_descriptors(&self) -> bool {
        self.passed.is_some() || self.stdio.iter().flatten().any(|file| Rc::strong_count(file) == 1)
    }

    /// `born_inside` says that the fork has already put it in its v2 cgroup.
    pub fn set_up(
        &self,
        defaults: &ChildDefaults,
        born_inside: bool,
    ) -> Result<(), (Stage, Errno)> {
        let at = |stage| move |errno| (stage, errno);
        self.leave_our_group(defaults).map_err(at(Stage::Process))?;
        // Before the affinity, which entering a cpuset resets.
        self.cgroup_fds
            .map_or(Ok(()), |cgroup_fds| cgroup_fds.enter(born_inside))
            .map_err(at(Stage::Cgroup))?;
        place(self.task)?;
        self.connect_streams().map_err(at(Stage::Streams))?;
        defaults.open_files.map_or(Ok(()), OpenFileLimit::restore).map_err(at(Stage::Process))
    }

    fn leave_our_group(&self, defaults: &ChildDefaults) -> nix::Result<()> {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() != defaults.parent {
            return Err(Errno::ESRCH);
        }
        if self.on_terminal {
            return setsid().map(drop);
        }
        // In the background of a terminal, a task that prompts for a password would stop unseen.
        // Without one it fails, and says so. If the terminal has hung up, it is gone already.
        let _ = defaults.controlling_terminal.as_ref().map(terminal::detach);
        setpgid(Pid::from_raw(0), Pid::from_raw(0))
    }

    fn connect_streams(&self) -> nix::Result<()> {
        let [input, output, errors] = self.stdio.each_ref().map(Option::as_deref);
        input.map_or(Ok(()), dup2_stdin)?;
        output.map_or(Ok(()), dup2_stdout)?;
        errors.map_or(Ok(()), dup2_stderr)?;
        input.filter(|_| self.on_terminal).map_or(Ok(()), terminal::attach)?;
        self.passed
            .as_ref()
            .map_or(Ok(0), |passed| fcntl(passed, FcntlArg::F_SETFD(FdFlag::empty())))
            .map(drop)
    }
}

/// A program with all that `execve` needs, gathered before the fork.
pub struct Image<'a> {
    path: &'a CStr,
    arguments: StringArray<'a>,
    environment: StringArray<'a>,
}

impl<'a> Image<'a> {
    pub fn new(program: &'a Program, environment: impl Iterator<Item = &'a CStr>) -> Self {
        let arguments = program.arguments.iter().map(AsRef::as_ref).collect();
        Self { path: &program.path, arguments, environment: environment.collect() }
    }

    /// Returns only if it fails.
    pub fn exec(&self, defaults: &ChildDefaults) -> (Stage, Errno) {
        restore_signals(&defaults.signal_mask);
        (Stage::Exec, process::exec(self.path, &self.arguments, &self.environment))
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

/// Undoes what we and Rust's runtime did to signals.
pub fn restore_signals(mask: &SigSet) {
    process::default_action(libc::SIGPIPE);
    let _ = mask.thread_set_mask();
}

/// For the ledger, cgroups, signals and whatever we inherited.
const SPARE: u64 = 48;

#[derive(Clone, Copy)]
pub struct OpenFileLimit {
    soft: u64,
    hard: u64,
}

impl OpenFileLimit {
    /// Returns the limit as it was, if it had to be raised.
    pub fn make_room(tasks: usize, per_task: usize) -> Result<Option<Self>> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let needed = (tasks * per_task) as u64 + SPARE;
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

    /// Allocates nothing.
    pub fn restore(self) -> nix::Result<()> {
        setrlimit(Resource::RLIMIT_NOFILE, self.soft, self.hard)
    }
}
