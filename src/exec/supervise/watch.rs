//! The supervisor's event loop.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags};
use nix::unistd::{Pid, getppid};
use steprun_discover::machine::activity::Activity;
use steprun_discover::machine::meter::GpuMeter;
use steprun_plan::Plan;
use steprun_plan::message::{Notice, ranges};
use steprun_plan::units::Bytes;
use steprun_sys::process::{self, End, Reaped};
use steprun_sys::terminal::copy_window_size;

use super::descendants;
use super::interim::Interim;
use super::messages::Messages;
use super::signals::{self, Signals};
use super::tasks::{Cause, Outcome, RunningTasks, TaskEnd};
use crate::exec::launch::gate::Released;
use crate::exit;
use crate::pmi;
use crate::spec::EndPolicy;
use crate::step::confine::Confined;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Supervisor<'a> {
    pub plan: &'a Plan,
    pub first_rank: usize,
    pub cgroups: &'a Confined,
    pub signals: &'a Signals,
    pub launcher: Pid,
    pub started: Instant,
    pub messages: Messages,
    /// The relays, until they are reaped.
    pub gatherer: Option<Pid>,
    pub feeders: Vec<Pid>,
    /// What the prologs left running, which is kept for the epilogs.
    pub spared: Vec<Pid>,
    /// `--signal`, until it is sent.
    pub advance_signal: Option<(i32, Instant)>,
    pub pty: Option<File>,
    pub pmi: Option<pmi::Server>,
    /// With this we wake each second to sample, and without it never.
    pub meter: Option<GpuMeter>,
    pub judge_gpus: Option<GpuJudge<'a>>,
    /// Kept up to date only in a manager's job.
    pub interim: Option<Interim<'a>>,
    /// The best figures that can be had without a cgroup.
    pub peak_resident: Bytes,
    pub cpu_time: Duration,
    /// The signal by which the step was asked to end.
    pub asked_to_end: Option<i32>,
    /// Processes that the tasks or hooks left running had to be ended.
    pub killed_leftovers: bool,
    /// When we stop waiting for someone to read what is left to deliver.
    pub give_up_at: Option<Instant>,
}

/// Returns what to tell the user about each snapshot that the meter takes.
pub type GpuJudge<'a> = Box<dyn FnMut(&[Activity]) -> Vec<Notice> + 'a>;

impl Supervisor<'_> {
    /// Returns when every released process has ended.
    pub fn watch(&mut self, released: &Released, policy: EndPolicy) -> Result<Outcome> {
        let mut tasks = RunningTasks::new(released, policy);
        let mut sample_at = self.meter.as_ref().map(|_| Instant::now());
        while tasks.goes_on() {
            let time_limit = policy.time_limit.map(|limit| self.started + limit);
            let to_end =
                [time_limit, tasks.wait_until].map(|at| at.filter(|_| tasks.cause.is_none()));
            let signal_at = self.advance_signal.map(|(_, at)| at);
            let record_at = self.interim.as_ref().map(|interim| interim.due);
            let others = [tasks.kill_at, sample_at, signal_at, record_at];
            let next = to_end.into_iter().chain(others).flatten().min();
            let pmi = self.pmi.as_ref().map(|pmi| PollFd::new(pmi.as_fd(), PollFlags::POLLIN));
            match self.signals.wait(pmi, next)? {
                Some(libc::SIGCHLD) => self.reap(&mut tasks),
                Some(signal) => self.pass_on(signal, &tasks),
                None => {}
            }
            if let Some(Err(abort)) = self.pmi.as_mut().map(pmi::Server::serve) {
                self.abort(&mut tasks, &abort);
            }
            if let Some((signal, _)) = self.advance_signal.take_if(|_| is_due(signal_at)) {
                tasks.signal(signal);
            }
            self.keep_deadlines(&mut tasks, to_end);
            if let Some(meter) = self.meter.as_mut().filter(|_| is_due(sample_at)) {
                let snapshot = meter.sample();
                for warning in self.judge_gpus.iter_mut().flat_map(|judge| judge(&snapshot)) {
                    self.messages.say(warning);
                }
                self.peak_resident =
                    self.peak_resident.max(descendants::resident_memory(meter.sampler()));
                sample_at = Some(Instant::now() + SAMPLE_INTERVAL);
                self.end_if_past_its_part(&mut tasks);
            }
            if is_due(record_at) {
                self.update_interim_record();
            }
        }
        if policy.ends_leftovers {
            self.end_leftovers(&mut tasks)?;
        }
        self.peak_resident = self.peak_resident.max(Bytes(tasks.summed_peaks));
        Ok(tasks.outcome())
    }

    /// No kernel limits a part of a GPU, and the steps beside it would fail for the memory that it took.
    fn end_if_past_its_part(&mut self, tasks: &mut RunningTasks<'_>) {
        let readings = self.meter.as_ref().map(GpuMeter::readings).unwrap_or_default();
        let overrun = self.plan.gpus.iter().zip(readings).find_map(|(gpu, reading)| {
            let (&part, used) = (self.plan.hold.parts.get(gpu)?, reading.peak_memory?);
            (used > part).then_some((gpu, part.rounded(), used.rounded()))
        });
        if let Some((gpu, part, used)) = overrun.filter(|_| tasks.cause.is_none()) {
            self.messages.say(Notice::warning(format!(
                "ending the step: it uses {used} on GPU {gpu}, and its part is {part}; ask for more with --gpu-memory"
            )));
            tasks.end(Cause::Aborted(exit::for_signal(libc::SIGKILL)));
        }
    }

    fn keep_deadlines(
        &mut self,
        tasks: &mut RunningTasks<'_>,
        [time_limit, wait_until]: [Option<Instant>; 2],
    ) {
        if !tasks.goes_on() {
            return;
        }
        let warning = if is_due(time_limit) && tasks.cause.is_none() {
            tasks.end(Cause::OutOfTime);
            format!("out of time (--time): ending {}", tasks.still_running())
        } else if is_due(wait_until) && tasks.cause.is_none() {
            tasks.end(Cause::TaskEnded);
            format!(
                "the wait after the first task's end is over (--wait): ending {}",
                tasks.still_running()
            )
        } else if is_due(tasks.kill_at) {
            tasks.kill();
            format!("killing {} that outlasted SIGTERM (--grace)", tasks.still_running())
        } else {
            return;
        };
        self.messages.say(Notice::warning(warning));
    }

    fn pass_on(&mut self, signal: i32, tasks: &RunningTasks<'_>) {
        match &self.pty {
            Some(pty) if signal == libc::SIGWINCH => drop(copy_window_size(io::stdin(), pty)),
            _ => tasks.signal(signal),
        }
        if signals::asks_to_end(signal) {
            self.asked_to_end = Some(signal);
            tasks.signal(libc::SIGCONT);
            self.update_interim_record();
        }
    }

    pub(super) fn reap(&mut self, tasks: &mut RunningTasks<'_>) {
        // We are told of the launcher's death by the same signal.
        if self.is_orphaned() {
            tasks.kill();
            tasks.cause = Some(Cause::LauncherKilled);
        }
        while let Ok(Some(reaped)) = process::reap_any() {
            self.pmi.iter_mut().for_each(|pmi| pmi.children.retain(|&it| it != reaped.pid));
            if !self.is_relay(reaped.pid) {
                self.cpu_time += reaped.cpu_time;
            }
            if let Some(rank) = tasks.running.remove(&reaped.pid) {
                self.note_end(tasks, rank, &reaped);
                self.tell_pmi(tasks, rank);
            } else if self.is_failed_relay(&reaped) {
                // With -K, a task that met the relay's closed pipe may have come first.
                tasks.end(Cause::OutputFailed);
                if tasks.cause == Some(Cause::TaskEnded) {
                    tasks.cause = Some(Cause::OutputFailed);
                }
            }
        }
    }

    fn tell_pmi(&mut self, tasks: &mut RunningTasks<'_>, rank: usize) {
        let ended = self.pmi.as_mut().zip(tasks.ends[rank]);
        if let Some(Err(abort)) = ended.map(|(server, task)| server.task_ended(rank, task.status()))
        {
            self.abort(tasks, &abort);
        }
    }

    fn abort(&mut self, tasks: &mut RunningTasks<'_>, abort: &pmi::Abort) {
        if tasks.cause.is_none() {
            self.messages.say(Notice::warning(format!("ending the step: {abort}")));
            tasks.end(Cause::Aborted(abort.status));
        }
    }

    pub(super) fn is_relay(&self, child: Pid) -> bool {
        self.gatherer == Some(child) || self.feeders.contains(&child)
    }

    pub(super) fn is_failed_relay(&mut self, reaped: &Reaped) -> bool {
        let was_relay = self.is_relay(reaped.pid);
        self.gatherer.take_if(|gatherer| *gatherer == reaped.pid);
        self.feeders.retain(|&feeder| feeder != reaped.pid);
        if let (true, End::Killed(signal)) = (was_relay, reaped.end) {
            self.messages.relay = None;
            let killer = signals::name(signal);
            self.messages.say(Notice::warning(format!(
                "the relay of input or output was killed by {killer}"
            )));
        }
        was_relay && reaped.end != End::Exited(0)
    }

    fn note_end(&mut self, tasks: &mut RunningTasks<'_>, rank: usize, reaped: &Reaped) {
        let mut task =
            TaskEnd { end: reaped.end, by_us: tasks.cause.is_some(), out_of_memory: false };
        // A shell passes the killing of its child on as a status.
        task.out_of_memory = task.status() == exit::for_signal(libc::SIGKILL)
            && !task.by_us
            && self.cgroups.counters().oom_kills > Some(0);
        tasks.ends[rank] = Some(task);
        tasks.summed_peaks += reaped.peak_resident_bytes;
        tasks.wait_until =
            tasks.wait_until.or(tasks.policy.wait_after_first.map(|wait| Instant::now() + wait));
        if task.status() == 0 || task.by_us {
            return;
        }
        if tasks.released.failure().is_some() {
            return tasks.end(Cause::TaskEnded);
        }
        if tasks.policy.end_on_failure {
            tasks.end(Cause::TaskEnded);
        }
        let expected = self.asked_to_end.is_some() || task.end == End::Killed(libc::SIGPIPE);
        if !expected && !std::mem::replace(&mut tasks.named_a_failure, true) {
            self.name_failure(tasks, rank, task);
        }
    }

    fn name_failure(&mut self, tasks: &RunningTasks<'_>, rank: usize, task: TaskEnd) {
        let gpus = match ranges(self.plan.tasks[rank].gpus.iter().map(|gpu| gpu.0)) {
            none if none.is_empty() => none,
            list => format!(" (GPU {list})"),
        };
        let mut text = format!("{} {}{gpus} {task}", tasks.policy.noun, self.first_rank + rank);
        if tasks.cause.is_some() && !tasks.running.is_empty() {
            let others = match tasks.running.len() {
                1 => tasks.policy.noun.to_owned(),
                _ => tasks.still_running(),
            };
            text += &format!(": ending the other {others}");
        }
        self.messages.say(Notice::note(text));
    }

    pub fn update_interim_record(&mut self) {
        if let Some(interim) = &mut self.interim {
            interim.update(self.meter.as_ref(), self.peak_resident, self.asked_to_end.is_some());
        }
    }

    pub fn is_orphaned(&self) -> bool {
        getppid() != self.launcher
    }
}

pub fn is_due(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}
