//! The names of the ledger's files. They say enough that a step opens only those that bear on it.

use std::fmt;
use std::str::FromStr;

use nix::time::{ClockId, clock_gettime};
use steprun_plan::Allocation;
use steprun_plan::message::Refusal;

use crate::stable_hash;

/// With these, a name stays under the 255 bytes that file systems allow.
const MAX_JOB_BYTES: usize = 64;
const MAX_PARENT_BYTES: usize = 100;

/// The key of the one job that a node with no manager is.
pub const WHOLE_NODE: &str = "node";

/// The steps that queue against each other, which are those of one job, and our place among them.
#[derive(Clone)]
pub struct Scope {
    pub job: String,
    pub parent: Option<String>,
    /// Whether other users' steps count. A manager's job is one user's, whatever others claim.
    pub is_communal: bool,
}

impl Scope {
    pub fn of(allocation: &Allocation) -> Result<Self, Refusal> {
        let parent = allocation.parent_step.clone();
        if let Some(id) = parent.as_ref().filter(|id| id.len() > MAX_PARENT_BYTES || !is_id(id)) {
            return Err(Refusal::bad_job(format!("cannot start a step inside step \"{id}\""))
                .detail(format!("a step id is up to {MAX_PARENT_BYTES} digits and dots"))
                .remedy("nest fewer steps, or unset STEPRUN_STEP_ID outside a step"));
        }
        let is_communal =
            allocation.job.is_none() || matches!(allocation.manager, None | Some("file"));
        Ok(Self { job: job_key(allocation.job.as_deref()), parent, is_communal })
    }

    /// Every step of a job, whoever's it is.
    pub fn whole_job(job: &str) -> Self {
        Self { job: job_key(Some(job)), parent: None, is_communal: true }
    }

    pub fn counts_owner(&self, owner: u32, user: u32) -> bool {
        self.is_communal || owner == user || owner == 0 || user == 0
    }

    pub fn step_id(&self, number: u64) -> String {
        self.parent.as_ref().map_or_else(|| number.to_string(), |id| format!("{id}.{number}"))
    }
}

pub fn is_id(text: &str) -> bool {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    text.len() <= 2 * MAX_PARENT_BYTES && text.split('.').all(is_number)
}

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
        key.truncate(MAX_JOB_BYTES - 17);
        key += &format!("~{:016x}", stable_hash(job));
    }
    key
}

/// The reverse of `job_key`. `None` for the whole node, and for an id that was too long to keep.
pub fn job_of_key(key: &str) -> Option<String> {
    let mut pieces = key.strip_prefix("job-").filter(|key| !key.contains('~'))?.split('%');
    let mut id = Vec::from(pieces.next()?);
    for piece in pieces {
        let (digits, plain) = piece.split_at_checked(2)?;
        id.push(u8::from_str_radix(digits, 16).ok()?);
        id.extend(plain.bytes());
    }
    String::from_utf8(id).ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Waits,
    Holds,
    /// Runs, and holds nothing.
    Runs,
    WakeFifo,
}

const SUFFIXES: [(Kind, &str); 4] = [
    (Kind::Waits, "waits"),
    (Kind::Holds, "holds"),
    (Kind::Runs, "runs"),
    (Kind::WakeFifo, "bell"),
];

/// `JOB,STEP,ARRIVAL,SERIAL.KIND`. No name is used twice, so removing a dead one is always safe.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    /// First, since names sort in order of arrival.
    pub arrival: u64,
    pub job: String,
    pub step: String,
    /// Counts the records that the step has posted.
    pub serial: u32,
    pub kind: Kind,
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let (stem, suffix) = text.rsplit_once('.')?;
        let (kind, _) = SUFFIXES.into_iter().find(|(_, known)| *known == suffix)?;
        let mut fields = stem.split(',');
        let (job, step) = (fields.next()?, fields.next().filter(|step| is_id(step))?);
        let (arrival, serial) = (number(fields.next()?)?, number(fields.next()?)?);
        let name = Self { arrival, job: job.into(), step: step.into(), serial, kind };
        fields.next().is_none().then_some(name)
    }

    pub fn parent(&self) -> Option<&str> {
        self.step.rsplit_once('.').map(|(parent, _)| parent)
    }

    pub fn with_kind(&self, kind: Kind) -> Self {
        Self { kind, ..self.clone() }
    }

    pub fn is_same_step(&self, other: &Self) -> bool {
        self.arrival == other.arrival && self.step == other.step && self.job == other.job
    }
}

/// Only as we write it: another spelling would be a second name for the same record.
fn number<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| !text.starts_with(['0', '+']))
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arrival, job, step, serial, kind } = self;
        write!(f, "{job},{step},{arrival},{serial}.{}", SUFFIXES[*kind as usize].1)
    }
}

/// Nanoseconds on the clock that all processes share, and that nobody sets.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).map(std::time::Duration::from);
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
        for (job, (kind, _)) in keys.iter().zip(SUFFIXES.into_iter().cycle()) {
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
