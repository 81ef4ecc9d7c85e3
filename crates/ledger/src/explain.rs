//! The messages that say why a step waits.

use std::time::Duration;

use steprun_plan::Resources;
use steprun_plan::message::{counted, printable};

use crate::gpu_check::GpuObstacle;
use crate::queue::StepAhead;
use crate::resources::{by_kind, compete};
use crate::survey::{Condition, OtherStep, once_per_launch};

/// The most steps, processes or programs that one message lists.
const MAX_NAMED: usize = 8;

/// Says what a step waits for and who is in the way, such as
/// `1 of GPUs 0-1 (held by steps 0, 1; 3 steps waiting ahead) and 2G of memory (held by step 2)`.
pub fn wait(
    wanted: &Resources,
    needed: &Resources,
    holders: &[&OtherStep],
    ahead: &[StepAhead],
    gpu_obstacles: &[GpuObstacle],
) -> String {
    let mut clauses = Vec::new();
    for (words, kind) in by_kind(wanted, needed) {
        let mut reasons = Vec::from_iter(held_by(holders, &kind));
        let on_gpus = gpu_obstacles.iter().filter(|obstacle| kind.gpus.contains(&obstacle.gpu));
        reasons.extend(on_gpus.take(MAX_NAMED).map(|obstacle| obstacle.text.clone()));
        let waiting = ahead.iter().filter(|waiter| compete(&waiter.reserved, &kind)).count();
        if waiting > 0 {
            reasons.push(format!("{} waiting ahead", counted(waiting, "step")));
        }
        if reasons.is_empty() {
            reasons.push("held by other steps".into());
        }
        clauses.push(format!("{words} ({})", reasons.join("; ")));
    }
    clauses.join(" and ")
}

/// Names the steps among `holders` that hold some of `wanted`, such as `held by steps 0, 1`.
pub fn held_by(holders: &[&OtherStep], wanted: &Resources) -> Option<String> {
    let in_the_way = holders.iter().copied().filter(|holder| compete(&holder.claim, wanted));
    let ids: Vec<&str> = once_per_launch(in_the_way).iter().map(|step| step.id.as_str()).collect();
    match ids.len() {
        0 => None,
        1 => Some(format!("held by step {}", ids[0])),
        2..=MAX_NAMED => Some(format!("held by steps {}", ids.join(", "))),
        count => Some(format!("held by {count} steps")),
    }
}

/// Tells the user how short a step must be to use resources that are kept free for the steps ahead.
/// Returns `None` if not even a minute is available.
pub fn how_to_pass(longest_time: Duration) -> Option<String> {
    let minutes = longest_time.as_secs() / 60;
    if minutes == 0 {
        return None;
    }
    Some(format!(
        "what this step needs is kept free for a step ahead; a step with --time={minutes} (minutes) \
         or less could use it meanwhile"
    ))
}

/// Says what is wrong with a step that holds resources and that was killed or has no readable
/// record, and what the user can do. Returns `None` for a step with nothing wrong.
pub fn trouble(holder: &OtherStep) -> Option<String> {
    if holder.condition == Condition::Sound && !holder.is_claim_unknown {
        return None;
    }
    let id = &holder.id;
    let path = printable(&holder.file_path().unwrap_or_default().to_string_lossy());
    let named = holder.processes.iter().take(MAX_NAMED);
    let pids = named.map(|process| process.pid.to_string()).collect::<Vec<_>>().join(", ");
    let extent =
        if holder.is_claim_unknown { "everything counts as held" } else { "its hold stands" };
    match holder.condition {
        Condition::Stopped => None,
        Condition::Orphaned if pids.is_empty() => Some(format!(
            "step {id} was killed, and {extent} because its processes cannot be seen from here; \
             run `stepctl steps` where they can, or once they have ended remove {path}"
        )),
        Condition::Orphaned => Some(format!(
            "step {id} was killed, and {extent} until these processes of it end: {pids}"
        )),
        Condition::RecordRemoved => {
            let processes = if pids.is_empty() { "cannot be seen from here" } else { &pids };
            Some(format!(
                "the record of a running step was removed, so {extent} until the step writes its \
                 record again or ends (its processes: {processes})"
            ))
        }
        Condition::Sound => Some(format!(
            "the record of step {id}, {path}, is garbled or of a later version, so {extent} until \
             that step ends"
        )),
    }
}
