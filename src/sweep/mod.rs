//! A sweep: one step for each item, each in a fork of this process. Only the next one is queued.

pub mod items;
mod joblog;
mod progress;
mod summary;

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, PipeReader};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, dup2_stdin, getpid, getppid, setpgid};
use steprun_ledger::{Calls, HoldRequest, SweepProgress, Ticket, seconds_since_1970};
use steprun_plan::Plan;
use steprun_plan::message::{Notice, Refusal};
use steprun_sys::descriptor::set_blocking;
use steprun_sys::{fork, process};

use self::items::Items;
use self::joblog::{End, JobLog};
use self::progress::Bar;
use crate::facts::Facts;
use crate::launch::streams::null;
use crate::options::{Item, News, Options, Start};
use crate::supervise::messages::Messages;
use crate::supervise::signals::{self, Signals};
use crate::{admit, exit};

const REDRAW_EVERY: Duration = Duration::from_millis(250);

/// One try of an item, whose launcher is our child.
struct Attempt {
    /// Its place in the list.
    place: usize,
    number: u32,
    /// Its step's id and when it was let in. The id is unknown if `srun` runs it.
    start: Option<(Option<String>, Instant)>,
}

struct Sweep<'a> {
    options: &'a mut Options,
    facts: &'a Facts,
    items: &'a Items,
    /// Runs a step in a fork, and gives its status.
    run_step: &'a dyn Fn(&Options) -> u8,
    signals: &'a Signals,
    log: Option<JobLog>,
    ticket: &'a Ticket,
    progress: SweepProgress,
    /// By place. `failed` has those that have had all their tries.
    done: Vec<bool>,
    failed: Vec<usize>,
    /// The first place that has not been tried, and the tries that come before it.
    next: usize,
    retries: Vec<Attempt>,
    children: HashMap<Pid, Attempt>,
    /// The child that keeps the next from being queued, and its news.
    queued: Option<(Pid, Option<BufReader<PipeReader>>)>,
    most_at_once: usize,
    has_news: bool,
    /// Once this is set, no item is started. It is the sweep's status.
    stopped_with: Option<u8>,
    is_interrupted: bool,
    highest: u8,
}

pub fn run(
    options: &mut Options,
    facts: &Facts,
    items: &Items,
    run_step: &dyn Fn(&Options) -> u8,
) -> Result<u8> {
    admit::ensure_can_launch(options)?;
    let (flags, logger) = (&options.sweep, options.logger());
    let mut done = vec![false; items.indices.len()];
    let outputs = [&options.task.output, &options.task.error].into_iter().flatten();
    ensure!(
        !outputs.map(|name| name.to_string_lossy()).any(|name| name.contains("{}")),
        Refusal::bad_flag("{} stands for the item only in the command")
            .remedy("in -o and -e, write %a for its number")
    );
    let directory = options.task.chdir.iter().flat_map(|it| ["-D".into(), it.into()]);
    let command = Vec::from_iter(directory.chain(options.command.iter().cloned()));
    let open = |path| JobLog::open(path, flags.resume, &command, items, &mut done);
    let log = flags.joblog.as_deref().map(open).transpose()?;
    // The sweep is a step of its own, which holds nothing, so that it has an id to be signalled by.
    let request = HoldRequest { name: options.step_name(), ..HoldRequest::default() };
    let say = |notice: &Notice| logger.say(notice);
    let (ticket, _) =
        admit::ledger(facts)?.admit(&request, Calls::saying(&say), |_| Ok(Plan::default()))?;

    let (signals, mut bar, began) =
        (&Signals::block()?, Bar::new(options.step.quiet), Instant::now());
    let subject = format!("sweep {} ({})", ticket.step_id, options.step_name());
    signals.name_canceller(Messages::new(logger, subject), options.sweep.detach);
    let done_before = done.iter().filter(|&&it| it).count();
    let progress = SweepProgress { items: done.len(), done: done_before, done_before, failed: 0 };
    let mut sweep = Sweep {
        options,
        facts,
        items,
        run_step,
        signals,
        log,
        ticket: &ticket,
        progress,
        done,
        failed: Vec::new(),
        next: 0,
        retries: Vec::new(),
        children: HashMap::new(),
        queued: None,
        most_at_once: items.most_at_once.unwrap_or(usize::MAX),
        has_news: false,
        stopped_with: None,
        is_interrupted: false,
        highest: 0,
    };
    let mut redraw_at = bar.is_wanted().then_some(began);
    ticket.show(&sweep.progress);
    loop {
        if let Err(error) = sweep.start_next() {
            sweep.stop(&error);
        }
        if sweep.children.is_empty() {
            break;
        } else if redraw_at.is_some_and(|at| at <= Instant::now()) {
            let running = sweep.children.values().filter(|it| it.start.is_some()).count();
            bar.draw(&sweep.progress, running, began.elapsed().as_secs());
            redraw_at = Some(Instant::now() + REDRAW_EVERY);
        }
        let news = sweep.queued.as_ref().and_then(|(_, news)| news.as_ref());
        let news = news.map(|it| PollFd::new(it.get_ref().as_fd(), PollFlags::POLLIN));
        let signal = signals.wait(news, redraw_at)?;
        sweep.read_news();
        match signal {
            None | Some(libc::SIGWINCH) => {}
            Some(libc::SIGCHLD) => sweep.reap(),
            Some(libc::SIGTSTP) => {
                sweep.pass_on(libc::SIGTSTP);
                bar.clear();
                signals::suspend();
            }
            Some(signal) => sweep.pass_on(signal),
        }
    }
    let is_watched = bar.is_wanted() || sweep.options.sweep.detach;
    drop(bar);
    if sweep.stopped_with.is_none() {
        sweep.tell_id();
    }
    summary::say(&sweep, began.elapsed(), is_watched);
    let status = sweep.stopped_with.unwrap_or(sweep.highest);
    drop(sweep);
    drop(ticket);
    signals.die_if_interrupted();
    Ok(status)
}

impl Sweep<'_> {
    #[expect(unsafe_code)]
    fn start_next(&mut self) -> Result<()> {
        if self.stopped_with.is_some()
            || self.queued.is_some()
            || self.children.len() >= self.most_at_once
        {
            return Ok(());
        }
        let attempt = self.retries.pop().or_else(|| {
            let place = (self.next..self.done.len()).find(|&place| !self.done[place])?;
            self.next = place + 1;
            Some(Attempt { place, number: 1, start: None })
        });
        let Some(attempt) = attempt else { return Ok(()) };
        let ((reader, writer), sweep) = (io::pipe()?, getpid());
        set_blocking(&reader, false)?;
        // SAFETY: this process has one thread.
        let Some(child) = unsafe { fork::fork() }.context("cannot make a process for an item")?
        else {
            let index = self.items.indices[attempt.place];
            let item = Item {
                index,
                text: self.items.text(index),
                sweep: Some(self.ticket.step_id.clone()),
                is_repeat: attempt.number > 1 || self.options.sweep.resume,
                is_first: !self.has_news,
                ..Item::default()
            };
            self.options.listener.redirect(writer);
            self.options.take_item(item);
            let is_ready = self.become_item(sweep).is_ok();
            // Nothing of the sweep's may be dropped here.
            fork::exit_now(if is_ready { (self.run_step)(self.options) } else { exit::REFUSED })
        };
        self.children.insert(child, attempt);
        self.queued = Some((child, Some(BufReader::new(reader))));
        Ok(())
    }

    fn become_item(&self, sweep: Pid) -> Result<()> {
        // Signals from the terminal then come once, from the sweep.
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        ensure!(getppid() == sweep, "the sweep was killed");
        dup2_stdin(null()?)?;
        Ok(self.signals.original_mask.thread_set_mask()?)
    }

    fn read_news(&mut self) {
        while let Some((child, Some(pipe))) = &mut self.queued {
            let (child, mut line) = (*child, String::new());
            match pipe.read_line(&mut line).map(|_| serde_json::from_str::<News>(&line)) {
                Err(_) => return,
                Ok(Ok(News { start: None, .. })) => {}
                Ok(Ok(News { start: Some(Start::Here { holds, tasks }), step, .. })) => {
                    self.mark_started(child, Some(step));
                    self.queued = None;
                    // Nothing else would limit them.
                    if !holds && self.items.most_at_once.is_none() {
                        let job = &self.facts.allocation;
                        self.most_at_once =
                            (job.cpu_count.unwrap_or(job.cpus.len()) / tasks).max(1);
                    }
                }
                // It has ended before it was let in.
                Ok(Err(_)) => {
                    self.queued = Some((child, None));
                    return;
                }
                Ok(Ok(News { start: Some(Start::BySrun), .. })) => {
                    self.mark_started(child, None);
                    self.queued = self.items.most_at_once.is_none().then_some((child, None));
                }
            }
            self.tell_id();
        }
    }

    fn mark_started(&mut self, child: Pid, step: Option<String>) {
        self.children.entry(child).and_modify(|it| it.start = Some((step, Instant::now())));
    }

    /// To `--async`, now that the request is known to be sound.
    fn tell_id(&mut self) {
        let (job, step) = (self.facts.allocation.job.clone(), self.ticket.step_id.clone());
        self.options.listener.tell(&News {
            job,
            step,
            start: Some(Start::Here { holds: false, tasks: 0 }),
        });
        self.has_news = true;
    }

    fn pass_on(&mut self, signal: i32) {
        let ends = signals::asks_to_end(signal);
        if ends {
            self.stopped_with.get_or_insert(exit::for_signal(signal));
            self.is_interrupted = true;
        }
        // The waiter first, or it would get what another lets go of.
        let mut children = Vec::from_iter(&self.children);
        children.sort_by_key(|(_, attempt)| attempt.start.is_some());
        for (&child, attempt) in children {
            match attempt.start {
                Some((Some(_), _)) => fork::signal(child, signal),
                // `srun` would want a second SIGINT, and most signals would end a waiter by accident.
                _ if ends => [libc::SIGTERM, libc::SIGCONT]
                    .into_iter()
                    .for_each(|it| fork::signal(child, it)),
                _ if [libc::SIGTSTP, libc::SIGCONT].contains(&signal) => {
                    fork::signal(child, signal)
                }
                _ => {}
            }
        }
    }

    fn reap(&mut self) {
        while let Ok(Some(reaped)) = process::reap_any() {
            self.read_news();
            self.queued.take_if(|(child, _)| *child == reaped.pid);
            if let Some(attempt) = self.children.remove(&reaped.pid)
                && let Err(error) = self.note_end(attempt, exit::for_end(reaped.end))
            {
                self.stop(&error);
            }
        }
    }

    fn note_end(&mut self, Attempt { place, number, start }: Attempt, status: u8) -> Result<()> {
        let is_own_program =
            self.options.command[0].as_encoded_bytes().windows(2).any(|it| it == b"{}");
        // It has said why, and so would every other.
        let is_refused = status == exit::REFUSED || !(self.has_news || is_own_program);
        if start.is_none() && (self.is_interrupted || is_refused) {
            self.stopped_with.get_or_insert(status);
            return Ok(());
        }
        let (index, interrupted) = (self.items.indices[place], self.is_interrupted);
        if let Some(log) = &self.log {
            let (step, at) = start.unwrap_or((None, Instant::now()));
            let (item, time) = (self.items.text(index).to_string_lossy().into(), at.elapsed());
            let (started, seconds) =
                (seconds_since_1970() - time.as_secs(), time.as_millis() as f64 / 1000.0);
            log.append(End {
                index,
                item,
                status,
                interrupted,
                attempt: number,
                step,
                started,
                seconds,
            })?;
        }
        if interrupted {
            return Ok(());
        }
        if status == 0 {
            (self.done[place], self.progress.done) = (true, self.progress.done + 1);
        } else if number <= self.options.sweep.retries.unwrap_or(0).into() {
            self.retries.push(Attempt { place, number: number + 1, start: None });
        } else {
            self.failed.push(place);
            (self.progress.failed, self.highest) = (self.failed.len(), self.highest.max(status));
        }
        self.ticket.show(&self.progress);
        Ok(())
    }

    /// The items that are running are left to end.
    fn stop(&mut self, error: &anyhow::Error) {
        if self.stopped_with.replace(exit::REFUSED).is_none() {
            self.options.logger().error(error);
        }
    }
}
