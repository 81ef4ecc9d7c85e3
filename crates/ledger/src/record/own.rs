//! Writes, locks and removes the ledger's record of a step that this process launches.

use std::cell::RefCell;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::rc::Rc;
use std::time::SystemTime;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::{
    LIFE_BYTE, MAX_BYTES, MODE, Promotion, Record, SIGNAL_RECEIVER_BYTE, SweepProgress, TASKS_BYTE,
};
use crate::directory::{Directory, may_grow_to};
use crate::locks;
use crate::name::{Kind, Name};
use crate::state::RecordPath;
use crate::wake_fifo::WakeFifo;

/// The lowest descriptor number under which tasks inherit the open file of their step's record in
/// the ledger. Scripts choose lower numbers for their own descriptors.
const FIRST_TASKS_DESCRIPTOR: i32 = 100;

thread_local! {
    /// The ledger's records that this process has written and still has open. A reader in this
    /// process takes these records from memory, because closing a second descriptor of a file would
    /// make the kernel drop the process's lock on the file.
    static OWN_RECORDS: RefCell<Vec<Rc<Record>>> = const { RefCell::new(Vec::new()) };
}

/// Returns the contents of the ledger's record with the name `file`, if this process wrote the
/// record.
pub(super) fn own_contents(file: &str) -> Option<Rc<Record>> {
    OWN_RECORDS.with_borrow(|records| records.iter().find(|record| record.file == file).cloned())
}

/// The choices that a step has when it writes its record in the ledger.
#[derive(Clone, Copy)]
pub struct WriteOptions {
    /// Whether several users queue in this job, and so need to wake each other's waiting steps.
    pub is_communal: bool,
    /// Whether `stepctl` should send the step's signals to the process that writes the step's
    /// record in the ledger.
    pub receives_signals: bool,
}

/// A step's record in the ledger that this process has written. Dropping the value in any fork
/// removes the record.
pub struct OwnRecord {
    pub path: RecordPath,
    contents: Rc<Record>,
    file: File,
    fifo: Option<WakeFifo>,
    /// True once the step's record has been removed from the ledger, and in a forked process that
    /// does no work for the step. Dropping the value then only closes descriptors.
    pub is_disowned: bool,
}

impl OwnRecord {
    /// Creates, locks and writes a step's record in the ledger. An `AlreadyExists` error means that
    /// the name cannot be used, and that the calling function should try a name with the next
    /// serial number.
    pub fn write(path: RecordPath, mut record: Record, options: WriteOptions) -> io::Result<Self> {
        record.file = path.name.to_string();
        let text = text_of(&record)?;
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL;
        let file = path.directory.open_entry(&record.file, flags)?;
        let mut own =
            Self { path, contents: Rc::new(record), file, fifo: None, is_disowned: false };
        OWN_RECORDS.with_borrow_mut(|records| records.push(own.contents.clone()));

        // Until the new record in the ledger is locked, a reader may take it for a dead step's
        // record and remove it.
        if !locks::try_set(&own.file, LIFE_BYTE, libc::F_WRLCK)? || own.is_removed() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        if own.path.name.kind != Kind::Runs {
            own.fifo = Some(WakeFifo::create(&own.path, options.is_communal)?);
        }
        if options.receives_signals {
            own.receive_signals_here()?;
        }
        own.file.write_all(text.as_bytes())?;
        own.file.set_permissions(Permissions::from_mode(MODE))?;
        Ok(own)
    }

    /// Writes a running step's record to a new file in `directory`, after the record has been
    /// removed from the ledger. The calling process then receives the step's signals.
    pub fn write_again(&mut self, directory: &Rc<Directory>) -> io::Result<()> {
        let mut name = self.path.name.clone();
        name.serial = name.serial.wrapping_add(1);
        let path = RecordPath { name, directory: directory.clone() };
        let options = WriteOptions { is_communal: false, receives_signals: true };
        *self = Self::write(path, Record::clone(&self.contents), options)?;
        Ok(())
    }

    /// Removes and unlocks the step's record in the ledger, for this process and all its forks, and
    /// wakes the steps that wait for this step to end. Does nothing in a forked process that does
    /// no work for the step, or if the record is already withdrawn.
    pub fn withdraw(&mut self) {
        if self.is_disowned {
            return;
        }
        self.is_disowned = true;
        // The step's record is removed from the ledger before it is unlocked, because readers take
        // an unlocked record for the record of a step that was killed.
        self.path.remove();
        let _ = locks::try_set(&self.file, LIFE_BYTE, libc::F_UNLCK);
        if let Some(fifo) = &self.fifo {
            fifo.wake();
        }
    }

    pub fn name(&self) -> &Name {
        &self.path.name
    }

    pub fn contents(&self) -> &Record {
        &self.contents
    }

    /// Makes the calling process the one to which `stepctl` sends the step's signals.
    pub fn receive_signals_here(&self) -> io::Result<()> {
        locks::set_for_this_process(&self.file, SIGNAL_RECEIVER_BYTE)
    }

    /// Updates the counts of a sweep's items by overwriting its record in the ledger, which is safe
    /// because a sweep's own record holds no resources. Spaces at the end cover the earlier text if
    /// the limit on items that run at once has been lowered to a number with fewer digits.
    pub fn show_progress(&self, progress: &SweepProgress) -> io::Result<()> {
        let record = Record { progress: Some(progress.clone()), ..Record::clone(&self.contents) };
        let text = text_of(&record)? + &" ".repeat(usize::MAX.ilog10() as usize);
        self.file.write_all_at(text.as_bytes(), 0)
    }

    /// Opens a locked descriptor of the step's record in the ledger, which every process started
    /// from now on inherits.
    pub fn pass_to_descendants(&self) -> io::Result<()> {
        let file = self.path.directory.open_entry(&self.contents.file, OFlag::O_RDONLY)?;
        // The file is never closed, because closing it would drop this process's lock on the step's
        // record in the ledger.
        let file = Box::leak(Box::new(file));
        locks::try_set(file, TASKS_BYTE, libc::F_RDLCK)?;
        fcntl(file, FcntlArg::F_DUPFD(FIRST_TASKS_DESCRIPTOR))?;
        Ok(())
    }

    pub fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.nlink() == 0)
    }

    /// Whether other steps can still find this step's record in the ledger, and sleep on the FIFO
    /// beside it until this step ends. A FIFO that has been written to wakes every sleeper at once,
    /// so the record must then be replaced.
    pub fn is_intact(&self) -> bool {
        !self.is_removed() && self.fifo.as_ref().is_none_or(WakeFifo::is_unwritten)
    }

    /// Returns the descriptor that becomes readable when another process writes to the FIFO beside
    /// this step's record in the ledger.
    pub fn fifo(&self) -> Option<BorrowedFd<'_>> {
        self.fifo.as_ref().map(WakeFifo::descriptor)
    }

    /// Returns what other processes have set on a waiting step's record: the modification time, which
    /// is the time from which the step counts as queued, and any request of `stepctl update --top`.
    pub fn queue_marks(&self) -> io::Result<(SystemTime, Option<Promotion>)> {
        let metadata = self.file.metadata()?;
        Ok((metadata.modified()?, Promotion::from_mode(metadata.mode())))
    }

    /// Sets the time from which a waiting step counts as queued.
    pub fn set_queued_at(&self, time: SystemTime) -> io::Result<()> {
        self.file.set_modified(time)
    }
}

/// Serializes a step's record for the ledger, and fails if the text is too large to be written or
/// read.
fn text_of(record: &Record) -> io::Result<String> {
    let text = serde_json::to_string(record)? + "\n";
    if text.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("the step's record is too large"));
    }
    may_grow_to(text.len() as u64)?;
    Ok(text)
}

impl Drop for OwnRecord {
    fn drop(&mut self) {
        OWN_RECORDS
            .with_borrow_mut(|records| records.retain(|own| !Rc::ptr_eq(own, &self.contents)));
        self.withdraw();
    }
}
