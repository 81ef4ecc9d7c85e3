//! Finding the job's other steps. A hold stands while any of three things shows that it may be in
//! use: a locked record, a locked claim, or a process with its mark.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use nix::unistd::{Pid, geteuid};
use steprun_plan::Resources;
use steprun_plan::node::Node;
use steprun_plan::units::{Bytes, CpuSet};

use crate::locked_claim::{self, Window};
use crate::mark::{self, Mark, MarkedProcess};
use crate::name::{Kind, Name, Scope};
use crate::record::{self, Found, Record};
use crate::roster::Roster;
use crate::state::{Entry, State};
use crate::wake_fifo;

/// Stands for an id or a name that was lost with a record.
const UNKNOWN: &str = "?";

/// Another step, and what it holds or waits for.
pub struct OtherStep {
    pub id: String,
    /// `None` if its record has been removed.
    pub entry: Option<Entry>,
    /// Of its record. Root's may be for another user's step.
    pub owner: Option<u32>,
    pub mark: Mark,
    /// All but `uid` is blank if the record has been removed, or cannot be read.
    pub record: Record,
    pub claim: Resources,
    /// Whether `claim` is the whole node only because what it holds cannot be told.
    pub is_claim_unknown: bool,
    pub condition: Condition,
    pub launcher: Option<Pid>,
    /// Looked for only if its record is removed or unlocked.
    pub processes: Vec<MarkedProcess>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Sound,
    /// A waiter that a signal has stopped.
    Stopped,
    /// Its launcher and keeper are dead. Some of its `processes` live, or they cannot be seen.
    Orphaned,
}

impl OtherStep {
    pub fn is_waiting(&self) -> bool {
        self.name().is_some_and(|name| name.kind == Kind::Waits)
    }

    pub fn name(&self) -> Option<&Name> {
        self.entry.as_ref().map(|entry| &entry.name)
    }

    /// The launch that it is a rank of, and whose it is.
    pub fn launch(&self) -> Option<(&str, u32)> {
        self.record.joint.as_ref().map(|joint| joint.launch.as_str()).zip(self.owner)
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.entry.as_ref().map(|entry| entry.directory.path.join(entry.name.to_string()))
    }

    /// The record whose FIFO is hung up when it ends, if there is one.
    pub fn fifo(&self) -> Option<&Entry> {
        self.entry.as_ref().filter(|_| self.condition != Condition::Orphaned)
    }
}

pub struct Survey<'a> {
    pub state: &'a State,
    pub scope: &'a Scope,
    pub node: &'a Node,
    pub user: u32,
    /// Our last record. All of our step's are left out.
    pub ours: Option<&'a Name>,
}

/// One reading of the ledger.
pub struct Listing {
    /// The records of every job, in order of arrival.
    pub entries: Vec<Entry>,
    /// Our job's.
    pub holders: Vec<OtherStep>,
    /// `Node::gpu_identity` of each GPU.
    pub identities: Vec<String>,
    pub roster: Roster,
}

impl Listing {
    pub fn has(&self, entry: &Entry) -> bool {
        self.entries.binary_search_by(|ours| ours.name.cmp(&entry.name)).is_ok()
    }
}

impl Survey<'_> {
    pub fn list(&self) -> io::Result<Listing> {
        // In the reverse of the order in which a step posts them, and so of that in which it takes
        // them back. A mark that has no record, and is still there afterwards, has then lost it.
        let roster = Roster::open(self.state);
        let listed = match roster.marks() {
            Some(marks) => marks,
            None => self.search_for_marks(&roster)?,
        };
        let locked = self.locked_marks();
        let mut entries = self.state.entries()?;
        entries.retain(|entry| !self.ours.is_some_and(|ours| ours.is_same_step(&entry.name)));
        let identities = self.node.gpu_indices().map(|gpu| self.node.gpu_identity(gpu)).collect();
        let mut listing = Listing { entries, holders: Vec::new(), identities, roster };
        let mut holders = self.read(&listing, |name| name.kind == Kind::Holds)?;

        let ours = self.ours.map(|name| Mark::of(&self.state.mark_key, name));
        let unrecorded = |marks: &[Mark], holders: &[OtherStep]| -> BTreeSet<Mark> {
            let known: BTreeSet<Mark> = holders.iter().map(|it| it.mark).chain(ours).collect();
            let of_job =
                marks.iter().filter(|it| it.is_of_job(&self.state.mark_key, &self.scope.job));
            of_job.filter(|mark| !known.contains(mark)).copied().collect()
        };
        holders
            .extend(unrecorded(&locked, &holders).into_iter().filter_map(|it| self.by_locks(it)));
        for mark in unrecorded(&listed, &holders) {
            if listing.roster.marks().is_none_or(|marks| marks.contains(&mark)) {
                holders.push(self.unknown(mark, Condition::Orphaned));
            }
        }

        if holders.iter().any(|holder| holder.fifo().is_none()) {
            let processes = mark::marked_processes()?;
            holders.retain_mut(|holder| self.is_in_use(holder, &processes));
            let in_use = processes.iter().map(|it| it.mark).chain(holders.iter().map(|it| it.mark));
            let in_use: BTreeSet<Mark> = in_use.chain(locked).chain(ours).collect();
            listed
                .iter()
                .filter(|it| !in_use.contains(it))
                .for_each(|&it| listing.roster.remove(it));
        }
        // A step whose outer holder has gone keeps what it runs on, which was that holder's.
        let marks: BTreeSet<Mark> = holders.iter().map(|holder| holder.mark).collect();
        for holder in &mut holders {
            if !holder.record.ancestors.iter().all(|mark| marks.contains(mark)) {
                holder.claim.gpus = holder.record.uses.resolve(&listing.identities).gpus;
            }
        }
        listing.holders = holders;
        Ok(listing)
    }

    /// The steps of our job among the entries with such a name. One that holds nothing is left
    /// out if its record cannot be read.
    pub fn read(
        &self,
        listing: &Listing,
        is_wanted: impl Fn(&Name) -> bool,
    ) -> io::Result<Vec<OtherStep>> {
        let mut steps = Vec::new();
        for entry in &listing.entries {
            if entry.name.job == self.scope.job && is_wanted(&entry.name) {
                steps.extend(self.open(entry, listing)?.filter(|step| self.counts(step.owner)));
            }
        }
        Ok(steps)
    }

    /// Removes what killed steps have left, in any job.
    pub fn sweep(&self, listing: &Listing) -> io::Result<()> {
        let us = geteuid();
        let mut orphans = Vec::new();
        for entry in &listing.entries {
            if entry.name.kind != Kind::Holds || entry.name.job != self.scope.job {
                orphans.extend(self.open(entry, listing)?.filter(|step| {
                    step.fifo().is_none() && (us.is_root() || step.owner == Some(us.as_raw()))
                }));
            }
        }
        if !orphans.is_empty() {
            let processes = mark::marked_processes()?;
            for mut orphan in orphans {
                if !self.is_in_use(&mut orphan, &processes) {
                    listing.roster.remove(orphan.mark);
                }
            }
        }
        Ok(())
    }

    fn counts(&self, owner: Option<u32>) -> bool {
        owner.map_or(self.scope.is_communal, |owner| self.scope.counts_owner(owner, self.user))
    }

    fn locked_marks(&self) -> Vec<Mark> {
        let directories = self.state.lock_directories.iter();
        directories.flat_map(|directory| locked_claim::marks(directory.handle())).collect()
    }

    /// Locks first: a step has those before any of its processes has its mark.
    fn search_for_marks(&self, roster: &Roster) -> io::Result<Vec<Mark>> {
        let mut marks = self.locked_marks();
        marks.extend(mark::marked_processes()?.iter().map(|process| process.mark));
        marks.extend(
            self.ours
                .filter(|it| it.kind == Kind::Holds)
                .map(|it| Mark::of(&self.state.mark_key, it)),
        );
        roster.complete(&marks);
        Ok(roster.marks().unwrap_or(marks))
    }

    fn open(&self, entry: &Entry, listing: &Listing) -> io::Result<Option<OtherStep>> {
        let Some(found) = Found::open(entry)? else { return Ok(None) };
        let launcher = found.launcher();
        let condition = match entry.name.kind {
            _ if !found.is_locked => Condition::Orphaned,
            Kind::Waits if launcher.is_some_and(mark::is_stopped) => Condition::Stopped,
            _ => Condition::Sound,
        };
        if condition == Condition::Stopped {
            wake_fifo::wake_for(entry);
        }
        let mark = found.record.as_ref().and_then(|record| record.mark);
        let mut step = OtherStep {
            id: entry.name.step.clone(),
            entry: Some(entry.clone()),
            owner: Some(found.owner),
            launcher,
            ..self.unknown(mark.unwrap_or(Mark::of(&self.state.mark_key, &entry.name)), condition)
        };
        match found.record {
            Some(record) => {
                step.claim = record.claim.resolve(&listing.identities);
                (step.record, step.is_claim_unknown) = (record, false);
            }
            None if entry.name.kind == Kind::Holds => step.record.uid = found.owner,
            None => return Ok(None),
        }
        Ok(Some(step))
    }

    fn by_locks(&self, mark: Mark) -> Option<OtherStep> {
        let mut directories = self.state.lock_directories.iter();
        let (claim, number) =
            directories.find_map(|it| Window::of(it.handle(), mark).read(self.node))?;
        let id = number.map_or(UNKNOWN.into(), |number| number.to_string());
        Some(OtherStep {
            id,
            claim,
            is_claim_unknown: false,
            ..self.unknown(mark, Condition::Sound)
        })
    }

    fn unknown(&self, mark: Mark, condition: Condition) -> OtherStep {
        let gpus = self.node.gpu_indices().collect();
        OtherStep {
            id: UNKNOWN.into(),
            entry: None,
            owner: None,
            mark,
            record: Record { name: UNKNOWN.into(), uid: u32::MAX, ..Record::default() },
            claim: Resources {
                cpus: self.node.cpus(),
                gpus,
                memory: Bytes(u64::MAX),
                ..Resources::default()
            },
            is_claim_unknown: true,
            condition,
            launcher: None,
            processes: Vec::new(),
        }
    }

    /// Gives the holder its processes, and removes the record of one that is found to have ended.
    /// `processes` must have been read after the record was.
    fn is_in_use(&self, holder: &mut OtherStep, processes: &[MarkedProcess]) -> bool {
        if holder.fifo().is_some() {
            return true;
        }
        holder.processes = processes.iter().filter(|it| it.mark == holder.mark).copied().collect();
        let Some(entry @ Entry { name, directory }) = &holder.entry else {
            // Anyone can take locks or a mark, so only a process's owner says whose they are.
            // That it is root says nothing: anyone can start a setuid program.
            let counts_anyone = self.scope.is_communal || self.user == 0;
            holder.processes.retain(|process| counts_anyone || process.uid == self.user);
            holder.owner = holder.processes.iter().map(|process| process.uid).max();
            holder.record.uid = holder.owner.unwrap_or(u32::MAX);
            return self.counts(holder.owner)
                && (holder.owner.is_some() || holder.condition != Condition::Orphaned);
        };
        let Record { mark, pid_namespace, uid, .. } = holder.record;
        let is_visible =
            mark.is_none() || pid_namespace.is_some_and(|it| mark::are_visible(uid, it));
        let is_open = || Found::open(entry).ok().flatten().is_some_and(|it| it.is_open_in_a_task());
        let has_ended = is_visible && holder.processes.is_empty() && !is_open();
        if has_ended {
            record::remove(directory, name);
        }
        !has_ended
    }
}

/// The CPUs that the tasks of each running step among `entries` are pinned to.
pub fn pins<'e>(entries: impl IntoIterator<Item = &'e Entry>) -> io::Result<Vec<CpuSet>> {
    let mut pins = Vec::new();
    for entry in entries.into_iter().filter(|entry| entry.name.kind != Kind::Waits) {
        let record = Found::open(entry)?.filter(|it| it.is_locked).and_then(|it| it.record);
        pins.extend(record.map(|record| record.pinned).filter(|cpus| !cpus.is_empty()));
    }
    Ok(pins)
}

/// Lets the steps that sleep behind a stopped waiter see that they may pass it.
pub fn wake_those_behind_stopped(state: &State, job: &str) -> io::Result<()> {
    for entry in state.entries()? {
        if entry.name.kind == Kind::Waits
            && entry.name.job == job
            && Found::open(&entry)?.and_then(|it| it.launcher()).is_some_and(mark::is_stopped)
        {
            wake_fifo::wake_for(&entry);
        }
    }
    Ok(())
}
