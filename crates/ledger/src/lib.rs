//! The ledger: what the steps of a job hold and wait for, kept in a directory with no daemon.
//!
//! Each step has a `record` file, which the step keeps locked. A step enters the ledger through
//! [`Ledger::admit`], and leaves when its [`Ticket`] is dropped. `stepctl` reads through [`JobLedger`].
//!
//! | module | job |
//! | --- | --- |
//! | `state`, `directory`, `name`, `record` | where the files are, what they are called and what they contain |
//! | `survey` | reads the records, and decides which holds still stand |
//! | `mark`, `presence` | what shows that a step holds resources when its record is unlocked or removed |
//! | `admission` | plans, claims, and waits; `wake_fifo` is how a waiting step sleeps |
//! | `queue` | which waiting step goes first, and which step may overtake another |
//! | `nesting`, `gpu_check` | what the steps around a step, and the GPU driver, change about a plan |
//! | `counter`, `history`, `usage`, `usage_log` | step ids, and what finished steps used |
#![forbid(unsafe_code)]

mod admission;
mod counter;
mod directory;
mod enclosing;
mod explain;
mod gpu_check;
mod history;
mod locks;
mod mark;
mod name;
mod nesting;
mod observe;
mod presence;
mod queue;
mod record;
mod resources;
mod state;
mod survey;
#[cfg(test)]
mod tests;
mod ticket;
mod usage;
mod usage_log;
mod used_ids;
mod wake_fifo;

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use nix::unistd::geteuid;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::{Allocation, Held, NoPlan, Plan};

use self::admission::{Admission, AdmissionError, Attempt};
pub use self::enclosing::EnclosingHolder;
pub use self::gpu_check::{GpuCheck, GpuFindings, GpuHold, GpuObstacle, ObstacleKind};
pub use self::mark::is_podman_pause;
pub use self::name::Name;
use self::name::Scope;
use self::nesting::{Lineage, OtherSteps};
pub use self::observe::{JobLedger, Location, StepView};
use self::queue::Queue;
use self::queue::order::Waiter;
pub use self::record::{Record, SweepProgress};
use self::resources::Planner;
pub use self::resources::{clash, describe, describe_wait, total};
use self::state::State;
use self::survey::Survey;
pub use self::ticket::Ticket;
pub use self::usage::{EndedBy, GpuUsage, Invocation, Measured, MeasuredGpu, OsText, Usage};
pub use self::usage_log::{InterimRecord, UsageLog};

const MAX_NAME_CHARS: usize = 64;
const MAX_COMMAND_CHARS: usize = 200;

/// A step that cannot get an id from the ledger has this number plus its process id as its id.
const FIRST_UNRECORDED_ID: u64 = 1_000_000_000;

/// The most times in a row that the attempt to get a step its resources starts over because the
/// state directory was removed.
const MAX_RESTARTS: usize = 16;

/// The files in which steps record their resources, as used by a steprun process that starts steps.
/// One value can admit any number of steps, one after another.
pub struct Ledger<'a> {
    /// The config's `state_dir`.
    state_dir: Option<&'a Path>,
    node: &'a Node,
    allocation: &'a Allocation,
    scope: Scope,
    lineage: Lineage,
    /// A name for each of the node's GPUs that is the same in every process, from
    /// `Node::gpu_identity`.
    identities: Vec<String>,
    /// The ledger's directories as they were opened for the latest step, kept open for the next
    /// step.
    open_state: RefCell<Option<Rc<State>>>,
}

/// What the ledger needs to know about a step that wants to run, apart from the step's plan.
#[derive(Clone, Default)]
pub struct HoldRequest {
    /// The step's name: the value of `-J`, or else the name of the command.
    pub name: String,
    /// How long the step is willing to wait. `None` means for ever.
    pub patience: Option<Duration>,
    /// A name for the launch, if several processes are admitted as one step, such as the ranks of
    /// `--per-rank`. All requests with the same launch name share the same resources.
    pub launch: Option<String>,
    /// Set if the same step has been admitted before, and is to keep its id, as after a hand-over
    /// to `srun`.
    pub predecessor: Option<Predecessor>,
    pub time_limit: Option<Duration>,
    /// The id of the sweep that the step is an item of.
    pub sweep: Option<String>,
    /// Text that tells the step from the other items of its sweep, such as `item 7`.
    pub label: Option<String>,
    /// Whether the step lets other waiting steps go first once. Every item of a sweep does so,
    /// except the first.
    pub gives_way: bool,
    /// The GPUs on which earlier tries of the step failed. The step takes these GPUs last.
    pub avoided_gpus: Vec<NodeIndex>,
    /// The `--dependency` that the step is still waiting for. `stepctl` lists such a step as waiting.
    pub dependency: Option<String>,
    /// The exported variable, such as `CUDA_VISIBLE_DEVICES`, that keeps the step from some of the job's
    /// GPUs. A step that waits for GPUs names the variable.
    pub narrowed_by: Option<&'static str>,
    /// If true, `stepctl` does not send the running step's signals to the process that calls
    /// [`Ledger::admit`]. A fork of that process must then call [`Ticket::receive_signals_here`] to
    /// get them.
    pub keeper_receives_signals: bool,
}

/// What a step keeps from its first admission when it is admitted again, as after a hand-over to `srun`.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Predecessor {
    pub step_id: String,
    pub waited: Duration,
}

/// The calling program's own way to sleep while a step waits. The function returns when one of the
/// descriptors is readable or hung up, or at the deadline. The result is true if anything but the
/// deadline ended the sleep.
pub type SleepHook<'a> = &'a dyn Fn(&[BorrowedFd], Option<Instant>) -> Result<bool>;

/// The functions of the calling program that the ledger calls while a step obtains or waits for its
/// resources.
#[derive(Clone, Copy)]
pub struct Calls<'a> {
    /// Shows a message to the user.
    pub say: &'a dyn Fn(&Notice),
    /// Called with the step's id when the step is first queued. If the function returns an error,
    /// the step stops waiting and does not run.
    pub before_waiting: &'a dyn Fn(&str) -> Result<()>,
    /// Asks the GPU driver. With `None`, the ledger alone decides whether a GPU is free.
    pub gpus: Option<&'a dyn GpuCheck>,
    /// Replaces the ledger's own sleep and signal handling, so that the calling program's event
    /// loop keeps running while a step waits. An error from the function ends the admission.
    pub sleep: Option<SleepHook<'a>>,
}

impl<'a> Calls<'a> {
    /// Makes a set of callbacks that only shows messages: nothing is done before a wait, and no GPU
    /// driver is asked.
    pub fn saying(say: &'a dyn Fn(&Notice)) -> Self {
        Self { say, before_waiting: &|_| Ok(()), gpus: None, sleep: None }
    }
}

impl<'a> Ledger<'a> {
    /// Prepares to use the ledger for the job that has `allocation`. No file is opened yet.
    pub fn new(
        state_dir: Option<&'a Path>,
        node: &'a Node,
        allocation: &'a Allocation,
    ) -> Result<Self> {
        Ok(Self {
            state_dir,
            node,
            allocation,
            scope: Scope::of(allocation)?,
            lineage: Lineage::of(node, allocation),
            identities: record::gpu_identities(node),
            open_state: RefCell::default(),
        })
    }

    /// Waits until the function `plan` finds room beside the other steps, and records what the plan holds.
    pub fn admit(
        &self,
        request: &HoldRequest,
        calls: Calls,
        plan: impl Fn(&Held) -> Result<Plan, NoPlan>,
    ) -> Result<(Ticket, Plan)> {
        let mut admission = Admission::new(self, request, calls, &plan);
        let mut restarts = 0;
        let ledger_fault = loop {
            let state = match self.writable_state(calls) {
                Ok(state) => state,
                Err(refusal) if self.state_dir.is_some() => return Err(refusal.into()),
                Err(refusal) => break refusal,
            };
            match admission.attempt(&state) {
                Ok(Attempt::Admitted(admitted)) => return Ok(*admitted),
                Ok(Attempt::TryAgain) => restarts = 0,
                Err(AdmissionError::Refused(error)) => return Err(error),
                Err(AdmissionError::Ledger(error)) => {
                    if error.kind() != ErrorKind::NotFound || restarts == MAX_RESTARTS {
                        break state.unusable(&error);
                    }
                    restarts += 1;
                }
            }
        };
        drop(admission);
        self.admit_unrecorded(ledger_fault, request, calls, &plan)
    }

    /// Returns the open state directory. It is opened again if it was removed or if `/run/steprun`
    /// was installed meanwhile.
    fn writable_state(&self, calls: Calls) -> Result<Rc<State>, Refusal> {
        if let Some(state) = &*self.open_state.borrow()
            && state.is_current()
        {
            return Ok(state.clone());
        }
        let state = Rc::new(State::create(self.state_dir)?);
        if let Some(weakness) = state.weakness() {
            if geteuid().is_root() {
                return Err(state.unusable(&io::Error::other(weakness)));
            }
            let text =
                format!("the state directory {} is unsafe: {weakness}", state.path.display());
            (calls.say)(&Notice::warning(text));
        }
        self.open_state.replace(Some(state.clone()));
        Ok(state)
    }

    /// Lets a step that holds nothing run without a record in the ledger, when the ledger is full
    /// or read-only.
    fn admit_unrecorded(
        &self,
        ledger_fault: Refusal,
        request: &HoldRequest,
        calls: Calls,
        planner: Planner,
    ) -> Result<(Ticket, Plan)> {
        let user = geteuid().as_raw();
        let held = match State::find(self.state_dir) {
            Ok(_) => self.held_now(user)?,
            Err(_) => Held::default(),
        };
        match planner(&held) {
            Ok(plan) if plan.hold.is_empty() => {
                let id = self.scope.step_id(FIRST_UNRECORDED_ID + u64::from(std::process::id()));
                let text = format!("{}; step {id} is not recorded", ledger_fault.cause);
                (calls.say)(&Notice::warning(text));
                Ok((Ticket::unrecorded(id, request, user, self.lineage.clone()), plan))
            }
            Err(NoPlan::Refused(refusal)) => Err(refusal.into()),
            _ => Err(ledger_fault
                .detail("a step cannot hold anything without a record there")
                .into()),
        }
    }

    /// Keeps later steps from getting any of these ids, which files outside the ledger still use. A ledger
    /// that cannot be written is no error here, because [`Self::admit`] will report the fault.
    pub fn avoid_ids(&self, ids: impl IntoIterator<Item = u64>) {
        if let Some(highest) = ids.into_iter().filter(|&id| id < FIRST_UNRECORDED_ID).max()
            && let Ok(state) = State::create(self.state_dir)
        {
            let _ = counter::skip_past(&state, &self.scope, highest);
        }
    }

    /// Returns the words for `STEPRUN_CONTEXT` that tell a nested step which running steps it is
    /// inside, for the tasks of a step that has not been admitted through the ledger.
    pub fn lineage(&self) -> String {
        self.lineage.to_string()
    }

    fn survey<'s>(
        &'s self,
        state: &'s State,
        user: u32,
        own_record: Option<&'s Name>,
    ) -> Survey<'s> {
        let Self { scope, node, identities, .. } = self;
        Survey { state, scope, node, identities, user, own_record }
    }

    /// Returns the resources that other steps hold or wait for, and that would be unavailable to a
    /// step of `user` that arrived now with no time limit.
    pub fn held_now(&self, user: u32) -> Result<Held, Refusal> {
        self.look_now(user, None, |_, held| held)
    }

    /// Returns the plan that a step of `user` would get now, by the ledger and the GPU driver. Nothing is
    /// held, and nothing is written.
    pub fn plan_now(
        &self,
        user: u32,
        time_limit: Option<Duration>,
        check: &dyn GpuCheck,
        planner: Planner,
    ) -> Result<Result<Plan, NoPlan>, Refusal> {
        self.look_now(user, time_limit, |others, held| {
            let plan = planner(&held)?;
            if !check.is_needed(&plan, &others.held_around()) {
                return Ok(plan);
            }
            let findings = others.look_at_gpus(check);
            findings.ensure_wait_can_end(planner).map_err(NoPlan::Refused)?;
            planner(&findings.added_to(&held))
        })
    }

    /// Reads the ledger once as a newly arrived step would, and passes the result to `conclude`.
    fn look_now<T>(
        &self,
        user: u32,
        time_limit: Option<Duration>,
        conclude: impl FnOnce(&OtherSteps, Held) -> T,
    ) -> Result<T, Refusal> {
        let state = State::find(self.state_dir)?;
        self.read_as_newcomer(&state, user, time_limit, conclude)
            .map_err(|error| state.unusable(&error))
    }

    fn read_as_newcomer<T>(
        &self,
        state: &State,
        user: u32,
        time_limit: Option<Duration>,
        conclude: impl FnOnce(&OtherSteps, Held) -> T,
    ) -> io::Result<T> {
        let survey = self.survey(state, user, None);
        let listing = survey.list()?;
        let others = OtherSteps::new(self, &listing.holders, user);
        let mut waiters = survey.read_waiters(&listing)?;
        waiters.retain(|waiter| others.queues_with(waiter));
        let queue = Queue::new(&survey, &listing, &waiters);
        let newcomer = Waiter {
            user,
            arrival: name::now(),
            queued: queue.now,
            time_limit,
            ..Waiter::default()
        };
        let ahead = queue.ahead_of(newcomer);
        let held = Held {
            awaited: total(ahead.iter().map(|step| &step.reserved)),
            pinned: survey::pins(&listing.records)?,
            ..others.held()
        };
        Ok(conclude(&others, held))
    }
}

/// Returns the directory that this user's records go in, and creates the directory if it is missing.
pub fn state_directory(configured: Option<&Path>) -> Option<PathBuf> {
    State::create(configured).ok().map(|state| state.path)
}

/// Whether the calling process descends from a task of a step that holds a GPU.
pub fn is_inside_gpu_holder(node: &Node, allocation: &Allocation) -> bool {
    Lineage::of(node, allocation).holds_gpus
}

pub fn seconds_since_1970() -> u64 {
    queue::since_1970(SystemTime::now()).as_secs()
}

/// Cuts a step's name to a safe length. Readers cut names too, because any user can write a record.
fn shortened(name: &str) -> String {
    name.chars().take(MAX_NAME_CHARS).collect()
}

fn shortened_command(command: &str) -> String {
    command.chars().take(MAX_COMMAND_CHARS).collect()
}

/// Returns a sort key for a step id, which puts `9` before `10`, and `3.0` after `3`.
fn id_order(id: &str) -> Vec<u64> {
    id.split('.').filter_map(|part| part.parse().ok()).collect()
}

/// Hashes text with FNV-1a. Unlike the standard library's hash, the result is the same in every build.
pub fn stable_hash(text: &str) -> u64 {
    let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
    for byte in text.bytes() {
        hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    }
    hash
}
