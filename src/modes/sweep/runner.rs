//! The runner: the one process that launches all of a sweep's items on a node.
//!
//! The runner takes each item through the same stages as a plain step: it reserves resources, makes
//! cgroups, and forks a keeper to supervise the tasks. What is the same for all items, such as the
//! node's facts, the open ledger and the GPU driver's process, is set up once.

use std::cell::{OnceCell, RefCell};
use std::os::fd::BorrowedFd;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{Pid, dup2_stdin, getpid, getppid, setpgid};
use steprun_ledger::{HoldRequest, Ledger, Ticket};
use steprun_plan::{Enforceable, Plan};
use steprun_sys::fork;

use super::event_loop::{Controller, EventLoop, Verdict};
use super::protocol::{Event, ItemEnd};
use super::remarks::{ItemObserver, RemarkPipe};
use super::running::{ItemProcess, RunningItem, RunningItems};
use super::{Reach, label};
use crate::exec::launch::streams::null;
use crate::exec::supervise::signals::Signals;
use crate::exec::{container_tasks, launcher, preflight};
use crate::exit;
use crate::modes::plain::{self, Surroundings};
use crate::modes::stages;
use crate::multinode::parallel::nodes::NodeLayout;
use crate::spec::{Item, ItemSpec};
use crate::step::Step;
use crate::step::admit::{self, Admission, hold_request, notices};
use crate::step::confine::Confiner;

/// How many open files are allowed for each running item of a sweep, since this process keeps the
/// item's reservation and cgroups open.
const DESCRIPTORS_PER_ITEM: u64 = 24;

/// Runs the sweep's items that `controller` sends to this node, until it sends no more and the last
/// item has ended.
pub fn run(
    sweep: Step<'_>,
    reach: Reach,
    signals: &Signals,
    controller: &mut dyn Controller,
) -> Result<()> {
    // A sweep's items run side by side, so they cannot share the sweep's standard input.
    dup2_stdin(null()?)?;
    sweep.facts.share_driver();
    let confiner = Confiner::for_many_steps(&sweep.facts.config, &sweep.facts.node)?;
    sweep.logger.say_all(&confiner.warning);
    let remarks = RemarkPipe::new()?;
    let (open_file_limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let runner = Runner {
        sweep,
        reach,
        signals,
        ledger: admit::ledger(sweep.facts)?,
        enforceable: confiner.enforceable(),
        confiner,
        layout: OnceCell::new(),
        most_keepers: (open_file_limit / DESCRIPTORS_PER_ITEM) as usize,
        remarks: &remarks,
        event_loop: RefCell::new(EventLoop::new(RunningItems::new(&remarks)?, controller, signals)),
    };
    let outcome = runner.run_items();
    runner.event_loop.borrow_mut().running.kill_all(signals);
    outcome
}

struct Runner<'a> {
    /// The sweep as a whole, described as a step whose flags still have placeholders such as `{}`.
    sweep: Step<'a>,
    reach: Reach,
    signals: &'a Signals,
    ledger: Ledger<'a>,
    confiner: Confiner,
    enforceable: Enforceable,
    /// The nodes and tasks that each of the sweep's items has. They are worked out for the first
    /// item.
    layout: OnceCell<NodeLayout>,
    /// How many of the sweep's items this process can launch itself at once, within its limit on
    /// open files. Each further item is launched by a child process of its own.
    most_keepers: usize,
    remarks: &'a RemarkPipe,
    event_loop: RefCell<EventLoop<'a>>,
}

/// The error that ends a sweep item's wait for resources when the item is withdrawn or cancelled.
#[derive(Debug)]
struct CalledOff;

impl std::fmt::Display for CalledOff {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the item was called off before it started")
    }
}

impl Runner<'_> {
    fn run_items(&self) -> Result<()> {
        let mut sweeps_admission = None;
        loop {
            let Some(item) = self.event_loop.borrow_mut().wait_for_item()? else {
                return Ok(());
            };
            let index = item.values.index;
            let started = self.start_item(item, &mut sweeps_admission);
            let mut event_loop = self.event_loop.borrow_mut();
            let verdict = event_loop.admitting.take();
            match started {
                Ok(running) => event_loop.running.add(running),
                Err(error) if error.is::<CalledOff>() => {
                    let status = exit::for_signal(libc::SIGTERM);
                    let was_cancelled = matches!(verdict, Some(Verdict::Cancelled));
                    let end = ItemEnd { index, status, was_cancelled, ..ItemEnd::default() };
                    event_loop.report(Event::Ended(end))?;
                }
                Err(error) => {
                    self.sweep.logger.error(&error);
                    let status = exit::for_error(&error);
                    event_loop.report(Event::Ended(ItemEnd {
                        index,
                        status,
                        ..ItemEnd::default()
                    }))?;
                }
            }
        }
    }

    /// Waits until the sweep's item has its resources and the sweep lets it start, and starts it.
    /// The first item fills in `sweeps_admission`, which has the plan for an idle node.
    fn start_item<'s>(
        &'s self,
        item: Item,
        sweeps_admission: &mut Option<Admission<'s>>,
    ) -> Result<RunningItem> {
        let index = item.values.index;
        let item = ItemSpec::new(self.sweep.spec, item);
        let observer = ItemObserver { index, pipe: self.remarks };
        let mut step = self.sweep.for_item(&item, &observer);
        step.facts.share_driver();
        let facts_read_again = step.facts.with_late_gpus_tried_again(step.spec);
        step.facts = facts_read_again.as_ref().unwrap_or(step.facts);

        let layout = self.layout(step)?;
        if layout.spread.is_some() {
            self.ask_permission(Event::Admitted { step: None, room: Some(1) })?;
            let srun = self.fork_launcher(step, || plain::run(step, Surroundings::default()))?;
            return Ok(RunningItem::new(ItemProcess::Srun(srun), index, None, Vec::new()));
        }

        let (ticket, plan) = if facts_read_again.is_some() {
            let admission = Admission::new(step, &layout.request, &self.enforceable)?;
            self.admit(step, layout, &admission, &admit::ledger(step.facts)?)?
        } else {
            let of_sweep = match sweeps_admission {
                Some(admission) => admission,
                None => sweeps_admission.insert(Admission::new(
                    self.sweep,
                    &layout.request,
                    &self.enforceable,
                )?),
            };
            self.admit(step, layout, &of_sweep.of_item(step), &self.ledger)?
        };
        let step_id = Some(ticket.step_id.clone());
        let gpus = plan.gpus.clone();
        self.ask_permission(Event::Admitted { step: step_id.clone(), room: room(step, &plan) })?;
        notices::announce(step, &layout.request, &plan, layout.sharing(&plan))?;
        let process = if self.needs_own_launcher(step, layout) {
            self.start_launcher(step, layout, ticket, plan)?
        } else {
            self.start_keeper(step, layout, ticket, plan)?
        };
        Ok(RunningItem::new(process, index, step_id, gpus))
    }

    fn layout(&self, step: Step<'_>) -> Result<&NodeLayout> {
        if let Some(layout) = self.layout.get() {
            return Ok(layout);
        }
        let mut layout = NodeLayout::this_node(step.facts);
        if self.reach == Reach::AsAsked {
            let as_asked = NodeLayout::settle(step, None)?;
            if !as_asked.spread.as_ref().is_some_and(|spread| spread.may_stay) {
                layout = as_asked;
            }
        }
        Ok(self.layout.get_or_init(|| layout))
    }

    /// Waits for the resources of a sweep's item, and reserves them. Signals and the ends of other
    /// items are still dealt with meanwhile.
    fn admit(
        &self,
        step: Step<'_>,
        layout: &NodeLayout,
        admission: &Admission<'_>,
        ledger: &Ledger,
    ) -> Result<(Ticket, Plan)> {
        // A mistake such as a missing program shows in a sweep's first item, and then stops the
        // sweep.
        if !step.is_later_item() {
            preflight::check(step, layout, admission.idle_plan())?;
        }
        let request = HoldRequest { keeper_receives_signals: true, ..hold_request(step) };
        admission.take_hold(
            ledger,
            &request,
            &|step_id| self.note_queued(step_id),
            Some(&|descriptors, deadline| self.sleep_in_queue(descriptors, deadline)),
        )
    }

    fn note_queued(&self, step_id: &str) -> Result<()> {
        // This closes the connection to `steprun-helper`, which limits each user's connections, and
        // the wait for resources may be long.
        self.confiner.disconnect();
        let mut event_loop = self.event_loop.borrow_mut();
        event_loop.report_queued(step_id)?;
        ensure!(event_loop.is_verdict_pending(), CalledOff);
        Ok(())
    }

    fn sleep_in_queue(
        &self,
        descriptors: &[BorrowedFd],
        deadline: Option<Instant>,
    ) -> Result<bool> {
        let mut event_loop = self.event_loop.borrow_mut();
        let has_item_ended = event_loop.sleep(descriptors, deadline)?;
        ensure!(event_loop.is_verdict_pending(), CalledOff);
        Ok(has_item_ended)
    }

    /// Tells the sweep that its queued item has got resources on this node, and returns when the
    /// sweep lets the item start here.
    fn ask_permission(&self, admitted: Event) -> Result<()> {
        let mut event_loop = self.event_loop.borrow_mut();
        event_loop.report(admitted)?;
        while event_loop.is_verdict_pending() {
            event_loop.sleep(&[], None)?;
        }
        if !matches!(event_loop.admitting, Some(Verdict::MayStart)) {
            bail!(CalledOff);
        }
        Ok(())
    }

    /// Whether a sweep's item must be launched by a process of its own, and not by the process that
    /// launches the node's other items. That is so, for example, for a container, whose engine must
    /// be waited for and knows the launching process by its id, and for an item of several nodes,
    /// which must wait for the other nodes. One process can do neither for many items at once.
    fn needs_own_launcher(&self, step: Step<'_>, layout: &NodeLayout) -> bool {
        container_tasks::starts_container(step)
            || layout.nodes > 1
            || self.confiner.serves_one_step()
            || self.event_loop.borrow().running.count() >= self.most_keepers
    }

    /// Makes the cgroups of a sweep's item, and forks the keeper, which starts and supervises the
    /// item's tasks. This process goes on watching that keeper.
    fn start_keeper(
        &self,
        step: Step<'_>,
        layout: &NodeLayout,
        ticket: Ticket,
        plan: Plan,
    ) -> Result<ItemProcess> {
        let admitted = stages::meet_other_nodes(step, layout, ticket, plan, None)?;
        let launched =
            launcher::start_beside_others(admitted, &self.confiner, self.signals, |it| {
                self.event_loop.borrow_mut().running.disown_in_fork();
                take_item_over(step, &it.ticket);
            })?;
        Ok(ItemProcess::Keeper(Box::new(launched)))
    }

    /// Forks a process that launches only this one item of the sweep, and leaves the item's
    /// reserved resources to that process.
    fn start_launcher(
        &self,
        step: Step<'_>,
        layout: &NodeLayout,
        ticket: Ticket,
        plan: Plan,
    ) -> Result<ItemProcess> {
        let mut ticket = Some(ticket);
        let pid = self.fork_launcher(step, || {
            let ticket = ticket.take().context("the item has lost its hold")?;
            take_item_over(step, &ticket);
            let confiner = Confiner::for_many_steps(&step.facts.config, &step.facts.node)?;
            launcher::run(stages::meet_other_nodes(step, layout, ticket, plan, None)?, &confiner)
        })?;
        if let Some(ticket) = ticket {
            ticket.close_in_fork();
        }
        Ok(ItemProcess::Launcher(pid))
    }

    /// Forks a child that runs `launch`, prints any error, and exits with the status of the sweep's
    /// item that `launch` has run.
    fn fork_launcher(&self, step: Step<'_>, launch: impl FnOnce() -> Result<u8>) -> Result<Pid> {
        let runner = getpid();
        // SAFETY: this process has one thread.
        #[expect(unsafe_code)]
        if let Some(child) = unsafe { fork::fork() }.context("cannot make a process for an item")? {
            return Ok(child);
        }
        self.event_loop.borrow_mut().running.disown_in_fork();
        let status = match self.become_launcher(runner).and_then(|()| launch()) {
            Ok(status) => status,
            Err(error) => {
                step.logger.error(&error);
                exit::for_error(&error)
            }
        };
        // The forked child exits without running destructors, which would remove what belongs to
        // the sweep, such as the sweep's record in the ledger.
        fork::exit_now(status)
    }

    fn become_launcher(&self, runner: Pid) -> Result<()> {
        // In a process group of its own, a sweep's item gets the terminal's signals only once, when
        // the sweep passes them on.
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        ensure!(getppid() == runner, "the sweep was killed");
        Ok(self.signals.original_mask.thread_set_mask()?)
    }
}

/// In the child that runs a sweep's item: makes this process the one that `stepctl` signals for the
/// item, and keeps the item's resources reserved while this process's descendants live.
fn take_item_over(step: Step<'_>, ticket: &Ticket) {
    if let Some(item) = step.item {
        label::attach(&item.item.values);
    }
    admit::tie_hold_to_this_process(step.facts, ticket);
    ticket.receive_signals_here();
}

/// Returns how many of a sweep's items with this plan may run on the node at once, or `None` if the
/// items reserve resources, so that what is free decides. Items that reserve nothing run one task
/// for each CPU.
fn room(step: Step<'_>, plan: &Plan) -> Option<usize> {
    if !plan.hold.is_empty() {
        return None;
    }
    let job = &step.facts.allocation;
    let cpus = job.cpu_count.unwrap_or(job.cpus.len());
    Some((cpus / plan.tasks.len()).max(1))
}
