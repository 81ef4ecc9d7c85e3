//! The ledger as `stepctl` sees it, from outside the queue.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use nix::unistd::{AccessFlags, Pid, eaccess, geteuid};
use steprun_plan::node::Node;
use steprun_plan::{Allocation, Resources};
use steprun_sys::process::ProcessHandle;
use steprun_sys::sender::Origin;

use crate::gpu_check::GpuHold;
use crate::mark::{self, MarkedProcess};
use crate::name::{Kind, Name, Scope};
use crate::obstacles;
use crate::record::{Found, SweepProgress};
use crate::state::State;
use crate::survey::{Condition, OtherStep, Survey};
use crate::usage_log::{self, UsageLog};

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
        let state = match State::find(state_dir) {
            Ok(state) => state,
            Err(refusal) => {
                let path = state_dir.unwrap_or(Path::new(crate::state::INSTALLED)).into();
                return Self { path, is_shared: false, problem: Some(refusal.cause) };
            }
        };
        let nearest = state.path.ancestors().find(|above| above.exists()).unwrap_or(Path::new("."));
        let denied = eaccess(nearest, AccessFlags::W_OK | AccessFlags::X_OK).err();
        let unwritable =
            denied.map(|error| format!("cannot write {}: {}", nearest.display(), error.desc()));
        Self {
            is_shared: state.is_shared(),
            problem: state.weakness().or(unwritable),
            path: state.path,
        }
    }
}

/// A step that runs or waits.
pub struct StepView {
    pub id: String,
    pub name: String,
    pub uid: u32,
    pub is_waiting: bool,
    /// `running`, `waiting`, `stopped` or `orphaned` (its launcher was killed).
    pub state: &'static str,
    /// What is amiss with it, and what to do.
    pub trouble: Option<String>,
    /// When it began to wait or to run, in seconds since 1970. Lost with its record.
    pub since: Option<u64>,
    pub tasks: usize,
    /// What it holds, or waits for. `None` if that cannot be told.
    pub claim: Option<Resources>,
    /// What it runs on, held or not. For a waiter, what it would hold in an idle job.
    pub uses: Resources,
    pub launcher: Option<Pid>,
    /// In seconds.
    pub time_limit: Option<u64>,
    /// The id of the sweep that it is an item of.
    pub sweep: Option<String>,
    /// If it is a sweep.
    pub progress: Option<SweepProgress>,
    record: Option<Name>,
    /// Those to signal, where there is no locked record to name a launcher.
    processes: Vec<MarkedProcess>,
}

/// One job's part of the ledger, nested steps included.
pub struct JobLedger {
    state: State,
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
        Ok(Self { state: State::find(state_dir)?, scope })
    }

    /// In order of arrival.
    pub fn steps(&self, node: &Node) -> Result<Vec<StepView>> {
        Ok(self.read_steps(node).map_err(|error| self.state.unusable(&error))?)
    }

    /// Every hold on a GPU.
    pub fn gpu_holds(&self, node: &Node) -> Result<Vec<GpuHold>> {
        let (state, scope) = (&self.state, &self.scope);
        let survey = Survey { state, scope, node, user: geteuid().as_raw(), ours: None };
        let listing = survey.list().map_err(|error| state.unusable(&error))?;
        Ok(GpuHold::all_of(&listing.holders))
    }

    fn read_steps(&self, node: &Node) -> io::Result<Vec<StepView>> {
        let (state, scope) = (&self.state, &self.scope);
        let survey = Survey { state, scope, node, user: geteuid().as_raw(), ours: None };
        let mut listing = survey.list()?;
        let mut others = survey.read(&listing, |name| name.kind != Kind::Holds)?;
        others.append(&mut listing.holders);
        others.sort_by(|one, other| one.name().cmp(&other.name()));
        let mut steps = Vec::<StepView>::new();
        for step in with_ranks_joined(others)? {
            // A step has two records for a moment, as it changes state.
            steps.pop_if(|last| {
                let names = last.record.as_ref().zip(step.name());
                names.is_some_and(|(last, name)| last.is_same_step(name))
                    && last.uid == step.record.uid
            });
            steps.push(view(step, &listing.identities));
        }
        Ok(steps)
    }

    /// Signals the step's launcher, which passes it on to the tasks, or else what is left of it.
    pub fn signal(&self, step: &StepView, signal: Signal) -> Result<()> {
        self.send(step, signal, None)
    }

    /// Asks the step to end, in such a way that it knows that it has been cancelled.
    pub fn cancel(&self, step: &StepView) -> Result<()> {
        self.send(step, Signal::SIGTERM, Some(Origin::Cancellation))?;
        self.signal(step, Signal::SIGCONT)
    }

    fn send(&self, step: &StepView, signal: Signal, origin: Option<Origin>) -> Result<()> {
        if !step.processes.is_empty() {
            return step
                .processes
                .iter()
                .try_for_each(|process| signal_marked(process, signal, origin));
        }
        // It may have stopped waiting since it was listed.
        let mut entries = self.state.entries()?;
        entries.retain(|entry| step.record.as_ref().is_some_and(|it| it.is_same_step(&entry.name)));
        let mut records = entries.iter().filter_map(|entry| Found::open(entry).ok()?);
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
        signal_process(&launcher, signal, origin)
    }

    pub fn usage(&self) -> Result<UsageLog> {
        let log = usage_log::read(&self.state, &self.scope, geteuid().as_raw());
        Ok(log.map_err(|error| self.state.unusable(&error))?)
    }
}

/// One step for each launch, with the processes of all its ranks, which have no launcher.
fn with_ranks_joined(all: Vec<OtherStep>) -> io::Result<Vec<OtherStep>> {
    let has_ranks = all.iter().any(|step| step.launch().is_some());
    let processes = if has_ranks { mark::marked_processes()? } else { Vec::new() };
    let mut steps = Vec::<OtherStep>::new();
    for mut step in all {
        if let Some(launch) = step.launch().filter(|_| !step.is_waiting()) {
            let own =
                processes.iter().filter(|it| it.mark == step.mark && it.uid == launch.1).copied();
            match steps
                .iter_mut()
                .find(|first| first.launch() == Some(launch) && !first.is_waiting())
            {
                Some(first) => {
                    first.processes.extend(own);
                    continue;
                }
                None => step.processes = own.collect(),
            }
        }
        steps.push(step);
    }
    Ok(steps)
}

fn view(step: OtherStep, identities: &[String]) -> StepView {
    let state = match step.condition {
        Condition::Stopped => "stopped",
        Condition::Orphaned => "orphaned",
        Condition::Sound if step.is_waiting() => "waiting",
        Condition::Sound if step.launcher.is_some_and(mark::is_stopped) => "stopped",
        Condition::Sound => "running",
    };
    let is_signalled = |process: &&MarkedProcess| match step.condition {
        // Root must not be led to signal a process that the record's owner could not.
        Condition::Orphaned => process.uid == step.record.uid,
        // A launcher, or a rank, is the first process with its mark.
        _ => !step.processes.iter().any(|other| other.pid == process.parent),
    };
    let processes: Vec<_> = step.processes.iter().filter(is_signalled).copied().collect();
    let first = processes.first().filter(|_| step.condition == Condition::Sound);
    StepView {
        name: crate::shortened(&step.record.name),
        uid: step.record.uid,
        is_waiting: step.is_waiting(),
        state,
        trouble: obstacles::trouble(&step),
        since: Some(step.record.since).filter(|&since| since > 0),
        tasks: step.record.tasks,
        time_limit: step.record.time_limit,
        sweep: step.record.sweep.clone(),
        progress: step.record.progress.clone(),
        uses: step.record.uses.resolve(identities),
        launcher: step.launcher.or(first.map(|process| process.pid)),
        record: step.name().cloned(),
        processes,
        claim: (!step.is_claim_unknown).then_some(step.claim),
        id: step.id,
    }
}

fn signal_marked(process: &MarkedProcess, signal: Signal, origin: Option<Origin>) -> Result<()> {
    // Checked once the handle is open, so that it is not to a later process with that id.
    let is_same = |now: Option<MarkedProcess>| now.is_some_and(|now| now.mark == process.mark);
    match ProcessHandle::open(process.pid) {
        Ok(handle) if mark::marked_process(process.pid).is_ok_and(is_same) => {
            signal_process(&handle, signal, origin)
        }
        _ => Ok(()),
    }
}

fn signal_process(process: &ProcessHandle, signal: Signal, origin: Option<Origin>) -> Result<()> {
    let sent = match origin {
        Some(origin) => process.signal_from(origin, signal),
        None => process.signal(signal),
    };
    Ok(sent.map_err(io::Error::from)?)
}
