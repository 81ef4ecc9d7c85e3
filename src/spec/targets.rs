//! Where a step's input comes from and its output goes: the values of `-i`, `-o` and `-e`.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use nix::unistd::{AccessFlags, access};
use steprun_discover::host_list::without_domain;
use steprun_plan::Allocation;
use steprun_plan::message::{Refusal, counted};

use super::{ItemFiles, TaskFlags};
use crate::render::logger::user_name;

/// The letters that may follow `%` in a file name.
const FIELD_LETTERS: &str = "AabJjNnstux";
/// The most digits that a field such as `%4t` is padded to. `srun` has the same limit.
const MAX_FIELD_WIDTH: usize = 10;

/// The variable that gives the tasks of a sweep's item the value of `%A`.
pub const SWEEP_VARIABLE: &str = "STEPRUN_SWEEP";
/// The variable that gives the tasks of a sweep's item the value of `%a`.
pub const ITEM_INDEX_VARIABLE: &str = "STEPRUN_ITEM_INDEX";

/// The parsed values of `-i`, `-o` and `-e`.
pub struct Targets {
    pub input: Target,
    /// The targets of standard output and of standard error, in that order.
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

    /// Whether any of the tasks' standard input, output and error goes to or comes from a file.
    pub fn has_files(&self) -> bool {
        self.outputs.iter().chain([&self.input]).any(|target| matches!(target, Target::File(_)))
    }

    /// Whether the nodes of a step would all write to one output file.
    pub fn shares_a_file_between_nodes(&self) -> bool {
        self.output_patterns().any(|pattern| !pattern.is_per_node())
    }

    fn output_patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.outputs.iter().filter_map(|target| match target {
            Target::File(pattern) => Some(pattern),
            _ => None,
        })
    }

    /// Refuses an output file whose directory is missing and could not be made. This makes nothing:
    /// missing directories are made when the step starts.
    pub fn ensure_directories_can_exist(&self) -> Result<()> {
        for directory in self.output_patterns().filter_map(Pattern::fixed_directory) {
            if !directory.is_dir() && !can_be_made(&directory) {
                let cause = format!("cannot make the directory {}", directory.display());
                bail!(Refusal::bad_flag(cause).remedy("name a place that you may write in"));
            }
        }
        Ok(())
    }

    /// Refuses a value such as `-o 4`, which names a rank, in a step of too few `tasks`.
    pub fn ensure_ranks_exist(&self, tasks: usize) -> Result<()> {
        let [output, error] = &self.outputs;
        for (flag, target) in [("--input", &self.input), ("--output", output), ("--error", error)] {
            if let Target::Only(rank) = *target
                && rank >= tasks
            {
                let size = counted(tasks, "task");
                let cause = format!("{flag}={rank}: there is no rank {rank} in a step of {size}");
                let remedy = format!("for a file of that name, write ./{rank}");
                bail!(Refusal::bad_flag(cause).remedy(remedy));
            }
        }
        Ok(())
    }
}

/// Whether the nearest existing ancestor of `directory` is a directory that this user may write in.
fn can_be_made(directory: &Path) -> bool {
    // `components` drops a final slash. With the slash, a plain file that is in the way of the
    // directory would seem not to exist.
    match directory.ancestors().find(|path| path.components().as_path().exists()) {
        Some(ancestor) => ancestor.is_dir() && access(ancestor, AccessFlags::W_OK).is_ok(),
        None => true,
    }
}

/// What one of the tasks' standard streams is connected to.
pub enum Target {
    /// Every task is connected to steprun's own standard input, output or error.
    All,
    /// Every task's stream is connected to `/dev/null`.
    Nobody,
    /// The task with this global rank is connected to steprun's own standard input, output or
    /// error, and the others have `/dev/null`.
    Only(usize),
    File(Pattern),
}

impl Target {
    /// Parses the value of `flag`, which is `all`, `none`, a rank or a file name pattern.
    pub fn parse(flag: &str, value: Option<&OsStr>) -> Result<Self, Refusal> {
        let Some(value) = value else { return Ok(Self::All) };
        if let Some(text) = value.to_str()
            && !text.starts_with('+')
            && let Ok(rank) = text.parse()
        {
            return Ok(Self::Only(rank));
        }
        if value.eq_ignore_ascii_case("all") {
            return Ok(Self::All);
        }
        if value.eq_ignore_ascii_case("none") {
            return Ok(Self::Nobody);
        }
        Pattern::parse(value.as_bytes()).map(Self::File).map_err(|cause| {
            Refusal::bad_flag(format!("{flag}={}: {cause}", value.display())).remedy(
                "the fields are %A %a %b %J %j %N %n %s %t %u %x; write %% for a percent sign",
            )
        })
    }
}

/// A file name with fields such as `%j` and `%t`, as `srun` takes it.
pub struct Pattern(Vec<PatternPiece>);

enum PatternPiece {
    /// Literal bytes of a file name pattern, between its `%` fields. There is at least one byte.
    Text(Vec<u8>),
    /// A field such as `%4t`, whose value is padded with zeros to `width` characters.
    Field { letter: char, width: usize },
}

impl Pattern {
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        if text.iter().all(|&byte| byte == b'\\') {
            return Err("the file name is empty".into());
        }
        // As with srun, a backslash anywhere in a file name turns its `%` fields off, and is not
        // part of the name.
        if text.contains(&b'\\') {
            let name = text.iter().copied().filter(|&byte| byte != b'\\');
            return Ok(Self(vec![PatternPiece::Text(name.collect())]));
        }
        let mut pieces = Vec::new();
        let mut bytes = text.iter().copied().peekable();
        while let Some(byte) = bytes.next() {
            let is_literal = byte != b'%' || bytes.next_if_eq(&b'%').is_some();
            if is_literal {
                match pieces.last_mut() {
                    Some(PatternPiece::Text(text)) => text.push(byte),
                    _ => pieces.push(PatternPiece::Text(vec![byte])),
                }
                continue;
            }
            let mut width = 0;
            while let Some(digit) = bytes.next_if(u8::is_ascii_digit) {
                width = (width * 10 + usize::from(digit - b'0')).min(MAX_FIELD_WIDTH);
            }
            let letter = char::from(bytes.next().ok_or("it ends in the middle of a field")?);
            if !FIELD_LETTERS.contains(letter) {
                return Err(format!("%{letter} is not a field"));
            }
            pieces.push(PatternPiece::Field { letter, width });
        }
        Ok(Self(pieces))
    }

    /// Whether the file name has a `%` field, such as `%t`, with one of these letters.
    fn has_field(&self, letters: &str) -> bool {
        self.0.iter().any(|piece| match piece {
            PatternPiece::Field { letter, .. } => letters.contains(*letter),
            PatternPiece::Text(_) => false,
        })
    }

    /// Whether this file name pattern gives each task a file of its own.
    pub fn is_per_task(&self) -> bool {
        self.has_field("t")
    }

    /// Whether this file name pattern gives different files to different nodes of a step.
    pub fn is_per_node(&self) -> bool {
        self.has_field("tnN")
    }

    /// Whether this file name pattern gives each item of a sweep a file of its own.
    pub fn is_per_item(&self, item: &ItemFiles) -> bool {
        self.has_number_of_item() || self.depends_on_values_of(item)
    }

    /// Whether the file name pattern has a field for the number of a sweep's item or the id of the
    /// item's step.
    pub fn has_number_of_item(&self) -> bool {
        self.has_field("asJ")
    }

    /// Whether the values of a sweep's item are in the path that this file name pattern gives:
    /// directly, or through `-J` or `-D`.
    pub fn depends_on_values_of(&self, item: &ItemFiles) -> bool {
        let has_placeholder = self.0.iter().any(|piece| match piece {
            PatternPiece::Text(text) => item.placeholders.occur_in(OsStr::from_bytes(text)),
            PatternPiece::Field { .. } => false,
        });
        let is_absolute = self.leading_text().starts_with(b"/");
        has_placeholder
            || (item.has_own_name && self.has_field("x"))
            || (item.has_own_directory && !is_absolute)
    }

    /// Returns the part of the file name that comes before its first `%` field.
    fn leading_text(&self) -> &[u8] {
        match self.0.first() {
            Some(PatternPiece::Text(text)) => text,
            _ => &[],
        }
    }

    /// Returns the directories at the start of the file name, up to the first that has a `%` field.
    pub fn fixed_directory(&self) -> Option<PathBuf> {
        let text = self.leading_text();
        let last_slash = memchr::memrchr(b'/', text)?;
        Some(OsStr::from_bytes(&text[..=last_slash]).into())
    }

    /// Returns the path that this file name pattern gives to the task with this global rank.
    pub fn expand(&self, names: &Names<'_>, rank: usize) -> PathBuf {
        let mut path = Vec::new();
        for piece in &self.0 {
            match (piece, names.item) {
                (PatternPiece::Text(text), None) => path.extend(text),
                (PatternPiece::Text(text), Some(item)) => {
                    path.extend(item.placeholders.fill(OsStr::from_bytes(text)).into_vec());
                }
                (&PatternPiece::Field { letter, width }, _) => {
                    path.extend(as_part_of_a_name(&names.field(letter, width, rank)).bytes());
                }
            }
        }
        OsString::from_vec(path).into()
    }
}

/// Keeps the value of a file name's `%` field from leading into another directory. A slash becomes
/// `_`, and so does a value that could make a name empty, `.` or `..`.
fn as_part_of_a_name(value: &str) -> String {
    match value {
        "" | "." => "_".into(),
        ".." => "__".into(),
        _ => value.replace('/', "_"),
    }
}

/// Returns what `%j` stands for in the file names of the step with this id.
pub fn job_field(allocation: &Allocation, step_id: &str) -> String {
    match (&allocation.job, allocation.manager) {
        // A Kubernetes pod outlasts many runs of a script, and a later pod can have the same name.
        (Some(pod), Some("kubernetes")) => format!("{pod}-{}", with_random_suffix(step_id)),
        (Some(job), _) => job.clone(),
        (None, _) => with_random_suffix(step_id),
    }
}

/// Makes a step's id unique among all the users and machines that may write to one directory.
fn with_random_suffix(step_id: &str) -> String {
    format!("{step_id}-{:010x}", RandomState::new().hash_one(step_id) >> 24)
}

/// Returns the values of `%A` and `%a` in file names from the environment: those of the sweep's
/// item that this step runs in, or else those of Slurm's job array. An item's variables also reach
/// the batch jobs that the item submits, so they count only if the step `may_be_in_an_item`.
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

/// The values of the `%` fields in a step's file names.
pub struct Names<'a> {
    /// What `%j` stands for in a file name: the job's id, or outside a job the step's id with a
    /// random suffix.
    pub job: &'a str,
    /// What `%s` stands for in a file name: the step's id.
    pub step: &'a str,
    /// What `%x` stands for in a file name: the name of the step or of its Slurm job.
    pub name: &'a str,
    /// What `%n` stands for in a file name: this node's rank among the step's nodes.
    pub node_rank: usize,
    /// The values of `%A` and `%a`, in a sweep or a Slurm job array.
    pub array: Option<(&'a str, &'a str)>,
    pub item: Option<&'a ItemFiles>,
}

impl Names<'_> {
    fn field(&self, letter: char, width: usize, rank: usize) -> String {
        let (array_job, array_index) = self.array.unwrap_or((self.job, "0"));
        let step = match self.item.and_then(|item| item.slurm_step.as_ref()) {
            Some(slurm_step) => format!("srun{slurm_step}.{}", self.step),
            None => self.step.to_owned(),
        };
        match letter {
            'A' => padded(array_job, width),
            'a' => padded(array_index, width),
            'b' => padded(array_index.chars().last().unwrap_or('0'), width),
            'J' => format!("{}.{step}", padded(self.job, width)),
            'j' => padded(self.job, width),
            'n' => padded(self.node_rank, width),
            's' => padded(step, width),
            't' => padded(rank, width),
            'x' => self.name.to_owned(),
            'N' => {
                let host = nix::unistd::gethostname().unwrap_or_default();
                without_domain(&host.to_string_lossy()).to_owned()
            }
            // The only other field of a file name pattern is `%u`, the user's name.
            _ => user_name(nix::unistd::getuid().as_raw()),
        }
    }
}

fn padded(value: impl Display, width: usize) -> String {
    format!("{value:0>width$}")
}
