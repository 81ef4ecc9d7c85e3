//! Turns the words and the `--user` of a `stepctl` command line into the steps to act on.

use std::collections::HashSet;

use steprun_ledger::StepView;
use steprun_plan::message::Refusal;

use crate::step::lookup;

/// Returns the steps that `words` stand for, each step once, in the order in which to signal them.
/// A name matches the steps of `user`. A word that matches no step is refused.
pub fn named<'a>(
    words: &[String],
    user: u32,
    steps: &'a [StepView],
) -> Result<Vec<&'a StepView>, Refusal> {
    let mut wanted = HashSet::new();
    for word in words {
        let found = lookup::all(word, user, steps);
        if found.is_empty() {
            return Err(lookup::not_running(word));
        }
        wanted.extend(found.into_iter().map(key));
    }
    Ok(in_signal_order(steps.iter().filter(|step| wanted.contains(&key(step))).collect()))
}

/// Returns all the steps of `user`, in the order in which to signal them.
pub fn of_user(user: u32, steps: &[StepView]) -> Vec<&StepView> {
    in_signal_order(steps.iter().filter(|step| step.uid == user).collect())
}

/// A step's owner and id. The id alone is not unique, because any user can write a step's record
/// with any id into the ledger.
pub fn key(step: &StepView) -> (u32, &str) {
    (step.uid, &step.id)
}

/// The owner and the id of the sweep that `step` is an item of.
pub fn sweep_key(step: &StepView) -> Option<(u32, &str)> {
    Some((step.uid, step.sweep.as_deref()?))
}

/// Sorts `steps` into the order in which to signal them. Leaves out the items of a sweep that is
/// itself in `steps`, because the sweep passes signals on to its items. Puts waiting steps first,
/// from the back of the queue: ending a step wakes the steps that wait behind that step, and could
/// let one of them start.
fn in_signal_order(mut steps: Vec<&StepView>) -> Vec<&StepView> {
    let chosen: HashSet<_> = steps.iter().map(|step| key(step)).collect();
    steps.retain(|step| sweep_key(step).is_none_or(|sweep| !chosen.contains(&sweep)));
    let (mut waiting, running): (Vec<_>, Vec<_>) =
        steps.into_iter().partition(|step| step.is_waiting);
    // A step that waits for a `--dependency` has no position in the queue yet, and counts as the
    // last in the queue.
    waiting.sort_by_key(|step| step.position.unwrap_or(usize::MAX));
    waiting.reverse();
    waiting.extend(running);
    waiting
}

/// Reads the value of a `--user` flag: a user's name, or a uid.
pub fn parse_user(text: &str) -> Result<u32, &'static str> {
    if let Ok(Some(user)) = nix::unistd::User::from_name(text) {
        return Ok(user.uid.as_raw());
    }
    text.parse().map_err(|_| "there is no such user")
}
