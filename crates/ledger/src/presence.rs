//! A lock that shows that a step's record file is missing.
//!
//! If someone deletes the record of a running step, the step's supervising process writes the record
//! again. Until then the step's GPUs would look free. So a step that holds resources also keeps one
//! byte locked in a directory that outlasts its record. The byte's offset is the step's [`Mark`].
//! A reader that finds such a lock without a record knows that the ledger is incomplete.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;

use crate::locks;
use crate::mark::Mark;
use crate::state::State;

/// Any user can lock bytes of the ledger's directories, so a search gives up after finding this
/// many locks.
const MAX_LOCKS: usize = 4096;

/// A lock on one byte of a directory, which shows that a step is running even if its record has
/// been removed. The lock lasts until `unlock`, or until every fork has closed it.
pub struct PresenceLock {
    pub mark: Mark,
    directories: Vec<File>,
}

impl PresenceLock {
    pub fn take(state: &State, mark: Mark) -> io::Result<Self> {
        let mut lock = Self { mark, directories: Vec::new() };
        lock.extend_to(state)?;
        Ok(lock)
    }

    /// Takes the lock which shows that the step is running in the directories of `state` too, which
    /// may have been created anew.
    pub fn extend_to(&mut self, state: &State) -> io::Result<()> {
        for directory in &state.lock_directories {
            // Each step needs to open the directory for itself, so that its lock there, which shows
            // that the step is running, ends with the step's processes.
            let handle = directory.open_again()?;
            // On a file system that cannot lock directories, only the step's record shows that the
            // step holds resources.
            let _ = locks::try_set(&handle, byte_of(self.mark), libc::F_RDLCK);
            self.directories.push(handle);
        }
        Ok(())
    }

    /// Releases the lock for this process and for all of its forks.
    pub fn unlock(&self) {
        for directory in &self.directories {
            let _ = locks::try_set(directory, byte_of(self.mark), libc::F_UNLCK);
        }
    }
}

fn byte_of(mark: Mark) -> Range<u64> {
    mark.0..mark.0 + 1
}

/// Whether the step that `mark` identifies still has the lock on a directory which shows that it is
/// running.
pub fn is_locked(state: &State, mark: Mark) -> bool {
    let mut directories = state.lock_directories.iter();
    directories.any(|directory| locks::find(directory.handle(), byte_of(mark)).is_some())
}

/// Returns the identifying numbers of the steps of `job` that a lock on a directory shows to be
/// running, and that are not in `known`.
pub fn unknown_marks(state: &State, job: &str, known: &BTreeSet<Mark>) -> BTreeSet<Mark> {
    let mut gaps = Vec::new();
    for key in state.mark_keys_in_use() {
        let job_marks = Mark::range_of_job(&key, job);
        let mut start = job_marks.start;
        for mark in known.range(Mark(job_marks.start)..Mark(job_marks.end)) {
            gaps.push(start..mark.0);
            start = mark.0 + 1;
        }
        gaps.push(start..job_marks.end);
    }

    let mut unknown = BTreeSet::new();
    for directory in &state.lock_directories {
        unknown.extend(locked_bytes(directory.handle(), gaps.clone()).into_iter().map(Mark));
    }
    unknown
}

/// Returns the offsets of the one-byte locks within the ranges of `unsearched`.
fn locked_bytes(directory: &File, mut unsearched: Vec<Range<u64>>) -> Vec<u64> {
    let mut offsets = Vec::new();
    let mut locks_found = 0;
    while let Some(bytes) = unsearched.pop()
        && locks_found < MAX_LOCKS
    {
        let Some(lock) = locks::find(directory, bytes.clone()) else { continue };
        locks_found += 1;
        // The kernel reports one arbitrary lock at a time, so the bytes on both sides of that lock
        // remain to be searched.
        unsearched.push(bytes.start..lock.start);
        unsearched.push(lock.end..bytes.end);
        if lock.end - lock.start == 1 {
            offsets.push(lock.start);
        }
    }
    offsets
}
