//! What `stepctl` shows of each running or waiting step.

use std::collections::BTreeMap;
use std::io;

use nix::unistd::Pid;
use steprun_plan::Resources;
use steprun_plan::message::ranges;

use crate::mark::{self, MarkedProcess};
use crate::name::{Kind, Name};
use crate::queue::Queue;
use crate::queue::order::{self, EarliestStart, Waiter};
use crate::record::SweepProgress;
use crate::resources::compete;
use crate::state::RecordPath;
use crate::survey::{Condition, Listing, OtherStep, Survey};
use crate::{explain, shortened};

/// A step that runs or waits.
pub struct StepView {
    pub id: String,
    pub name: String,
    pub uid: u32,
    pub is_waiting: bool,
    /// `running`, `waiting`, `stopped`, or `orphaned` if steprun's own processes for the step were killed.
    pub state: &'static str,
    /// What is wrong with the step, if it was killed or its record is unreadable, and what the user
    /// can do.
    pub trouble: Option<String>,
    /// When the step began to wait or to run, in seconds since 1970. `None` if its record is unreadable.
    pub since: Option<u64>,
    pub tasks: usize,
    /// What the step holds or waits for. `None` if the step's record is unreadable.
    pub claim: Option<Resources>,
    /// What a running step runs on, held or not. For a waiting step, what it would hold in an idle job.
    pub uses: Resources,
    /// The process that receives the step's signals.
    pub launcher: Option<Pid>,
    /// The step's `--time`, in seconds.
    pub time_limit: Option<u64>,
    /// The id of the sweep that the step is an item of.
    pub sweep: Option<String>,
    /// Text that tells the step from the other items of its sweep, such as `item 7`.
    pub label: Option<String>,
    /// How many of the sweep's items have ended, if the step is a sweep.
    pub progress: Option<SweepProgress>,
    /// The `--dependency` that the step is still waiting for.
    pub dependency: Option<String>,
    /// A waiting step's place in the queue, where 1 is the step whose turn is next.
    pub position: Option<usize>,
    /// Why a queued step waits, such as `held by steps 0, 1` or `behind step 5`.
    pub reason: Option<String>,
    /// The earliest start of a queued step, in seconds since 1970, if the running steps' time limits tell.
    pub expected_start: Option<u64>,
    /// Where the step's record was in the ledger when the step was listed.
    pub(super) record: Option<RecordPath>,
    /// The processes to signal, for a step that has no steprun process left to pass a signal on.
    pub(super) processes: Vec<MarkedProcess>,
}

/// Where a waiting step stands in the queue, and why the step waits.
struct Standing {
    position: usize,
    reason: Option<String>,
    expected_start: Option<u64>,
}

/// Reads all the job's steps, and returns them in order of arrival.
pub fn read_steps(survey: &Survey) -> io::Result<Vec<StepView>> {
    let listing = survey.list()?;
    let mut steps = survey.read_waiters(&listing)?;
    let mut standings = standings(survey, &listing, &steps);
    steps.extend(survey.read(survey.of_job(&listing.records, Kind::Runs))?);
    steps.extend(listing.holders);
    steps.sort_by(|one, other| one.name().cmp(&other.name()));

    let mut views: Vec<StepView> = Vec::new();
    for step in with_ranks_joined(steps)? {
        // A step has two records in the ledger for a moment while it changes state. The later
        // record counts.
        if views.last().is_some_and(|last| is_view_of(last, &step)) {
            views.pop();
        }
        let standing = step.name().and_then(|name| standings.remove(name));
        views.push(view(step, standing, survey.identities));
    }
    Ok(views)
}

fn is_view_of(view: &StepView, step: &OtherStep) -> bool {
    let (Some(one), Some(other)) = (&view.record, step.name()) else { return false };
    one.name.is_same_step(other) && view.uid == step.record.uid
}

/// Applies the rules of the queue, and returns each queued step's position and reason for waiting,
/// by the name of its record.
fn standings(
    survey: &Survey,
    listing: &Listing,
    waiting: &[OtherStep],
) -> BTreeMap<Name, Standing> {
    let queued = waiting.iter().filter(|step| step.condition != Condition::Stopped);
    let queue = Queue::new(survey, listing, queued);
    let indices = order::order(queue.now, &queue.holders, &queue.waiters);
    let starts = order::starts(queue.now, &queue.holders, &queue.waiters, &indices);
    let holders: Vec<&OtherStep> = listing.holders.iter().collect();

    let mut standings = BTreeMap::new();
    for (place, (&index, start)) in indices.iter().zip(starts).enumerate() {
        let waiter = &queue.waiters[index];
        let nearest_rival = indices[..place].iter().rfind(|&&earlier| {
            let earlier = &queue.waiters[earlier];
            !earlier.is_behind_outsider && compete(&earlier.wanted, &waiter.wanted)
        });
        let reason = match nearest_rival {
            _ if waiter.is_behind_outsider => Some(outsider_reason(waiter)),
            Some(&earlier) => Some(format!("behind step {}", queue.steps[earlier].id)),
            None => explain::held_by(&holders, &waiter.wanted),
        };
        // The estimate of a start time ignores how long the steps ahead will run. So it is shown
        // only for a step with no step ahead that waits for the same resources.
        let expected_start = match start {
            EarliestStart::At(time) if time > queue.now && nearest_rival.is_none() => {
                Some(time.as_secs())
            }
            _ => None,
        };
        if let Some(name) = queue.steps[index].name() {
            standings
                .insert(name.clone(), Standing { position: place + 1, reason, expected_start });
        }
    }
    standings
}

fn outsider_reason(waiter: &Waiter) -> String {
    let list = ranges(waiter.occupied_gpus.iter().map(|gpu| gpu.0));
    match waiter.occupied_gpus.len() {
        1 => format!("GPU {list} is used outside steprun"),
        _ => format!("GPUs {list} are used outside steprun"),
    }
}

/// Merges the running ranks of each `--per-rank` launch into one step. The merged step gets the
/// processes of all its ranks, because a rank has no separate steprun process that could pass a
/// signal on.
fn with_ranks_joined(all: Vec<OtherStep>) -> io::Result<Vec<OtherStep>> {
    if all.iter().all(|step| step.launch().is_none()) {
        return Ok(all);
    }
    let processes = mark::marked_processes()?;
    let mut steps: Vec<OtherStep> = Vec::new();
    for mut step in all {
        if step.launch().is_none() || step.is_waiting() {
            steps.push(step);
            continue;
        }
        step.processes = processes.clone();
        step.processes
            .retain(|process| process.mark == step.mark && process.uid == step.record.uid);
        match steps.iter_mut().find(|first| first.launch() == step.launch() && !first.is_waiting())
        {
            Some(first_rank) => first_rank.processes.extend(step.processes),
            None => steps.push(step),
        }
    }
    Ok(steps)
}

/// Chooses which of a step's processes get a signal that is meant for the step.
fn processes_to_signal(step: &OtherStep) -> Vec<MarkedProcess> {
    let mut processes = step.processes.clone();
    if step.condition == Condition::Orphaned {
        // A forged record in the ledger must not lead root to signal a process that the record's
        // owner could not signal.
        processes.retain(|process| process.uid == step.record.uid);
    } else {
        // Only the step's topmost processes are signalled. Each is a steprun process or a
        // `--per-rank` rank, which deals with its own children.
        processes.retain(|process| !step.processes.iter().any(|other| other.pid == process.parent));
    }
    processes
}

fn view(step: OtherStep, standing: Option<Standing>, identities: &[String]) -> StepView {
    let record = &step.record;
    let is_waiting = step.is_waiting() || record.dependency.is_some();
    let state = match step.condition {
        Condition::Stopped => "stopped",
        Condition::Orphaned => "orphaned",
        _ if is_waiting => "waiting",
        _ if step.launcher.is_some_and(mark::is_stopped) => "stopped",
        _ => "running",
    };
    let processes = processes_to_signal(&step);
    let launcher = match step.condition {
        Condition::Orphaned => step.launcher,
        _ => step.launcher.or(processes.first().map(|process| process.pid)),
    };
    StepView {
        id: step.id.clone(),
        name: shortened(&record.name),
        uid: record.uid,
        is_waiting,
        state,
        trouble: explain::trouble(&step),
        since: if record.since > 0 { Some(record.since) } else { None },
        tasks: record.tasks,
        claim: if step.is_claim_unknown { None } else { Some(step.claim.clone()) },
        uses: record.uses.resolve(identities),
        launcher,
        time_limit: record.time_limit,
        sweep: record.sweep.clone(),
        label: record.label.as_deref().map(shortened),
        progress: record.progress.clone(),
        dependency: record.dependency.as_deref().map(shortened),
        position: standing.as_ref().map(|standing| standing.position),
        expected_start: standing.as_ref().and_then(|standing| standing.expected_start),
        reason: standing.and_then(|standing| standing.reason),
        record: step.path.clone(),
        processes,
    }
}
