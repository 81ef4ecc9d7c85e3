//! `--joblog`: a line of JSON for each end of an item. Each line also says which sweep it is of.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use memchr::memmem;
use serde::{Deserialize, Serialize};
use steprun_plan::message::{Notice, Refusal, counted, ranges};

use super::items::Items;
use crate::render::logger::Logger;
use crate::render::shell_words;
use crate::spec::StepSpec;

const VERSION: u32 = 1;
/// An item and a command, each at the kernel's limit and escaped throughout.
const MAX_LINE_BYTES: u64 = 64 << 20;
/// The items of a sweep that was killed have the lock until they have ended too.
const PATIENCE: Duration = Duration::from_secs(10);
/// How every line begins. JSON escapes quotes, so this cannot occur inside a line.
const LINE_START: &[u8] = br#"{"version":1,"index":"#;

/// The end of one try of an item.
#[derive(Serialize, Deserialize)]
pub struct LoggedEnd {
    pub index: u32,
    pub item: String,
    pub status: u8,
    /// The sweep was asked to end while the item ran, or the item's node was lost.
    pub interrupted: bool,
    /// This item alone was asked to end.
    #[serde(default)]
    pub cancelled: bool,
    #[serde(default)]
    pub killed_leftovers: bool,
    pub attempt: u32,
    pub node: Option<String>,
    pub step: Option<String>,
    pub started: u64,
    pub seconds: f64,
}

#[derive(Serialize, Deserialize)]
struct LogLine {
    version: u32,
    #[serde(flatten)]
    end: LoggedEnd,
    sweep: Identity,
}

/// What must stay the same for `--resume`.
#[derive(Clone, Serialize, Deserialize)]
struct Identity {
    command: String,
    /// The flags that change what an item computes. Logs of release 0.1.0 do not have them.
    flags: Option<BTreeMap<String, String>>,
    items: usize,
    list: String,
}

impl Identity {
    fn of(spec: &StepSpec, items: &Items) -> Self {
        let task = &spec.task;
        let mut command = Vec::new();
        if let Some(directory) = &task.chdir {
            command.extend(["-D".into(), directory.into()]);
        }
        command.extend(spec.command.iter().cloned());
        let placeholder = spec.sweep.placeholder.as_ref();
        let values = [
            ("--export", task.export.clone().filter(|list| !list.eq_ignore_ascii_case("ALL"))),
            ("--input", task.input.clone()),
            ("--placeholder", placeholder.map(|mark| OsString::from(mark.as_str()))),
            ("--task-epilog", task.task_epilog.clone()),
            ("--task-prolog", task.task_prolog.clone()),
        ];
        let mut flags = BTreeMap::new();
        for (flag, value) in values {
            if let Some(value) = value {
                flags.insert(flag.into(), shell_words(&[value]));
            }
        }
        Self {
            command: shell_words(&command),
            flags: Some(flags),
            items: items.indices.len(),
            list: items.fingerprint(),
        }
    }
}

pub struct JobLog {
    file: File,
    path: PathBuf,
    sweep: Identity,
}

/// What reading a log has found so far.
#[derive(Default)]
struct Reading {
    has_whole_line: bool,
    /// The numbers of the lines that have something which cannot be read.
    damaged: Vec<usize>,
    /// The first line with text that does not even begin as ours do.
    foreign: Option<usize>,
    /// How many items the logged sweep had, if its list was not ours.
    other_list: Option<usize>,
    /// The file's length up to the end of its last whole record.
    whole_length: u64,
}

impl JobLog {
    /// Also marks the items that the log has as `done`. Without `--resume` the log must be empty.
    pub fn open(path: &Path, spec: &StepSpec, items: &Items, done: &mut [bool]) -> Result<Self> {
        let name = path.display();
        let resumes = spec.sweep.resume;
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot open --joblog={name}"))?;
        let deadline = Instant::now() + PATIENCE;
        // A file system without locks leaves this to the user.
        while matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            let refusal = Refusal::busy(format!("another sweep is writing {name}"));
            ensure!(
                resumes && Instant::now() < deadline,
                refusal.remedy("end it first, or name another file")
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        let log = Self { file, path: path.into(), sweep: Identity::of(spec, items) };
        if log.file.metadata()?.len() > 0 {
            let refusal = Refusal::bad_flag(format!("--joblog={name} is not empty"));
            ensure!(
                resumes,
                refusal.remedy("add --resume to go on from it, or remove it to start again")
            );
            let reading = log.read(items, done)?;
            log.ensure_ours(&reading)?;
            log.mend(&reading, spec.logger())?;
        }
        Ok(log)
    }

    fn read(&self, items: &Items, done: &mut [bool]) -> Result<Reading> {
        let mut reader = BufReader::new(&self.file);
        let mut reading = Reading::default();
        let mut line = Vec::new();
        let mut offset = 0;
        for number in 1.. {
            line.clear();
            if (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
                break;
            }
            for piece in pieces(&line) {
                offset += piece.len() as u64;
                let text = piece.strip_prefix("\u{feff}".as_bytes()).unwrap_or(piece).trim_ascii();
                if let Ok(whole @ LogLine { version: VERSION, .. }) = serde_json::from_slice(text) {
                    self.take_in(whole, items, done, &mut reading)?;
                    reading.whole_length = offset;
                } else if is_of_another_version(text) {
                    bail!(self.not_ours(number));
                } else if !text.is_empty() {
                    if reading.damaged.last() != Some(&number) {
                        reading.damaged.push(number);
                    }
                    if text[0] != 0 && !begins_as_ours(text) {
                        reading.foreign.get_or_insert(number);
                    }
                }
            }
        }
        Ok(reading)
    }

    fn take_in(
        &self,
        LogLine { end, sweep, .. }: LogLine,
        items: &Items,
        done: &mut [bool],
        reading: &mut Reading,
    ) -> Result<(), Refusal> {
        if sweep.command != self.sweep.command {
            return Err(self.differs("command", format!("it ran: {}", sweep.command)));
        }
        if let (Some(logged), Some(ours)) = (&sweep.flags, &self.sweep.flags)
            && let Some(flag) =
                logged.keys().chain(ours.keys()).find(|&it| logged.get(it) != ours.get(it))
        {
            let [logged, ours] = [logged, ours].map(|flags| match flags.get(flag) {
                Some(value) => format!("{flag}={value}"),
                None => format!("no {flag}"),
            });
            return Err(self.differs(flag, format!("it had {logged}, and this has {ours}")));
        }
        let was = format!("item {} was {:?}", end.index, end.item);
        let Ok(position) = items.indices.binary_search(&end.index) else {
            return Err(self.differs("list", format!("{was}, and is gone")));
        };
        let text = items.text(end.index).to_string_lossy().into_owned();
        if text != end.item {
            return Err(self.differs("list", format!("{was}, and is {text:?}")));
        }
        if sweep.list != self.sweep.list {
            reading.other_list.get_or_insert(sweep.items);
        }
        reading.has_whole_line = true;
        done[position] |= end.status == 0 && !end.interrupted;
        Ok(())
    }

    /// Refuses the log of another list, and a file that is not a log at all.
    fn ensure_ours(&self, reading: &Reading) -> Result<(), Refusal> {
        if let Some(number) = reading.foreign
            && !reading.has_whole_line
        {
            return Err(self.not_ours(number));
        }
        let detail = match reading.other_list {
            None => return Ok(()),
            Some(count) if count == self.sweep.items => {
                "an item that has not run yet is another now".into()
            }
            Some(count) => {
                format!("it had {}, and this has {}", counted(count, "item"), self.sweep.items)
            }
        };
        Err(self.differs("list", detail))
    }

    /// Cuts off what a crash left after the last whole record, and ends the last line.
    fn mend(&self, reading: &Reading, logger: Logger) -> Result<()> {
        if !reading.damaged.is_empty() {
            logger.say(&Notice::warning(format!(
                "{} is damaged in line {}; an item whose success was logged there runs again",
                self.path.display(),
                ranges(reading.damaged.iter().copied())
            )));
        }
        // Text that steprun did not write may be the user's own, and stays.
        if reading.foreign.is_none() {
            self.file.set_len(reading.whole_length)?;
        }
        if let Some(last) = self.file.metadata()?.len().checked_sub(1) {
            let mut byte = [0];
            self.file.read_exact_at(&mut byte, last)?;
            if byte != *b"\n" {
                (&self.file).write_all(b"\n")?;
            }
        }
        Ok(())
    }

    fn not_ours(&self, line: usize) -> Refusal {
        let name = self.path.display();
        Refusal::bad_flag(format!("line {line} of {name} is not from a --joblog of this version"))
            .remedy("delete that line, or name another file")
    }

    fn differs(&self, what: &str, detail: String) -> Refusal {
        Refusal::bad_flag(format!(
            "{} is the log of a sweep with another {what}",
            self.path.display()
        ))
        .detail(detail)
        .remedy(format!("resume with the same {what}, or name another --joblog"))
    }

    pub fn append(&self, end: LoggedEnd) -> Result<()> {
        let line =
            serde_json::to_string(&LogLine { version: VERSION, end, sweep: self.sweep.clone() })?;
        let written = (&self.file).write_all((line + "\n").as_bytes());
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// Splits a line where a crash can join things: before the start of a record, and where a run of
/// NUL bytes begins. A file system leaves those in place of data that it had not written yet.
fn pieces(line: &[u8]) -> Vec<&[u8]> {
    let mut starts = vec![0, line.len()];
    starts.extend(memmem::find_iter(line, LINE_START));
    starts.extend(memchr::memchr_iter(0, line).filter(|&at| at > 0 && line[at - 1] != 0));
    starts.sort_unstable();
    starts.windows(2).map(|pair| &line[pair[0]..pair[1]]).collect()
}

fn begins_as_ours(text: &[u8]) -> bool {
    text.iter().zip(LINE_START).all(|(one, other)| one == other)
}

fn is_of_another_version(text: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    serde_json::from_slice(text).is_ok_and(|line: Versioned| line.version != VERSION)
}
