//! Prints the programs' notes, warnings and errors on standard error, all in one format.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Write};

use nix::unistd::User;
use steprun_plan::message::{Level, Notice, printable};

/// The longest line of an error message that is printed whole.
const MAX_LINE_CHARS: usize = 2_000;

/// Prints a program's notices on standard error, each after the program's name.
#[derive(Clone, Copy, Debug)]
pub struct Logger {
    pub program: &'static str,
    /// The least important level of notice that is printed. `--quiet` and `--verbose` set this.
    pub level: Level,
}

impl Logger {
    /// Prints a notice, unless the notice is less important than the logger's level.
    pub fn say(&self, notice: &Notice) {
        if let Some(line) = self.line(notice) {
            to_stderr(&line);
        }
    }

    pub fn say_all<'a>(&self, notices: impl IntoIterator<Item = &'a Notice>) {
        for notice in notices {
            self.say(notice);
        }
    }

    /// Returns the line that [`Self::say`] would print for a notice, with its newline.
    pub fn line(&self, notice: &Notice) -> Option<String> {
        if notice.level > self.level {
            return None;
        }
        let label = match notice.level {
            Level::Warning => "warning: ",
            Level::Note | Level::Detail => "",
        };
        Some(format!("{}: {label}{}\n", self.program, printable(&notice.text)))
    }

    /// Prints an error whatever the logger's level. The lines after the first are indented.
    pub fn error(&self, error: &anyhow::Error) {
        let lines: Vec<String> =
            format!("{error:#}").lines().map(|line| shortened(&printable(line))).collect();
        to_stderr(&format!("{}: error: {}\n", self.program, lines.join("\n  ")));
    }
}

/// Prints `text` with a single `write`, so that steps that share a terminal do not mix their
/// lines. A failure is ignored, because a closed standard error must not stop a step.
fn to_stderr(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Cuts the middle out of an overlong line. The end of the line is kept, because an error message
/// often quotes a long input first and gives the cause last.
fn shortened(line: &str) -> String {
    let length = line.chars().count();
    if length <= MAX_LINE_CHARS {
        return line.to_owned();
    }
    let kept = MAX_LINE_CHARS / 2;
    let head: String = line.chars().take(kept).collect();
    let tail: String = line.chars().skip(length - kept).collect();
    format!("{head} ... {tail}")
}

/// Returns the login name of the user with this uid, or the uid in digits if the user has no name.
pub fn user_name(uid: u32) -> String {
    thread_local! {
        /// The user names found so far, by uid. A table asks for a name in every row, and each
        /// lookup reads `/etc/passwd` or asks a directory server.
        static NAMES: RefCell<BTreeMap<u32, String>> = const { RefCell::new(BTreeMap::new()) };
    }
    NAMES.with_borrow_mut(|names| names.entry(uid).or_insert_with(|| look_up_user(uid)).clone())
}

fn look_up_user(uid: u32) -> String {
    match User::from_uid(uid.into()) {
        Ok(Some(user)) => user.name,
        _ => uid.to_string(),
    }
}
