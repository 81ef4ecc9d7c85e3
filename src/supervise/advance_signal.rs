//! The value of `--signal`: which signal tells the tasks that time is short, and how early.

use std::str::FromStr;
use std::time::{Duration, Instant, UNIX_EPOCH};

use nix::sys::signal::Signal;

use super::signals;
use crate::message::Refusal;

#[derive(Clone, Copy, Debug)]
pub struct AdvanceSignal {
    signal: Signal,
    seconds: u16,
}

impl FromStr for AdvanceSignal {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains(':') {
            return Err("B: and R: are for a whole job; leave them out, and the tasks get it");
        }
        let (signal, seconds) = text.split_once('@').unwrap_or((text, "60"));
        let parsed = signals::parse(signal).zip(seconds.parse().ok());
        let (signal, seconds) = parsed.ok_or("write a signal and up to 65535 seconds: USR1@120")?;
        Ok(Self { signal, seconds })
    }
}

impl AdvanceSignal {
    /// The signal and when to send it, for a step that starts now.
    pub fn schedule(self, time_limit: Option<Duration>) -> Result<(i32, Instant), Refusal> {
        let flag = format!("--signal={}@{}", self.signal, self.seconds);
        let left = time_limit.into_iter().chain(left_of_slurm_job()).min().ok_or_else(|| {
            Refusal::new(format!("{flag} counts back from a time limit, and there is none"))
                .remedy("give --time")
        })?;
        // Sent at once, it would kill a task that has yet to install its handler.
        let delay = left.checked_sub(Duration::from_secs(self.seconds.into()));
        let delay = delay.filter(|delay| !delay.is_zero()).ok_or_else(|| {
            Refusal::new(format!("{flag} is already due: {} seconds are left", left.as_secs()))
                .remedy("give the step more time, or the signal fewer seconds")
        })?;
        Ok((self.signal as i32, Instant::now() + delay))
    }
}

/// Slurm has set the variable since 23.02.
fn left_of_slurm_job() -> Option<Duration> {
    let end: u32 = std::env::var("SLURM_JOB_END_TIME").ok()?.parse().ok()?;
    Some(Duration::from_secs(end.into()).saturating_sub(UNIX_EPOCH.elapsed().ok()?))
}
