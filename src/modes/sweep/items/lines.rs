//! The file of `--each-line`, whose lines are a command's arguments or are shell commands.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use steprun_plan::message::{Notice, Refusal};

use super::{MAX_ITEMS, MAX_TEXT_BYTES, line_ending, name_of_file, read_file};

/// The lines of a file, which are numbered from 1.
pub struct Lines {
    contents: Vec<u8>,
    /// Where each line of the `--each-line` file is in `contents`, without its line ending.
    spans: Vec<Range<usize>>,
    /// Whether each line is a shell command, in which case lines that start with `#` are comments.
    are_commands: bool,
}

impl Lines {
    pub fn read(path: &Path, are_commands: bool) -> Result<Self, Refusal> {
        let contents = read_file(path)?;
        let file_name = name_of_file(path);
        let ending = line_ending(&contents);
        let mut spans = Vec::new();
        let mut start = 0;
        for with_ending in contents.split_inclusive(|&byte| byte == ending) {
            if spans.len() == MAX_ITEMS {
                let cause = format!("{file_name} is past the limit of {MAX_ITEMS} lines");
                return Err(Refusal::bad_flag(cause).remedy("split the file into several sweeps"));
            }
            let line = with_ending.strip_suffix(b"\n").unwrap_or(with_ending);
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            if let Some((fault, remedy)) = fault_of(line, are_commands) {
                let cause = format!("line {} of {file_name} {fault}", spans.len() + 1);
                return Err(Refusal::bad_flag(cause).remedy(remedy));
            }
            spans.push(start..start + line.len());
            start += with_ending.len();
        }
        Ok(Self { contents, spans, are_commands })
    }

    pub fn count(&self) -> usize {
        self.spans.len()
    }

    pub fn text(&self, number: u32) -> &OsStr {
        OsStr::from_bytes(&self.contents[self.spans[number as usize - 1].clone()])
    }

    /// Warns of a no-break space in a command. A command that was pasted from a web page or a chat
    /// can have one, and it looks like a space.
    pub fn warning(&self) -> Option<Notice> {
        if !self.are_commands {
            return None;
        }
        let number = (1..=self.count() as u32).find(|&number| {
            self.is_item(number) && self.text(number).to_string_lossy().contains('\u{a0}')
        })?;
        Some(Notice::warning(format!(
            "line {number} has a no-break space, which sh does not take for the end of a word"
        )))
    }

    /// Whether this line of the `--each-line` file is to be run. Blank lines are not, nor are the
    /// comments in a file of commands.
    pub fn is_item(&self, number: u32) -> bool {
        let line = self.text(number).as_bytes();
        let is_skipped = line.trim_ascii().is_empty() || (self.are_commands && is_comment(line));
        !is_skipped
    }
}

fn is_comment(line: &[u8]) -> bool {
    line.trim_ascii_start().starts_with(b"#")
}

/// Returns what is wrong with a line of `--each-line` and the remedy, if the line cannot be run.
fn fault_of(line: &[u8], is_command: bool) -> Option<(&'static str, &'static str)> {
    if line.len() > MAX_TEXT_BYTES {
        return Some(("is past the limit of 127 KiB", "put long text in a file, and list that"));
    }
    if line.contains(&0) {
        return Some(("has a NUL byte", "save the file as UTF-8, one item a line"));
    }
    let final_backslashes = line.iter().rev().take_while(|&&byte| byte == b'\\').count();
    if is_command && !is_comment(line) && final_backslashes % 2 == 1 {
        return Some((
            "ends with a backslash, but each line runs as a command of its own",
            "join the lines of that command into one",
        ));
    }
    None
}
