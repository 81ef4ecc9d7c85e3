//! Reads the ledger to find the job's other steps, and decides which of them still hold their
//! resources.
//!
//! A step holds its resources while any of three signs shows that a process of the step may be
//! alive:
//! - the step's record is locked, by the steprun process that launched the step or by its fork that
//!   supervises the tasks;
//! - a task still has the descriptor of the record that the tasks inherited;
//! - a process carries the step's [`Mark`], a number that it inherits in `RLIMIT_LOCKS`.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use nix::unistd::Pid;
use steprun_plan::Resources;
use steprun_plan::node::Node;
use steprun_plan::units::{Bytes, CpuSet};

use crate::mark::{self, Mark, MarkedProcess};
use crate::name::{Kind, Name, Scope};
use crate::record::{OpenedRecord, Record};
use crate::state::{RecordPath, State};
use crate::{presence, wake_fifo};

/// What is shown in place of a step's id or name when the step's record cannot be read.
const UNKNOWN: &str = "?";

/// How long a process that reads the ledger waits for a running step to write its removed record
/// again.
const WAIT_FOR_REWRITE: Duration = Duration::from_secs(2);
/// How often a reader lists the ledger while it waits for a removed record to be written again.
const REWRITE_CHECK_INTERVAL: Duration = Duration::from_millis(25);

/// A step that a reader has found in the ledger, with what the step holds or waits for.
#[derive(Clone)]
pub struct OtherStep {
    pub id: String,
    /// Where the step's record is in the ledger. `None` if the record has been removed.
    pub path: Option<RecordPath>,
    pub mark: Mark,
    /// The step's record in the ledger. If the record is removed or unreadable, only the `uid`
    /// field is meaningful.
    pub record: Rc<Record>,
    /// The modification time of the step's record: when the step started, or when it was queued.
    pub modified: SystemTime,
    /// What the step holds or waits for.
    pub claim: Resources,
    /// True if the step's record cannot be read. The step is then taken to hold the whole node, to
    /// be safe.
    pub is_claim_unknown: bool,
    pub condition: Condition,
    /// The process that receives the step's signals, if that process is alive and visible.
    pub launcher: Option<Pid>,
    /// The step's processes, found by the number in their `RLIMIT_LOCKS`. They are looked up only
    /// if the step's record in the ledger is removed or unlocked.
    pub processes: Vec<MarkedProcess>,
}

/// Whether anything unusual has happened to a step in the ledger.
#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Sound,
    /// The step is waiting, and a signal has stopped its steprun process.
    Stopped,
    /// steprun's own processes for the step are dead, but other processes of the step may be alive.
    Orphaned,
    /// The step is running, but its record in the ledger has been removed and not yet written
    /// again.
    RecordRemoved,
}

impl OtherStep {
    pub fn is_waiting(&self) -> bool {
        self.name().is_some_and(|name| name.kind == Kind::Waits)
    }

    /// Returns the file name of the step's record in the ledger.
    pub fn name(&self) -> Option<&Name> {
        self.path.as_ref().map(|path| &path.name)
    }

    /// Returns the launch's name and user, if several records share this step's resources, as the
    /// ranks of `--per-rank` do.
    pub fn launch(&self) -> Option<(&str, u32)> {
        Some((self.record.shared_launch.as_ref()?.launch.as_str(), self.record.uid))
    }

    pub fn file_path(&self) -> Option<PathBuf> {
        self.path.as_ref().map(|path| path.directory.path.join(path.name.to_string()))
    }

    /// Returns the step's record in the ledger, if the FIFO beside that record will wake waiting
    /// steps when this step ends.
    pub fn record_to_sleep_on(&self) -> Option<&RecordPath> {
        if self.condition == Condition::Orphaned { None } else { self.path.as_ref() }
    }

    /// Makes a step about which nothing is known yet, and which is therefore taken to hold the
    /// whole node.
    fn unknown(node: &Node, mark: Mark, uid: u32, condition: Condition) -> Self {
        let claim = Resources {
            cpus: node.cpus(),
            gpus: node.gpu_indices().collect(),
            memory: Bytes(u64::MAX),
            ..Resources::default()
        };
        Self {
            id: UNKNOWN.into(),
            path: None,
            mark,
            record: Rc::new(Record { name: UNKNOWN.into(), uid, ..Record::default() }),
            modified: SystemTime::UNIX_EPOCH,
            claim,
            is_claim_unknown: true,
            condition,
            launcher: None,
            processes: Vec::new(),
        }
    }
}

/// Returns `steps` with only the first rank of each `--per-rank` launch, or other group of records
/// that hold the same resources. All other steps are kept.
pub fn once_per_launch<'s>(steps: impl IntoIterator<Item = &'s OtherStep>) -> Vec<&'s OtherStep> {
    let mut launches = BTreeSet::new();
    let mut kept = Vec::new();
    for step in steps {
        match step.launch() {
            Some(launch) if !launches.insert(launch) => {}
            _ => kept.push(step),
        }
    }
    kept
}

/// A reader of one job's part of the ledger.
pub struct Survey<'a> {
    pub state: &'a State,
    pub scope: &'a Scope,
    pub node: &'a Node,
    /// A name for each of the node's GPUs that is the same in every process, from
    /// `Node::gpu_identity`.
    pub identities: &'a [String],
    /// The uid of the user on whose behalf the ledger is read.
    pub user: u32,
    /// The name of the latest record of the step that is reading the ledger. That step's own
    /// records are left out of what is read.
    pub own_record: Option<&'a Name>,
}

/// The result of reading the ledger once.
pub struct Listing {
    /// The ledger's records of the steps of every job on the node, in order of arrival.
    pub records: Vec<RecordPath>,
    /// The steps of the reader's job that still hold resources.
    pub holders: Vec<OtherStep>,
}

impl Listing {
    pub fn contains(&self, path: &RecordPath) -> bool {
        self.records.binary_search_by(|listed| listed.name.cmp(&path.name)).is_ok()
    }
}

impl Survey<'_> {
    /// Lists the ledger, and reads the record of each step of the job that holds resources.
    pub fn list(&self) -> io::Result<Listing> {
        self.list_reusing(&[])
    }

    /// Like [`Self::list`], but does not read the records of the steps in `known` a second time.
    pub fn list_reusing(&self, known: &[OtherStep]) -> io::Result<Listing> {
        let records = self.records()?;
        let mut holders = self.read_holders(&records, known)?;
        let unlisted = self.holders_missing_from(&holders)?;
        holders.extend(unlisted);
        drop_ended_orphans(&mut holders)?;

        // A nested step runs on GPUs that its outer step held. If the outer step has gone, the
        // nested step must count as holding those GPUs.
        let marks: BTreeSet<Mark> = holders.iter().map(|holder| holder.mark).collect();
        for holder in &mut holders {
            if !holder.record.ancestors.iter().all(|mark| marks.contains(mark)) {
                holder.claim.gpus = holder.record.uses.resolve(self.identities).gpus;
            }
        }
        Ok(Listing { records, holders })
    }

    fn records(&self) -> io::Result<Vec<RecordPath>> {
        let mut records = self.state.records()?;
        if let Some(own) = self.own_record {
            records.retain(|path| !own.is_same_step(&path.name));
        }
        Ok(records)
    }

    fn read_holders(
        &self,
        records: &[RecordPath],
        known: &[OtherStep],
    ) -> io::Result<Vec<OtherStep>> {
        let mut holders = Vec::new();
        for path in self.of_job(records, Kind::Holds) {
            match known.iter().find(|step| step.name() == Some(&path.name)) {
                Some(step) if step.condition == Condition::Sound => holders.push(step.clone()),
                _ => holders.extend(self.read_one(path)?),
            }
        }
        Ok(holders)
    }

    /// Finds the steps that a lock on a directory shows to be running, and that are not among
    /// `holders`. Such a step has either just started, or has had its record removed and is given a
    /// moment to write the record again.
    fn holders_missing_from(&self, holders: &[OtherStep]) -> io::Result<Vec<OtherStep>> {
        let mut known: BTreeSet<Mark> = holders.iter().map(|holder| holder.mark).collect();
        known.extend(self.own_record.map(|name| Mark::of(&self.state.mark_key, name)));
        let mut missing = presence::unknown_marks(self.state, &self.scope.job, &known);
        if missing.is_empty() {
            return Ok(Vec::new());
        }
        let mut found = self.find_records_of(&mut missing, self)?;
        if missing.is_empty() {
            return Ok(found);
        }

        let mut without_record = self.identify_by_processes(&missing)?;
        missing = without_record.iter().map(|step| step.mark).collect();
        let give_up_at = Instant::now() + WAIT_FOR_REWRITE;
        while !missing.is_empty() && Instant::now() < give_up_at {
            std::thread::sleep(REWRITE_CHECK_INTERVAL);
            // The state directory itself may have been removed and created anew.
            let state = self.state.find_again().map_err(io::Error::other)?;
            found.extend(self.find_records_of(&mut missing, &Survey { state: &state, ..*self })?);
        }
        without_record.retain(|step| missing.contains(&step.mark));
        found.extend(without_record);
        Ok(found)
    }

    /// Lists the ledger through `reader`, and returns the steps whose identifying numbers are in
    /// `missing`. Their numbers are taken out of `missing`, and so are the numbers of steps that
    /// have ended.
    fn find_records_of(
        &self,
        missing: &mut BTreeSet<Mark>,
        reader: &Survey,
    ) -> io::Result<Vec<OtherStep>> {
        let mut found = Vec::new();
        for path in reader.of_job(&reader.records()?, Kind::Holds) {
            if let Some(step) = reader.open(path)?
                && missing.remove(&step.mark)
                && self.scope.counts_owner(step.record.uid, self.user)
            {
                found.push(step);
            }
        }
        missing.retain(|&mark| presence::is_locked(self.state, mark));
        Ok(found)
    }

    /// Describes running steps that have no record, from the processes that have one of `marks` in
    /// their `RLIMIT_LOCKS`. In a resource manager's job, a step counts only if the job's user owns
    /// one of its processes, because any user can take the lock which shows that a step is running.
    fn identify_by_processes(&self, marks: &BTreeSet<Mark>) -> io::Result<Vec<OtherStep>> {
        let counts_every_user = self.scope.is_communal || self.user == 0;
        let mut all_processes = mark::marked_processes()?;
        all_processes.retain(|process| counts_every_user || process.uid == self.user);
        let mut steps = Vec::new();
        for &mark in marks {
            let processes = with_mark(&all_processes, mark);
            // The step's user is taken to be the highest uid among its processes, because the
            // process of a setuid program belongs to root whoever has started it.
            let owner = processes.iter().map(|process| process.uid).max();
            if owner.is_some() || self.scope.is_communal {
                let uid = owner.unwrap_or(u32::MAX);
                let step = OtherStep::unknown(self.node, mark, uid, Condition::RecordRemoved);
                steps.push(OtherStep { processes, ..step });
            }
        }
        Ok(steps)
    }

    /// Returns the records in `records` that belong to the reader's job and are of this kind.
    pub fn of_job<'r>(
        &self,
        records: &'r [RecordPath],
        kind: Kind,
    ) -> impl Iterator<Item = &'r RecordPath> {
        records.iter().filter(move |path| path.name.kind == kind && path.name.job == self.scope.job)
    }

    /// Reads the given records in the ledger. A step that holds nothing is left out if its record
    /// is unreadable.
    pub fn read<'r>(
        &self,
        records: impl IntoIterator<Item = &'r RecordPath>,
    ) -> io::Result<Vec<OtherStep>> {
        let mut steps = Vec::new();
        for path in records {
            steps.extend(self.read_one(path)?);
        }
        Ok(steps)
    }

    /// Reads the records of all the job's waiting steps.
    pub fn read_waiters(&self, listing: &Listing) -> io::Result<Vec<OtherStep>> {
        self.read(self.of_job(&listing.records, Kind::Waits))
    }

    /// Reads a record in the ledger, and returns its step. In a resource manager's job, another
    /// user's record is ignored, unless the record is root's or root is reading it.
    fn read_one(&self, path: &RecordPath) -> io::Result<Option<OtherStep>> {
        Ok(self.open(path)?.filter(|step| self.scope.counts_owner(step.record.uid, self.user)))
    }

    /// Removes the records that killed steps of any job have left behind.
    pub fn remove_dead_records(&self, listing: &Listing) -> io::Result<()> {
        let mut orphans = Vec::new();
        for path in &listing.records {
            // Listing the ledger has already removed the records of dead steps that held resources
            // in the reader's own job.
            if path.name.kind == Kind::Holds && path.name.job == self.scope.job {
                continue;
            }
            if let Some(step) = self.open(path)?
                && step.condition == Condition::Orphaned
                && (self.user == 0 || step.record.uid == self.user)
            {
                orphans.push(step);
            }
        }
        drop_ended_orphans(&mut orphans)
    }

    fn open(&self, path: &RecordPath) -> io::Result<Option<OtherStep>> {
        let Some(opened) = OpenedRecord::open(path)? else { return Ok(None) };
        let launcher = opened.launcher();
        let condition = if !opened.is_locked {
            Condition::Orphaned
        } else if path.name.kind == Kind::Waits && launcher.is_some_and(mark::is_stopped) {
            // A stopped step cannot wake the steps that sleep behind it in the queue, so the
            // process that reads its record wakes them.
            wake_fifo::wake_sleepers_on(path);
            Condition::Stopped
        } else {
            Condition::Sound
        };
        let stored_mark = opened.contents.as_ref().and_then(|record| record.mark);
        let mark = stored_mark.unwrap_or_else(|| Mark::of(&self.state.mark_key, &path.name));
        let id = path.name.step.clone();
        match opened.contents {
            Some(record) => Ok(Some(OtherStep {
                id,
                path: Some(path.clone()),
                mark,
                claim: record.claim.resolve(self.identities),
                record,
                modified: opened.modified,
                is_claim_unknown: false,
                condition,
                launcher,
                processes: Vec::new(),
            })),
            None if path.name.kind == Kind::Holds => {
                let unknown = OtherStep::unknown(self.node, mark, opened.owner, condition);
                Ok(Some(OtherStep { id, path: Some(path.clone()), launcher, ..unknown }))
            }
            None => Ok(None),
        }
    }
}

fn with_mark(processes: &[MarkedProcess], mark: Mark) -> Vec<MarkedProcess> {
    processes.iter().filter(|process| process.mark == mark).copied().collect()
}

/// Looks up the processes of each step whose record is unlocked. A step that has no process left is
/// taken out of `holders`, and its record is removed.
fn drop_ended_orphans(holders: &mut Vec<OtherStep>) -> io::Result<()> {
    if holders.iter().all(|holder| holder.condition != Condition::Orphaned) {
        return Ok(());
    }
    // `/proc` is read after the ledger, so that the list has every process of the steps whose
    // records were found unlocked.
    let processes = mark::marked_processes()?;
    for mut holder in std::mem::take(holders) {
        if holder.condition == Condition::Orphaned {
            holder.processes = with_mark(&processes, holder.mark);
            if let Some(path) = &holder.path
                && has_ended(&holder, path)
            {
                path.remove();
                continue;
            }
        }
        holders.push(holder);
    }
    Ok(())
}

/// Whether it is certain that a step whose record is unlocked has no process left.
fn has_ended(orphan: &OtherStep, path: &RecordPath) -> bool {
    let Record { mark, pid_namespace, uid, .. } = *orphan.record;
    let would_see_processes = match (mark, pid_namespace) {
        (None, _) => true,
        (Some(_), Some(namespace)) => mark::are_visible(uid, namespace),
        (Some(_), None) => false,
    };
    if !would_see_processes || !orphan.processes.is_empty() {
        return false;
    }
    match OpenedRecord::open(path) {
        Ok(Some(opened)) => !opened.is_open_in_a_task(),
        Ok(None) => true,
        Err(_) => false,
    }
}

/// Returns the CPUs that the tasks of each running step among `records` are pinned to.
pub fn pins<'r>(records: impl IntoIterator<Item = &'r RecordPath>) -> io::Result<Vec<CpuSet>> {
    let mut pins = Vec::new();
    for path in records {
        if path.name.kind != Kind::Waits
            && let Some(opened) = OpenedRecord::open(path)?
            && opened.is_locked
            && let Some(record) = opened.contents
            && !record.pinned.is_empty()
        {
            pins.push(record.pinned.clone());
        }
    }
    Ok(pins)
}
