//! Time limits: the value of `--time`, and the site's keys `time.default` and `time.max`.

use std::str::FromStr;
use std::time::Duration;

use humantime::format_duration;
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
    // A time limit must fit a `u32` of seconds, about 136 years, so that adding the limit to the
    // clock cannot overflow.
    u32::try_from(duration.as_secs()).ok().map(u64::from)
}

/// The site's limits on how long a step may hold a GPU outside a resource manager's job.
#[derive(Clone, Copy, Debug, Default)]
pub struct SiteTimeLimits {
    /// The time limit of a step that has no `--time`.
    pub default: Option<Duration>,
    /// The longest `--time` that a step may ask for.
    pub max: Option<Duration>,
}

impl SiteTimeLimits {
    /// Returns the time limit of a step that has no `--time`, with the name of the key that sets the limit.
    pub fn implied(self) -> Option<(Duration, &'static str)> {
        match (self.default, self.max) {
            (Some(default), Some(max)) if default > max => Some((max, "time.max")),
            (Some(default), _) => Some((default, "time.default")),
            (None, Some(max)) => Some((max, "time.max")),
            (None, None) => None,
        }
    }

    /// Refuses a `--time` that is longer than `time.max`.
    pub fn ensure_allows(self, TimeLimit(asked): TimeLimit) -> Result<(), Refusal> {
        let Some(max) = self.max else { return Ok(()) };
        let asked = match asked {
            Some(asked) if asked <= max => return Ok(()),
            Some(asked) => format_duration(asked).to_string(),
            None => "unlimited time".into(),
        };
        let max = format_duration(max);
        Err(Refusal::bad_flag(format!(
            "--time asks for {asked}, but a step may hold a GPU for at most {max} (time.max in the config)"
        ))
        .remedy("ask for less time, and have a longer run save its work and continue in a new step"))
    }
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
