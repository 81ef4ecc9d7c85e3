//! The ledger: what the steps of a job hold and wait for, with no daemon.
//!
//! It is a directory with a `record` for each step, alive while the kernel holds that step's lock
//! on it. `queue` is how a step gets in, and `bell` is how it sleeps until it can.
#![forbid(unsafe_code)]

mod bell;
mod counter;
mod directory;
mod history;
mod name;
mod observe;
mod queue;
mod record;
mod survey;
#[cfg(test)]
mod tests;
mod ticket;
mod usage;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use nix::unistd::geteuid;

use self::directory::{Choice, Directory, unusable};
pub use self::name::Name;
use self::name::Scope;
pub use self::observe::{JobLedger, Location, StepView};
use self::queue::{Entrant, Failure, Planner};
pub use self::record::Record;
pub use self::survey::describe;
use self::survey::{GpuNames, Survey};
pub use self::ticket::Ticket;
pub use self::usage::{GpuUsage, Measured, MeasuredGpu, Usage, UsageLog};
use crate::allocation::Allocation;
use crate::message::{Notice, Refusal, Voice};
use crate::node::Node;
use crate::plan::{Held, NoPlan, Plan};

const MAX_NAME_CHARS: usize = 64;

/// A step that the ledger cannot number takes this plus its process id.
const FIRST_UNRECORDED_ID: u64 = 1_000_000_000;

pub struct Ledger {
    /// An error here stops only a step that would hold something.
    directory: Result<Rc<Directory>, Refusal>,
    warning: Option<Notice>,
    scope: Scope,
}

/// A step that wants to run.
pub struct Applicant {
    /// `-J`, or else the command's name.
    pub name: String,
    /// Whose step it is, which is not our uid when a manager calls us as root.
    pub uid: u32,
    /// How long it will wait; `None` is for ever.
    pub patience: Option<Duration>,
}

impl Ledger {
    pub fn open(state_dir: Option<&Path>, allocation: &Allocation) -> Result<Self> {
        let scope = Scope::of(allocation)?;
        let (choice, path, mut directory) = directory::locate(state_dir);
        if directory.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            directory = directory::create(choice, path.clone());
        }
        let mut warning = None;
        if let Some(weakness) = directory.as_ref().ok().and_then(Directory::weakness) {
            match choice {
                _ if geteuid().is_root() => directory = Err(io::Error::other(weakness)),
                Choice::Own => directory = Err(io::Error::other(weakness)),
                // Only root can make it, though in a user namespace it seems to be nobody's.
                Choice::Installed => {}
                Choice::Configured => {
                    let text = format!("the state directory {} is unsafe", path.display());
                    warning = Some(Notice::warning(format!("{text}: {weakness}")));
                }
            }
        }
        match directory.map(Rc::new).map_err(|error| unusable(&path, &error)) {
            Err(refusal) if choice == Choice::Configured => Err(refusal.into()),
            directory => Ok(Self { directory, warning, scope }),
        }
    }

    /// What is held now, for a plan that will not be carried out. Creates nothing.
    pub fn peek(state_dir: Option<&Path>, allocation: &Allocation, node: &Node) -> Result<Held> {
        let Some(directory) = &directory::existing(state_dir)? else { return Ok(Held::default()) };
        let user = allocation.user.as_ref().map_or(geteuid().as_raw(), |user| user.uid);
        let scope = &Scope::of(allocation)?;
        let survey = Survey { directory, scope, gpus: GpuNames::new(node), user };
        Ok(survey.everything().map_err(|error| unusable(&directory.path, &error))?)
    }

    /// Waits until `plan` fits beside the other steps, and takes what it holds. An error from
    /// `before_waiting` spares it the wait.
    pub fn admit(
        self,
        node: &Node,
        applicant: &Applicant,
        voice: Voice,
        plan: impl Fn(&Held) -> Result<Plan, NoPlan>,
        before_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<(Ticket, Plan)> {
        voice.say_all(&self.warning);
        let arrived = Instant::now();
        let directory = match &self.directory {
            Ok(directory) => directory,
            Err(trouble) => {
                return self.run_unrecorded(trouble.clone(), node, applicant, voice, &plan);
            }
        };
        match Entrant::new(directory, &self.scope, node, applicant).enter(
            voice,
            &plan,
            before_waiting,
        ) {
            Ok((record, plan)) => {
                Ok((Ticket::new(directory, record, applicant, arrived.elapsed()), plan))
            }
            Err(Failure::Refused(error)) => Err(error),
            Err(Failure::Ledger(error)) => {
                let trouble = unusable(&directory.path, &error);
                self.run_unrecorded(trouble, node, applicant, voice, &plan)
            }
        }
    }

    /// A full or read-only ledger need not stop a step that holds nothing.
    fn run_unrecorded(
        &self,
        trouble: Refusal,
        node: &Node,
        applicant: &Applicant,
        voice: Voice,
        planner: Planner,
    ) -> Result<(Ticket, Plan)> {
        let held = match &self.directory {
            Ok(directory) => {
                let gpus = GpuNames::new(node);
                let survey = Survey { directory, scope: &self.scope, gpus, user: applicant.uid };
                survey.everything().map_err(|_| trouble.clone())?
            }
            Err(_) => Held::default(),
        };
        match planner(&held) {
            Ok(plan) if plan.hold.is_empty() => {
                let id = self.scope.step_id(FIRST_UNRECORDED_ID + u64::from(std::process::id()));
                voice
                    .say(&Notice::warning(format!("{}; step {id} is not recorded", trouble.cause)));
                Ok((Ticket::unrecorded(id, applicant), plan))
            }
            Err(NoPlan::Refused(refusal)) => Err(refusal.into()),
            _ => Err(trouble.detail("a step cannot hold anything without a record there").into()),
        }
    }
}

pub fn seconds_since_1970() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Cuts a name as it is written, and again as it is read, since the writer may be anyone.
fn shortened(name: &str) -> String {
    name.chars().take(MAX_NAME_CHARS).collect()
}

/// Sorts `9` before `10`, and `3.0` after `3`.
fn id_order(id: &str) -> Vec<u64> {
    id.split('.').filter_map(|part| part.parse().ok()).collect()
}
