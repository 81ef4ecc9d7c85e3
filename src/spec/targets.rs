//! Where a step's input comes from and its output goes, as the flags say.

use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use anyhow::{Result, bail};
use nix::unistd::{AccessFlags, access};
use steprun_discover::brackets::without_domain;
use steprun_plan::Allocation;
use steprun_plan::message::{Refusal, counted};

use super::{ItemFiles, TaskFlags};
use crate::render::logger::user_name;

/// `-i`, `-o` and `-e`, parsed.
pub struct Targets {
    pub input: Target,
    pub outputs: [Target; 2],
}

impl Targets {
    pub fn parse(flags: &TaskFlags) -> Result<Self, Refusal> {
        Ok(Self {
            input: Target::parse("--input", flags.input.as_deref())?,
            outputs: [
                Target::parse("--output", flags.output.as_deref())?,
                Target::parse("--error", flags.error.as_deref().or(flags.output.as_deref()))?,
            ],
        })
    }

    pub fn has_files(&self) -> bool {
        self.outputs.iter().chain([&self.input]).any(|it| matches!(it, Target::File(_)))
    }

    pub fn shares_a_file_between_nodes(&self) -> bool {
        self.outputs.iter().any(|it| matches!(it, Target::File(name) if !name.is_per_node()))
    }

    /// Missing ones are made when the step starts.
    pub fn ensure_directories_can_exist(&self) -> Result<()> {
        for target in &self.outputs {
            if let Target::File(pattern) = target
                && let Some(directory) = pattern.fixed_directory().filter(|path| !path.is_dir())
                && let Some(above) =
                    directory.ancestors().find(|path| path.components().as_path().exists())
                && !(above.is_dir() && access(above, AccessFlags::W_OK).is_ok())
            {
                let cause = format!("cannot make the directory {}", directory.display());
                bail!(Refusal::bad_flag(cause).remedy("name a place that you may write in"));
            }
        }
        Ok(())
    }

    pub fn ensure_ranks_exist(&self, tasks: usize) -> Result<()> {
        for (flag, target) in ["--input", "--output", "--error"].iter().zip([
            &self.input,
            &self.outputs[0],
            &self.outputs[1],
        ]) {
            if let Target::Only(rank) = *target
                && rank >= tasks
            {
                let cause = format!(
                    "{flag}={rank}: there is no rank {rank} in a step of {}",
                    counted(tasks, "task")
                );
                bail!(
                    Refusal::bad_flag(cause)
                        .remedy(format!("for a file of that name, write ./{rank}"))
                );
            }
        }
        Ok(())
    }
}

/// `srun` pads to no more than this.
const MAX_WIDTH: usize = 10;
const LETTERS: &str = "AabJjNnstux";

pub enum Target {
    /// Every task shares our own stream.
    All,
    Nobody,
    /// The task of this global rank has our stream.
    Only(usize),
    File(Pattern),
}

impl Target {
    pub fn parse(flag: &str, value: Option<&OsStr>) -> Result<Self, Refusal> {
        let Some(value) = value else { return Ok(Self::All) };
        let rank =
            value.to_str().filter(|text| !text.starts_with('+')).and_then(|text| text.parse().ok());
        Ok(match rank {
            Some(rank) => Self::Only(rank),
            None if value.eq_ignore_ascii_case("all") => Self::All,
            None if value.eq_ignore_ascii_case("none") => Self::Nobody,
            None => Self::File(Pattern::parse(value.as_bytes()).map_err(|cause| {
                Refusal::bad_flag(format!("{flag}={}: {cause}", value.display())).remedy(
                    "the fields are %A %a %b %J %j %N %n %s %t %u %x; write %% for a percent sign",
                )
            })?),
        })
    }
}

pub struct Pattern(Vec<Piece>);

enum Piece {
    /// Never empty.
    Text(Vec<u8>),
    Field {
        letter: char,
        width: usize,
    },
}

impl Pattern {
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        if text.iter().all(|&byte| byte == b'\\') {
            return Err("the file name is empty".into());
        }
        // As with srun, a backslash anywhere turns the fields off.
        if text.contains(&b'\\') {
            let text = text.iter().copied().filter(|&byte| byte != b'\\');
            return Ok(Self(vec![Piece::Text(text.collect())]));
        }
        let mut pieces = Vec::new();
        let mut bytes = text.iter().copied().peekable();
        while let Some(byte) = bytes.next() {
            if byte != b'%' || bytes.next_if_eq(&b'%').is_some() {
                match pieces.last_mut() {
                    Some(Piece::Text(text)) => text.push(byte),
                    _ => pieces.push(Piece::Text(vec![byte])),
                }
                continue;
            }
            let mut width = 0;
            while let Some(digit) = bytes.next_if(u8::is_ascii_digit) {
                width = (width * 10 + usize::from(digit - b'0')).min(MAX_WIDTH);
            }
            match bytes.next().map(char::from) {
                Some(letter) if LETTERS.contains(letter) => {
                    pieces.push(Piece::Field { letter, width })
                }
                Some(letter) => return Err(format!("%{letter} is not a field")),
                None => return Err("it ends in the middle of a field".into()),
            }
        }
        Ok(Self(pieces))
    }

    pub fn is_per_task(&self) -> bool {
        self.0.iter().any(|piece| matches!(piece, Piece::Field { letter: 't', .. }))
    }

    pub fn is_per_node(&self) -> bool {
        self.0.iter().any(|piece| matches!(piece, Piece::Field { letter: 't' | 'n' | 'N', .. }))
    }

    /// Whether each item of a sweep has a file of its own.
    pub fn is_per_item(&self, item: &ItemFiles) -> bool {
        self.has_number_of_item() || self.depends_on_text_of(item)
    }

    /// Whether the name has the item's number or its step's id, which no other item has.
    pub fn has_number_of_item(&self) -> bool {
        self.0.iter().any(|piece| matches!(piece, Piece::Field { letter: 'a' | 's' | 'J', .. }))
    }

    /// Whether the item's text is in the file's path: directly, or through `-J` or `-D`.
    pub fn depends_on_text_of(&self, item: &ItemFiles) -> bool {
        let is_absolute = matches!(self.0.first(), Some(Piece::Text(text)) if text[0] == b'/');
        let has_item = self.0.iter().any(|piece| match piece {
            Piece::Text(text) => item.placeholder.is_in(OsStr::from_bytes(text)),
            Piece::Field { letter, .. } => *letter == 'x' && item.has_own_name,
        });
        has_item || (item.has_own_directory && !is_absolute)
    }

    /// The directory that the name starts with, as far as no field is in it.
    pub fn fixed_directory(&self) -> Option<PathBuf> {
        let Some(Piece::Text(text)) = self.0.first() else { return None };
        Some(OsStr::from_bytes(&text[..=memchr::memrchr(b'/', text)?]).into())
    }

    pub fn expand(&self, names: &Names<'_>, rank: usize) -> PathBuf {
        let mut path = Vec::new();
        for piece in &self.0 {
            match (piece, names.item) {
                (Piece::Text(text), None) => path.extend(text),
                (Piece::Text(text), Some(item)) => path
                    .extend(item.placeholder.fill(OsStr::from_bytes(text), &item.text).as_bytes()),
                (&Piece::Field { letter, width }, _) => {
                    path.extend(part_of_a_name(&names.field(letter, width, rank)).bytes())
                }
            }
        }
        OsString::from_vec(path).into()
    }
}

/// A field fills part of one name, and never leads into another directory. So a slash becomes `_`,
/// and so does a value that could make the name empty, `.` or `..`.
fn part_of_a_name(value: &str) -> String {
    match value {
        "" | "." => "_".into(),
        ".." => "__".into(),
        _ => value.replace('/', "_"),
    }
}

/// What `%j` stands for in the files of this step.
pub fn job_field(allocation: &Allocation, step: &str) -> String {
    match (&allocation.job, allocation.manager) {
        // A pod outlasts many runs of a script, and its name can come again.
        (Some(pod), Some("kubernetes")) => format!("{pod}-{}", unique_job(step)),
        (Some(job), _) => job.clone(),
        (None, _) => unique_job(step),
    }
}

/// The variables that give an item's tasks the values of `%A` and `%a`.
pub const SWEEP_VARIABLE: &str = "STEPRUN_SWEEP";
pub const ITEM_INDEX_VARIABLE: &str = "STEPRUN_ITEM_INDEX";

/// The values of `%A` and `%a`: those of the sweep's item that we are in, or else of Slurm's job
/// array. An item's variables count only if we `may_be_in_an_item`, since they also reach the jobs
/// that an item submits.
pub fn enclosing_array(
    variable: impl Fn(&str) -> Option<String>,
    may_be_in_an_item: bool,
) -> Option<(String, String)> {
    let of_item = variable(SWEEP_VARIABLE).zip(variable(ITEM_INDEX_VARIABLE));
    if may_be_in_an_item && of_item.is_some() {
        return of_item;
    }
    variable("SLURM_ARRAY_JOB_ID").zip(variable("SLURM_ARRAY_TASK_ID"))
}

/// `%j` where there is no job. Step ids alone repeat after a reboot, and between the users and the
/// machines that write to one directory.
fn unique_job(step: &str) -> String {
    format!("{step}-{:010x}", RandomState::new().hash_one(step) >> 24)
}

/// What the fields stand for.
pub struct Names<'a> {
    pub job: &'a str,
    pub step: &'a str,
    pub name: &'a str,
    pub node_rank: usize,
    /// `%A` and `%a`, in a sweep or a job array.
    pub array: Option<(&'a str, &'a str)>,
    pub item: Option<&'a ItemFiles>,
}

impl Names<'_> {
    fn field(&self, letter: char, width: usize, rank: usize) -> String {
        let (array_job, array_index) = self.array.unwrap_or((self.job, "0"));
        let padded = |number: &dyn std::fmt::Display| format!("{number:0>width$}");
        let step = match self.item.and_then(|item| item.slurm_step.as_ref()) {
            Some(of_slurm) => format!("srun{of_slurm}.{}", self.step),
            None => self.step.to_owned(),
        };
        match letter {
            'A' => padded(&array_job),
            'a' => padded(&array_index),
            'b' => padded(&array_index.chars().last().unwrap_or('0')),
            'J' => format!("{}.{step}", padded(&self.job)),
            'j' => padded(&self.job),
            'n' => padded(&self.node_rank),
            's' => padded(&step),
            't' => padded(&rank),
            'x' => self.name.to_owned(),
            'N' => {
                let host = nix::unistd::gethostname().unwrap_or_default();
                without_domain(&host.to_string_lossy()).to_owned()
            }
            _ => user_name(nix::unistd::getuid().as_raw()),
        }
    }
}
