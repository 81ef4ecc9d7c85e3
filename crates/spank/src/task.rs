//! The plugin on a node: in `slurmstepd`, and then in each task before its program starts.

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

/// What `slurmstepd` keeps for the tasks that it forks.
struct Step {
    /// The GPUs of the whole step. Slurm narrows the variable for each task.
    gpus: OsString,
    /// A file in memory, through which the tasks tell each other what Slurm gave them.
    shared_file: Option<OwnedFd>,
    /// The task that takes the first prints the node's warnings, and the second its refusal.
    tokens: [Token; 2],
}

/// A counter that the tasks share, and that only one of them can read.
struct Token(Option<EventFd>);

impl Token {
    fn new() -> Self {
        Self(EventFd::from_value_and_flags(1, EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).ok())
    }

    fn take(self) -> bool {
        self.0.is_none_or(|counter| counter.read().is_ok())
    }
}

static STEP: Mutex<Option<Step>> = Mutex::new(None);

/// This runs as root, in `slurmstepd`.
pub fn prepare(handle: Handle) {
    if handle.variable(FOR_TASKS).is_none() {
        return;
    }
    *STEP.lock().unwrap() = Some(Step {
        gpus: handle.variable(c"SLURM_STEP_GPUS").unwrap_or_default(),
        shared_file: memfd_create("steprun", MFdFlags::MFD_CLOEXEC).ok(),
        tokens: [Token::new(), Token::new()],
    });
}

/// Applies the site's rules to this task. Ends the task if they refuse it.
pub fn check(handle: Handle, settings: &Settings) {
    let Some(Step { gpus, shared_file, tokens }) = STEP.lock().unwrap().take() else {
        return;
    };
    let mut stepctl = program::stepctl(settings, "task");
    let environment = handle.environment();
    stepctl.env_clear();
    stepctl.envs(environment.filter(|(name, _)| name != "LD_PRELOAD" && name != "LD_AUDIT"));
    handle.unset(FOR_TASKS);
    // A batch script has the variable if a task's prolog submitted it, and is no step of srun's.
    let Some((rank, tasks)) = handle.local_rank_and_tasks() else { return };
    stepctl.args([rank.to_string(), tasks.to_string()]).arg(gpus);
    stepctl.stdin(shared_file.map_or(Stdio::null(), |file| File::from(file).into()));

    let [prints_warnings, prints_refusal] = tokens.map(|token| LazyCell::new(|| token.take()));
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
    // The task that has said why ends the step, so that its message is not lost.
    if *prints_refusal && !is_on_one_node {
        end_step(handle);
    }
    // SAFETY: `_exit` has no preconditions, and this process is the task's alone.
    unsafe { libc::_exit(Refused::STATUS) };
}

/// The device filter that `stepctl` has asked for.
#[derive(Default)]
struct Filter {
    helper: Option<String>,
    requests: Vec<String>,
    /// `NAME=value` for the variables that number GPUs, as they must be behind the filter.
    variables: Vec<String>,
    is_required: bool,
}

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
            _ => return Err(program::unknown_order(verb)),
        }
        Ok(())
    })?;
    filter.enter(handle, reporter)
}

impl Filter {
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
            // With the node's own numbers, the task would now use the wrong GPU or none.
            handle.set(assignment).map_err(|cause| reporter.refuse("cannot_start", &cause))?;
        }
        Ok(())
    }
}

/// Kills the step's tasks on its other nodes, which Slurm would leave running.
fn end_step(handle: Handle) {
    let ids =
        [c"SLURM_JOB_ID", c"SLURM_STEP_ID"].map(|name| handle.variable(name).unwrap_or_default());
    let id = ids.join(".".as_ref());
    // This process is still a `slurmstepd`, which is installed in the `sbin` beside `scancel`'s `bin`.
    let beside = std::env::current_exe().unwrap_or_default().with_file_name("../bin/scancel");
    let mut scancel = Command::new(if beside.exists() { beside } else { "scancel".into() });
    scancel.env_clear().envs(handle.variable(c"SLURM_CONF").map(|file| ("SLURM_CONF", file)));
    if !scancel.arg("--signal=KILL").arg(&id).status().is_ok_and(|status| status.success()) {
        slurm::log(&format!("steprun: error: cannot end step {} on its other nodes", id.display()));
    }
}

/// `words` are those of a CPU mask, the lowest first.
fn pin(words: &str) -> nix::Result<()> {
    let mask: Vec<u64> = words.split(' ').filter_map(|word| word.parse().ok()).collect();
    // SAFETY: the kernel reads that many bytes of the mask.
    let result = unsafe { libc::sched_setaffinity(0, size_of_val(&*mask), mask.as_ptr().cast()) };
    nix::errno::Errno::result(result).map(drop)
}
