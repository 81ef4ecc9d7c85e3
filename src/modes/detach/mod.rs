//! `--async`: a step in a session of its own, whose output and status go to a private directory.
//!
//! Three processes take part. The caller prints the step's id and exits. Its child, the steward,
//! stays to write down the step's status. The steward's child is the step's launcher, which starts
//! nothing until the caller has printed the id.

mod caller;

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, IsTerminal, PipeReader, PipeWriter, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, gethostname, getpid, setsid};
use steprun_ledger::seconds_since_1970;
use steprun_plan::message::{Notice, Refusal};
use steprun_sys::{fork, process};

use self::caller::{GoAhead, StepId, WaitingCaller};
use crate::exec::launch::streams::null;
use crate::exit;
use crate::render::logger::Logger;
use crate::spec::StepSpec;
use crate::step::admit;
use crate::step::facts::Facts;

const OUTPUT: &str = "output";
/// It is locked until the step's processes have ended, and then has the status unless all were killed.
const STATUS: &str = "status";

/// On a full disk, the status file is made this many bytes longer than the status. A file can be
/// given a length without being given room.
const STATUS_LENGTH_BASE: u64 = 1000;

/// What is kept of a detached step.
pub struct Detached(PathBuf);

pub enum Side {
    /// With the status for the shell.
    Caller(u8),
    /// This is the step's launcher, which must tell the caller the step's id.
    Step(WaitingCaller),
}

/// On a disk, since the output may be large and must outlast a logout. Homes are shared between hosts.
fn directory() -> Result<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let state = named.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let state = state.context("there is no home for the step's output\nset XDG_STATE_HOME")?;
    Ok(state.join("steprun").join(gethostname()?))
}

/// What the folders of a job's steps have before the step's id.
fn name_prefix(job: Option<&str>) -> String {
    job.map_or(String::new(), |job| format!("job-{job}-"))
}

fn place_of(job: Option<&str>, step: &str) -> Result<PathBuf> {
    Ok(directory()?.join(name_prefix(job) + step))
}

/// Returns in two processes: the caller and the step's launcher.
#[expect(unsafe_code)]
pub fn start(logger: Logger) -> Result<Side> {
    let name = format!("starting-{}-{}", getpid(), seconds_since_1970());
    let draft = Detached(directory()?.join(name));
    let (output, status) = draft.create().map_err(|error| {
        let _ = fs::remove_dir_all(&draft.0);
        Refusal::cannot_start(format!("cannot make {}: {error}", draft.0.display()))
            .remedy("make room there, or set XDG_STATE_HOME to another directory")
    })?;
    let (news_reader, news_writer) = io::pipe()?;
    let (go_reader, go_writer) = io::pipe()?;
    fork::default_action(libc::SIGCHLD);
    // SAFETY: this process has one thread.
    if unsafe { fork::fork() }.context("cannot make a process for the step")?.is_some() {
        drop((news_writer, go_reader, status));
        return announce(news_reader, go_writer, &draft, logger).map(Side::Caller);
    }
    drop((news_reader, go_writer));
    let go_ahead = GoAhead(go_reader);
    setsid()?;
    // As under nohup, a file or a pipe stays the step's input.
    if io::stdin().is_terminal() {
        dup2_stdin(null()?)?;
    }
    dup2_stdout(&output)?;
    dup2_stderr(&output)?;
    // SAFETY: this process has one thread.
    let Some(launcher) = unsafe { fork::fork() }.context("cannot make a process for the step")?
    else {
        std::mem::forget(status);
        return Ok(Side::Step(WaitingCaller::new(news_writer, go_ahead)));
    };
    drop(news_writer);
    let _ = record_status(launcher, status);
    if !go_ahead.wait() {
        let _ = fs::remove_dir_all(&draft.0);
    }
    fork::exit_now(0)
}

/// In the steward: waits for the launcher, and writes down how it ended.
fn record_status(launcher: Pid, mut file: File) -> Result<()> {
    // The writer of the step's input must see it closed when the step closes it.
    dup2_stdin(null()?)?;
    SigSet::from(Signal::SIGXFSZ).thread_block()?;
    let Some(reaped) = process::reap(launcher)? else { return Ok(()) };
    let status = exit::for_end(reaped.end);
    // A file server may report a full quota only once the data has been sent to it.
    let written = file.write_all(format!("{status}\n").as_bytes()).and_then(|()| file.sync_data());
    if written.is_err() {
        file.set_len(STATUS_LENGTH_BASE + u64::from(status))?;
    }
    Ok(())
}

/// In the launcher, once the job is known: refuses a step that could not outlive its caller, and
/// keeps the step from getting the id of an earlier detached step.
pub fn prepare(spec: &StepSpec, facts: &Facts) -> Result<()> {
    if !spec.sweep.detach || spec.is_dry_run() {
        return Ok(());
    }
    if let Some(parent) = &facts.allocation.parent_step {
        bail!(
            Refusal::bad_flag(format!(
                "--async cannot detach from step {parent}, which ends all that is inside it"
            ))
            .remedy("start this step from a shell outside that one, or use & and wait")
        );
    }
    let prefix = name_prefix(facts.allocation.job.as_deref());
    let mut earlier_ids = Vec::new();
    for entry in fs::read_dir(directory()?).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let id = name.to_str().and_then(|name| name.strip_prefix(&prefix));
        earlier_ids.extend(id.and_then(|id| id.parse::<u64>().ok()));
    }
    admit::ledger(facts)?.avoid_ids(earlier_ids);
    Ok(())
}

/// In the caller: prints the id and lets the step go ahead, or else prints why it was refused.
fn announce(
    news: PipeReader,
    mut go_ahead: PipeWriter,
    draft: &Detached,
    logger: Logger,
) -> Result<u8> {
    let mut line = String::new();
    BufReader::new(news).read_line(&mut line)?;
    let Ok(StepId { job, step }) = serde_json::from_str(&line) else {
        return print_refusal(draft, logger);
    };
    // From here on Ctrl-C is too late: whoever has read the id must find the step running.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]).thread_block()?;
    let place = Detached(place_of(job.as_deref(), &step)?);
    // An id comes again only where the ledger could not be told of the earlier ones.
    if place.0.exists() {
        let aside = format!("{step}-before-{}", seconds_since_1970());
        fs::rename(&place.0, place_of(job.as_deref(), &aside)?)?;
    }
    fs::rename(&draft.0, &place.0).with_context(|| format!("cannot make {}", place.0.display()))?;
    let output = place.output();
    match place.try_room() {
        Ok(()) => logger.say(&Notice::note(format!("step {step} writes to {}", output.display()))),
        Err(error) => logger.say(&Notice::warning(format!(
            "what step {step} writes to {} is lost until there is room: {error}",
            output.display()
        ))),
    }
    if let Err(error) = writeln!(io::stdout(), "{step}") {
        let _ = fs::remove_dir_all(&place.0);
        bail!("cannot print the step's id, so it was not started: {error}");
    }
    // A step that was cancelled meanwhile is no longer listening.
    let _ = go_ahead.write_all(b"\n");
    Ok(0)
}

/// Returns the status with which the launcher was refused.
fn print_refusal(draft: &Detached, logger: Logger) -> Result<u8> {
    let status = draft.wait()?.unwrap_or(exit::for_signal(libc::SIGKILL));
    io::copy(&mut File::open(draft.output())?, &mut io::stderr())?;
    if status != 0
        && let Err(error) = draft.try_room()
    {
        let place = directory()?;
        let cause =
            format!("the step was refused, and {} has no room for the reason", place.display());
        let refusal = Refusal::cannot_start(format!("{cause}: {error}"));
        logger.error(&refusal.remedy("to see the reason, leave out --async").into());
    }
    fs::remove_dir_all(&draft.0)?;
    Ok(status)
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

    /// Makes the folder. Returns its output file, and its status file, locked.
    fn create(&self) -> io::Result<(File, File)> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let mut new = File::options();
        new.append(true).create_new(true);
        let output = new.open(self.output())?;
        let status = new.open(self.0.join(STATUS))?;
        status.lock()?;
        Ok((output, status))
    }

    /// Fails if the disk or the user's quota is full.
    fn try_room(&self) -> io::Result<()> {
        SigSet::from(Signal::SIGXFSZ).thread_block()?;
        let probe = self.0.join("probe");
        let written = fs::write(&probe, "\n");
        let _ = fs::remove_file(&probe);
        written
    }

    pub fn output(&self) -> PathBuf {
        self.0.join(OUTPUT)
    }

    fn open_status(&self) -> Result<File> {
        let path = self.0.join(STATUS);
        File::open(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn has_ended(&self) -> Result<bool> {
        Ok(self.open_status()?.try_lock_shared().is_ok())
    }

    /// Its status, once it has ended. `None` if the steward was killed too.
    pub fn wait(&self) -> Result<Option<u8>> {
        let file = self.open_status()?;
        file.lock_shared()?;
        if let Some(status) = file.metadata()?.len().checked_sub(STATUS_LENGTH_BASE) {
            return Ok(u8::try_from(status).ok());
        }
        Ok(io::read_to_string(file)?.trim().parse().ok())
    }
}
