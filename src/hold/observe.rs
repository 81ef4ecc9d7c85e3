//! The ledger as `stepctl` sees it, from outside the queue.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use nix::unistd::{AccessFlags, Pid, eaccess, geteuid};

use super::directory::{self, Directory, unusable};
use super::name::{Kind, Name, Scope};
use super::record::Live;
use super::survey::{self, GpuNames};
use super::usage::{self, UsageLog};
use crate::allocation::Allocation;
use crate::node::Node;
use crate::plan::Resources;
use crate::sys::process_handle::ProcessHandle;

/// Where the ledger is, and whom it serves.
pub struct Location {
    pub path: PathBuf,
    /// Whether other users' steps are in it too. If not, it is single-user.
    pub is_shared: bool,
    /// Why a step could not hold anything there, or why its hold would not be safe.
    pub problem: Option<String>,
}

impl Location {
    /// Creates nothing.
    pub fn find(state_dir: Option<&Path>) -> Self {
        let (choice, path, directory) = directory::locate(state_dir);
        let unwritable = |path: &Path| {
            let denied = eaccess(path, AccessFlags::W_OK | AccessFlags::X_OK).err();
            denied.map(|error| format!("cannot write {}: {}", path.display(), error.desc()))
        };
        let (is_shared, problem) = match directory {
            Ok(directory) => {
                (directory.is_shared(), directory.weakness().or_else(|| unwritable(&path)))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let nearest = path.ancestors().find(|above| above.exists());
                (choice.is_made_shared(), unwritable(nearest.unwrap_or(Path::new("."))))
            }
            Err(error) => (false, Some(error.to_string())),
        };
        Self { path, is_shared, problem }
    }
}

/// A step that runs or waits.
pub struct StepView {
    pub id: String,
    pub name: String,
    pub uid: u32,
    pub is_waiting: bool,
    /// When it began to wait or to run, in seconds since 1970.
    pub since: u64,
    pub tasks: usize,
    /// What it holds, or waits for.
    pub claim: Resources,
    /// What it runs on, held or not.
    pub uses: Resources,
    pub launcher: Option<Pid>,
    record: Name,
}

/// One job's part of the ledger, nested steps included.
pub struct JobLedger {
    /// `None` if no step has made it yet.
    directory: Option<Directory>,
    scope: Scope,
}

impl JobLedger {
    pub fn of(state_dir: Option<&Path>, allocation: &Allocation) -> Result<Self> {
        Self::open(state_dir, Scope::of(&Allocation { parent_step: None, ..allocation.clone() })?)
    }

    /// For a job that we are not in, or that has ended.
    pub fn by_id(state_dir: Option<&Path>, job: &str) -> Result<Self> {
        Self::open(state_dir, Scope::whole_job(job))
    }

    fn open(state_dir: Option<&Path>, scope: Scope) -> Result<Self> {
        Ok(Self { directory: directory::existing(state_dir)?, scope })
    }

    /// In order of arrival.
    pub fn steps(&self, node: &Node) -> Result<Vec<StepView>> {
        let Some(directory) = &self.directory else { return Ok(Vec::new()) };
        Ok(self.read_steps(directory, node).map_err(|error| unusable(&directory.path, &error))?)
    }

    fn read_steps(&self, directory: &Directory, node: &Node) -> io::Result<Vec<StepView>> {
        let mut names = survey::list(directory)?;
        names.retain(|name| name.job == self.scope.job && name.kind != Kind::Bell);
        names.sort();
        let (gpus, mut steps) = (GpuNames::new(node), Vec::<StepView>::new());
        for name in names {
            let Some(live) = Live::open(directory, &name)? else { continue };
            let counts = self.scope.counts_owner(live.owner, geteuid().as_raw());
            let Some(record) = live.read(&name)?.filter(|_| counts) else { continue };
            // A step has two records for a moment, as it changes state.
            steps.pop_if(|last| last.record.is_same_step(&name) && last.uid == record.uid);
            steps.push(StepView {
                id: name.step.clone(),
                name: super::shortened(&record.name),
                uid: record.uid,
                is_waiting: name.kind == Kind::Waits,
                since: record.since,
                tasks: record.tasks,
                claim: gpus.resolve(record.claim),
                uses: gpus.resolve(record.uses),
                launcher: live.launcher(),
                record: name,
            });
        }
        Ok(steps)
    }

    /// Signals the step's launcher, which passes it on to the tasks.
    pub fn signal(&self, step: &StepView, signal: Signal) -> Result<()> {
        let directory = self.directory.as_ref().context("it has ended")?;
        // It may have stopped waiting since it was listed.
        let mut names = survey::list(directory)?;
        names.retain(|name| name.is_same_step(&step.record) && name.kind != Kind::Bell);
        let mut records = names.iter().filter_map(|name| Live::open(directory, name).ok()?);
        let live = records.find(|live| live.owner == step.uid || live.owner == 0);
        let live = live.context("it has ended")?;
        let Some(pid) = live.launcher() else {
            bail!("its launcher has died, or is in a PID namespace that cannot be seen from here");
        };
        let launcher = ProcessHandle::open(pid).context("it has ended")?;
        // The lock is still that process's, so the handle is not to a later one with its id.
        ensure!(live.launcher() == Some(pid), "it has ended");
        // Root must not be led to signal a process that the record's owner could not.
        let is_owners = |process: std::fs::Metadata| process.uid() == live.owner;
        let is_trusted = live.owner == 0 || !geteuid().is_root();
        ensure!(
            is_trusted || std::fs::metadata(format!("/proc/{pid}")).is_ok_and(is_owners),
            "process {pid} is not its owner's"
        );
        Ok(launcher.signal(signal).map_err(io::Error::from)?)
    }

    pub fn usage(&self) -> Result<UsageLog> {
        let Some(directory) = &self.directory else { return Ok(UsageLog::default()) };
        let log = usage::read(directory, &self.scope, geteuid().as_raw());
        Ok(log.map_err(|error| unusable(&directory.path, &error))?)
    }
}
