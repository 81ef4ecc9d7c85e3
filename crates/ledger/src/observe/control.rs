//! Acts on another process's step: signals the step, or moves it forward in the queue.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use steprun_sys::process::ProcessHandle;
use steprun_sys::sender::Origin;

use super::{JobLedger, StepView};
use crate::mark::{self, MarkedProcess};
use crate::name::Kind;
use crate::record::{OpenedRecord, Promotion};
use crate::state::RecordPath;
use crate::wake_fifo;

/// How long a waiting step is given to act on a request to move forward in the queue.
const MOVE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long `stepctl` waits for the new record of a step that has left its old place in the queue.
const NEW_RECORD_TIMEOUT: Duration = Duration::from_secs(2);
/// How often `stepctl` looks whether a waiting step has moved forward in the queue.
const MOVE_CHECK_INTERVAL: Duration = Duration::from_millis(5);

impl JobLedger {
    /// Sends `signal` to the steprun process that launched the step, which passes the signal on to
    /// the tasks. If the step has no such process, the signal goes to the step's remaining
    /// processes.
    pub fn signal(&self, step: &StepView, signal: Signal) -> Result<()> {
        self.send(step, &[(signal, None)])
    }

    /// Asks the step to end, with a `SIGTERM` that the step recognizes as a cancellation.
    pub fn cancel(&self, step: &StepView) -> Result<()> {
        self.send(
            step,
            &[(Signal::SIGTERM, Some(Origin::Cancellation.tag())), (Signal::SIGCONT, None)],
        )
    }

    /// Sends `signal` to the steprun process that launched the step, with `value` attached as by
    /// `sigqueue`.
    pub fn signal_with_value(&self, step: &StepView, signal: Signal, value: u64) -> Result<()> {
        self.send(step, &[(signal, Some(value as usize))])
    }

    /// Sends each of `signals` to the step in turn. A value attached to a signal says why it was sent.
    fn send(&self, step: &StepView, signals: &[(Signal, Option<usize>)]) -> Result<()> {
        if !step.processes.is_empty() {
            for &(signal, value) in signals {
                for process in &step.processes {
                    signal_marked(process, signal, value)?;
                }
            }
            return Ok(());
        }
        let record = match listed_record(step) {
            Some(record) => record,
            None => self.present_record(step)?.context("it has ended")?.1,
        };
        let Some(pid) = record.launcher() else {
            bail!("its launcher has died, or is in a PID namespace that cannot be seen from here");
        };
        let launcher = ProcessHandle::open(pid).context("it has ended")?;
        // If the same pid still has the lock on the step's record, the process handle just opened
        // is to the step's own process, and not to a later process with that pid.
        ensure!(record.launcher() == Some(pid), "it has ended");
        // A forged record in the ledger must not lead root to signal a process that the record's
        // owner could not signal.
        if geteuid().is_root() && record.owner != 0 {
            let process_owner = std::fs::metadata(format!("/proc/{pid}")).map(|it| it.uid());
            ensure!(process_owner.ok() == Some(record.owner), "process {pid} is not its owner's");
        }
        for &(signal, value) in signals {
            signal_process(&launcher, signal, value)?;
        }
        Ok(())
    }

    /// Opens the step's newest record. The step may have written another record since it was listed.
    fn present_record(&self, step: &StepView) -> Result<Option<(RecordPath, OpenedRecord)>> {
        let Some(listed) = &step.record else { return Ok(None) };
        for path in self.state.records()?.into_iter().rev() {
            if listed.name.is_same_step(&path.name)
                && let Ok(Some(record)) = OpenedRecord::open(&path)
                && record.owner == step.uid
            {
                return Ok(Some((path, record)));
            }
        }
        Ok(None)
    }

    /// Moves a waiting step ahead of its user's other steps. If the caller is root, the step moves ahead of
    /// all users' steps. Returns once the step has taken its new place, or has started.
    pub fn move_to_top(&self, step: &StepView) -> Result<()> {
        let promotion = if geteuid().is_root() {
            Promotion::AheadOfAllSteps
        } else {
            Promotion::AheadOfOwnSteps
        };
        // The step moves by replacing its record with a record that has an earlier arrival time. If the step
        // replaces its record for another reason first, the request is lost and has to be made again.
        let give_up_at = Instant::now() + MOVE_TIMEOUT;
        let mut asked_through = None;
        while let Some((path, record)) = self.present_record(step)?
            && path.name.kind == Kind::Waits
        {
            ensure!(Instant::now() < give_up_at, "its launcher does not answer");
            if asked_through.as_ref() != Some(&path.name) {
                record.request(promotion)?;
                wake_fifo::wake_sleepers_on(&path);
                asked_through = Some(path.name);
            }
            std::thread::sleep(MOVE_CHECK_INTERVAL);
        }

        // The step has no record in the ledger for a moment while it moves forward in the queue. It
        // has none at all if it has ended meanwhile.
        let give_up_at = Instant::now() + NEW_RECORD_TIMEOUT;
        while Instant::now() < give_up_at && !self.has_record_with_id(&step.id)? {
            std::thread::sleep(MOVE_CHECK_INTERVAL);
        }
        Ok(())
    }

    fn has_record_with_id(&self, id: &str) -> io::Result<bool> {
        let records = self.state.records()?;
        Ok(records.iter().any(|path| path.name.job == self.scope.job && path.name.step == id))
    }
}

/// Opens the record under which the step was listed, if the steprun process that launched the step
/// still has that record locked. This spares reading the whole state directory for each step, which
/// is slow when many steps are signalled.
fn listed_record(step: &StepView) -> Option<OpenedRecord> {
    let record = OpenedRecord::open(step.record.as_ref()?).ok()??;
    if record.owner == step.uid && record.launcher().is_some() { Some(record) } else { None }
}

/// Signals a process that its `RLIMIT_LOCKS` shows to belong to a step. A process that has ended
/// meanwhile is no error.
fn signal_marked(process: &MarkedProcess, signal: Signal, value: Option<usize>) -> Result<()> {
    let Ok(handle) = ProcessHandle::open(process.pid) else { return Ok(()) };
    // The step's number in the process's `RLIMIT_LOCKS` is read again once the process handle is
    // open, in case the pid now belongs to another process.
    match mark::marked_process(process.pid) {
        Ok(Some(now)) if now.mark == process.mark => signal_process(&handle, signal, value),
        _ => Ok(()),
    }
}

fn signal_process(process: &ProcessHandle, signal: Signal, value: Option<usize>) -> Result<()> {
    let sent = match value {
        Some(value) => process.signal_with_value(signal, value),
        None => process.signal(signal),
    };
    Ok(sent.map_err(io::Error::from)?)
}
