//! Reads a job log, including a log that a crash has damaged.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Result, bail};
use memchr::memmem;
use serde::Deserialize;
use steprun_plan::message::Refusal;

use super::identity::SweepIdentity;
use super::resume::PastItems;
use super::{LogLine, VERSION};

/// The longest line of a job log that is read. It has room for a sweep's item and a command that
/// are both as long as the kernel allows, with every character escaped.
const MAX_LINE_BYTES: u64 = 64 << 20;
/// The text that every line of a job log starts with. JSON escapes the quotes inside a string, so
/// this text cannot occur in the middle of a line.
const LINE_START: &[u8] = br#"{"version":1,"index":"#;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// What a job log says, and what is wrong with it.
#[derive(Default)]
pub struct LogContents {
    pub past_items: PastItems,
    /// The numbers of the job log's lines that cannot be read, wholly or in part.
    pub damaged_lines: Vec<usize>,
    /// The number of the job log's first line that steprun cannot have written, because its text
    /// does not start as steprun's entries do.
    pub first_foreign_line: Option<usize>,
    /// The job log's length in bytes, up to the end of its last JSON entry that could be read.
    pub intact_length: u64,
}

/// Reads a sweep's job log at `path`. Refuses the log of another sweep, and a file that is not a
/// log at all.
pub fn read(file: &File, path: &Path, sweep: &SweepIdentity) -> Result<LogContents> {
    let mut reader = BufReader::new(file);
    let mut contents = LogContents::default();
    let mut line = Vec::new();
    let mut offset = 0;
    for number in 1.. {
        line.clear();
        if (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        for piece in split_at_damage(&line) {
            offset += piece.len() as u64;
            let text = piece.strip_prefix(BYTE_ORDER_MARK).unwrap_or(piece).trim_ascii();
            if let Ok(record @ LogLine { version: VERSION, .. }) = serde_json::from_slice(text) {
                sweep.ensure_same_as(&record.sweep, path)?;
                contents.past_items.add(record.logged);
                contents.intact_length = offset;
            } else if is_of_another_version(text) {
                bail!(refuse_line(path, number));
            } else if !text.is_empty() {
                contents.note_damage(number, text);
            }
        }
    }
    if let Some(number) = contents.first_foreign_line
        && contents.intact_length == 0
    {
        bail!(refuse_line(path, number));
    }
    Ok(contents)
}

impl LogContents {
    fn note_damage(&mut self, line_number: usize, text: &[u8]) {
        if self.damaged_lines.last() != Some(&line_number) {
            self.damaged_lines.push(line_number);
        }
        let is_torn_record = text.starts_with(LINE_START) || LINE_START.starts_with(text);
        if !is_torn_record && !text.starts_with(b"\0") {
            self.first_foreign_line.get_or_insert(line_number);
        }
    }
}

fn refuse_line(path: &Path, number: usize) -> Refusal {
    let name = path.display();
    Refusal::bad_flag(format!("line {number} of {name} is not from a --joblog of this version"))
        .remedy("delete that line, or name another file")
}

/// Splits a line of a job log wherever a crash can have joined two things: before the start of a
/// JSON entry, and before a run of NUL bytes, which a file system leaves in place of data that it
/// had not written.
fn split_at_damage(line: &[u8]) -> Vec<&[u8]> {
    let mut boundaries = vec![0, line.len()];
    boundaries.extend(memmem::find_iter(line, LINE_START));
    for offset in memchr::memchr_iter(0, line) {
        if offset > 0 && line[offset - 1] != 0 {
            boundaries.push(offset);
        }
    }
    boundaries.sort_unstable();
    boundaries.windows(2).map(|pair| &line[pair[0]..pair[1]]).collect()
}

fn is_of_another_version(text: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    serde_json::from_slice(text).is_ok_and(|line: Versioned| line.version != VERSION)
}
