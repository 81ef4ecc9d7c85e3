//! Step ids. A counter is a file's length: an append is atomic, so nobody needs a lock.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;

use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl};

use crate::directory::may_grow_to;
use crate::history::{History, Readers};
use crate::name::{Scope, WHOLE_NODE};
use crate::state::State;
use crate::used_ids::UsedIds;

const PAGE: u64 = 4096;

/// A longer counter has been tampered with.
const MAX_COUNT: u64 = 1 << 40;

pub fn next_number(state: &State, scope: &Scope) -> io::Result<u64> {
    let name = file_name(&scope.job, scope.parent.as_deref());
    if scope.job != WHOLE_NODE || scope.parent.is_some() {
        return count(own_counter(state, &name)?, 0);
    }
    // A machine with no /var/tmp that we can write, such as a read-only container, still runs steps.
    let used_ids = UsedIds::open(state).ok();
    let lowest = used_ids.as_ref().map_or(0, |used| used.count);
    // Any user can spoil the counter that all share. That costs only the order of the ids.
    let number = if state.is_shared()
        && let Ok(counter) = state.open_communal(&name, OFlag::O_WRONLY | OFlag::O_APPEND)
        && let Ok(number) = count(counter, lowest)
    {
        number
    } else {
        count(own_counter(state, &name)?, lowest)?
    };
    if let Some(used_ids) = used_ids {
        let _ = used_ids.include(number);
    }
    Ok(number)
}

/// Makes sure that later steps of `scope` get numbers above `used`.
pub fn skip_past(state: &State, scope: &Scope, used: u64) -> io::Result<()> {
    if scope.job == WHOLE_NODE && scope.parent.is_none() {
        return UsedIds::open(state)?.include(used);
    }
    let counter = own_counter(state, &file_name(&scope.job, scope.parent.as_deref()))?;
    lengthen(&counter, used + 1)
}

pub fn file_name(job: &str, parent: Option<&str>) -> String {
    format!("{job},{}.count", parent.unwrap_or("steps"))
}

fn own_counter(state: &State, name: &str) -> io::Result<File> {
    History::own(state.home()?)?.append_to(name, Readers::Everyone)
}

/// Takes the counter's next number, which is at least `lowest`.
fn count(mut counter: File, lowest: u64) -> io::Result<u64> {
    let length = counter.metadata()?.len();
    if length >= MAX_COUNT {
        return Err(io::Error::other("the step counter is garbled"));
    }
    if length < lowest {
        lengthen(&counter, lowest)?;
    }
    may_grow_to(length.max(lowest) + PAGE)?;
    counter.write_all(&[0])?;
    let number = counter.stream_position()?.saturating_sub(1);
    if number > 0 && number % PAGE == 0 {
        // Only the length matters, so the pages behind it can go.
        let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(&counter, hole, 0, number as i64);
    }
    Ok(number)
}

/// Not by `ftruncate`, which would shorten a counter that another step has just advanced.
fn lengthen(counter: &File, length: u64) -> io::Result<()> {
    may_grow_to(length)?;
    fcntl(counter, FcntlArg::F_SETFL(OFlag::empty()))?;
    counter.write_all_at(&[0], length - 1)?;
    fcntl(counter, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    Ok(())
}
