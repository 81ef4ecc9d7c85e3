//! The value of `--time`, in `srun`'s notation but kept to the second.

use std::str::FromStr;
use std::time::Duration;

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
