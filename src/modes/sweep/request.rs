//! The requests that `stepctl` makes of a running sweep.
//!
//! A request is a number that `sigqueue` attaches to `SIGWINCH`. So the kernel lets only the sweep's
//! owner and root make one, and a sweep of an earlier release ignores it. The kernel merges two such
//! signals that are pending at once, so `stepctl` repeats a request until it sees the effect.

use anyhow::Result;
use nix::sys::signal::Signal;
use steprun_ledger::{JobLedger, StepView, stable_hash};

use crate::exec::supervise::signals::Signals;

/// `stepctl` sends a request to a sweep as a 64-bit number attached to a signal. The number's upper
/// half is one of these constants, and says what kind of request it is.
const SET_LIMIT: u64 = 0x57e9_0101;
const CANCEL_ITEM: u64 = 0x57e9_0102;

#[derive(Clone, Copy, PartialEq)]
pub enum SweepRequest {
    /// Run at most this many of the sweep's items at once.
    SetLimit(u32),
    /// Cancel the sweep's item whose step id has this hash. An item that is still waiting has no
    /// process of its own that `stepctl` could signal.
    CancelItem(u32),
}

impl SweepRequest {
    pub fn cancel_item(step_id: &str) -> Self {
        Self::CancelItem(stable_hash(step_id) as u32)
    }

    /// Sends the request to the process behind `step`, which is a sweep or its waiting item.
    pub fn send(self, ledger: &JobLedger, step: &StepView) -> Result<()> {
        let (kind, argument) = match self {
            Self::SetLimit(limit) => (SET_LIMIT, limit),
            Self::CancelItem(hash) => (CANCEL_ITEM, hash),
        };
        ledger.signal_with_value(step, Signal::SIGWINCH, kind << 32 | u64::from(argument))
    }

    /// Returns the request from `stepctl` that came with the signal that was last read, if any.
    pub(super) fn received(signals: &Signals) -> Option<Self> {
        let value = signals.take_attached_value()?;
        match value >> 32 {
            SET_LIMIT => Some(Self::SetLimit(value as u32)),
            CANCEL_ITEM => Some(Self::CancelItem(value as u32)),
            _ => None,
        }
    }
}

/// Whether `step` is the next item of one of the sweeps among `steps`. Such an item has no process of
/// its own yet, so a signal for the item would reach the whole sweep.
pub fn waits_in_its_sweep(step: &StepView, steps: &[StepView]) -> bool {
    let Some(sweep_id) = &step.sweep else { return false };
    step.is_waiting && steps.iter().any(|sweep| sweep.id == *sweep_id && sweep.uid == step.uid)
}
