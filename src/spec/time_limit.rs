//! Parses the values of `--time` and `--signal`.

use std::str::FromStr;
use std::time::{Duration, Instant, UNIX_EPOCH};

use nix::sys::signal::Signal;
use steprun_plan::message::Refusal;

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

/// The value of `--time`: how long a step may run, or `None` for no limit. Unlike Slurm, steprun
/// does not round the limit up to whole minutes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeLimit(pub Option<Duration>);

impl FromStr for TimeLimit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // In lower case, `30M` is 30 minutes. `humantime` would read a capital M as months.
        let text = text.to_ascii_lowercase();
        if ["unlimited", "infinite", "-1"].contains(&text.as_str()) {
            return Ok(Self(None));
        }
        match seconds_in_sruns_form(&text).or_else(|| seconds_with_units(&text)) {
            Some(0) => Ok(Self(None)),
            Some(seconds) => Ok(Self(Some(Duration::from_secs(seconds)))),
            None => Err("write a time such as 30m, 2h, 1h30m or 1d, \
                         or minutes, MM:SS, HH:MM:SS or D-HH[:MM[:SS]]"),
        }
    }
}

/// Parses a time in one of srun's forms: minutes, `MM:SS`, `HH:MM:SS` or `D-HH[:MM[:SS]]`.
fn seconds_in_sruns_form(text: &str) -> Option<u64> {
    let Some((days, clock)) = text.split_once('-') else {
        let has_hours = text.matches(':').count() == 2;
        return sum_of_fields(text, if has_hours { &[HOUR, MINUTE, 1] } else { &[MINUTE, 1] });
    };
    Some(sum_of_fields(days, &[DAY])? + sum_of_fields(clock, &[HOUR, MINUTE, 1])?)
}

/// Adds up the colon-separated numbers of `text`, each times the seconds at its place in `units`.
fn sum_of_fields(text: &str, units: &[u64]) -> Option<u64> {
    let mut seconds = 0;
    for (place, field) in text.split(':').enumerate() {
        seconds += u64::from(field.parse::<u32>().ok()?) * units.get(place)?;
    }
    Some(seconds)
}

/// Parses a time with units, such as `2h` or `1h30m`. The time must be a whole number of seconds.
fn seconds_with_units(text: &str) -> Option<u64> {
    let duration = humantime::parse_duration(text).ok()?;
    if duration.subsec_nanos() != 0 {
        return None;
    }
    // The limit of 136 years keeps a deadline from overflowing when it is added to the clock.
    u32::try_from(duration.as_secs()).ok().map(u64::from)
}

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
        // A signal that is sent at once would kill a task that has not installed its handler yet.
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
        for text in ["", "1:2-3:4", "1-2:3:4:5", "1:2-3", "1:2:3:4", "1--2", "1.5", "99999999999"] {
            assert!(text.parse::<TimeLimit>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_may_have_units() {
        let forms = [
            ("90s", 90),
            ("30m", 1800),
            ("30M", 1800),
            ("2h", 7200),
            ("1.5h", 5400),
            ("1h30m", 5400),
            ("1d", 86_400),
        ];
        for (text, seconds) in forms {
            assert_eq!(text.parse(), Ok(TimeLimit(Some(Duration::from_secs(seconds)))), "{text}");
        }
        for text in ["h", "1h30", "2x", "-2h", "500ms", "1:30h", "99999999999999d", "200y"] {
            assert!(text.parse::<TimeLimit>().is_err(), "{text}");
        }
    }
}
