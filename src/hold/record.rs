//! A step's record: a file that never changes, and that counts while its writer's lock lasts.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::rc::Rc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::bell::Bell;
use super::directory::{Directory, may_grow_to};
use super::name::{Kind, Name};
use crate::node::{Node, NodeIndex};
use crate::plan::Resources;
use crate::units::{Bytes, CpuSet};

pub const VERSION: u32 = 1;

/// Room for the most CPUs and GPUs that a node may have, twice over.
const MAX_BYTES: u64 = 256 << 10;

/// The byte whose lock all forks of the writer share, and the one that only the launcher locks.
const LIFE: i64 = 0;
const LAUNCHER: i64 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    /// The name of its file, so that a hard link to it is not taken for a second step.
    pub file: String,
    pub name: String,
    pub uid: u32,
    /// When it began to wait or to run, in seconds since 1970.
    pub since: u64,
    pub tasks: usize,
    /// What it holds or waits for, and what it runs on.
    pub claim: Share,
    pub uses: Share,
}

/// [`Resources`] in words that mean the same to every process on the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub cpus: CpuSet,
    pub gpus: Vec<String>,
    pub memory: Bytes,
}

impl Share {
    pub fn new(node: &Node, cpus: &CpuSet, gpus: &[NodeIndex], memory: Bytes) -> Self {
        let gpus = gpus.iter().map(|&gpu| node.gpu_identity(gpu)).collect();
        Self { cpus: cpus.clone(), gpus, memory }
    }

    pub fn of(node: &Node, resources: &Resources) -> Self {
        Self::new(node, &resources.cpus, &resources.gpus, resources.memory)
    }
}

impl Record {
    /// `None` if it is garbled, half written or of another version.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(|record: &Self| record.version == VERSION)
    }
}

/// A record of our own. Dropping it, in any fork, ends it.
pub struct Posted {
    pub name: Name,
    directory: Rc<Directory>,
    file: File,
    bell: Option<Bell>,
}

impl Posted {
    /// Fails with `AlreadyExists` if the name is spoilt, and another should be tried.
    pub fn new(directory: &Rc<Directory>, name: Name, mut record: Record) -> io::Result<Self> {
        record.file = name.to_string();
        let text = serde_json::to_string(&record)? + "\n";
        if text.len() as u64 > MAX_BYTES {
            return Err(io::Error::other("the step's record is too large"));
        }
        may_grow_to(text.len() as u64)?;
        let new = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL;
        let file = directory.open_entry(&record.file, new)?;
        let mut posted = Self { name, directory: directory.clone(), file, bell: None };

        // Until it is locked, a reader may take it for dead and remove it.
        if !try_lock(&posted.file, libc::F_WRLCK)? || posted.file.metadata()?.nlink() == 0 {
            return Err(ErrorKind::AlreadyExists.into());
        }
        if posted.name.kind != Kind::Runs {
            posted.bell = Some(Bell::hang(directory, &posted.name)?);
        }
        fcntl(&posted.file, FcntlArg::F_SETLK(&byte(LAUNCHER, libc::F_WRLCK)))?;
        posted.file.write_all(text.as_bytes())?;
        posted.file.set_permissions(Permissions::from_mode(0o644))?;
        Ok(posted)
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        // Unlocking works even in a fork that has lost the right to remove the files.
        let _ = try_lock(&self.file, libc::F_UNLCK);
        if let Some(bell) = &self.bell {
            self.directory.remove(&self.name.with_kind(Kind::Bell).to_string());
            bell.ring();
        }
        self.directory.remove(&self.name.to_string());
    }
}

/// Another process's record, found alive.
pub struct Live {
    pub owner: u32,
    file: File,
    size: u64,
}

impl Live {
    /// Never for a record of our own: closing it would drop the launcher's lock. Removes a dead
    /// record, if we may.
    pub fn open(directory: &Directory, name: &Name) -> io::Result<Option<Self>> {
        let text = name.to_string();
        let Some((file, metadata)) = directory.read_entry(&text)? else { return Ok(None) };
        // Only a write lock stops this, and only the file's owner can have one.
        if !try_lock(&file, libc::F_RDLCK)? {
            return Ok(Some(Self { owner: metadata.uid(), file, size: metadata.len() }));
        }
        directory.remove(&name.with_kind(Kind::Bell).to_string());
        directory.remove(&text);
        Ok(None)
    }

    pub fn read(&self, name: &Name) -> io::Result<Option<Record>> {
        if self.size > MAX_BYTES {
            return Ok(None);
        }
        let mut bytes = Vec::with_capacity(self.size as usize);
        (&self.file).take(self.size).read_to_end(&mut bytes)?;
        let record = Record::parse(&bytes).filter(|record| record.file == name.to_string());
        // Only root may speak for another user.
        let uid = |record: &Record| if self.owner == 0 { record.uid } else { self.owner };
        Ok(record.map(|record| Record { uid: uid(&record), ..record }))
    }

    /// The launcher, by the kernel's word and not the file's. `None` if it has died, or is in a
    /// PID namespace that we cannot see into.
    pub fn launcher(&self) -> Option<Pid> {
        let mut lock = byte(LAUNCHER, libc::F_RDLCK);
        fcntl(&self.file, FcntlArg::F_GETLK(&mut lock)).ok()?;
        (i32::from(lock.l_type) == libc::F_WRLCK && lock.l_pid > 0)
            .then(|| Pid::from_raw(lock.l_pid))
    }
}

fn try_lock(file: &File, kind: i32) -> io::Result<bool> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&byte(LIFE, kind))) {
        Ok(_) => Ok(true),
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

fn byte(offset: i64, kind: i32) -> libc::flock {
    let (l_type, l_whence) = (kind as i16, libc::SEEK_SET as i16);
    libc::flock { l_type, l_whence, l_start: offset, l_len: 1, l_pid: 0 }
}
