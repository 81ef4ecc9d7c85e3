//! Gives out step ids. A counter is a file whose length is the next id. Taking an id appends one
//! byte, and the kernel makes appends atomic, so no step ever waits for a lock.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;

use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl};

use crate::directory::may_grow_to;
use crate::history::{History, Readers};
use crate::name::{Scope, WHOLE_NODE};
use crate::state::State;
use crate::used_ids;

const PAGE_BYTES: u64 = 4096;

/// The file whose length is the next step id has been tampered with if it is this long.
const MAX_COUNT: u64 = 1 << 40;

/// Takes the next number for a step of `scope`. A nested step's id is its parent's id and this number.
pub fn next_number(state: &State, scope: &Scope) -> io::Result<u64> {
    let (counter, length) = open(state, scope)?;
    if !ids_survive_reboot(scope) {
        return advance(&counter, length);
    }
    let is_new = length == 0;
    let length = if is_new { resume_after_reserved_ids(state, &counter)? } else { length };
    let number = advance(&counter, length)?;
    if is_new || number % used_ids::BLOCK == 0 {
        // Failing to reserve step ids on disk is no error, so that steps still run where /var/tmp
        // cannot be written, as in a read-only container.
        let _ = used_ids::reserve_block_of(state, number);
    }
    Ok(number)
}

/// Makes sure that later steps of `scope` get numbers above `used`.
pub fn skip_past(state: &State, scope: &Scope, used: u64) -> io::Result<()> {
    let (counter, mut length) = open(state, scope)?;
    if length > used {
        return Ok(());
    }
    if !ids_survive_reboot(scope) {
        return lengthen(&counter, used + 1);
    }
    if length == 0 {
        length = resume_after_reserved_ids(state, &counter)?;
    }
    let next = length.max(used + 1);
    lengthen(&counter, next)?;
    used_ids::reserve_block_of(state, next)
}

/// Returns the name of the counter file that numbers a job's steps, or the steps nested inside step
/// `parent`.
pub fn file_name(job: &str, parent: Option<&str>) -> String {
    format!("{job},{}.count", parent.unwrap_or("steps"))
}

/// Whether the ids of the steps in `scope` must not repeat after a reboot, which is so for steps
/// that are not nested on a machine with no resource manager. In a job, ids count from 0.
fn ids_survive_reboot(scope: &Scope) -> bool {
    scope.job == WHOLE_NODE && scope.parent.is_none()
}

/// Opens the file that counts the step ids of `scope` for appending, and returns the file with its
/// length.
fn open(state: &State, scope: &Scope) -> io::Result<(File, u64)> {
    let name = file_name(&scope.job, scope.parent.as_deref());
    // Any user can spoil the counter of step ids that all users share. Each user then gets ids from
    // a counter of their own.
    if ids_survive_reboot(scope)
        && state.is_shared()
        && let Ok(counter) = state.open_communal(&name, OFlag::O_WRONLY | OFlag::O_APPEND)
        && let Ok(length) = checked_length(&counter)
    {
        return Ok((counter, length));
    }
    let counter = History::in_state_directory(state)?.append_to(&name, Readers::Everyone)?;
    let length = checked_length(&counter)?;
    Ok((counter, length))
}

fn checked_length(counter: &File) -> io::Result<u64> {
    let length = counter.metadata()?.len();
    if length >= MAX_COUNT {
        return Err(io::Error::other("the step counter is garbled"));
    }
    Ok(length)
}

/// Moves an empty counter of step ids past the ids that a file in `/var/tmp` shows may have been
/// used, and returns its new length.
fn resume_after_reserved_ids(state: &State, counter: &File) -> io::Result<u64> {
    let reserved = used_ids::count(state).unwrap_or(0);
    // The counter file's length is the next step id. If another step has made that length more than
    // 0 meanwhile, it has already skipped the ids from before the reboot, so its length stands.
    let length = checked_length(counter)?;
    if length > 0 || reserved == 0 {
        return Ok(length);
    }
    lengthen(counter, reserved)?;
    Ok(reserved)
}

/// Appends one byte to the file that counts step ids, which has about `length` bytes, and returns
/// the offset of that byte.
fn advance(mut counter: &File, length: u64) -> io::Result<u64> {
    may_grow_to(length + PAGE_BYTES)?;
    counter.write_all(&[0])?;
    let number = counter.stream_position()?.saturating_sub(1);
    if number > 0 && number % PAGE_BYTES == 0 {
        // Only the length of the file that counts step ids matters, so its pages are given back to
        // the file system.
        let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(counter, hole, 0, number as i64);
    }
    Ok(number)
}

/// Makes the file that counts step ids at least `length` bytes long. This writes a byte instead of
/// calling `ftruncate`, which would shorten a file that another step has just advanced.
fn lengthen(counter: &File, length: u64) -> io::Result<()> {
    may_grow_to(length)?;
    // Linux ignores the offset of a write to a file that is in append mode.
    fcntl(counter, FcntlArg::F_SETFL(OFlag::empty()))?;
    counter.write_all_at(&[0], length - 1)?;
    fcntl(counter, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    Ok(())
}
