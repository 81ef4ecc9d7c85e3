//! A step's record: a file that never changes, and that its launcher and keeper keep locked.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::rc::Rc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use steprun_plan::Resources;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::units::{Bytes, CpuSet};

use crate::directory::{Directory, may_grow_to};
use crate::locks;
use crate::mark::Mark;
use crate::name::{Kind, Name};
use crate::state::Entry;
use crate::wake_fifo::WakeFifo;

pub const VERSION: u32 = 1;

/// Room for the most CPUs and GPUs that a node may have, twice over.
const MAX_BYTES: u64 = 256 << 10;

/// The byte whose lock all forks of the writer share, and the one that only the launcher locks.
const LIFE: Range<u64> = 0..1;
const LAUNCHER: Range<u64> = 1..2;
/// The byte whose lock the tasks inherit. `su` resets a process's mark, and keeps its descriptors.
const TASKS: Range<u64> = 2..3;
/// Out of the way of the numbers that scripts choose.
const FIRST_TASKS_DESCRIPTOR: i32 = 100;

/// A record is made with the first mode, and given the second once it is written.
const DRAFT_MODE: u32 = 0o600;
const MODE: u32 = 0o644;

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
    /// What it holds or waits for, and what it runs on. A waiter `uses` what it would hold alone.
    pub claim: Claim,
    pub uses: Claim,
    /// The CPUs of its tasks, unless those are all the job's.
    #[serde(default)]
    pub pinned: CpuSet,
    /// What a holder's processes carry, and the PID namespace where they can be found by it.
    pub mark: Option<Mark>,
    pub pid_namespace: Option<u64>,
    /// The holders that it runs inside, outermost first.
    #[serde(default)]
    pub ancestors: Vec<Mark>,
    pub joint: Option<Joint>,
    /// `--time`, in seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_limit: Option<u64>,
    /// In an item's record, its sweep's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sweep: Option<String>,
    /// In a sweep's own record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<SweepProgress>,
}

/// How far a sweep has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SweepProgress {
    pub items: usize,
    /// Of those, how many have succeeded, how many of these before a `--resume`, and how many have failed.
    pub done: usize,
    pub done_before: usize,
    pub failed: usize,
}

/// What the ranks of one `--per-rank` launch on a node have in common, as they hold one claim.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Joint {
    pub launch: String,
    /// The fields of the `Held` that the first rank planned with, for the others to do the same.
    pub planned_with: [Claim; 3],
    pub planned_pins: Vec<CpuSet>,
    /// The free GPUs that had a little memory in use, by `Node::gpu_identity`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub barely_used: Vec<String>,
    /// Whether the driver showed the first rank a GPU that cannot be used.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_faulty_gpus: bool,
}

/// [`Resources`] in words that mean the same to every process on the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub cpus: CpuSet,
    pub gpus: Vec<DeviceClaim>,
    pub memory: Bytes,
}

/// A device, by `Node::gpu_identity`, and an amount of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum DeviceClaim {
    Whole(String),
    Part { device: String, memory: Bytes },
}

impl DeviceClaim {
    pub fn device(&self) -> &str {
        let (Self::Whole(device) | Self::Part { device, .. }) = self;
        device
    }
}

impl Claim {
    pub fn new(node: &Node, cpus: &CpuSet, gpus: &[NodeIndex], memory: Bytes) -> Self {
        let gpus = gpus.iter().map(|&gpu| DeviceClaim::Whole(node.gpu_identity(gpu))).collect();
        Self { cpus: cpus.clone(), gpus, memory }
    }

    pub fn of(node: &Node, resources: &Resources) -> Self {
        let claim = |&gpu: &NodeIndex| match (node.gpu_identity(gpu), resources.parts.get(&gpu)) {
            (device, Some(&memory)) => DeviceClaim::Part { device, memory },
            (device, None) => DeviceClaim::Whole(device),
        };
        let gpus = resources.gpus.iter().map(claim).collect();
        Self { cpus: resources.cpus.clone(), gpus, memory: resources.memory }
    }

    /// `identities` has that of each of the node's GPUs. One that is not among them is left out.
    pub fn resolve(&self, identities: &[String]) -> Resources {
        let mut resources =
            Resources { cpus: self.cpus.clone(), memory: self.memory, ..Resources::default() };
        for (gpu, identity) in identities.iter().enumerate() {
            let Some(claim) = self.gpus.iter().find(|it| it.device() == identity) else { continue };
            resources.gpus.push(NodeIndex(gpu));
            if let DeviceClaim::Part { memory, .. } = claim {
                resources.parts.insert(NodeIndex(gpu), *memory);
            }
        }
        resources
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
    record: Record,
    file: File,
    fifo: Option<WakeFifo>,
}

impl Posted {
    /// Fails with `AlreadyExists` if the name is spoilt, and another should be tried.
    pub fn new(
        directory: &Rc<Directory>,
        name: Name,
        mut record: Record,
        is_communal: bool,
    ) -> io::Result<Self> {
        record.file = name.to_string();
        let text = serde_json::to_string(&record)? + "\n";
        if text.len() as u64 > MAX_BYTES {
            return Err(io::Error::other("the step's record is too large"));
        }
        may_grow_to(text.len() as u64)?;
        let new = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL;
        let file = directory.open_entry(&record.file, new)?;
        let mut posted = Self { name, directory: directory.clone(), record, file, fifo: None };

        // Until it is locked, a reader may take it for dead and remove it.
        if !locks::try_set(&posted.file, LIFE, libc::F_WRLCK)? || posted.is_removed() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        if posted.name.kind != Kind::Runs {
            posted.fifo = Some(WakeFifo::create(directory, &posted.name, is_communal)?);
        }
        fcntl(&posted.file, FcntlArg::F_SETLK(&locks::flock(LAUNCHER, libc::F_WRLCK)))?;
        posted.file.write_all(text.as_bytes())?;
        posted.file.set_permissions(Permissions::from_mode(MODE))?;
        Ok(posted)
    }

    /// The same step's record in a new file, for one that runs and whose file was removed.
    pub fn post_again(&self, directory: &Rc<Directory>) -> io::Result<Self> {
        let name = Name { serial: self.name.serial.wrapping_add(1), ..self.name.clone() };
        Self::new(directory, name, self.record.clone(), false)
    }

    /// In place, since counts only grow and nothing is decided by them.
    pub fn show(&self, progress: &SweepProgress) -> io::Result<()> {
        let record = Record { progress: Some(progress.clone()), ..self.record.clone() };
        let text = serde_json::to_string(&record)? + "\n";
        may_grow_to(text.len() as u64)?;
        std::os::unix::fs::FileExt::write_all_at(&self.file, text.as_bytes(), 0)
    }

    pub fn pass_to_descendants(&self) -> io::Result<()> {
        // Never closed: that would drop the launcher's lock.
        let file = Box::leak(Box::new(
            self.directory.open_entry(&self.name.to_string(), OFlag::O_RDONLY)?,
        ));
        locks::try_set(file, TASKS, libc::F_RDLCK)?;
        Ok(fcntl(file, FcntlArg::F_DUPFD(FIRST_TASKS_DESCRIPTOR)).map(drop)?)
    }

    pub fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.nlink() == 0)
    }

    /// Whether others can still find it, and sleep on its FIFO.
    pub fn is_intact(&self) -> bool {
        !self.is_removed() && self.fifo.as_ref().is_none_or(WakeFifo::is_unwritten)
    }
}

impl Drop for Posted {
    /// Removed first: a record that is there and unlocked is that of a step that was killed.
    fn drop(&mut self) {
        remove(&self.directory, &self.name);
        let _ = locks::try_set(&self.file, LIFE, libc::F_UNLCK);
        self.fifo.iter().for_each(WakeFifo::wake);
    }
}

pub fn remove(directory: &Directory, name: &Name) {
    if name.kind != Kind::Runs {
        directory.remove(&name.with_kind(Kind::WakeFifo).to_string());
    }
    directory.remove(&name.to_string());
}

/// Another process's record.
pub struct Found {
    pub owner: u32,
    /// Whether its launcher or its keeper lives.
    pub is_locked: bool,
    /// `None` if it is garbled, or of another version.
    pub record: Option<Record>,
    file: File,
}

impl Found {
    /// Never for a record of our own: closing it would drop the launcher's lock. Removes a dead
    /// record that held nothing, if we may.
    pub fn open(Entry { name, directory }: &Entry) -> io::Result<Option<Self>> {
        let text = name.to_string();
        let Some((file, metadata)) = directory.read_entry(&text)? else { return Ok(None) };
        // Only a write lock stops this, and only the file's owner can have one.
        let is_locked = !locks::try_set(&file, LIFE, libc::F_RDLCK)?;
        let mut bytes = Vec::with_capacity(metadata.len().min(MAX_BYTES) as usize);
        (&file).take(metadata.len().min(MAX_BYTES)).read_to_end(&mut bytes)?;
        let record = Record::parse(&bytes);
        let is_draft = record.is_none() && metadata.mode() & 0o777 == DRAFT_MODE;
        let is_alias = record.as_ref().is_some_and(|record| record.file != text);
        if !is_locked && (name.kind != Kind::Holds || is_draft || is_alias) {
            remove(directory, name);
            return Ok(None);
        }
        if is_draft || is_alias || !is_locked && file.metadata()?.nlink() == 0 {
            return Ok(None);
        }
        // Only root may speak for another user, as the first release did in a call by a manager.
        let owner = metadata.uid();
        let record = record.map(|it| Record { uid: if owner == 0 { it.uid } else { owner }, ..it });
        Ok(Some(Self { owner, is_locked, record, file }))
    }

    pub fn is_open_in_a_task(&self) -> bool {
        locks::find(&self.file, TASKS).is_some()
    }

    /// The launcher, by the kernel's word and not the file's. `None` if it has died, or is in a
    /// PID namespace that we cannot see into.
    pub fn launcher(&self) -> Option<Pid> {
        let mut lock = locks::flock(LAUNCHER, libc::F_RDLCK);
        fcntl(&self.file, FcntlArg::F_GETLK(&mut lock)).ok()?;
        (i32::from(lock.l_type) == libc::F_WRLCK && lock.l_pid > 0)
            .then(|| Pid::from_raw(lock.l_pid))
    }
}
