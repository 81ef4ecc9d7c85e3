//! How many step ids a machine with no manager has used, in a file that outlasts the ledger.
//!
//! The ledger is usually in memory, and is lost at a reboot or when logind removes a user's files.
//! Ids name output files and detached steps, so they must not start again then. As with the
//! counter, the number is the file's length. Anyone may spoil a shared ledger's file, which costs
//! only this protection.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use nix::fcntl::OFlag;

use crate::directory::{Directory, may_grow_to};
use crate::state::{State, open_communal_in};
use crate::{FIRST_UNRECORDED_ID, stable_hash};

/// The one place that every user can write, and that a reboot leaves alone.
const DIRECTORY: &str = "/var/tmp";

pub struct UsedIds {
    file: File,
    pub count: u64,
}

impl UsedIds {
    pub fn open(state: &State) -> io::Result<Self> {
        let directory = Directory::open(DIRECTORY.into())?;
        let name = match state.key.as_str() {
            "" => "steprun-ids".into(),
            path => format!("steprun-ids-{:016x}", stable_hash(path)),
        };
        let file = if state.is_shared() {
            open_communal_in(&directory, &name, OFlag::O_WRONLY, true)?
        } else {
            directory.open_entry(&name, OFlag::O_WRONLY | OFlag::O_CREAT)?
        };
        let metadata = file.metadata()?;
        // Another user could have linked the name to a file of ours.
        if !metadata.is_file() || metadata.nlink() > 1 || metadata.len() >= FIRST_UNRECORDED_ID {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self { file, count: metadata.len() })
    }

    /// A write never shortens the file, so steps that do this at once need no lock.
    pub fn include(&self, id: u64) -> io::Result<()> {
        if id >= FIRST_UNRECORDED_ID {
            return Err(io::Error::other("the step counter has been tampered with"));
        }
        may_grow_to(id + 1)?;
        self.file.write_all_at(&[0], id)
    }
}
