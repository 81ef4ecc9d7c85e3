//! The process mark: a number that every process of a step carries if the step holds resources. The
//! mark lets the step's resources stay held when steprun's own processes are killed and its tasks
//! live on.
//!
//! The mark is stored in the soft `RLIMIT_LOCKS`, which Linux does not enforce. Unlike a descriptor,
//! a variable or a process group, a limit survives `close_fds`, `env -i` and `setsid`, and any user
//! can read the limit in `/proc`.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::unistd::{Pid, geteuid};
use procfs::FromRead;
use procfs::process::{LimitValue, Limits, Process, Stat};
use serde::{Deserialize, Serialize};

use crate::name::Name;
use crate::stable_hash;

/// A mark is the number that identifies a step's processes. Its high part is a hash of the ledger
/// and the job, with this many bits.
const JOB_BITS: u32 = 20;
/// The low part of the number that identifies a step's processes is a hash of the file name of the
/// step's record, with this many bits.
const STEP_BITS: u32 = 23;
const BITS: u32 = JOB_BITS + STEP_BITS;

/// The top bits of a value of `RLIMIT_LOCKS` that identifies a step's processes. They tell such a
/// value from a limit that a user has set.
const TAG: u64 = 0x57e9;

/// The inode number that Linux gives the initial PID namespace, from which every process is visible.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

/// The most times that one search for steps' processes lists `/proc`.
const MAX_LISTINGS: usize = 100;

/// The number that identifies the processes of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mark(pub u64);

impl Mark {
    /// Returns the number that identifies the processes of the step whose record has the file name
    /// `name`.
    pub fn of(ledger: &str, name: &Name) -> Self {
        Self(Self::range_of_job(ledger, &name.job).start | top_bits(&name.to_string(), STEP_BITS))
    }

    /// Returns the range of the numbers that identify the processes of each step of `job`.
    pub fn range_of_job(ledger: &str, job: &str) -> Range<u64> {
        let start = top_bits(&format!("{ledger},{job}"), JOB_BITS) << STEP_BITS;
        start..start + (1 << STEP_BITS)
    }

    /// Stores the step's number in the `RLIMIT_LOCKS` of the calling process, from which every
    /// process that it starts from now on inherits the number.
    pub fn apply(self) -> nix::Result<()> {
        setrlimit(Resource::RLIMIT_LOCKS, TAG << BITS | self.0, RLIM_INFINITY)
    }

    /// Returns the number in the calling process's `RLIMIT_LOCKS` that identifies its step, if
    /// there is one.
    pub fn of_this_process() -> Option<Self> {
        let (soft_limit, _) = getrlimit(Resource::RLIMIT_LOCKS).ok()?;
        Self::from_limit(soft_limit)
    }

    fn from_limit(limit: u64) -> Option<Self> {
        if limit >> BITS == TAG { Some(Self(limit & ((1 << BITS) - 1))) } else { None }
    }
}

/// Hashes `text` to a number of `bits` bits.
fn top_bits(text: &str, bits: u32) -> u64 {
    // The multiplication spreads a difference in the text's last byte to the hash's top bits.
    stable_hash(text).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)
}

/// Returns the PID namespace in which this step's processes can be found by the number in their
/// `RLIMIT_LOCKS`. Returns `None` if a hard `RLIMIT_LOCKS` prevents storing that number.
pub fn namespace_of_marks() -> Option<u64> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_LOCKS).ok()?;
    if hard_limit == RLIM_INFINITY { pid_namespace() } else { None }
}

/// Returns the inode number of this process's PID namespace, which never changes.
fn pid_namespace() -> Option<u64> {
    static INODE: OnceLock<Option<u64>> = OnceLock::new();
    *INODE.get_or_init(|| fs::metadata("/proc/self/ns/pid").ok().map(|namespace| namespace.ino()))
}

/// Whether `/proc` shows this process the processes that user `uid` runs in the PID namespace
/// `namespace`.
pub fn are_visible(uid: u32, namespace: u64) -> bool {
    // With the `hidepid` mount option, a user cannot read other users' processes, such as init.
    let sample = if uid == geteuid().as_raw() { "/proc/self/limits" } else { "/proc/1/limits" };
    pid_namespace().is_some_and(|ours| ours == namespace || ours == INITIAL_PID_NAMESPACE)
        && fs::File::open(sample).is_ok()
}

/// A live process whose `RLIMIT_LOCKS` has the number that identifies a step.
#[derive(Clone, Copy)]
pub struct MarkedProcess {
    pub mark: Mark,
    pub pid: Pid,
    pub parent: Pid,
    pub uid: u32,
}

/// Returns every live process, among those that `/proc` shows, whose `RLIMIT_LOCKS` identifies a
/// step.
pub fn marked_processes() -> io::Result<Vec<MarkedProcess>> {
    let mut seen = BTreeSet::new();
    let mut found = Vec::new();
    for _ in 0..MAX_LISTINGS {
        // A process that ends before we read its limits may have started a child that this listing
        // of /proc lacks. In that case /proc is listed again.
        let mut has_process_ended = false;
        for pid in process_ids() {
            if !seen.insert(pid) {
                continue;
            }
            match marked_process(pid) {
                Ok(process) => found.extend(process),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
                Err(error) if means_process_ended(&error) => has_process_ended = true,
                Err(error) => return Err(error),
            }
        }
        if !has_process_ended {
            break;
        }
    }
    Ok(found)
}

/// Lists `/proc`. Unlike `procfs::process::all_processes`, this keeps processes that end meanwhile.
fn process_ids() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    numbers.map(Pid::from_raw).collect()
}

fn means_process_ended(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH)
}

/// Returns `None` if the `RLIMIT_LOCKS` of process `pid` identifies no step, and a `NotFound` error
/// if the process has ended.
pub fn marked_process(pid: Pid) -> io::Result<Option<MarkedProcess>> {
    let limits: Limits = read_process_file(pid, "limits")?;
    let LimitValue::Value(limit) = limits.max_file_locks.soft_limit else { return Ok(None) };
    let Some(mark) = Mark::from_limit(limit) else { return Ok(None) };
    // Rootless Podman leaves a pause process running for ever, which is no part of the step.
    if is_podman_pause(pid) {
        return Ok(None);
    }
    let uid = fs::metadata(format!("/proc/{pid}"))?.uid();
    let stat: Stat = read_process_file(pid, "stat")?;
    // A process whose first thread has ended shows as a zombie while its other threads run.
    if matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1 {
        return Err(ErrorKind::NotFound.into());
    }
    Ok(Some(MarkedProcess { mark, pid, parent: Pid::from_raw(stat.ppid), uid }))
}

/// Whether `pid` is the pause process that a user's first call of rootless podman leaves behind. The
/// pause process keeps the user namespace of that user's containers open, and does no step's work.
pub fn is_podman_pause(pid: Pid) -> bool {
    let Ok(process) = Process::new(pid.as_raw()) else { return false };
    let Ok(stat) = process.stat() else { return false };
    match stat.comm.as_str() {
        "podman pause" => true,
        "catatonit" => process.cmdline().is_ok_and(|words| words.ends_with(&["-P".into()])),
        _ => false,
    }
}

/// Whether a signal such as `SIGSTOP` has stopped the process.
pub fn is_stopped(pid: Pid) -> bool {
    read_process_file(pid, "stat").is_ok_and(|stat: Stat| stat.state == 'T')
}

/// Parses `/proc/PID/FILE`. The kernel gives an empty file for a process that is exiting, which
/// becomes a `NotFound` error.
fn read_process_file<T: FromRead>(pid: Pid, file: &str) -> io::Result<T> {
    let bytes = fs::read(format!("/proc/{pid}/{file}"))?;
    if bytes.is_empty() {
        return Err(ErrorKind::NotFound.into());
    }
    T::from_read(bytes.as_slice()).map_err(io::Error::other)
}
