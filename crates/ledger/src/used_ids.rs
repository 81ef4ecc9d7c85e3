//! Keeps a machine with no resource manager from using a step id twice, even after a reboot.
//!
//! Ids name output files and detached steps. The counter that gives them out is in the state
//! directory, which is lost at a reboot or when logind removes a user's files. So ids are reserved
//! in blocks, in a file in `/var/tmp`, and a new counter starts after the last reserved block.
//! Only one launch in each block touches the disk.
//!
//! The file's length is the number of reserved ids. Any user of a shared ledger can spoil the file,
//! which costs only this protection.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use nix::fcntl::OFlag;

use crate::FIRST_UNRECORDED_ID;
use crate::directory::{Directory, may_grow_to};
use crate::history::{DISK_DIRECTORY, name_on_disk};
use crate::state::{State, open_communal_in};

/// How many step ids are reserved on disk at a time.
pub const BLOCK: u64 = 100;

/// Returns how many step ids have been reserved. All ids below that number may have been used.
pub fn count(state: &State) -> io::Result<u64> {
    Ok(open(state)?.metadata()?.len())
}

/// Reserves all step ids up to the end of the block that contains `id`.
pub fn reserve_block_of(state: &State, id: u64) -> io::Result<()> {
    let end = (id / BLOCK + 1) * BLOCK;
    if end >= FIRST_UNRECORDED_ID {
        return Err(io::Error::other("the step counter has been tampered with"));
    }
    may_grow_to(end)?;
    // The file's length is the number of reserved step ids. A write never shortens a file, so steps
    // that reserve ids at the same time need no lock.
    open(state)?.write_all_at(&[0], end - 1)
}

fn open(state: &State) -> io::Result<File> {
    let directory = Directory::open(DISK_DIRECTORY.into())?;
    let name = name_on_disk(state, "steprun-ids");
    let file = if state.is_shared() {
        open_communal_in(&directory, &name, OFlag::O_WRONLY, true)?
    } else {
        directory.open_entry(&name, OFlag::O_WRONLY | OFlag::O_CREAT)?
    };
    let metadata = file.metadata()?;
    // Another user could have replaced the file of reserved step ids with a hard link to one of the
    // calling user's files.
    if !metadata.is_file() || metadata.nlink() > 1 || metadata.len() >= FIRST_UNRECORDED_ID {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(file)
}
