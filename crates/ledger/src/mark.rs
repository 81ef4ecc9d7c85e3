//! The number that every process of a holding step carries, so that its hold can outlive a
//! launcher and a keeper that are both killed.
//!
//! It is the soft `RLIMIT_LOCKS`, which Linux does not enforce. Unlike a descriptor, a variable or
//! a process group, it survives `close_fds`, `env -i` and `setsid`, and any user can read it.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::unistd::{Pid, geteuid};
use serde::{Deserialize, Serialize};

use crate::name::Name;
use crate::stable_hash;

/// A mark is a hash of its ledger and job, followed by a hash of its record's name.
const JOB_BITS: u32 = 20;
const STEP_BITS: u32 = 23;
pub const BITS: u32 = JOB_BITS + STEP_BITS;

/// The high bits of a limit that is a mark.
const TAG: u64 = 0x57e9;

/// The kernel's fixed number for the PID namespace that contains all others.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

const MAX_LISTINGS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mark(pub u64);

impl Mark {
    pub fn of(ledger: &str, name: &Name) -> Self {
        Self(job_hash(ledger, &name.job) << STEP_BITS | top_bits(&name.to_string(), STEP_BITS))
    }

    pub fn is_of_job(self, ledger: &str, job: &str) -> bool {
        self.0 >> STEP_BITS == job_hash(ledger, job)
    }

    /// Marks this process, and all that it starts from now on.
    pub fn apply(self) -> nix::Result<()> {
        setrlimit(Resource::RLIMIT_LOCKS, TAG << BITS | self.0, RLIM_INFINITY)
    }

    /// From the text of `/proc/PID/limits`.
    fn read(limits: &str) -> Option<Self> {
        let (_, figures) = limits.split_once("Max file locks")?;
        let limit: u64 = figures.split_whitespace().next()?.parse().ok()?;
        (limit >> BITS == TAG).then_some(Self(limit & ((1 << BITS) - 1)))
    }
}

fn job_hash(ledger: &str, job: &str) -> u64 {
    top_bits(&format!("{ledger},{job}"), JOB_BITS)
}

/// The multiplication spreads a difference in the text's last byte to the hash's top bits.
pub fn top_bits(text: &str, bits: u32) -> u64 {
    stable_hash(text).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)
}

/// The PID namespace in which the processes that we mark can be found. `None` if a hard limit
/// keeps us from marking them.
pub fn namespace_of_marks() -> Option<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_LOCKS).ok()?;
    pid_namespace().filter(|_| hard == RLIM_INFINITY)
}

/// Whether this process has a mark. Unlike [`marked_process`], it reads no file.
pub fn is_marked() -> bool {
    getrlimit(Resource::RLIMIT_LOCKS).is_ok_and(|(soft, _)| soft >> BITS == TAG)
}

fn pid_namespace() -> Option<u64> {
    fs::metadata("/proc/self/ns/pid").ok().map(|namespace| namespace.ino())
}

/// Whether `marked_processes` would find this user's processes in that PID namespace.
pub fn are_visible(uid: u32, namespace: u64) -> bool {
    // Under hidepid a user can read only their own, and so not init's.
    let sample = if uid == geteuid().as_raw() { "/proc/self/limits" } else { "/proc/1/limits" };
    pid_namespace().is_some_and(|ours| ours == namespace || ours == INITIAL_PID_NAMESPACE)
        && fs::File::open(sample).is_ok()
}

#[derive(Clone, Copy)]
pub struct MarkedProcess {
    pub mark: Mark,
    pub pid: Pid,
    pub parent: Pid,
    pub uid: u32,
}

/// Every live process with a mark, as far as `/proc` shows them.
pub fn marked_processes() -> io::Result<Vec<MarkedProcess>> {
    let (mut seen, mut found) = (BTreeSet::new(), Vec::new());
    for _ in 0..MAX_LISTINGS {
        // One that ends before it is read may have left a child that this listing lacks.
        let mut has_one_ended = false;
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids: Vec<i32> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        for pid in pids.into_iter().filter(|&pid| seen.insert(pid)) {
            match marked_process(Pid::from_raw(pid)) {
                Ok(process) => found.extend(process),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
                Err(error) if has_ended(&error) => has_one_ended = true,
                Err(error) => return Err(error),
            }
        }
        if !has_one_ended {
            break;
        }
    }
    Ok(found)
}

fn has_ended(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH)
}

pub fn marked_process(pid: Pid) -> io::Result<Option<MarkedProcess>> {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits"))?;
    if limits.is_empty() {
        return Err(ErrorKind::NotFound.into());
    }
    let Some(mark) = Mark::read(&limits) else { return Ok(None) };
    if steprun_sys::process::is_podman_pause(pid) {
        return Ok(None);
    }
    let uid = fs::metadata(format!("/proc/{pid}"))?.uid();
    match Status::of(pid)? {
        // A process whose first thread has ended shows as a zombie while its others run.
        Status { state: 'Z' | 'X', threads: ..=1, .. } => Err(ErrorKind::NotFound.into()),
        Status { parent, .. } => Ok(Some(MarkedProcess { mark, pid, parent, uid })),
    }
}

pub fn is_stopped(pid: Pid) -> bool {
    Status::of(pid).is_ok_and(|status| status.state == 'T')
}

struct Status {
    state: char,
    parent: Pid,
    threads: u32,
}

impl Status {
    fn of(pid: Pid) -> io::Result<Self> {
        // "12 (a name) S 11 ...", where the name may hold any bytes.
        let stat = fs::read(format!("/proc/{pid}/stat"))?;
        let parse = |stat: &str| {
            let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
            let state = fields.next()?.chars().next()?;
            let parent = Pid::from_raw(fields.next()?.parse().ok()?);
            Some(Self { state, parent, threads: fields.nth(15)?.parse().ok()? })
        };
        parse(&String::from_utf8_lossy(&stat)).ok_or(ErrorKind::NotFound.into())
    }
}
