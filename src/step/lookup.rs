//! Finds the steps that a user means by a word on the command line: a step's id, or its name.
//!
//! An id is tried before a name, so a step that is named `3` cannot hide step 3. A name matches
//! only the steps of one user, because two users often give the same name to unrelated steps.

use steprun_ledger::StepView;
use steprun_plan::message::Refusal;

/// The most steps that the refusal of an ambiguous name lists.
const MAX_CANDIDATES_LISTED: usize = 10;

/// What must be known about a step, running, waiting or ended, to find it by its id or name.
pub trait Candidate {
    /// The step's id, such as `12` or `3.0`.
    fn id(&self) -> &str;

    /// The step's `--job-name`, or else the name of its command.
    fn name(&self) -> &str;

    /// The uid of the user who started the step.
    fn uid(&self) -> u32;

    /// One word for the step's state, such as `running` or `failed`, to help the user choose.
    fn state(&self) -> String;

    /// Whether the step has ended. If several steps have the name that the user gave, those that
    /// are running or waiting are preferred.
    fn has_ended(&self) -> bool {
        false
    }

    /// The id of the sweep that the step is an item of. If a sweep and its items have the name that
    /// the user gave, the sweep is preferred.
    fn sweep(&self) -> Option<&str> {
        None
    }
}

impl Candidate for StepView {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn uid(&self) -> u32 {
        self.uid
    }

    fn state(&self) -> String {
        self.state.to_string()
    }

    fn sweep(&self) -> Option<&str> {
        self.sweep.as_deref()
    }
}

/// Returns every step that `word` stands for, in the order of `steps`. `user` is the uid whose
/// steps a name may match. The result is empty if no step has that id or name.
pub fn all<'a, Step: Candidate>(word: &str, user: u32, steps: &'a [Step]) -> Vec<&'a Step> {
    let mut with_id: Vec<&Step> = steps.iter().filter(|step| step.id() == word).collect();
    if !with_id.is_empty() {
        prefer(&mut with_id, |step| step.uid() == user);
        prefer(&mut with_id, |step| !step.has_ended());
        return with_id;
    }
    let mut with_name: Vec<&Step> =
        steps.iter().filter(|step| step.name() == word && step.uid() == user).collect();
    prefer(&mut with_name, |step| !step.has_ended());
    let ids: std::collections::HashSet<&str> = with_name.iter().map(|step| step.id()).collect();
    with_name.retain(|step| step.sweep().is_none_or(|sweep| !ids.contains(sweep)));
    with_name
}

/// Returns the single step that `word` stands for, or `None` if no step has that id or name.
/// A name that several steps share is refused with a list of those steps. `steps` is oldest first.
pub fn one<'a, Step: Candidate>(
    word: &str,
    user: u32,
    steps: &'a [Step],
) -> Result<Option<&'a Step>, Refusal> {
    let found = all(word, user, steps);
    let Some(newest) = found.last() else { return Ok(None) };
    // Step ids start over in a requeued job, so an id that several steps share stands for the
    // latest step that had it.
    if found.len() == 1 || newest.id() == word {
        return Ok(Some(newest));
    }
    let mut refusal = Refusal::bad_flag(format!("{} steps are named \"{word}\"", found.len()));
    let unlisted = found.len().saturating_sub(MAX_CANDIDATES_LISTED);
    if unlisted > 0 {
        refusal = refusal.detail(format!("the {MAX_CANDIDATES_LISTED} newest are:"));
    }
    for step in &found[unlisted..] {
        refusal = refusal.detail(format!("step {} ({})", step.id(), step.state()));
    }
    Err(refusal.remedy(format!("give the id of the step that you mean, such as {}", newest.id())))
}

/// The refusal for a word that is neither the id nor the name of a running or waiting step.
pub fn not_running(word: &str) -> Refusal {
    Refusal::bad_flag(format!("no step \"{word}\" is running or waiting"))
        .remedy("`stepctl steps` lists the steps; a name matches only your own steps")
}

/// Keeps only the steps that pass `is_preferred`, unless no step passes.
fn prefer<Step>(steps: &mut Vec<&Step>, is_preferred: impl Fn(&Step) -> bool) {
    if steps.iter().any(|step| is_preferred(step)) {
        steps.retain(|step| is_preferred(step));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALICE: u32 = 1001;
    const BOB: u32 = 1002;

    struct Step {
        id: String,
        name: &'static str,
        uid: u32,
        state: &'static str,
        sweep: Option<&'static str>,
    }

    impl Candidate for Step {
        fn id(&self) -> &str {
            &self.id
        }

        fn name(&self) -> &str {
            self.name
        }

        fn uid(&self) -> u32 {
            self.uid
        }

        fn state(&self) -> String {
            self.state.into()
        }

        fn has_ended(&self) -> bool {
            self.state == "failed"
        }

        fn sweep(&self) -> Option<&str> {
            self.sweep
        }
    }

    fn step(id: u32, name: &'static str, uid: u32, state: &'static str) -> Step {
        Step { id: id.to_string(), name, uid, state, sweep: None }
    }

    fn ids(word: &str, steps: &[Step]) -> Vec<String> {
        all(word, ALICE, steps).iter().map(|step| step.id.clone()).collect()
    }

    #[test]
    fn an_id_comes_before_a_name_and_may_be_another_users() {
        let steps = [step(3, "train", BOB, "running"), step(4, "3", ALICE, "running")];
        assert_eq!(ids("3", &steps), ["3"]);
        assert!(ids("train", &steps).is_empty());
    }

    #[test]
    fn a_name_prefers_a_live_step_to_an_ended_step() {
        let steps = [step(0, "train", ALICE, "running"), step(1, "train", ALICE, "failed")];
        assert_eq!(ids("train", &steps), ["0"]);
        assert_eq!(ids("train", &steps[1..]), ["1"]);
    }

    #[test]
    fn a_sweep_stands_for_the_items_that_share_its_name() {
        let item = Step { sweep: Some("0"), ..step(1, "grid", ALICE, "running") };
        assert_eq!(ids("grid", &[step(0, "grid", ALICE, "running"), item]), ["0"]);
    }

    #[test]
    fn an_ambiguous_name_is_refused_with_the_newest_candidates() {
        let steps: Vec<Step> = (0..12).map(|id| step(id, "train", ALICE, "waiting")).collect();
        let Err(refusal) = one("train", ALICE, &steps) else { panic!("the name was accepted") };
        assert_eq!(refusal.cause, "12 steps are named \"train\"");
        assert_eq!(refusal.details[..2], ["the 10 newest are:", "step 2 (waiting)"]);
        assert_eq!(refusal.details.last().unwrap(), "step 11 (waiting)");
        assert!(matches!(one("train", ALICE, &steps[..1]), Ok(Some(_))));
        assert!(matches!(one("eval", ALICE, &steps), Ok(None)));
    }
}
