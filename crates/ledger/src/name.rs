//! The file names of the ledger's records. A name gives the job, the step and the step's state, so
//! a reader opens only the records that concern it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use steprun_plan::Allocation;
use steprun_plan::message::Refusal;

use crate::stable_hash;

/// The most bytes that a job's id takes up in a file name. The limit keeps a file name under the
/// 255 bytes that file systems allow.
const MAX_JOB_BYTES: usize = 64;
/// The longest id of a step that may start other steps. The limit also keeps file names short.
const MAX_PARENT_BYTES: usize = 100;

/// What stands for the job's id in file names on a machine with no resource manager, where the
/// whole node is one job.
pub const WHOLE_NODE: &str = "node";

/// The set of steps that compete with the calling step for resources: the steps of the same job.
#[derive(Clone)]
pub struct Scope {
    /// The job's id in the form that file names use.
    pub job: String,
    /// The id of the step whose task started the calling step.
    pub parent: Option<String>,
    /// Whether other users' steps count. A resource manager's job belongs to one user, so records
    /// that other users write for that job are ignored.
    pub is_communal: bool,
}

impl Scope {
    pub fn of(allocation: &Allocation) -> Result<Self, Refusal> {
        let parent = allocation.parent_step.clone();
        if let Some(id) = &parent
            && (id.len() > MAX_PARENT_BYTES || !is_id(id))
        {
            return Err(Refusal::bad_job(format!("cannot start a step inside step \"{id}\""))
                .detail(format!("a step id is up to {MAX_PARENT_BYTES} digits and dots"))
                .remedy("nest fewer steps, or unset STEPRUN_STEP_ID outside a step"));
        }
        let is_communal =
            allocation.job.is_none() || matches!(allocation.manager, None | Some("file"));
        Ok(Self { job: job_key(allocation.job.as_deref()), parent, is_communal })
    }

    /// Returns the scope that has every user's steps in the job with the id `job`.
    pub fn whole_job(job: &str) -> Self {
        Self { job: job_key(Some(job)), parent: None, is_communal: true }
    }

    /// Whether a step's record in the ledger that belongs to the uid `owner` is heeded by a process
    /// with the uid `user`.
    pub fn counts_owner(&self, owner: u32, user: u32) -> bool {
        self.is_communal || owner == user || owner == 0 || user == 0
    }

    /// Returns the id of step `number` in this scope: `4`, or `3.4` for a step inside step 3.
    pub fn step_id(&self, number: u64) -> String {
        match &self.parent {
            Some(parent) => format!("{parent}.{number}"),
            None => number.to_string(),
        }
    }
}

/// Whether `text` has the form of a step id, which is numbers separated by dots.
pub fn is_id(text: &str) -> bool {
    text.len() <= 2 * MAX_PARENT_BYTES && text.split('.').all(is_number)
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Turns a job's id into text that is safe in a file name. A long id is cut and ends in its hash.
fn job_key(job: Option<&str>) -> String {
    let Some(job) = job else { return WHOLE_NODE.into() };
    let mut key = String::from("job-");
    for byte in job.bytes() {
        if byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) {
            key.push(byte.into());
        } else {
            key += &format!("%{byte:02x}");
        }
    }
    if key.len() > MAX_JOB_BYTES {
        let hash = format!("~{:016x}", stable_hash(job));
        key.truncate(MAX_JOB_BYTES - hash.len());
        key += &hash;
    }
    key
}

/// Recovers a job's id from its form in a file name. Returns `None` for a machine with no resource
/// manager, and for an id that was too long to keep whole.
pub fn job_of_key(key: &str) -> Option<String> {
    if key.contains('~') {
        return None;
    }
    let mut pieces = key.strip_prefix("job-")?.split('%');
    let mut id = Vec::from(pieces.next()?);
    for piece in pieces {
        let (digits, plain) = piece.split_at_checked(2)?;
        id.push(u8::from_str_radix(digits, 16).ok()?);
        id.extend(plain.bytes());
    }
    String::from_utf8(id).ok()
}

/// What a file in the ledger stands for. The kind is the suffix of the file's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// The ledger's record of a step that waits for resources.
    Waits,
    /// The ledger's record of a step that runs and holds resources.
    Holds,
    /// The ledger's record of a step that runs and holds no resources.
    Runs,
    /// The FIFO beside a step's record in the ledger, which waiting steps poll to learn that the
    /// step has ended.
    WakeFifo,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Waits, Self::Holds, Self::Runs, Self::WakeFifo];

    /// Returns the kind that the end of a file's name stands for.
    pub fn of(file_name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| file_name.ends_with(kind.suffix()))
    }

    fn suffix(self) -> &'static str {
        match self {
            Self::Waits => ".waits",
            Self::Holds => ".holds",
            Self::Runs => ".runs",
            Self::WakeFifo => ".bell",
        }
    }
}

/// A file name of the form `JOB,STEP,ARRIVAL,SERIAL.KIND`. No name is ever used twice, so removing
/// the file of a step that has ended can never remove a later step's file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    /// When the step arrived, in nanoseconds of `CLOCK_MONOTONIC`. Names sort by this field first.
    pub arrival: u64,
    pub job: String,
    pub step: String,
    /// How many records the step has written to the ledger so far, including this record.
    pub serial: u32,
    pub kind: Kind,
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let kind = Kind::of(text)?;
        let mut fields = text.strip_suffix(kind.suffix())?.split(',');
        let job = fields.next()?;
        let step = fields.next()?;
        let arrival = canonical_number(fields.next()?)?;
        let serial = canonical_number(fields.next()?)?;
        if !is_id(step) || fields.next().is_some() {
            return None;
        }
        Some(Self { arrival, job: job.into(), step: step.into(), serial, kind })
    }

    /// Returns the id of the step whose task started this step: `3` for step `3.0`.
    pub fn parent(&self) -> Option<&str> {
        self.step.rsplit_once('.').map(|(parent, _)| parent)
    }

    pub fn with_kind(&self, kind: Kind) -> Self {
        Self { kind, ..self.clone() }
    }

    /// Whether both file names are those of one step's records in the ledger.
    pub fn is_same_step(&self, other: &Self) -> bool {
        self.arrival == other.arrival && self.step == other.step && self.job == other.job
    }
}

/// Parses a number with no sign or leading zero. Any other spelling would give a record two names.
fn canonical_number<T: FromStr>(text: &str) -> Option<T> {
    if text.starts_with(['0', '+']) { None } else { text.parse().ok() }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arrival, job, step, serial, kind } = self;
        write!(f, "{job},{step},{arrival},{serial}{}", kind.suffix())
    }
}

/// Returns the nanoseconds of `CLOCK_MONOTONIC`, which all processes share and nobody can set.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from);
    time.map_or(0, |time| time.as_nanos() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_job_id_gives_a_name_of_its_own_that_reads_back() {
        let long = "x".repeat(5000);
        let ids = ["node", "../..", "a,b", "a%2cb", "7[3].pbs", "", &long, &format!("{long}y")];
        let mut keys: Vec<String> = ids.into_iter().map(Some).chain([None]).map(job_key).collect();
        for (job, kind) in keys.iter().zip(Kind::ALL.into_iter().cycle()) {
            let step = "1".repeat(MAX_PARENT_BYTES) + &format!(".{}", u64::MAX);
            let name = Name { arrival: u64::MAX, job: job.clone(), step, serial: u32::MAX, kind };
            let text = name.to_string();
            assert!(text.len() <= 255 && !text.contains('/'), "{text}");
            assert_eq!(Name::parse(&text), Some(name));
        }
        keys.sort();
        keys.dedup();
        assert_eq!(keys.len(), ids.len() + 1);
    }
}
