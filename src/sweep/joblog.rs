//! `--joblog`: a line of JSON for each end of an item. Each line also says which sweep it is of.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use steprun_plan::message::{Refusal, counted};

use super::items::Items;
use crate::report::shell_words;

const VERSION: u32 = 1;
/// An item and a command, each at the kernel's limit and escaped throughout.
const MAX_LINE_BYTES: u64 = 64 << 20;
/// The items of a sweep that was killed have the lock until they have ended too.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default, Serialize, Deserialize)]
pub struct End {
    pub index: u32,
    pub item: String,
    pub status: u8,
    /// The sweep was asked to end while it ran.
    pub interrupted: bool,
    pub attempt: u32,
    pub step: Option<String>,
    pub started: u64,
    pub seconds: f64,
}

#[derive(Serialize, Deserialize)]
struct Line {
    version: u32,
    #[serde(flatten)]
    end: End,
    sweep: Identity,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Identity {
    command: String,
    items: usize,
    list: String,
}

pub struct JobLog {
    file: File,
    path: PathBuf,
    sweep: Identity,
}

impl JobLog {
    /// Also marks the items that it has as done. Without `resumes` it must be new.
    pub fn open(
        path: &Path,
        resumes: bool,
        command: &[OsString],
        items: &Items,
        done: &mut [bool],
    ) -> Result<Self> {
        let name = path.display();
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
        let sweep = Identity {
            command: shell_words(command),
            items: items.indices.len(),
            list: items.fingerprint(),
        };
        let log = Self { file, path: path.into(), sweep };
        if log.file.metadata()?.len() > 0 {
            let refusal = Refusal::bad_flag(format!("--joblog={name} is not empty"));
            ensure!(
                resumes,
                refusal.remedy("add --resume to go on from it, or remove it to start again")
            );
            log.read(items, done)?;
        }
        Ok(log)
    }

    fn read(&self, items: &Items, done: &mut [bool]) -> Result<()> {
        let (mut reader, name) = (BufReader::new(&self.file), self.path.display());
        let (mut bytes, mut length, mut other_list) = (Vec::new(), 0, None);
        for number in 1.. {
            bytes.clear();
            let read = (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)?;
            let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
            let is_last = !bytes.ends_with(b"\n");
            match serde_json::from_slice::<Line>(text) {
                Ok(Line { version: VERSION, sweep, .. }) if sweep.command != self.sweep.command => {
                    bail!(self.differs("command", format!("it ran: {}", sweep.command)));
                }
                Ok(Line { version: VERSION, end, sweep }) => {
                    let place = items.indices.binary_search(&end.index).ok();
                    let now = place.map(|_| items.text(end.index).to_string_lossy().into_owned());
                    if now.as_ref() != Some(&end.item) {
                        let now = now.map_or("gone".into(), |text| format!("{text:?}"));
                        bail!(self.differs(
                            "list",
                            format!("item {} was {:?}, and is {now}", end.index, end.item)
                        ));
                    }
                    other_list = other_list.or((sweep != self.sweep).then_some(sweep.items));
                    done[place.unwrap_or_default()] |= end.status == 0 && !end.interrupted;
                }
                _ if text.is_empty() => {}
                // A sweep that was killed as it wrote.
                Err(error)
                    if is_last && error.is_eof() && other_list.is_none() && is_our_start(text) =>
                {
                    return Ok(self.file.set_len(length)?);
                }
                _ => bail!(
                    "line {number} of {name} is not from a --joblog of this version\ndelete that line, or name another file"
                ),
            }
            if is_last {
                if read > 0 && other_list.is_none() {
                    (&self.file).write_all(b"\n")?;
                }
                break;
            }
            length += read as u64;
        }
        match other_list {
            None => Ok(()),
            Some(count) if count == self.sweep.items => {
                bail!(self.differs("list", "an item that has not run yet is another now".into()))
            }
            Some(count) => {
                let detail =
                    format!("it had {}, and this has {}", counted(count, "item"), self.sweep.items);
                bail!(self.differs("list", detail))
            }
        }
    }

    fn differs(&self, what: &str, detail: String) -> Refusal {
        Refusal::bad_flag(format!(
            "{} is the log of a sweep with another {what}",
            self.path.display()
        ))
        .detail(detail)
        .remedy(format!("resume with the same {what}, or name another --joblog"))
    }

    pub fn append(&self, end: End) -> Result<()> {
        let line =
            serde_json::to_string(&Line { version: VERSION, end, sweep: self.sweep.clone() })?;
        let written = (&self.file).write_all((line + "\n").as_bytes());
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn is_our_start(text: &[u8]) -> bool {
    text.iter().zip(br#"{"version":1,"index":"#).all(|(one, other)| one == other)
}
