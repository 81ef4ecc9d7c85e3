//! The ledger: what the steps of a job hold and wait for, with no daemon.
//!
//! It is a directory with a `record` for each step. `queue` is how a step gets in, and `wake_fifo` is
//! how it sleeps until it can. A hold also stands without its record, by `locked_claim`, and without
//! its launcher, by `mark`; `survey` puts the three together.
#![forbid(unsafe_code)]

mod counter;
mod directory;
mod enclosing;
mod gpu_check;
mod history;
mod locked_claim;
mod locks;
mod mark;
mod name;
mod nesting;
mod observe;
mod obstacles;
mod queue;
mod record;
mod roster;
mod state;
mod survey;
#[cfg(test)]
mod tests;
mod ticket;
mod usage;
mod usage_log;
mod used_ids;
mod wake_fifo;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use nix::unistd::geteuid;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::{Allocation, Held, NoPlan, Plan};

pub use self::enclosing::EnclosingHolder;
pub use self::gpu_check::{GpuCheck, GpuFindings, GpuHold, GpuObstacle, ObstacleKind};
pub use self::name::Name;
use self::name::{Kind, Scope};
use self::nesting::{Lineage, OtherSteps};
pub use self::observe::{JobLedger, Location, StepView};
pub use self::obstacles::{describe, describe_wait, total};
use self::queue::{Admission, Failure, Planner};
pub use self::record::{Record, SweepProgress};
use self::state::{Choice, State};
use self::survey::Survey;
pub use self::ticket::Ticket;
pub use self::usage::{EndedBy, GpuUsage, Invocation, Measured, MeasuredGpu, OsText, Usage};
pub use self::usage_log::{InterimRecord, UsageLog};

const MAX_NAME_CHARS: usize = 64;
const MAX_COMMAND_CHARS: usize = 200;

/// A step that the ledger cannot number takes this plus its process id.
const FIRST_UNRECORDED_ID: u64 = 1_000_000_000;

/// How often a step begins again because its directory was removed as it wrote there.
const MAX_RESTARTS: usize = 16;

pub struct Ledger<'a> {
    state_dir: Option<&'a Path>,
    node: &'a Node,
    allocation: &'a Allocation,
    scope: Scope,
    lineage: Lineage,
}

/// A step that wants to run.
#[derive(Clone, Default)]
pub struct HoldRequest {
    /// `-J`, or else the command's name.
    pub name: String,
    /// How long it will wait; `None` is for ever.
    pub patience: Option<Duration>,
    /// Applicants that name the same launch are the ranks of one step, and share one hold.
    pub launch: Option<String>,
    /// The admission of this same step that it takes over from.
    pub predecessor: Option<Predecessor>,
    pub time_limit: Option<Duration>,
    /// The id of the sweep that it is an item of.
    pub sweep: Option<String>,
    /// It is not the sweep's first, and lets other steps take a turn.
    pub gives_way: bool,
    /// The GPUs on which earlier tries of the step failed. It takes them only if no other is free.
    pub avoided_gpus: Vec<NodeIndex>,
}

/// What a step keeps when it is admitted a second time, as in the process that it is handed to.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Predecessor {
    pub step_id: String,
    pub waited: Duration,
}

/// What the ledger needs of the program around it.
#[derive(Clone, Copy)]
pub struct Calls<'a> {
    pub say: &'a dyn Fn(&Notice),
    /// With the step's id, once it is queued. An error spares it the wait.
    pub before_waiting: &'a dyn Fn(&str) -> Result<()>,
    /// `None` to go by the ledger alone.
    pub gpus: Option<&'a dyn GpuCheck>,
}

impl<'a> Calls<'a> {
    /// With nothing to do before a wait, and no driver to ask.
    pub fn saying(say: &'a dyn Fn(&Notice)) -> Self {
        Self { say, before_waiting: &|_| Ok(()), gpus: None }
    }
}

impl<'a> Ledger<'a> {
    pub fn new(
        state_dir: Option<&'a Path>,
        node: &'a Node,
        allocation: &'a Allocation,
    ) -> Result<Self> {
        let (scope, lineage) = (Scope::of(allocation)?, Lineage::of(node, allocation));
        Ok(Self { state_dir, node, allocation, scope, lineage })
    }

    /// Waits until `plan` fits beside the other steps, and takes what it holds.
    pub fn admit(
        &self,
        request: &HoldRequest,
        calls: Calls,
        plan: impl Fn(&Held) -> Result<Plan, NoPlan>,
    ) -> Result<(Ticket, Plan)> {
        let (mut admission, say) = (Admission::new(self, request, calls, &plan), calls.say);
        let (mut restarts, mut warning) = (0, None);
        let trouble = loop {
            // Anew after each sleep, since the directory may have been removed or installed.
            let state = match State::create(self.state_dir) {
                Ok(state) => Rc::new(state),
                Err(refusal) if self.state_dir.is_some() => return Err(refusal.into()),
                Err(trouble) => break trouble,
            };
            match state.weakness() {
                Some(weakness) if geteuid().is_root() => {
                    let refusal = state.unusable(&io::Error::other(weakness));
                    anyhow::ensure!(state.choice != Choice::Configured, refusal);
                    break refusal;
                }
                Some(weakness) if warning.is_none() => {
                    let path = state.path.display();
                    let text = format!("the state directory {path} is unsafe: {weakness}");
                    say(warning.insert(Notice::warning(text)));
                }
                _ => {}
            }
            match admission.try_to_enter(&state) {
                Ok(Some(admitted)) => return Ok(admitted),
                Ok(None) => restarts = 0,
                Err(Failure::Refused(error)) => return Err(error),
                Err(Failure::Ledger(error))
                    if error.kind() == ErrorKind::NotFound && restarts < MAX_RESTARTS =>
                {
                    restarts += 1
                }
                Err(Failure::Ledger(error)) => break state.unusable(&error),
            }
        };
        drop(admission);
        self.run_unrecorded(trouble, request, say, &plan)
    }

    /// Keeps later steps from getting any of these ids, which files outside the ledger still bear.
    /// A ledger that cannot be written is left for [`Self::admit`] to report.
    pub fn avoid_ids(&self, ids: impl IntoIterator<Item = u64>) {
        if let Some(highest) = ids.into_iter().filter(|&id| id < FIRST_UNRECORDED_ID).max()
            && let Ok(state) = State::create(self.state_dir)
        {
            let _ = counter::skip_past(&state, &self.scope, highest);
        }
    }

    /// The ledger's words of `STEPRUN_CONTEXT`, for the tasks of a step that has no ticket.
    pub fn lineage(&self) -> String {
        self.lineage.to_string()
    }

    fn survey<'s>(&'s self, state: &'s State, user: u32, ours: Option<&'s Name>) -> Survey<'s> {
        Survey { state, scope: &self.scope, node: self.node, user, ours }
    }

    /// What a step that arrived now would find.
    pub fn held_now(&self, user: u32) -> Result<Held, Refusal> {
        self.look_now(user, |_, held| held)
    }

    /// What a step that arrived now would get, by the ledger and the driver. It takes nothing.
    pub fn plan_now(
        &self,
        user: u32,
        check: &dyn GpuCheck,
        planner: Planner,
    ) -> Result<Result<Plan, NoPlan>, Refusal> {
        self.look_now(user, |others, held| {
            let plan = planner(&held)?;
            if !check.is_needed(&plan, &others.held_around()) {
                return Ok(plan);
            }
            let findings = others.look_at_gpus(check);
            findings.ensure_wait_can_end(planner).map_err(NoPlan::Refused)?;
            planner(&findings.beside(&held))
        })
    }

    fn look_now<T>(
        &self,
        user: u32,
        conclude: impl FnOnce(&OtherSteps, Held) -> T,
    ) -> Result<T, Refusal> {
        let state = State::find(self.state_dir)?;
        let survey = self.survey(&state, user, None);
        let outcome = survey.list().and_then(|listing| {
            let waiters = survey.read(&listing, |name| name.kind == Kind::Waits)?;
            let others = self.others(&listing.holders, user);
            let pinned = survey::pins(&listing.entries)?;
            Ok(conclude(&others, Held { pinned, ..others.held(&others.ahead(&waiters)) }))
        });
        outcome.map_err(|error| state.unusable(&error))
    }

    /// A full or read-only ledger need not stop a step that holds nothing.
    fn run_unrecorded(
        &self,
        trouble: Refusal,
        request: &HoldRequest,
        say: &dyn Fn(&Notice),
        planner: Planner,
    ) -> Result<(Ticket, Plan)> {
        let held = match State::find(self.state_dir) {
            Ok(_) => self.held_now(geteuid().as_raw())?,
            Err(_) => Held::default(),
        };
        match planner(&held) {
            Ok(plan) if plan.hold.is_empty() => {
                let id = self.scope.step_id(FIRST_UNRECORDED_ID + u64::from(std::process::id()));
                say(&Notice::warning(format!("{}; step {id} is not recorded", trouble.cause)));
                Ok((Ticket::unrecorded(id, request, self.lineage.clone()), plan))
            }
            Err(NoPlan::Refused(refusal)) => Err(refusal.into()),
            _ => Err(trouble.detail("a step cannot hold anything without a record there").into()),
        }
    }
}

/// The directory that this user's records go in, made if it is not there.
pub fn state_directory(configured: Option<&Path>) -> Option<PathBuf> {
    State::create(configured).ok().map(|state| state.path)
}

/// Whether the process is of a step that holds something, even one whose launcher has gone.
pub fn is_of_a_holder(pid: u32) -> bool {
    mark::marked_process(nix::unistd::Pid::from_raw(pid as i32)).is_ok_and(|it| it.is_some())
}

pub fn seconds_since_1970() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Cuts a name as it is written, and again as it is read, since the writer may be anyone.
fn shortened(name: &str) -> String {
    name.chars().take(MAX_NAME_CHARS).collect()
}

fn shortened_command(command: &str) -> String {
    command.chars().take(MAX_COMMAND_CHARS).collect()
}

/// Sorts `9` before `10`, and `3.0` after `3`.
fn id_order(id: &str) -> Vec<u64> {
    id.split('.').filter_map(|part| part.parse().ok()).collect()
}

/// FNV-1a. Unlike the standard library's hash, it is the same in every build.
pub fn stable_hash(text: &str) -> u64 {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, mix)
}
