//! The steprun that the user started watches over its child, the keeper process, which supervises
//! the tasks. The parent passes signals on, and steps in if the keeper does not act on a signal or
//! on the step's time limit.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::unistd::Pid;
use steprun_plan::message::Notice;
use steprun_sys::process::{self, End};

use super::AdmittedStep;
use super::keeper::MemoryWarning;
use super::supervise::messages::Messages;
use super::supervise::signals::{self, CANCEL, Signals};
use super::supervise::watch::is_due;
use crate::exit;
use crate::spec::EndPolicy;
use crate::step::confine::Confined;

/// How long the keeper process, which supervises the tasks, has to act on a signal or the time
/// limit. After that its parent assumes that the keeper is blocked on a file, and sends it
/// `CANCEL`.
const KEEPER_PATIENCE: Duration = Duration::from_secs(1);

/// Returns how long after a step's time limit steprun kills the keeper process, which supervises
/// the tasks. That allows four grace periods: for the tasks, for their last output, for the
/// epilogs, and for ending the epilogs.
pub fn overdue_after(policy: EndPolicy) -> Duration {
    KEEPER_PATIENCE + 4 * (policy.grace + KEEPER_PATIENCE)
}

/// What steprun knows of its child, the keeper process that supervises one step's tasks. No method
/// of this type waits.
pub struct KeeperWatch {
    pub pid: Pid,
    pub messages: Messages,
    policy: EndPolicy,
    time_limit: TimeLimitState,
    /// When to send the `CANCEL` signal to the keeper process, which supervises the tasks, because
    /// that process has been asked to end and may be blocked on a file.
    cancel_at: Option<Instant>,
    /// The last signal that this process has passed on to ask the step to end.
    asked_to_end: Option<i32>,
    memory_warning: MemoryWarning,
}

/// Where a step stands with its `--time`, as seen by the parent of the process that supervises the
/// tasks.
#[derive(Clone, Copy, PartialEq)]
enum TimeLimitState {
    Unlimited,
    /// The step's time limit is still ahead. The keeper process, which supervises the tasks, should
    /// have acted on the limit by this instant.
    RunsOutAt(Instant),
    /// The step's time limit has passed. The keeper process, which supervises the tasks, is killed
    /// if it is still alive at this instant.
    KillAt(Instant),
    /// The keeper process, which supervises the tasks, was killed by its parent because it was
    /// still there long after the step's time limit, as when a task has stopped it with `SIGSTOP`.
    Killed,
}

impl KeeperWatch {
    pub fn new(keeper: Pid, admitted: &AdmittedStep<'_>) -> Self {
        let policy = admitted.step.end_policy(&admitted.plan);
        let time_limit = match policy.time_limit {
            Some(limit) => TimeLimitState::RunsOutAt(Instant::now() + limit + KEEPER_PATIENCE),
            None => TimeLimitState::Unlimited,
        };
        Self {
            pid: keeper,
            messages: admitted.messages(),
            policy,
            time_limit,
            cancel_at: None,
            asked_to_end: None,
            memory_warning: MemoryWarning::of(admitted),
        }
    }

    /// Sends a signal that this process has received on to the keeper process, which supervises the
    /// tasks.
    pub fn pass_on(&mut self, signals: &Signals, signal: i32) {
        signals.forward(self.pid, signal);
        if signals::asks_to_end(signal) {
            self.cancel_at.get_or_insert(Instant::now() + KEEPER_PATIENCE);
            self.asked_to_end = Some(signal);
        }
    }

    /// Returns the time at which [`Self::act_on_deadlines`] next has something to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        let of_time_limit = match self.time_limit {
            TimeLimitState::RunsOutAt(time) | TimeLimitState::KillAt(time) => Some(time),
            TimeLimitState::Unlimited | TimeLimitState::Killed => None,
        };
        self.cancel_at.into_iter().chain(of_time_limit).min()
    }

    /// Sends `CANCEL` or `SIGKILL` to the keeper process, which supervises the tasks, if it is late
    /// in acting on a signal or on the step's time limit. The keeper must not have been reaped.
    pub fn act_on_deadlines(&mut self) {
        match self.time_limit {
            TimeLimitState::RunsOutAt(time) if is_due(Some(time)) => {
                self.cancel_at = Some(time);
                let kill_at = Instant::now() + overdue_after(self.policy) - KEEPER_PATIENCE;
                self.time_limit = TimeLimitState::KillAt(kill_at);
            }
            TimeLimitState::KillAt(time) if is_due(Some(time)) => {
                let text = "out of time (--time), and its keeper has not ended it: killing it";
                self.messages.say(Notice::warning(text));
                process::signal(self.pid, libc::SIGKILL);
                self.time_limit = TimeLimitState::Killed;
            }
            _ => {}
        }
        if is_due(self.cancel_at) {
            self.cancel_at = None;
            process::signal(self.pid, CANCEL as i32);
        }
    }

    /// Returns the step's exit status, given how the keeper process, which supervised the tasks,
    /// has ended. It is an error if anyone but this process killed the keeper.
    pub fn status_after(&mut self, end: End, cgroups: &Confined) -> Result<u8> {
        let signal = match end {
            End::Exited(status) => return Ok(status),
            End::Killed(signal) => signal,
        };
        if self.time_limit == TimeLimitState::Killed {
            return Ok(exit::OUT_OF_TIME);
        }
        // The `CANCEL` signal kills the keeper process, which supervises the tasks, only while that
        // process is blocked on a file.
        if signal == CANCEL as i32 {
            if let Some(signal) = self.asked_to_end {
                return Ok(exit::for_signal(signal));
            }
            let text = "out of time (--time) while waiting for a file: no task started";
            self.messages.say(Notice::warning(text));
            return Ok(exit::OUT_OF_TIME);
        }
        self.memory_warning.say_if_killed(&cgroups.counters(), &mut self.messages);
        bail!("the step's keeper was killed by {}, so its tasks were ended", signals::name(signal))
    }
}
