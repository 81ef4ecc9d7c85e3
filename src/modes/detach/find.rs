//! Finds the calling user's detached steps, running or ended, by id or by name.

use anyhow::{Result, bail};
use nix::unistd::geteuid;
use steprun_ledger::JobLedger;
use steprun_plan::message::{Refusal, printable};
use steprun_plan::node::Node;

use super::folder::{self, Ending, Folder, Submission};
use crate::step::lookup::{self, Candidate};

/// A step or sweep that the calling user has started with `--async`.
#[derive(Clone)]
pub struct DetachedStep {
    pub id: String,
    pub folder: Folder,
    pub submission: Option<Submission>,
}

impl DetachedStep {
    fn read(job: Option<&str>, id: u64) -> Result<Self> {
        let id = id.to_string();
        let folder = Folder::of_step(job, &id)?;
        Ok(Self { id, submission: folder.submission(), folder })
    }
}

impl Candidate for DetachedStep {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> &str {
        self.submission.as_ref().map_or("", |submission| &submission.name)
    }

    fn uid(&self) -> u32 {
        geteuid().as_raw()
    }

    fn state(&self) -> String {
        match self.folder.ending() {
            Ok(None) => "running or waiting".into(),
            Ok(Some(Ending::Exited(status))) => format!("ended with status {status}"),
            Ok(Some(Ending::Lost)) | Err(_) => "lost".into(),
        }
    }

    fn has_ended(&self) -> bool {
        !matches!(self.folder.ending(), Ok(None))
    }
}

/// Returns all of the calling user's detached steps in `job`, oldest first.
pub fn all(job: Option<&str>) -> Result<Vec<DetachedStep>> {
    folder::ids(job)?.into_iter().map(|id| DetachedStep::read(job, id)).collect()
}

/// Returns the calling user's detached steps in `job` that have ended with no exit status.
pub fn lost(job: Option<&str>) -> Result<Vec<DetachedStep>> {
    let mut steps = Vec::new();
    for id in folder::ids(job)? {
        if Folder::of_step(job, &id.to_string())?.is_lost() {
            steps.push(DetachedStep::read(job, id)?);
        }
    }
    Ok(steps)
}

/// Returns the detached steps that `word` stands for, oldest first, or a refusal with `remedy`.
/// A name stands for the unfinished steps of that name or, if all have ended, for the latest.
fn by_id_or_name(job: Option<&str>, word: &str, remedy: &str) -> Result<Vec<DetachedStep>> {
    // A step that is named by its id is found without reading every detached step's folder.
    if let Ok(id) = word.parse::<u64>()
        && Folder::of_step(job, &id.to_string())?.exists()
    {
        return Ok(vec![DetachedStep::read(job, id)?]);
    }
    let mut steps = all(job)?;
    steps.retain(|step| step.submission.is_some());
    let found = lookup::all(word, geteuid().as_raw(), &steps);
    let Some(&latest) = found.last() else { return Err(unknown(job, word).remedy(remedy).into()) };
    if found.iter().all(|step| step.has_ended()) {
        return Ok(vec![latest.clone()]);
    }
    Ok(found.into_iter().cloned().collect())
}

/// Returns the detached steps that the ids and names in `words` stand for, as a list for each word.
///
/// A word is refused if its detached steps have all ended and a live step has that name or id. The
/// user then means the live step, which is not detached. An id can come twice in a requeued job.
pub fn each(
    job: Option<&str>,
    words: &[&str],
    ledger: &JobLedger,
    node: &Node,
    remedy: &str,
) -> Result<Vec<Vec<DetachedStep>>> {
    let mut lists = Vec::new();
    let mut ended = Vec::new();
    for &word in words {
        let steps = by_id_or_name(job, word, remedy)?;
        if steps.iter().all(Candidate::has_ended) {
            ended.push((word, steps[0].folder.output()));
        }
        lists.push(steps);
    }
    if ended.is_empty() {
        return Ok(lists);
    }
    // The list of live steps is read after the detached steps' folders, so that a detached step
    // which ends in between is not mistaken for a live step that is not detached.
    let live = ledger.steps(node)?;
    for (word, output) in ended {
        let namesakes = lookup::all(word, geteuid().as_raw(), &live);
        if let Some(step) = namesakes.iter().find(|step| step.launcher.is_some()) {
            bail!(
                Refusal::bad_flag(format!("step {} was not started with --async", step.id))
                    .detail(format!("{} is the output of an earlier step", output.display()))
            );
        }
    }
    Ok(lists)
}

fn unknown(job: Option<&str>, word: &str) -> Refusal {
    let place = job.map_or("on this machine".into(), |job| format!("in job {}", printable(job)));
    Refusal::bad_flag(format!("you have started no step {} with --async {place}", printable(word)))
}
