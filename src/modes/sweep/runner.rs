//! Runs a sweep's items on this node, each as a step whose launcher is a fork of this process.
//!
//! The same runner serves a local sweep, inside the coordinator's process, and a node of a Slurm
//! job, inside the steprun that `srun` started there.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, dup2_stdin, getpid, getppid, setpgid};
use serde::de::DeserializeOwned;
use steprun_sys::descriptor::set_blocking;
use steprun_sys::fork;
use steprun_sys::process::{self, End};

use super::item_observer::{Progress, Remark, RunnerPipes};
use super::protocol::{Command, Event, ItemEnd};
use super::{Reach, Runners};
use crate::exec::launch::streams::null;
use crate::exec::supervise::signals::{self, Signals};
use crate::exit;
use crate::spec::{Item, ItemSpec};
use crate::step::Step;

pub struct Runner<'a> {
    sweep: Step<'a>,
    reach: Reach,
    signals: &'a Signals,
    /// How many CPUs the job has on this node.
    cpus: usize,
    launchers: HashMap<Pid, Launcher>,
    queued: Option<Queued>,
    /// The pipe that all launchers and keepers write their [`Remark`]s to.
    remarks: BufReader<PipeReader>,
    remarks_writer: PipeWriter,
    events: Vec<Event>,
}

/// A child of ours that runs one item.
struct Launcher {
    stage: Stage,
    /// What is known so far of how the item ends.
    end: ItemEnd,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    NotStarted,
    Running,
    /// The item has several nodes, and `srun` runs it.
    RunningBySrun,
}

/// The launcher that has not been told to start yet.
struct Queued {
    launcher: Pid,
    /// `None` once the launcher has been admitted, which is its last news.
    news: Option<BufReader<PipeReader>>,
    /// A byte on this pipe lets the launcher start.
    permission: PipeWriter,
    next_stage: Stage,
}

impl<'a> Runner<'a> {
    pub fn new(sweep: Step<'a>, reach: Reach, signals: &'a Signals) -> Result<Self> {
        let (remarks, remarks_writer) = io::pipe()?;
        set_blocking(&remarks, false)?;
        Ok(Self {
            sweep,
            reach,
            signals,
            cpus: sweep.facts.allocation.cpu_count.unwrap_or(sweep.facts.allocation.cpus.len()),
            launchers: HashMap::new(),
            queued: None,
            remarks: BufReader::new(remarks),
            remarks_writer,
            events: vec![Event::Ready],
        })
    }

    pub fn carry_out(&mut self, command: Command) {
        match command {
            Command::Queue(item) => {
                let index = item.index;
                if let Err(error) = self.queue(item) {
                    self.sweep.logger.error(&error);
                    let end = ItemEnd { index, status: exit::REFUSED, ..ItemEnd::default() };
                    self.events.push(Event::Ended(end));
                }
            }
            Command::Start => self.start_queued(),
            Command::Withdraw => {
                if let Some(queued) = self.queued.take() {
                    terminate(queued.launcher);
                }
            }
            Command::Signal(signal) => self.pass_on(signal),
        }
    }

    /// Returns what has happened since the last call. Never blocks.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.read_news();
        while let Ok(Some(reaped)) = process::reap_any() {
            self.read_news();
            self.read_remarks();
            self.note_end(reaped.pid, reaped.end);
        }
        std::mem::take(&mut self.events)
    }

    pub fn is_idle(&self) -> bool {
        self.launchers.is_empty()
    }

    /// Becomes ready when the queued item has news. The end of an item comes as `SIGCHLD`.
    pub fn news_descriptor(&self) -> Option<PollFd<'_>> {
        let news = self.queued.as_ref()?.news.as_ref()?;
        Some(PollFd::new(news.get_ref().as_fd(), PollFlags::POLLIN))
    }

    #[expect(unsafe_code)]
    fn queue(&mut self, item: Item) -> Result<()> {
        self.sweep.facts.share_driver();
        let (news, news_writer) = io::pipe()?;
        set_blocking(&news, false)?;
        let (permission_reader, permission) = io::pipe()?;
        let remarks = self.remarks_writer.try_clone()?;
        let runner = getpid();
        // SAFETY: this process has one thread.
        let Some(launcher) =
            unsafe { fork::fork() }.context("cannot make a process for an item")?
        else {
            drop(permission);
            let pipes = RunnerPipes {
                progress: Some(news_writer).into(),
                permission: permission_reader,
                remarks,
                launcher: std::process::id(),
            };
            let status = match self.become_launcher(runner) {
                Ok(()) => self.launch(item, &pipes),
                Err(_) => exit::REFUSED,
            };
            // The fork must not drop anything of the sweep's, such as its record in the ledger.
            fork::exit_now(status)
        };
        let end = ItemEnd { index: item.index, ..ItemEnd::default() };
        self.launchers.insert(launcher, Launcher { stage: Stage::NotStarted, end });
        let news = Some(BufReader::new(news));
        self.queued = Some(Queued { launcher, news, permission, next_stage: Stage::Running });
        Ok(())
    }

    /// Runs the item in this process, prints any error, and returns the exit status.
    fn launch(&self, item: Item, pipes: &RunnerPipes) -> u8 {
        let item = ItemSpec::new(self.sweep.spec, item);
        let mut step = self.sweep.for_item(&item, pipes);
        let facts_read_again = step.facts.with_late_gpus_tried_again(step.spec);
        step.facts = facts_read_again.as_ref().unwrap_or(step.facts);
        super::launch(step, self.reach).unwrap_or_else(|error| {
            step.logger.error(&error);
            exit::for_error(&error)
        })
    }

    fn become_launcher(&self, runner: Pid) -> Result<()> {
        // In a process group of its own, an item gets the terminal's signals once, from the sweep.
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        ensure!(getppid() == runner, "the sweep was killed");
        dup2_stdin(null()?)?;
        Ok(self.signals.original_mask.thread_set_mask()?)
    }

    fn start_queued(&mut self) {
        let Some(mut queued) = self.queued.take() else { return };
        // The write fails only if the launcher has died, and its end is reported as any other.
        let _ = queued.permission.write_all(b"1");
        if let Some(launcher) = self.launchers.get_mut(&queued.launcher) {
            launcher.stage = queued.next_stage;
        }
    }

    fn pass_on(&mut self, signal: i32) {
        let asks_to_end = signals::asks_to_end(signal);
        if asks_to_end {
            self.events.push(Event::Interrupted(signal));
        }
        let is_for_all = [libc::SIGTSTP, libc::SIGCONT, libc::SIGKILL].contains(&signal);
        for (&pid, launcher) in &self.launchers {
            // Most signals would end a waiting launcher by accident, and `srun` wants SIGINT twice.
            if launcher.stage == Stage::Running {
                // With its origin, so that the item's usage record can say that Slurm ended it.
                self.signals.forward(pid, signal);
            } else if is_for_all {
                fork::signal(pid, signal);
            } else if asks_to_end {
                terminate(pid);
            }
        }
    }

    fn read_news(&mut self) {
        let Some(queued) = &mut self.queued else { return };
        while let Some(pipe) = &mut queued.news {
            let progress = match read_line(pipe) {
                Ok(Some(news)) => news,
                Err(_) => return,
                Ok(None) => {
                    queued.news = None;
                    return;
                }
            };
            let event = match progress {
                Progress::Queued => Event::Waiting,
                Progress::Admitted { step, holds, tasks } => {
                    let one_task_for_each_cpu = (self.cpus / tasks).max(1);
                    let room = if holds { None } else { Some(one_task_for_each_cpu) };
                    Event::Admitted { step: Some(step), room }
                }
                Progress::LeavingForSrun => {
                    queued.next_stage = Stage::RunningBySrun;
                    Event::Admitted { step: None, room: Some(1) }
                }
            };
            if matches!(event, Event::Admitted { .. }) {
                queued.news = None;
            }
            self.events.push(event);
        }
    }

    fn read_remarks(&mut self) {
        while let Ok(Some((launcher, remark))) = read_line::<(i32, Remark)>(&mut self.remarks) {
            let Some(Launcher { end, .. }) = self.launchers.get_mut(&Pid::from_raw(launcher))
            else {
                continue;
            };
            match remark {
                Remark::Cancelled => end.was_cancelled = true,
                Remark::KilledLeftovers => end.killed_leftovers = true,
                Remark::FailedOn(gpus) => end.gpus = gpus,
            }
        }
    }

    fn note_end(&mut self, pid: Pid, how: End) {
        self.queued.take_if(|queued| queued.launcher == pid);
        let Some(Launcher { stage, mut end }) = self.launchers.remove(&pid) else { return };
        end.status = exit::for_end(how);
        end.was_cancelled |= match how {
            // A waiting launcher dies of the signal, and `stepctl cancel` ends with SIGKILL.
            End::Killed(signal) => signal == libc::SIGKILL || signals::asks_to_end(signal),
            // Only the status tells that an item was cancelled on the nodes that `srun` took it to.
            End::Exited(status) => {
                stage == Stage::RunningBySrun && status == exit::for_signal(libc::SIGTERM)
            }
        };
        self.events.push(Event::Ended(end));
    }
}

/// A local sweep has one runner, which is its node 0.
impl Runners for Runner<'_> {
    fn send(&mut self, _node: usize, command: Command) {
        self.carry_out(command);
    }

    fn receive(&mut self) -> Vec<(usize, Event)> {
        self.take_events().into_iter().map(|event| (0, event)).collect()
    }

    fn descriptors(&self) -> Vec<PollFd<'_>> {
        self.news_descriptor().into_iter().collect()
    }
}

/// Ends a child even if it is stopped.
fn terminate(child: Pid) {
    fork::signal(child, libc::SIGTERM);
    fork::signal(child, libc::SIGCONT);
}

/// Reads a line of JSON that was written in one piece. Fails if there is none yet, and returns
/// `None` if the pipe has been closed.
fn read_line<T: DeserializeOwned>(pipe: &mut BufReader<PipeReader>) -> io::Result<Option<T>> {
    let mut line = String::new();
    pipe.read_line(&mut line)?;
    Ok(serde_json::from_str(&line).ok())
}
