//! The supervisor's event loop.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags};
use nix::unistd::{Pid, getppid};

use super::messages::Messages;
use super::outcome::{Cause, Outcome, TaskEnd};
use super::signals::{self, Signals};
use super::wave::Wave;
use super::{Policy, resident};
use crate::confine::StepCgroups;
use crate::exit;
use crate::launch::released::Released;
use crate::message::{Notice, ranges};
use crate::node::meter::GpuMeter;
use crate::plan::Plan;
use crate::pmi;
use crate::sys::process::{self, End, Reaped};
use crate::sys::terminal::copy_window_size;
use crate::units::Bytes;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Supervisor<'a> {
    pub plan: &'a Plan,
    pub first_rank: usize,
    pub cgroups: Option<&'a StepCgroups>,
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
    /// The best figures that can be had without a cgroup.
    pub peak_resident: Bytes,
    pub cpu_time: Duration,
    /// The signal by which the step was asked to end.
    pub asked_to_end: Option<i32>,
    /// When we stop waiting for someone to read what is left to deliver.
    pub give_up_at: Option<Instant>,
}

impl Supervisor<'_> {
    /// Returns when every released process has ended.
    pub fn watch(&mut self, released: &Released, policy: Policy) -> Result<Outcome> {
        let mut wave = Wave::new(released, policy);
        let mut sample_at = self.meter.as_ref().map(|_| Instant::now());
        while wave.goes_on() {
            let time_limit = policy.time_limit.map(|limit| self.started + limit);
            let to_end =
                [time_limit, wave.wait_until].map(|at| at.filter(|_| wave.cause.is_none()));
            let signal_at = self.advance_signal.map(|(_, at)| at);
            let next =
                to_end.into_iter().chain([wave.kill_at, sample_at, signal_at]).flatten().min();
            let pmi = self.pmi.as_ref().map(|pmi| PollFd::new(pmi.as_fd(), PollFlags::POLLIN));
            match self.signals.wait(pmi, next)? {
                Some(libc::SIGCHLD) => self.reap(&mut wave),
                Some(signal) => self.pass_on(signal, &wave),
                None => {}
            }
            if let Some(Err(abort)) = self.pmi.as_mut().map(pmi::Server::serve) {
                self.abort(&mut wave, &abort);
            }
            if let Some((signal, _)) = self.advance_signal.take_if(|_| is_due(signal_at)) {
                wave.signal(signal);
            }
            self.keep_deadlines(&mut wave, to_end);
            if let Some(meter) = self.meter.as_mut().filter(|_| is_due(sample_at)) {
                meter.sample();
                self.peak_resident =
                    self.peak_resident.max(resident::of_descendants(meter.sampler()));
                sample_at = Some(Instant::now() + SAMPLE_INTERVAL);
            }
        }
        if policy.ends_leftovers {
            self.end_leftovers(&mut wave)?;
        }
        self.peak_resident = self.peak_resident.max(Bytes(wave.summed_peaks));
        Ok(wave.outcome())
    }

    fn keep_deadlines(
        &mut self,
        wave: &mut Wave<'_>,
        [time_limit, wait_until]: [Option<Instant>; 2],
    ) {
        if !wave.goes_on() {
            return;
        }
        let warning = if is_due(time_limit) && wave.cause.is_none() {
            wave.end(Cause::OutOfTime);
            format!("out of time (--time): ending {}", wave.still_running())
        } else if is_due(wait_until) && wave.cause.is_none() {
            wave.end(Cause::TaskEnded);
            format!(
                "the wait after the first task's end is over (--wait): ending {}",
                wave.still_running()
            )
        } else if is_due(wave.kill_at) {
            wave.kill();
            format!("killing {} that outlasted SIGTERM (--grace)", wave.still_running())
        } else {
            return;
        };
        self.messages.say(Notice::warning(warning));
    }

    fn pass_on(&mut self, signal: i32, wave: &Wave<'_>) {
        match &self.pty {
            Some(pty) if signal == libc::SIGWINCH => drop(copy_window_size(io::stdin(), pty)),
            _ => wave.signal(signal),
        }
        if signals::asks_to_end(signal) {
            self.asked_to_end = Some(signal);
            wave.signal(libc::SIGCONT);
        }
    }

    pub(super) fn reap(&mut self, wave: &mut Wave<'_>) {
        // We are told of the launcher's death by the same signal.
        if self.is_orphaned() {
            wave.kill();
            wave.cause = Some(Cause::LauncherKilled);
        }
        while let Ok(Some(reaped)) = process::reap_any() {
            if !self.is_relay(reaped.pid) {
                self.cpu_time += reaped.cpu_time;
            }
            if let Some(rank) = wave.running.remove(&reaped.pid) {
                self.note_end(wave, rank, &reaped);
                self.tell_pmi(wave, rank);
            } else if self.is_failed_relay(&reaped) {
                // With -K, a task that met the relay's closed pipe may have come first.
                wave.end(Cause::OutputFailed);
                if wave.cause == Some(Cause::TaskEnded) {
                    wave.cause = Some(Cause::OutputFailed);
                }
            }
        }
    }

    fn tell_pmi(&mut self, wave: &mut Wave<'_>, rank: usize) {
        let ended = self.pmi.as_mut().zip(wave.ends[rank]);
        if let Some(Err(abort)) = ended.map(|(server, task)| server.task_ended(rank, task.status()))
        {
            self.abort(wave, &abort);
        }
    }

    fn abort(&mut self, wave: &mut Wave<'_>, abort: &pmi::Abort) {
        if wave.cause.is_none() {
            self.messages.say(Notice::warning(format!("ending the step: {abort}")));
            wave.end(Cause::Aborted(abort.status));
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

    fn note_end(&mut self, wave: &mut Wave<'_>, rank: usize, reaped: &Reaped) {
        let mut task =
            TaskEnd { end: reaped.end, by_us: wave.cause.is_some(), out_of_memory: false };
        // A shell passes the killing of its child on as a status.
        task.out_of_memory = task.status() == exit::for_signal(libc::SIGKILL)
            && !task.by_us
            && self.cgroups.is_some_and(|cgroups| cgroups.counters().oom_kills > Some(0));
        wave.ends[rank] = Some(task);
        wave.summed_peaks += reaped.peak_resident_bytes;
        wave.wait_until =
            wave.wait_until.or(wave.policy.wait_after_first.map(|wait| Instant::now() + wait));
        if task.status() == 0 || task.by_us {
            return;
        }
        if wave.released.failure().is_some() {
            return wave.end(Cause::TaskEnded);
        }
        if wave.policy.end_on_failure {
            wave.end(Cause::TaskEnded);
        }
        let expected = self.asked_to_end.is_some() || task.end == End::Killed(libc::SIGPIPE);
        if !expected && !std::mem::replace(&mut wave.named_a_failure, true) {
            self.name_failure(wave, rank, task);
        }
    }

    fn name_failure(&mut self, wave: &Wave<'_>, rank: usize, task: TaskEnd) {
        let gpus = match ranges(self.plan.tasks[rank].gpus.iter().map(|gpu| gpu.0)) {
            none if none.is_empty() => none,
            list => format!(" (GPU {list})"),
        };
        let mut text = format!("{} {}{gpus} {task}", wave.policy.noun, self.first_rank + rank);
        if wave.cause.is_some() && !wave.running.is_empty() {
            let others = match wave.running.len() {
                1 => wave.policy.noun.to_owned(),
                _ => wave.still_running(),
            };
            text += &format!(": ending the other {others}");
        }
        self.messages.say(Notice::note(text));
    }

    pub fn is_orphaned(&self) -> bool {
        getppid() != self.launcher
    }
}

pub(super) fn is_due(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}
