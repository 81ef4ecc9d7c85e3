//! Reads a step's record in the ledger, which any user may have written or tampered with.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use nix::unistd::Pid;

use super::own::own_contents;
use super::{
    DRAFT_MODE, LIFE_BYTE, MAX_BYTES, MODE, Promotion, Record, SIGNAL_RECEIVER_BYTE, TASKS_BYTE,
};
use crate::locks;
use crate::name::Kind;
use crate::state::RecordPath;

/// A step's record in the ledger that has been opened and read.
pub struct OpenedRecord {
    /// The uid that owns a step's record in the ledger.
    pub owner: u32,
    /// Whether the process that wrote the step's record in the ledger, or a fork of that process,
    /// is alive.
    pub is_locked: bool,
    /// The parsed text of a step's record in the ledger. `None` if the record is garbled or of
    /// another format version.
    pub contents: Option<Rc<Record>>,
    /// The modification time of a step's record in the ledger.
    pub modified: SystemTime,
    /// The open file of a step's record in the ledger. `None` for a record that this process wrote
    /// itself, which is never opened a second time.
    file: Option<File>,
}

impl OpenedRecord {
    /// Opens and reads a step's record in the ledger. Returns `None` if the file stands for no
    /// step: the file is gone, half written or a hard link, or its step has died and held nothing.
    /// The files of such dead steps are removed.
    pub fn open(path: &RecordPath) -> io::Result<Option<Self>> {
        let file_name = path.name.to_string();
        if let Some(record) = own_contents(&file_name) {
            return Ok(Some(Self::from_memory(record)));
        }
        let Some((file, metadata)) = path.directory.read_entry(&file_name)? else {
            return Ok(None);
        };
        // A read lock on the step's record fails while the step has its write lock there. No other
        // user can fake that lock, since only the file's owner can take a write lock.
        let is_locked = !locks::try_set(&file, LIFE_BYTE, libc::F_RDLCK)?;
        let length = metadata.len().min(MAX_BYTES);
        let mut bytes = Vec::with_capacity(length as usize);
        (&file).take(length).read_to_end(&mut bytes)?;
        let record = Record::parse(&bytes);

        let is_draft = record.is_none() && metadata.mode() & 0o777 == DRAFT_MODE;
        let is_hard_link = record.as_ref().is_some_and(|record| record.file != file_name);
        if !is_locked && (path.name.kind != Kind::Holds || is_draft || is_hard_link) {
            path.remove();
            return Ok(None);
        }
        if is_draft || is_hard_link {
            return Ok(None);
        }
        // A record in the ledger that is unlocked and no longer linked belongs to a step that has
        // just ended normally.
        if !is_locked && file.metadata()?.nlink() == 0 {
            return Ok(None);
        }
        // The step's user is the owner of the step's record in the ledger. The uid in the record's
        // text could be forged.
        let owner = metadata.uid();
        let contents = record.map(|record| Rc::new(Record { uid: owner, ..record }));
        let modified = metadata.modified()?;
        Ok(Some(Self { owner, is_locked, contents, modified, file: Some(file) }))
    }

    fn from_memory(record: Rc<Record>) -> Self {
        Self {
            owner: record.uid,
            is_locked: true,
            modified: SystemTime::UNIX_EPOCH + Duration::from_secs(record.since),
            contents: Some(record),
            file: None,
        }
    }

    /// Whether a live process still has the descriptor, inherited by the step's tasks, of the
    /// step's record in the ledger.
    pub fn is_open_in_a_task(&self) -> bool {
        self.file.as_ref().is_some_and(|file| locks::find(file, TASKS_BYTE).is_some())
    }

    /// Returns the process that receives the step's signals, which is usually the steprun process
    /// that launched the step. The pid comes from a lock, so it cannot be forged. Returns `None` if
    /// the process has died, or is in a PID namespace that this process cannot see into.
    pub fn launcher(&self) -> Option<Pid> {
        locks::owning_process(self.file.as_ref()?, SIGNAL_RECEIVER_BYTE)
    }

    /// Asks the waiting step to move forward in the queue. Only the step's user and root may ask.
    pub fn request(&self, promotion: Promotion) -> io::Result<()> {
        let file = self.file.as_ref().ok_or(ErrorKind::NotFound)?;
        file.set_permissions(Permissions::from_mode(MODE | promotion.mode_bit()))
    }
}
