//! What the programs say on standard error, and the one place that formats it.

use std::io::{self, Write};

use nix::unistd::User;
use steprun_plan::message::{Level, Notice, printable};

const MAX_LINE_CHARS: usize = 2_000;

/// Prints a program's notices, down to the level that the user chose.
#[derive(Clone, Copy, Debug)]
pub struct Logger {
    pub program: &'static str,
    pub level: Level,
}

impl Logger {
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
