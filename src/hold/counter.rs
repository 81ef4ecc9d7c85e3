//! Step ids. A counter is a file's length: an append is atomic, so nobody needs a lock.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use nix::fcntl::{AtFlags, FallocateFlags, OFlag, fallocate};
use nix::unistd::linkat;

use super::directory::{Directory, may_grow_to};
use super::history::History;
use super::name::{Scope, WHOLE_NODE, now};

const PAGE: u64 = 4096;

/// A longer counter has been tampered with.
const MAX_COUNT: u64 = 1 << 40;

pub fn next_number(directory: &Directory, scope: &Scope) -> io::Result<u64> {
    // Any user can spoil the counter that all share. That costs only the order of the ids.
    if scope.job == WHOLE_NODE
        && scope.parent.is_none()
        && directory.is_shared()
        && let Ok(number) = open_communal(directory).and_then(count)
    {
        return Ok(number);
    }
    count(History::own(directory)?.append_to(&file_name(&scope.job, scope.parent.as_deref()))?)
}

pub fn file_name(job: &str, parent: Option<&str>) -> String {
    format!("{job},{}.count", parent.unwrap_or("steps"))
}

fn open_communal(directory: &Directory) -> io::Result<File> {
    let name = file_name(WHOLE_NODE, None);
    // Never with O_CREAT, which fs.protected_regular refuses on another user's file.
    let open = || directory.open_entry(&name, OFlag::O_WRONLY | OFlag::O_APPEND);
    let file = match open() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            create_communal(directory, &name).and_then(|()| open())
        }
        opened => opened,
    }?;
    // Were it a hard link, it would be to a file that anyone could have written anyway.
    let metadata = file.metadata()?;
    let is_open_to_all = metadata.is_file() && metadata.mode() & 0o777 == 0o666;
    if is_open_to_all { Ok(file) } else { Err(ErrorKind::InvalidData.into()) }
}

/// Under another name first, so that no step finds it before its mode is set.
fn create_communal(directory: &Directory, name: &str) -> io::Result<()> {
    let (draft, at) = (format!("{name}.{}", now()), directory.handle());
    let file = directory.open_entry(&draft, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
    if file.set_permissions(Permissions::from_mode(0o666)).is_ok() {
        let _ = linkat(at, draft.as_str(), at, name, AtFlags::empty());
    }
    directory.remove(&draft);
    Ok(())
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
