//! The event loop that supervises a step's tasks. It sleeps until a signal, a PMI request or a
//! deadline, and never polls.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags};
use nix::unistd::{Pid, getppid};
use steprun_discover::machine::activity::Activity;
use steprun_discover::machine::meter::GpuMeter;
use steprun_ledger::Ticket;
use steprun_plan::Plan;
use steprun_plan::message::{Notice, ranges};
use steprun_plan::units::Bytes;
use steprun_pmi as pmi;
use steprun_sys::process::{self, End, Reaped};
use steprun_sys::terminal::copy_window_size;

use super::descendants;
use super::interim::Interim;
use super::messages::Messages;
use super::signals::{self, Signals};
use super::tasks::{Cause, RunningTasks, StepOutcome, TaskEnd};
use crate::exec::launch::gate::Released;
use crate::exit;
use crate::spec::EndPolicy;
use crate::step::confine::Confined;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// Everything that the keeper, the parent process of the tasks, tracks while they run.
pub struct Supervisor<'a> {
    pub plan: &'a Plan,
    /// The step's reservation in the ledger. Its file is written again if someone removes that
    /// file.
    pub ticket: &'a Ticket,
    /// The global rank of this node's first task.
    pub first_rank: usize,
    pub cgroups: &'a Confined,
    pub signals: &'a Signals,
    /// The steprun process that the user started, which is this process's parent.
    pub launcher: Pid,
    /// The moment from which `--time` counts.
    pub started: Instant,
    pub messages: Messages,
    /// The output relay's process, until it is reaped.
    pub gatherer: Option<Pid>,
    /// The input relays' processes, until they are reaped.
    pub feeders: Vec<Pid>,
    /// The processes that the task prologs left running. They are kept until the epilogs have run.
    pub spared: Vec<Pid>,
    /// The signal that `--signal` asks for and the time to send it, until it has been sent.
    pub advance_signal: Option<(i32, Instant)>,
    /// With `--pty`, the master side of task 0's pseudo-terminal.
    pub pty: Option<File>,
    pub pmi: Option<pmi::Server>,
    /// The sampler of the GPUs' use. If it is set, the loop that supervises the tasks wakes every
    /// second, and otherwise only for events.
    pub meter: Option<GpuMeter>,
    pub judge_gpus: Option<GpuJudge<'a>>,
    /// The record of the step's usage so far, in case steprun is killed before it writes the final
    /// one.
    pub interim: Option<Interim<'a>>,
    /// The highest resident memory seen for the tasks' processes. The report uses it if the step
    /// has no memory cgroup.
    pub peak_resident: Bytes,
    /// The CPU time of the reaped processes, except the relays. The report uses it if no cgroup
    /// counts CPU time.
    pub cpu_time: Duration,
    /// The signal by which the step was asked to end.
    pub asked_to_end: Option<i32>,
    /// Whether processes that the tasks, prologs or epilogs left running had to be signalled.
    pub killed_leftovers: bool,
    /// When to stop waiting for a reader to take the step's last output.
    pub give_up_at: Option<Instant>,
}

/// A function that is given each periodic sample of the use of the step's GPUs, and returns the
/// warnings to print.
pub type GpuJudge<'a> = Box<dyn FnMut(&[Activity]) -> Vec<Notice> + 'a>;

impl Supervisor<'_> {
    /// Supervises the released processes until all of them have ended.
    pub fn watch(&mut self, released: &Released, policy: EndPolicy) -> Result<StepOutcome> {
        let mut tasks = RunningTasks::new(released, policy);
        let mut sample_at = if self.meter.is_some() { Some(Instant::now()) } else { None };
        while tasks.is_any_left() {
            let signal_at = self.advance_signal.map(|(_, at)| at);
            let record_at = self.interim.as_ref().map(|interim| interim.due);
            let check_ledger_at = self.ticket.keep_record();
            let ending_at = self.next_ending_deadline(&tasks);
            let deadlines = [ending_at, sample_at, signal_at, record_at, check_ledger_at];
            let pmi = self.pmi.as_ref().map(|pmi| PollFd::new(pmi.as_fd(), PollFlags::POLLIN));
            match self.signals.wait(pmi, deadlines.into_iter().flatten().min())? {
                Some(libc::SIGCHLD) => self.reap(&mut tasks),
                Some(signal) => self.pass_on(signal, &tasks),
                None => {}
            }
            if let Some(server) = &mut self.pmi
                && let Err(abort) = server.serve()
            {
                self.abort(&mut tasks, &abort);
            }
            if let Some((signal, at)) = self.advance_signal
                && is_due(Some(at))
            {
                self.advance_signal = None;
                tasks.signal(signal);
            }
            self.keep_deadlines(&mut tasks);
            if is_due(sample_at) {
                self.sample_usage();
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

    /// Samples the GPUs and the tasks' resident memory, and prints any warning about the GPUs.
    fn sample_usage(&mut self) {
        let Some(meter) = &mut self.meter else { return };
        let snapshot = meter.sample();
        if let Some(judge) = &mut self.judge_gpus {
            for warning in judge(&snapshot) {
                self.messages.say(warning);
            }
        }
        self.peak_resident = self.peak_resident.max(descendants::resident_memory(meter.sampler()));
    }

    /// Ends the step if it uses more of a GPU's memory than the amount that it has reserved. The
    /// kernel cannot enforce that limit, and the other steps on the GPU would run out of memory.
    fn end_if_past_its_part(&mut self, tasks: &mut RunningTasks<'_>) {
        if tasks.cause.is_some() {
            return;
        }
        let readings = self.meter.as_ref().map(GpuMeter::readings).unwrap_or_default();
        for (gpu, reading) in self.plan.gpus.iter().zip(readings) {
            if let Some(&part) = self.plan.hold.parts.get(gpu)
                && let Some(used) = reading.peak_memory
                && used > part
            {
                self.messages.say(Notice::warning(format!(
                    "ending the step: it uses {} on GPU {gpu}, and its part is {}; ask for more with --gpu-memory",
                    used.rounded(),
                    part.rounded()
                )));
                tasks.end(Cause::Aborted(exit::for_signal(libc::SIGKILL)));
                return;
            }
        }
    }

    /// Returns when the step's `--time` runs out.
    pub(super) fn time_limit(&self, policy: EndPolicy) -> Option<Instant> {
        policy.time_limit.map(|limit| self.started + limit)
    }

    /// Returns the next time at which the tasks are due to get `SIGTERM` or `SIGKILL`.
    fn next_ending_deadline(&self, tasks: &RunningTasks<'_>) -> Option<Instant> {
        if tasks.cause.is_some() {
            return tasks.kill_at;
        }
        [self.time_limit(tasks.policy), tasks.wait_until].into_iter().flatten().min()
    }

    /// Signals the tasks, with a warning, if `--time`, `--wait` or `--grace` has run out.
    fn keep_deadlines(&mut self, tasks: &mut RunningTasks<'_>) {
        if !tasks.is_any_left() {
            return;
        }
        let warning = if is_due(self.time_limit(tasks.policy)) && tasks.cause.is_none() {
            tasks.end(Cause::OutOfTime);
            format!("out of time (--time): ending {}", tasks.still_running())
        } else if is_due(tasks.wait_until) && tasks.cause.is_none() {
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

    /// Passes a signal on to the tasks. With `--pty`, `SIGWINCH` resizes task 0's terminal instead.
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

    /// Reaps every child that has ended, and acts on each end.
    pub(super) fn reap(&mut self, tasks: &mut RunningTasks<'_>) {
        // The death of this process's parent also arrives as `SIGCHLD`, which is this process's
        // parent-death signal.
        if self.is_orphaned() {
            tasks.kill();
            tasks.cause = Some(Cause::LauncherKilled);
        }
        while let Ok(Some(reaped)) = process::reap_any() {
            if let Some(server) = &mut self.pmi {
                server.children.retain(|&child| child != reaped.pid);
            }
            if !self.is_relay(reaped.pid) {
                self.cpu_time += reaped.cpu_time;
            }
            if let Some(rank) = tasks.running.remove(&reaped.pid) {
                self.note_end(tasks, rank, &reaped);
                self.tell_pmi(tasks, rank);
            } else if self.note_relay_end(&reaped) {
                // With `-K`, the output relay's failure closes its pipes, and a task that died of
                // that may have been reaped before the relay. The step's end is still blamed on the
                // relay.
                tasks.end(Cause::OutputFailed);
                if tasks.cause == Some(Cause::TaskEnded) {
                    tasks.cause = Some(Cause::OutputFailed);
                }
            }
        }
    }

    /// Tells the PMI server that a task has ended, and ends the step if other tasks would wait for it.
    fn tell_pmi(&mut self, tasks: &mut RunningTasks<'_>, rank: usize) {
        if let Some(server) = &mut self.pmi
            && let Some(task) = tasks.ends[rank]
            && let Err(abort) = server.task_ended(rank, task.status())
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

    /// Forgets the reaped child if it was a relay. Returns true if it was a relay and has failed.
    pub(super) fn note_relay_end(&mut self, reaped: &Reaped) -> bool {
        let was_relay = self.is_relay(reaped.pid);
        if self.gatherer == Some(reaped.pid) {
            self.gatherer = None;
        }
        self.feeders.retain(|&feeder| feeder != reaped.pid);
        if was_relay && let End::Killed(signal) = reaped.end {
            self.messages.relay = None;
            let killer = signals::name(signal);
            self.messages.say(Notice::warning(format!(
                "the relay of input or output was killed by {killer}"
            )));
        }
        was_relay && reaped.end != End::Exited(0)
    }

    /// Records how a task ended, starts `--wait`, and after a failure applies `-K`.
    fn note_end(&mut self, tasks: &mut RunningTasks<'_>, rank: usize, reaped: &Reaped) {
        let mut task = TaskEnd {
            end: reaped.end,
            ended_by_steprun: tasks.cause.is_some(),
            out_of_memory: false,
        };
        // Go by the status 137 and not by the signal, because a wrapper shell exits with 137 when
        // the OOM killer takes its child.
        task.out_of_memory = task.status() == exit::for_signal(libc::SIGKILL)
            && !task.ended_by_steprun
            && self.cgroups.counters().oom_kills > Some(0);
        tasks.ends[rank] = Some(task);
        tasks.summed_peaks += reaped.peak_resident_bytes;
        tasks.wait_until =
            tasks.wait_until.or(tasks.policy.wait_after_first.map(|wait| Instant::now() + wait));
        if task.status() == 0 || task.ended_by_steprun {
            return;
        }
        if tasks.released.failure().is_some() {
            return tasks.end(Cause::TaskEnded);
        }
        if tasks.policy.end_on_failure {
            tasks.end(Cause::TaskEnded);
        }
        let expected = self.asked_to_end.is_some() || task.end == End::Killed(libc::SIGPIPE);
        if !expected && !tasks.has_named_failure {
            tasks.has_named_failure = true;
            self.name_failure(tasks, rank, task);
        }
    }

    /// Prints which task failed, on which GPUs and how.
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

    /// Whether this process's parent, the steprun that the user started, has died.
    pub fn is_orphaned(&self) -> bool {
        getppid() != self.launcher
    }
}

pub fn is_due(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}
