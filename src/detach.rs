//! `--async`: a step in a session of its own, whose output and status go to a private directory.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, gethostname, getpid, setsid};
use steprun_ledger::seconds_since_1970;
use steprun_plan::message::{Notice, Refusal};
use steprun_sys::{fork, process};

use crate::exit;
use crate::launch::streams::null;
use crate::logger::Logger;
use crate::options::{Listener, News};

const OUTPUT: &str = "output";
/// It is locked until the step's processes have ended, and then has the status unless all were killed.
const STATUS: &str = "status";

/// What is kept of a detached step.
pub struct Detached(PathBuf);

pub enum Side {
    /// With the status for the shell.
    Caller(u8),
    /// It must tell the listener its id.
    Step(Listener),
}

/// On a disk, since the output may be large and must outlast a logout. Homes are shared between hosts.
fn directory() -> Result<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let state = named.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let state = state.context("there is no home for the step's output\nset XDG_STATE_HOME")?;
    Ok(state.join("steprun").join(gethostname()?))
}

fn place_of(job: Option<&str>, step: &str) -> Result<PathBuf> {
    Ok(directory()?.join(job.map_or(step.into(), |job| format!("job-{job}-{step}"))))
}

/// Returns in two processes.
#[expect(unsafe_code)]
pub fn start(logger: Logger) -> Result<Side> {
    let draft = directory()?.join(format!("starting-{}-{}", getpid(), seconds_since_1970()));
    let make = || {
        DirBuilder::new().recursive(true).mode(0o700).create(&draft)?;
        let new = |name| File::options().append(true).create_new(true).open(draft.join(name));
        let (output, status) = (new(OUTPUT)?, new(STATUS)?);
        status.lock().map(|()| (output, status))
    };
    let (output, mut status) =
        make().with_context(|| format!("cannot make {}", draft.display()))?;
    let (reader, writer) = io::pipe()?;
    fork::default_action(libc::SIGCHLD);
    // SAFETY: this process has one thread, and so has its child.
    let fork = || unsafe { fork::fork() }.context("cannot make a process for the step");
    if fork()?.is_some() {
        drop((writer, status));
        return report(reader, &Detached(draft), logger).map(Side::Caller);
    }
    setsid()?;
    dup2_stdin(null()?).and(dup2_stdout(&output)).and(dup2_stderr(&output))?;
    // This one stays to write the status down, however the launcher ends.
    let Some(launcher) = fork()? else {
        std::mem::forget(status);
        return Ok(Side::Step(Listener::new(writer)));
    };
    drop(writer);
    if let Some(reaped) = process::reap(launcher)? {
        let _ = writeln!(status, "{}", exit::for_end(reaped.end));
    }
    fork::exit_now(0)
}

/// Prints the id, or else what the step said as it was refused.
fn report(pipe: io::PipeReader, draft: &Detached, logger: Logger) -> Result<u8> {
    let mut line = String::new();
    BufReader::new(pipe).read_line(&mut line)?;
    let Ok(News { job, step, .. }) = serde_json::from_str(&line) else {
        let status = draft.wait()?;
        io::copy(&mut File::open(draft.output())?, &mut io::stderr())?;
        fs::remove_dir_all(&draft.0)?;
        return Ok(status);
    };
    let place = Detached(place_of(job.as_deref(), &step)?);
    // Ids begin again after a reboot.
    if place.0.exists() {
        fs::rename(
            &place.0,
            place_of(job.as_deref(), &format!("{step}-before-{}", seconds_since_1970()))?,
        )?;
    }
    fs::rename(&draft.0, &place.0)?;
    logger.say(&Notice::note(format!("step {step} writes to {}", place.output().display())));
    writeln!(io::stdout(), "{step}")?;
    Ok(0)
}

impl Detached {
    /// Only among this user's own.
    pub fn find(job: Option<&str>, step: &str) -> Result<Self> {
        let place = place_of(job, step)?;
        ensure!(
            step.starts_with(|first: char| first.is_ascii_digit())
                && !step.contains('/')
                && place.is_dir(),
            Refusal::bad_flag(format!("you have started no step {step} with --async in this job"))
                .remedy("give the id that steprun printed; from outside a job, add --job")
        );
        Ok(Self(place))
    }

    pub fn output(&self) -> PathBuf {
        self.0.join(OUTPUT)
    }

    fn open_status(&self) -> Result<File> {
        let path: &Path = &self.0.join(STATUS);
        File::open(path).with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn has_ended(&self) -> Result<bool> {
        Ok(self.open_status()?.try_lock_shared().is_ok())
    }

    /// Its status, once it has ended.
    pub fn wait(&self) -> Result<u8> {
        let status = self.open_status()?;
        status.lock_shared()?;
        Ok(io::read_to_string(status)?.trim().parse().unwrap_or(exit::for_signal(libc::SIGKILL)))
    }
}
