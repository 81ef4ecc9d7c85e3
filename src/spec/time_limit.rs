//! Parses the value of `--signal`, and works out when to send the signal.

use std::str::FromStr;
use std::time::{Duration, Instant, UNIX_EPOCH};

use nix::sys::signal::Signal;
use steprun_plan::message::Refusal;

pub use crate::config::TimeLimit;

/// The value of `--signal`: a signal that warns the tasks some seconds before their time runs out.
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
        let parsed = parse_signal(signal).zip(seconds.parse().ok());
        let (signal, seconds) = parsed.ok_or("write a signal and up to 65535 seconds: USR1@120")?;
        Ok(Self { signal, seconds })
    }
}

impl AdvanceSignal {
    /// Returns the signal's number and the instant at which to send the signal, for a step that
    /// starts now. The earlier of `time_limit` and the end of the Slurm job counts.
    pub fn schedule(self, time_limit: Option<Duration>) -> Result<(i32, Instant), Refusal> {
        let flag = format!("--signal={}@{}", self.signal, self.seconds);
        let Some(left) = time_limit.into_iter().chain(time_left_in_slurm_job()).min() else {
            let cause = format!("{flag} counts back from a time limit, and there is none");
            return Err(Refusal::bad_flag(cause).remedy("give --time"));
        };
        let warning = Duration::from_secs(self.seconds.into());
        // If less time is left than `--signal` gives as a warning, the signal would be sent at
        // once, and would kill a task that has not installed its handler yet.
        if left <= warning {
            let cause = format!("{flag} is already due: {} seconds are left", left.as_secs());
            return Err(Refusal::bad_flag(cause)
                .remedy("give the step more time, or the signal fewer seconds"));
        }
        Ok((self.signal as i32, Instant::now() + (left - warning)))
    }
}

/// Parses a signal's number, or its name with or without `SIG`.
pub fn parse_signal(text: &str) -> Option<Signal> {
    if let Ok(number) = text.parse::<i32>() {
        return Signal::try_from(number).ok();
    }
    let name = text.to_ascii_uppercase();
    format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse().ok()
}

/// Returns the time until the Slurm job ends, from `SLURM_JOB_END_TIME`. Slurm has set that
/// variable since release 23.02.
fn time_left_in_slurm_job() -> Option<Duration> {
    let end: u32 = std::env::var("SLURM_JOB_END_TIME").ok()?.parse().ok()?;
    Some(Duration::from_secs(end.into()).saturating_sub(UNIX_EPOCH.elapsed().ok()?))
}
