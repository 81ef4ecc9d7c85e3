//! `--async`: a step in a session of its own, whose output and status go to a private folder.
//!
//! Three processes take part. The *caller* is the steprun that the user ran; it prints the step's
//! id and exits. The caller's child, the *recorder*, stays to write down the step's exit status.
//! The recorder's child is the step's launcher, the process that plans and runs the step. It starts
//! nothing until the id has been printed.

pub mod batch;
mod caller;
pub mod dependency;
pub mod find;
pub mod folder;

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, PipeReader, PipeWriter, Write};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setsid};
use steprun_plan::message::{Notice, Refusal};
use steprun_sys::{fork, process};

use self::caller::{GoAhead, StepId, WaitingCaller};
use self::folder::{Folder, StatusFile};
use crate::exec::launch::streams::null;
use crate::exit;
use crate::render::logger::Logger;
use crate::spec::StepSpec;
use crate::step::admit;
use crate::step::facts::Facts;

/// Says in which process [`start`] has returned after the forks of `--async`: the steprun that the
/// user ran, or the background process that launches the step.
pub enum Side {
    /// This is the steprun that the user ran, which must now exit with this status.
    Caller(u8),
    /// This is the background process that launches the step. It must send the step's id to the
    /// steprun that the user ran.
    Step(WaitingCaller),
}

/// Forks the two background processes of `--async`: a child that records the step's exit status,
/// and a grandchild that launches the step. Returns in the original process and in the grandchild.
#[expect(unsafe_code)]
pub fn start(spec: &StepSpec) -> Result<Side> {
    let (draft, output, status) = Folder::create()?;
    let (id_reader, id_writer) = io::pipe()?;
    let (go_reader, go_writer) = io::pipe()?;
    // If SIGCHLD were left ignored, the kernel would discard the exit status of the child that
    // launches the step.
    fork::default_action(libc::SIGCHLD);
    // SAFETY: this process has one thread.
    if unsafe { fork::fork() }.context("cannot make a process for the step")?.is_some() {
        drop((id_writer, go_reader, status));
        return print_id_or_refusal(spec, &draft, id_reader, go_writer).map(Side::Caller);
    }

    drop((id_reader, go_writer));
    let go_ahead = GoAhead(go_reader);
    leave_terminal(&output)?;
    // SAFETY: this process has one thread.
    let Some(launcher) = unsafe { fork::fork() }.context("cannot make a process for the step")?
    else {
        // The process that launches the step keeps the status file locked too, in case its parent,
        // which records the exit status, is killed.
        std::mem::forget(status);
        return Ok(Side::Step(WaitingCaller::new(id_writer, go_ahead)));
    };

    drop(id_writer);
    let _ = record_status(launcher, status);
    // If `steprun --async` was interrupted before it printed the step's id, no user knows the id,
    // and the step's folder is of no use.
    if !go_ahead.wait() {
        draft.remove();
    }
    fork::exit_now(0)
}

/// Starts a new session, and sends standard output and standard error to the file `output`.
fn leave_terminal(output: &File) -> Result<()> {
    setsid()?;
    // As under nohup, a detached step gives up its standard input only if that is a terminal.
    if io::stdin().is_terminal() {
        dup2_stdin(null()?)?;
    }
    dup2_stdout(output)?;
    dup2_stderr(output)?;
    Ok(())
}

/// Waits for `launcher`, the process that runs a detached step, to exit, and writes its exit status
/// to the step's status file.
fn record_status(launcher: Pid, file: StatusFile) -> Result<()> {
    // This process only records the exit status. It closes its descriptor of the step's input, so
    // that a program which writes to that pipe notices when the step closes the pipe.
    dup2_stdin(null()?)?;
    if let Some(reaped) = process::reap(launcher)? {
        file.write(exit::for_end(reaped.end))?;
    }
    Ok(())
}

/// Refuses a detached step that could not outlive the `steprun --async` that started it, and keeps
/// the step from getting the id of an earlier detached step. Is called in the background process,
/// once the job is known.
pub fn prepare(spec: &StepSpec, facts: &Facts) -> Result<()> {
    if !spec.sweep.detach || spec.is_dry_run() {
        return Ok(());
    }
    if let Some(parent) = &facts.allocation.parent_step {
        bail!(
            Refusal::bad_flag(format!(
                "--async cannot detach from step {parent}, which ends every process inside it"
            ))
            .remedy(format!(
                "start this step from a shell outside step {parent}, or use & and wait"
            ))
        );
    }
    admit::ledger(facts)?.avoid_ids(folder::ids(facts.allocation.job.as_deref())?);
    Ok(())
}

/// Waits for the background process to send the step's id, prints the id, and lets the step go
/// ahead. If that process exits instead, this prints its refusal. Returns the exit status of
/// `steprun --async`.
fn print_id_or_refusal(
    spec: &StepSpec,
    draft: &Folder,
    id_pipe: PipeReader,
    mut go_ahead: PipeWriter,
) -> Result<u8> {
    let logger = spec.logger();
    let written = draft.write_submission(spec.step_name());
    let mut line = String::new();
    BufReader::new(id_pipe).read_line(&mut line)?;
    let Ok(StepId { job, step }) = serde_json::from_str(&line) else {
        return print_refusal(draft, written.err(), logger);
    };

    // From here on Ctrl-C is too late: whoever has read the id must find the step running.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]).thread_block()?;
    let folder = draft.rename_for_step(job.as_deref(), &step)?;
    let output = folder.output();
    logger.say(&match written {
        Ok(()) => Notice::note(format!(
            "`stepctl logs {step}` shows the output, which step {step} writes to {}",
            output.display()
        )),
        Err(error) => Notice::warning(format!(
            "what step {step} writes to {} is lost until there is room: {error}",
            output.display()
        )),
    });
    if let Err(error) = writeln!(io::stdout(), "{step}") {
        folder.remove();
        bail!("cannot print the step's id, so the step was not started: {error}");
    }
    // This write lets the detached step start. It fails if the step has been cancelled meanwhile,
    // which needs no message here.
    let _ = go_ahead.write_all(b"\n");
    Ok(0)
}

/// Copies the output of a detached step that steprun has refused to standard error, and returns the
/// step's exit status. `write_error` is the error that writing to the step's folder gave, if the
/// disk is full.
fn print_refusal(draft: &Folder, write_error: Option<io::Error>, logger: Logger) -> Result<u8> {
    let status = draft.wait()?.status();
    io::copy(&mut File::open(draft.output())?, &mut io::stderr())?;
    draft.remove();
    if status != 0
        && let Some(error) = write_error
    {
        let directory = folder::parent_directory()?;
        let refusal = Refusal::cannot_start(format!(
            "the step was refused, and {} has no room for the reason: {error}",
            directory.display()
        ));
        logger.error(&refusal.remedy("to see the reason, leave out --async").into());
    }
    Ok(status)
}
