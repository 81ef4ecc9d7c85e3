//! Step ids. A counter is a file's length: an append is atomic, so nobody needs a lock.

use std::fs::File;
use std::io::{self, Seek, Write};

use nix::fcntl::{FallocateFlags, OFlag, fallocate};

use crate::directory::may_grow_to;
use crate::history::History;
use crate::name::{Scope, WHOLE_NODE};
use crate::state::State;

const PAGE: u64 = 4096;

/// A longer counter has been tampered with.
const MAX_COUNT: u64 = 1 << 40;

pub fn next_number(state: &State, scope: &Scope) -> io::Result<u64> {
    let name = file_name(&scope.job, scope.parent.as_deref());
    // Any user can spoil the counter that all share. That costs only the order of the ids.
    if scope.job == WHOLE_NODE
        && scope.parent.is_none()
        && state.is_shared()
        && let Ok(number) =
            state.open_communal(&name, OFlag::O_WRONLY | OFlag::O_APPEND).and_then(count)
    {
        return Ok(number);
    }
    count(History::own(state.home()?)?.append_to(&name)?)
}

pub fn file_name(job: &str, parent: Option<&str>) -> String {
    format!("{job},{}.count", parent.unwrap_or("steps"))
}

fn count(mut counter: File) -> io::Result<u64> {
    let length = counter.metadata()?.len();
    if length >= MAX_COUNT {
        return Err(io::Error::other("the step counter is garbled"));
    }
    may_grow_to(length + PAGE)?;
    counter.write_all(&[0])?;
    let number = counter.stream_position()?.saturating_sub(1);
    if number > 0 && number % PAGE == 0 {
        // Only the length matters, so the pages behind it can go.
        let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(&counter, hole, 0, number as i64);
    }
    Ok(number)
}
