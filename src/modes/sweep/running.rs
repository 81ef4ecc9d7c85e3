//! A sweep's items that are running on this node: passing signals to them, and cleaning up after
//! them.

use std::time::Instant;

use anyhow::Result;
use nix::sys::prctl;
use nix::unistd::Pid;
use steprun_plan::message::Notice;
use steprun_plan::node::NodeIndex;
use steprun_sys::process::{self, End};
use steprun_sys::sender::{self, Origin};

use super::protocol::ItemEnd;
use super::remarks::{Remark, RemarkPipe};
use super::request::SweepRequest;
use crate::exec::launcher::LaunchedStep;
use crate::exec::supervise::descendants::{self, ChildKiller, LOOK_INTERVAL};
use crate::exec::supervise::signals::{self, Signals};
use crate::exit;

/// The child process that runs one of a sweep's items on this node.
pub enum ItemProcess {
    /// The process that supervises the tasks of a sweep's item. Its parent, this process, also
    /// keeps the item's reservation and cgroups open.
    Keeper(Box<LaunchedStep>),
    /// A process that launches only this item of the sweep, and has taken over its reserved
    /// resources.
    Launcher(Pid),
    /// The `srun` that runs a sweep's item on several nodes.
    Srun(Pid),
}

pub struct RunningItem {
    process: ItemProcess,
    /// The id of the step that runs the sweep's item, unless `srun` runs the item.
    step_id: Option<String>,
    /// What is known so far about how the sweep's item ends, such as whether it was cancelled.
    end: ItemEnd,
}

impl RunningItem {
    pub fn new(
        process: ItemProcess,
        index: u32,
        step_id: Option<String>,
        gpus: Vec<NodeIndex>,
    ) -> Self {
        Self { process, step_id, end: ItemEnd { index, gpus, ..ItemEnd::default() } }
    }

    fn pid(&self) -> Pid {
        match &self.process {
            ItemProcess::Keeper(step) => step.keeper.pid,
            ItemProcess::Launcher(pid) | ItemProcess::Srun(pid) => *pid,
        }
    }

    fn pass_on(&mut self, signals: &Signals, signal: i32) {
        match &mut self.process {
            ItemProcess::Keeper(step) => step.keeper.pass_on(signals, signal),
            ItemProcess::Launcher(pid) => signals.forward(*pid, signal),
            ItemProcess::Srun(pid) => {
                // Only these signals are passed to `srun` as they are. Most others would end `srun`
                // by accident, and it wants SIGINT twice to end a step.
                if [libc::SIGTSTP, libc::SIGCONT, libc::SIGKILL].contains(&signal) {
                    process::signal(*pid, signal);
                } else if signals::asks_to_end(signal) {
                    process::signal(*pid, libc::SIGTERM);
                    process::signal(*pid, libc::SIGCONT);
                }
            }
        }
    }

    /// Works out the exit status of a sweep's item from the way in which its process has ended.
    fn note_end(&mut self, how: End) {
        self.end.status = exit::for_end(how);
        // SIGKILL counts as a cancellation, because `stepctl cancel` sends it to a sweep's item
        // that outlasts its grace time.
        let is_cancellation = match how {
            End::Killed(signal) => signal == libc::SIGKILL || signals::asks_to_end(signal),
            End::Exited(_) => false,
        };
        match &mut self.process {
            ItemProcess::Keeper(step) => match step.keeper.status_after(how, &step.cgroups) {
                Ok(status) => self.end.status = status,
                Err(error) => {
                    step.keeper.messages.say(Notice::warning(format!("{error:#}")));
                    let is_out_of_memory = step.cgroups.counters().met_own_limit.is_some();
                    self.end.was_cancelled |= is_cancellation && !is_out_of_memory;
                }
            },
            ItemProcess::Launcher(_) => self.end.was_cancelled |= is_cancellation,
            ItemProcess::Srun(_) => {
                // If a sweep's item that spans several nodes was cancelled on another node, only
                // `srun`'s exit status shows it.
                let was_terminated = self.end.status == exit::for_signal(libc::SIGTERM);
                self.end.was_cancelled |= is_cancellation || was_terminated;
            }
        }
    }
}

/// All of a sweep's items that this process has started, and has not yet reported as ended.
pub struct RunningItems<'a> {
    items: Vec<RunningItem>,
    /// The sweep's items whose supervising process was killed. Their resources stay reserved until
    /// their tasks have been killed too.
    orphaned: Vec<RunningItem>,
    /// Kills the tasks of sweep items whose supervising process was killed. Those tasks have become
    /// children of this process.
    killer: Option<ChildKiller>,
    /// The children that this process had before it started a sweep's first item, such as the
    /// process that queries the GPU driver.
    other_children: Vec<Pid>,
    remarks: &'a RemarkPipe,
}

impl<'a> RunningItems<'a> {
    /// Makes this process a subreaper, so that the tasks of a sweep's item become its children if
    /// the process that supervises them is killed.
    pub fn new(remarks: &'a RemarkPipe) -> Result<Self> {
        prctl::set_child_subreaper(true)?;
        let other_children = descendants::children();
        Ok(Self { items: Vec::new(), orphaned: Vec::new(), killer: None, other_children, remarks })
    }

    pub fn add(&mut self, item: RunningItem) {
        self.items.push(item);
    }

    pub fn count(&self) -> usize {
        self.items.len() + self.orphaned.len()
    }

    pub fn pass_on(&mut self, signals: &Signals, signal: i32) {
        for item in &mut self.items {
            item.pass_on(signals, signal);
        }
    }

    /// Cancels the sweep's item that `request` names, if that item is running. It may have started
    /// since `stepctl` saw it waiting.
    pub fn cancel(&self, request: SweepRequest) {
        for item in &self.items {
            if item.step_id.as_deref().map(SweepRequest::cancel_item) == Some(request) {
                let _ = sender::send(item.pid(), libc::SIGTERM, Origin::Cancellation);
            }
        }
    }

    /// Returns the time at which [`Self::collect_ends`] must be called even if no child has ended.
    pub fn next_deadline(&self) -> Option<Instant> {
        let mut deadlines = Vec::new();
        for item in &self.items {
            if let ItemProcess::Keeper(step) = &item.process {
                deadlines.extend(step.keeper.next_deadline());
            }
        }
        if !self.orphaned.is_empty() {
            deadlines.push(Instant::now() + LOOK_INTERVAL);
        }
        deadlines.into_iter().min()
    }

    /// Reaps the children that have ended, and returns the sweep's items that are now over. By then
    /// their processes have ended, their cgroups are removed and their resources are free.
    pub fn collect_ends(&mut self) -> Vec<ItemEnd> {
        let mut over = Vec::new();
        while let Ok(Some(reaped)) = process::reap_any() {
            self.read_remarks();
            let Some(position) = self.items.iter().position(|item| item.pid() == reaped.pid) else {
                self.other_children.retain(|&child| child != reaped.pid);
                continue;
            };
            let mut item = self.items.swap_remove(position);
            item.note_end(reaped.end);
            match (&item.process, reaped.end) {
                (ItemProcess::Keeper(_), End::Killed(_)) => self.orphaned.push(item),
                _ => over.push(item),
            }
        }
        for item in &mut self.items {
            if let ItemProcess::Keeper(step) = &mut item.process {
                step.keeper.act_on_deadlines();
            }
        }
        if self.kill_orphans() {
            over.append(&mut self.orphaned);
        }
        // Dropping the `LaunchedStep` of a sweep's item removes its cgroups, and then frees its
        // resources.
        over.into_iter().map(|item| item.end).collect()
    }

    /// Kills the processes of the sweep's items whose supervising process was killed. Returns
    /// whether none of those processes is left.
    fn kill_orphans(&mut self) -> bool {
        let Some(RunningItem { process: ItemProcess::Keeper(step), .. }) =
            self.orphaned.first_mut()
        else {
            return true;
        };
        let mut spared = self.other_children.clone();
        spared.extend(self.items.iter().map(RunningItem::pid));
        let killer = self.killer.get_or_insert_with(ChildKiller::start);
        let are_all_gone = killer.kill_children(&spared, &mut step.keeper.messages);
        if are_all_gone {
            self.killer = None;
        }
        are_all_gone
    }

    fn read_remarks(&mut self) {
        while let Some((index, remark)) = self.remarks.next() {
            let Some(item) = self.items.iter_mut().find(|item| item.end.index == index) else {
                continue;
            };
            match remark {
                Remark::Cancelled => item.end.was_cancelled = true,
                Remark::KilledLeftovers => item.end.killed_leftovers = true,
            }
        }
    }

    /// In a child forked to run one item of a sweep: forgets the other running items, without
    /// ending their processes or freeing their resources.
    pub fn disown_in_fork(&mut self) {
        for item in self.items.drain(..).chain(self.orphaned.drain(..)) {
            if let ItemProcess::Keeper(step) = item.process {
                step.disown_in_fork();
            }
        }
    }

    /// Kills every running item of the sweep and waits for it, when this process cannot go on.
    /// Merely dropping the items would free their resources while their tasks still run.
    pub fn kill_all(&mut self, signals: &Signals) {
        while self.count() > 0 {
            for item in &self.items {
                process::signal(item.pid(), libc::SIGKILL);
            }
            let _ = signals.wait(None, Some(Instant::now() + LOOK_INTERVAL));
            self.collect_ends();
        }
    }
}
