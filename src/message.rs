//! What the programs say on standard error, and the one place that formats it.
#![forbid(unsafe_code)]

use std::fmt;
use std::io::{self, Write};

use nix::unistd::User;

/// How many details a refusal prints, and how long a line of it may be.
const MAX_DETAILS: usize = 32;
const MAX_LINE_CHARS: usize = 2_000;

/// Why nothing was started: the cause, each fault that was found, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub cause: String,
    pub details: Vec<String>,
    pub remedy: Option<String>,
}

impl Refusal {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), details: Vec::new(), remedy: None }
    }

    pub fn detail(mut self, detail: impl Into<String>) -> Self {
        self.details.push(detail.into());
        self
    }

    pub fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = Some(remedy.into());
        self
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.cause))?;
        for detail in self.details.iter().take(MAX_DETAILS) {
            write!(f, "\n{}", printable(detail))?;
        }
        if self.details.len() > MAX_DETAILS {
            write!(f, "\nand {} more", self.details.len() - MAX_DETAILS)?;
        }
        self.remedy.iter().try_for_each(|remedy| write!(f, "\n{}", printable(remedy)))
    }
}

impl std::error::Error for Refusal {}

/// One line about a step that goes ahead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub level: Level,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Always printed.
    Warning,
    /// Silenced by `--quiet`.
    Note,
    /// Printed with `--verbose` and `--dry-run`.
    Detail,
}

impl Notice {
    pub fn warning(text: impl Into<String>) -> Self {
        Self { level: Level::Warning, text: text.into() }
    }

    pub fn note(text: impl Into<String>) -> Self {
        Self { level: Level::Note, text: text.into() }
    }

    pub fn detail(text: impl Into<String>) -> Self {
        Self { level: Level::Detail, text: text.into() }
    }
}

/// Prints a program's notices, down to the level that the user chose.
#[derive(Clone, Copy, Debug)]
pub struct Voice {
    pub program: &'static str,
    pub level: Level,
}

impl Voice {
    pub fn say(&self, notice: &Notice) {
        if let Some(line) = self.line(notice) {
            to_stderr(&line);
        }
    }

    pub fn say_all<'a>(&self, notices: impl IntoIterator<Item = &'a Notice>) {
        notices.into_iter().for_each(|notice| self.say(notice));
    }

    pub fn line(&self, notice: &Notice) -> Option<String> {
        let label = match notice.level {
            Level::Warning => "warning: ",
            Level::Note | Level::Detail => "",
        };
        (notice.level <= self.level)
            .then(|| format!("{}: {label}{}\n", self.program, printable(&notice.text)))
    }

    pub fn error(&self, error: &anyhow::Error) {
        let lines: Vec<String> =
            format!("{error:#}").lines().map(|line| shortened(&printable(line))).collect();
        to_stderr(&format!("{}: error: {}\n", self.program, lines.join("\n  ")));
    }
}

/// One write, so that steps side by side do not mix their lines. A closed stderr stops nothing.
fn to_stderr(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// `text` with its control characters spelled out, so that it cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders_text {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Keeps both ends of an overlong line: the cause often follows the input that it quotes.
fn shortened(line: &str) -> String {
    let length = line.chars().count();
    if length <= MAX_LINE_CHARS {
        return line.to_owned();
    }
    let kept = MAX_LINE_CHARS / 2;
    let (head, tail) = (line.chars().take(kept), line.chars().skip(length - kept));
    head.chain(" ... ".chars()).chain(tail).collect()
}

/// Its number, if it has no name.
pub fn user_name(uid: u32) -> String {
    User::from_uid(uid.into()).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

/// `1 task`, `4 tasks`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Ascending numbers as the kernel writes CPU lists: `0-3,8`.
pub fn ranges(numbers: impl IntoIterator<Item = usize>) -> String {
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for number in numbers {
        match runs.last_mut() {
            Some((_, last)) if *last + 1 == number => *last = number,
            _ => runs.push((number, number)),
        }
    }
    let spell = |&(first, last): &(usize, usize)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    runs.iter().map(spell).collect::<Vec<_>>().join(",")
}
