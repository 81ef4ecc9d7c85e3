//! The values of `--time`, in `srun`'s notation but kept to the second, and of `--signal`.

use std::str::FromStr;
use std::time::{Duration, Instant, UNIX_EPOCH};

use nix::sys::signal::Signal;
use steprun_plan::message::Refusal;

/// `None` is no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeLimit(pub Option<Duration>);

impl FromStr for TimeLimit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if ["unlimited", "infinite", "-1"].contains(&text.to_ascii_lowercase().as_str()) {
            return Ok(Self(None));
        }
        let seconds = seconds(text).ok_or("write minutes, MM:SS, HH:MM:SS or D-HH[:MM[:SS]]")?;
        Ok(Self((seconds > 0).then(|| Duration::from_secs(seconds))))
    }
}

fn seconds(text: &str) -> Option<u64> {
    let fields: Vec<&str> = text.split(['-', ':']).collect();
    let has_days = text.as_bytes().get(fields[0].len()) == Some(&b'-');
    let units: &[u64] = match (text.matches('-').count(), fields.len()) {
        (0, 1 | 2) => &[60, 1],
        (0, 3) => &[3600, 60, 1],
        (1, 2..=4) if has_days => &[86_400, 3600, 60, 1],
        _ => return None,
    };
    fields
        .iter()
        .zip(units)
        .map(|(field, unit)| Some(u64::from(field.parse::<u32>().ok()?) * unit))
        .sum()
}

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
    /// The signal and when to send it, for a step that starts now.
    pub fn schedule(self, time_limit: Option<Duration>) -> Result<(i32, Instant), Refusal> {
        let flag = format!("--signal={}@{}", self.signal, self.seconds);
        let left = time_limit.into_iter().chain(left_of_slurm_job()).min().ok_or_else(|| {
            Refusal::bad_flag(format!("{flag} counts back from a time limit, and there is none"))
                .remedy("give --time")
        })?;
        // Sent at once, it would kill a task that has yet to install its handler.
        let delay = left.checked_sub(Duration::from_secs(self.seconds.into()));
        let delay = delay.filter(|delay| !delay.is_zero()).ok_or_else(|| {
            Refusal::bad_flag(format!("{flag} is already due: {} seconds are left", left.as_secs()))
                .remedy("give the step more time, or the signal fewer seconds")
        })?;
        Ok((self.signal as i32, Instant::now() + delay))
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

/// Slurm has set the variable since 23.02.
fn left_of_slurm_job() -> Option<Duration> {
    let end: u32 = std::env::var("SLURM_JOB_END_TIME").ok()?.parse().ok()?;
    Some(Duration::from_secs(end.into()).saturating_sub(UNIX_EPOCH.elapsed().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_sruns_forms_is_read() {
        let forms = [
            ("5", 300),
            ("0:05", 5),
            ("1:02:03", 3723),
            ("2-1", 176_400),
            ("1-0:1", 86_460),
            ("1-0:0:1", 86_401),
        ];
        for (text, seconds) in forms {
            assert_eq!(text.parse(), Ok(TimeLimit(Some(Duration::from_secs(seconds)))), "{text}");
        }
        for text in ["0", "UNLIMITED"] {
            assert_eq!(text.parse(), Ok(TimeLimit(None)));
        }
        for text in ["", "5m", "1:2-3", "1:2:3:4", "1--2", "1.5", "99999999999"] {
            assert!(text.parse::<TimeLimit>().is_err(), "{text}");
        }
    }
}
