//! What the plugin does on a node. [`prepare`] runs once, as root, in `slurmstepd`. All the rest runs
//! in each task's process, as the user, before the task's program starts.

use std::cell::LazyCell;
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::program::{self, Answer};
use crate::report::{self, Refused, Reporter};
use crate::settings::Settings;
use crate::slurm::{self, Handle};
use crate::{FOR_TASKS, helper};

/// What the plugin sets up in `slurmstepd`, for the tasks to inherit when `slurmstepd` forks them.
struct ForTasks {
    /// The value of `SLURM_STEP_GPUS` for the whole step, before Slurm narrows it for each task.
    gpus: OsString,
    /// A file in memory, through which the tasks tell each other which CPUs and GPUs Slurm gave them.
    shared_file: Option<OwnedFd>,
    /// An eventfd that only one task can read. That task prints the warnings for all the node's
    /// tasks.
    warning_token: Token,
    /// An eventfd that only one task can read. That task prints why the step is refused, for all
    /// the node's tasks.
    refusal_token: Token,
}

/// An eventfd that all the tasks share, and that exactly one task can read successfully.
struct Token(Option<EventFd>);

impl Token {
    fn new() -> Self {
        Self(EventFd::from_value_and_flags(1, EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).ok())
    }

    /// Returns whether this task is the first of the node's tasks to take the token. If the token's
    /// eventfd could not be made, every task counts as the first.
    fn take(self) -> bool {
        self.0.is_none_or(|counter| counter.read().is_ok())
    }
}

static STEP: Mutex<Option<ForTasks>> = Mutex::new(None);

/// Sets up what the step's tasks will share. This runs as root, so it parses no value of the user's,
/// opens no path and runs no program.
pub fn prepare(handle: Handle) {
    // The plugin in `srun` has left nothing for the tasks to do.
    if handle.variable(FOR_TASKS).is_none() {
        return;
    }
    *STEP.lock().unwrap() = Some(ForTasks {
        gpus: handle.variable(c"SLURM_STEP_GPUS").unwrap_or_default(),
        shared_file: memfd_create("steprun", MFdFlags::MFD_CLOEXEC).ok(),
        warning_token: Token::new(),
        refusal_token: Token::new(),
    });
}

/// Applies the site's rules to this task. Ends the task if the rules refuse its step.
pub fn check(handle: Handle, settings: &Settings) {
    let Some(ForTasks { gpus, shared_file, warning_token, refusal_token }) =
        STEP.lock().unwrap().take()
    else {
        return;
    };

    // `stepctl` gets the task's environment, except the libraries that the user preloads. Those are
    // meant for the task's own program, and could break `stepctl`.
    let mut stepctl = program::stepctl(settings, "task");
    let environment = handle.environment();
    stepctl.env_clear();
    stepctl.envs(environment.filter(|(name, _)| name != "LD_PRELOAD" && name != "LD_AUDIT"));

    // Steps that the task starts must not inherit the checks that were meant for this step.
    handle.unset(FOR_TASKS);

    // `SLURM_STEPRUN` asks the plugin to check the tasks of `srun`. A batch script that a task's
    // prolog has submitted inherits the variable, but must not be checked.
    let Some((rank, tasks)) = handle.local_rank_and_tasks() else { return };
    stepctl.args([rank.to_string(), tasks.to_string()]).arg(gpus);
    stepctl.stdin(shared_file.map_or(Stdio::null(), |file| File::from(file).into()));

    // Of a node's tasks, only the first to read a shared eventfd, the token, prints warnings or a
    // refusal. A task tries to take a token only when it has something to print, and then remembers
    // whether it succeeded.
    let prints_warnings = LazyCell::new(|| warning_token.take());
    let prints_refusal = LazyCell::new(|| refusal_token.take());
    let reporter = Reporter {
        on_error: settings.on_error,
        job: handle.variable(c"SLURM_JOB_ID"),
        say: slurm::log,
        prints_warnings: &|| *prints_warnings,
        prints_refusal: &|| *prints_refusal,
    };
    if apply_rules(handle, &mut stepctl, &reporter).is_ok() {
        return;
    }

    let is_on_one_node = handle.variable(c"SLURM_STEP_NUM_NODES").is_some_and(|nodes| nodes == "1");
    // Only the task that has printed the refusal cancels the step. Another task could kill that task
    // before its message was out.
    if *prints_refusal && !is_on_one_node {
        end_step(handle);
    }
    // SAFETY: `_exit` has no preconditions. It ends this task's process, and not `slurmstepd`.
    unsafe { libc::_exit(Refused::STATUS) };
}

/// The device filter that `stepctl` has asked for.
#[derive(Default)]
struct Filter {
    /// The path of the helper's socket. `None` means that no device filter is wanted.
    helper: Option<String>,
    /// The requests to send to the helper, as JSON.
    requests: Vec<String>,
    /// The values, as `NAME=value`, that the variables listing GPUs need once the device filter is
    /// in force.
    variables: Vec<String>,
    /// Whether the step is refused if the device filter cannot be made.
    is_required: bool,
}

/// Runs `stepctl` for this task, and carries out its directives.
fn apply_rules(handle: Handle, stepctl: &mut Command, reporter: &Reporter) -> Result<(), Refused> {
    let answer = match Answer::of(stepctl) {
        Ok(answer) => answer,
        Err(cause) => return reporter.fault(&cause),
    };
    let mut filter = Filter::default();
    answer.follow(reporter, |verb, text| {
        match verb {
            "variable" => handle.set(text)?,
            "print" => report::to_stderr(text),
            "cpus" => pin(text).map_err(|errno| format!("cannot pin a task: {errno}"))?,
            "helper" => filter.helper = Some(text.into()),
            "request" => filter.requests.push(text.into()),
            "filtered-variable" => filter.variables.push(text.into()),
            "require-helper" => filter.is_required = true,
            _ => return Err(program::unknown_directive(verb)),
        }
        Ok(())
    })?;
    filter.enter(handle, reporter)
}

impl Filter {
    /// Has root's helper put this task in a cgroup with the device filter, and then renumbers the
    /// task's GPUs.
    fn enter(&self, handle: Handle, reporter: &Reporter) -> Result<(), Refused> {
        let Some(socket) = &self.helper else { return Ok(()) };
        if let Err(cause) = helper::confine(socket, &self.requests) {
            let cause = format!("the helper at {socket} has not denied the other GPUs: {cause}");
            if self.is_required {
                let cause = format!("confine.required is set, and {cause}");
                return Err(reporter.refuse("unconfined", &cause));
            }
            return reporter.fault(&cause);
        }
        for assignment in &self.variables {
            // Under a device filter, CUDA numbers only the GPUs that can be opened. With the old
            // numbers the task would use the wrong GPU or none, so a failure here refuses the step.
            handle.set(assignment).map_err(|cause| reporter.refuse("cannot_start", &cause))?;
        }
        Ok(())
    }
}

/// Kills the step's tasks on its other nodes, which Slurm would leave running.
fn end_step(handle: Handle) {
    let mut id = handle.variable(c"SLURM_JOB_ID").unwrap_or_default();
    id.push(".");
    id.push(handle.variable(c"SLURM_STEP_ID").unwrap_or_default());

    // The task has not yet run its program, so its executable is `PREFIX/sbin/slurmstepd`, and the
    // matching `scancel` is in `PREFIX/bin`.
    let beside = std::env::current_exe().unwrap_or_default().with_file_name("../bin/scancel");
    let mut scancel = Command::new(if beside.exists() { beside } else { "scancel".into() });
    scancel.env_clear().envs(handle.variable(c"SLURM_CONF").map(|file| ("SLURM_CONF", file)));
    if !scancel.arg("--signal=KILL").arg(&id).status().is_ok_and(|status| status.success()) {
        slurm::log(&format!("steprun: error: cannot end step {} on its other nodes", id.display()));
    }
}

/// Sets this task's CPU affinity. `words` has the mask's 64-bit words in decimal, the lowest first.
fn pin(words: &str) -> nix::Result<()> {
    let mask: Vec<u64> = words.split(' ').filter_map(|word| word.parse().ok()).collect();
    // SAFETY: `sched_setaffinity` reads the given number of bytes, which is the size of `mask`.
    let result = unsafe { libc::sched_setaffinity(0, size_of_val(&*mask), mask.as_ptr().cast()) };
    nix::errno::Errno::result(result).map(drop)
}
