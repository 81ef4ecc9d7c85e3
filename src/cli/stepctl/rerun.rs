//! `stepctl rerun`: runs steprun again with the arguments and the directory of an earlier step.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;
use steprun_ledger::{Invocation, OsText, Usage};
use steprun_plan::message::{Notice, Refusal, printable};

use super::{JobFlags, JobSteps, LOGGER};
use crate::modes::detach::find;
use crate::modes::detach::folder::Folder;
use crate::render::shell_words;
use crate::step::lookup::{self, Candidate};

/// Start a step again, with the same command line and directory
#[derive(clap::Args)]
#[command(mut_arg("json", |flag| flag.hide(true).conflicts_with("step")))]
pub struct Options {
    /// The step's id, or a name for the latest step with that name
    #[arg(value_name = "STEP")]
    step: String,
    /// Flags of steprun that add to the step's flags or replace them, as in --mem=20G
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, value_name = "FLAG")]
    new_flags: Vec<OsString>,
    #[command(flatten)]
    flags: JobFlags,
}

/// A step or sweep of the calling user that is in the usage log or has a detached step's folder.
struct EarlierStep {
    id: String,
    name: String,
    /// When the step began, in seconds since 1970.
    began: u64,
    /// The id of the sweep that the step was an item of.
    sweep: Option<String>,
    invocation: Option<Invocation>,
}

impl Candidate for EarlierStep {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn uid(&self) -> u32 {
        geteuid().as_raw()
    }

    fn state(&self) -> String {
        "ended".into()
    }

    fn sweep(&self) -> Option<&str> {
        self.sweep.as_deref()
    }
}

impl Options {
    /// Runs `stepctl rerun`. On success this process execs steprun, so the function returns only
    /// with an error.
    pub fn run(self) -> Result<u8> {
        if let Some(word) = self.new_flags.first() {
            // The words given to `stepctl rerun` are put among the step's flags, where a word that
            // is not a flag would be taken for the step's program.
            ensure!(
                word.as_encoded_bytes().starts_with(b"-"),
                Refusal::bad_flag(format!(
                    "{} is not a flag of steprun",
                    printable(&word.to_string_lossy())
                ))
                .remedy("rerun one step at a time, and put only steprun's flags after the step")
            );
        }
        let job = self.flags.find()?;
        let steps = earlier_steps(&job)?;
        let step = self.choose(&job, &steps)?;
        let id = &step.id;
        let Some(invocation) = &step.invocation else {
            return Err(Refusal::bad_flag(format!("the command line of step {id} was not kept"))
                .detail("an earlier release of steprun ran the step, or the line was too long")
                .remedy("start the step by hand; `stepctl usage` shows how its command began")
                .into());
        };
        let directory = PathBuf::from(invocation.directory.to_os_string());
        let shown_directory = printable(&directory.to_string_lossy());
        ensure!(
            directory.is_dir(),
            Refusal::cannot_start(format!("step {id} ran in {shown_directory}, which is gone"))
                .remedy("make that directory again, or start the step by hand")
        );
        let words = with_new_flags(invocation.command_line(), self.new_flags.clone())?;
        ensure_inputs_can_be_read_again(id, &words, &self.new_flags, &directory)?;
        let line = printable(&shell_words(&words));
        LOGGER.say(&Notice::note(format!("step {id} again, in {shown_directory}: {line}")));

        let arguments = words[1..].iter().cloned().map(OsText::from).collect();
        let rerun = Invocation { directory: invocation.directory.clone(), arguments };
        Folder::of_step(job.id.as_deref(), id)?.note_rerun(&rerun);

        let steprun = std::env::current_exe()?.with_file_name("steprun");
        let mut command = Command::new(&steprun);
        command.args(&words[1..]).current_dir(&directory).env("PWD", &directory);
        Err(command.exec()).with_context(|| format!("cannot run {}", steprun.display()))
    }

    /// Returns the latest of `steps` whose id or name is the one given to `stepctl rerun`.
    fn choose<'a>(&self, job: &JobSteps, steps: &'a [EarlierStep]) -> Result<&'a EarlierStep> {
        let word = &self.step;
        let user = geteuid().as_raw();
        let step = lookup::all(word, user, steps).pop();
        let live_steps = job.ledger.steps(&job.node)?;
        let live = lookup::all(step.map_or(word, |step| &step.id), user, &live_steps);
        if let Some(live) = live.iter().find(|live| live.uid == user) {
            let id = &live.id;
            return Err(Refusal::bad_flag(format!("step {id} has not ended"))
                .remedy(format!("to start it over, run `stepctl cancel {id}` first"))
                .into());
        }
        let Some(step) = step else {
            return Err(Refusal::bad_flag(format!("you have run no step {}", printable(word)))
                .remedy("`stepctl usage` lists the steps that have ended; you can rerun your own")
                .into());
        };
        if let Some(sweep) = &step.sweep {
            return Err(Refusal::bad_flag(format!(
                "step {} was an item of sweep {sweep}",
                step.id
            ))
            .remedy(format!(
                "run `stepctl rerun {sweep}`; if the sweep has a --joblog, add `-- --resume` \
                     to run only the items that have not succeeded"
            ))
            .into());
        }
        Ok(step)
    }
}

/// Returns the calling user's steps and sweeps, oldest first. A step may be listed more than once.
fn earlier_steps(job: &JobSteps) -> Result<Vec<EarlierStep>> {
    let mut records = job.ledger.usage()?.steps;
    // Even root reruns only its own steps: another user's command must not run as root.
    records.retain(|usage| usage.uid == geteuid().as_raw());
    let sweep_names = sweep_names(&records);
    let mut steps = Vec::new();
    for usage in records {
        let Usage { step: id, name, started: began, sweep, invocation, .. } = usage;
        // The usage log has no record for a sweep itself, but the record of each of the sweep's
        // items has the sweep's command line.
        if let Some(sweep_id) = sweep.clone() {
            steps.push(EarlierStep { id, name, began, sweep, invocation: None });
            let name = sweep_names[&sweep_id].clone();
            steps.push(EarlierStep { id: sweep_id, name, began, sweep: None, invocation });
        } else {
            steps.push(EarlierStep { id, name, began, sweep: None, invocation });
        }
    }
    // The usage log lacks a detached step that left no exit status or never started its tasks.
    for step in find::all(job.id.as_deref())? {
        let began = step.submission.as_ref().map_or(0, |submission| submission.submitted);
        let name = step.name().to_owned();
        let invocation = step.submission.and_then(|submission| submission.invocation);
        steps.push(EarlierStep { id: step.id, name, began, sweep: None, invocation });
    }
    steps.sort_by_key(|step| (step.began, step.id.parse::<u64>().ok()));
    Ok(steps)
}

/// Returns the name of each sweep in `records`, by the sweep's id. A sweep whose items have different
/// names, as with `-J run-{}`, gets an empty name, so that one item's name does not rerun all the items.
fn sweep_names(records: &[Usage]) -> HashMap<String, String> {
    let mut names = HashMap::new();
    for usage in records {
        if let Some(sweep) = &usage.sweep {
            let name = names.entry(sweep.clone()).or_insert_with(|| usage.name.clone());
            if *name != usage.name {
                name.clear();
            }
        }
    }
    names
}

/// Refuses the rerun of step `id` if its command line `words` names an input that was used up by the
/// first run. A flag among `new_flags` is exempt, because the user has just chosen that input.
fn ensure_inputs_can_be_read_again(
    id: &str,
    words: &[OsString],
    new_flags: &[OsString],
    directory: &Path,
) -> Result<()> {
    // If the command line to rerun does not parse, steprun reports that when it is started.
    let Ok(matches) = crate::cli::steprun::parse(words) else { return Ok(()) };
    for name in ["each_line", "param_file", "allocation", "config", "topology"] {
        let flag = format!("--{}", name.replace('_', "-"));
        let is_new = new_flags.iter().any(|word| word.to_string_lossy().starts_with(&flag));
        if let Some(path) = matches.get_one::<PathBuf>(name)
            && !is_new
            && is_stream(path, directory)
        {
            let remedy = format!(
                "put the same input in a file, and run `stepctl rerun {id} -- {flag}=FILE`"
            );
            return Err(used_up(id, &flag, path).remedy(remedy).into());
        }
    }
    if matches.get_flag("multi_prog")
        && let Some(file) = matches.get_raw("command").and_then(|mut command| command.next())
        && is_stream(Path::new(file), directory)
    {
        let refusal = used_up(id, "--multi-prog", Path::new(file));
        return Err(refusal.remedy("start the step by hand").into());
    }
    Ok(())
}

/// Whether `path` is standard input, another inherited descriptor, the terminal or a named pipe.
/// A relative `path` starts at `directory`.
fn is_stream(path: &Path, directory: &Path) -> bool {
    const STREAMS: [&str; 5] = ["-", "/dev/stdin", "/dev/tty", "/dev/fd", "/proc/self/fd"];
    let is_pipe = directory.join(path).metadata().is_ok_and(|file| file.file_type().is_fifo());
    is_pipe || STREAMS.iter().any(|stream| path.starts_with(stream))
}

fn used_up(id: &str, flag: &str, path: &Path) -> Refusal {
    let source = if path == Path::new("-") {
        "standard input".into()
    } else {
        printable(&path.to_string_lossy())
    };
    Refusal::bad_flag(format!("step {id} read {flag} from {source}, which cannot be read again"))
}

/// Puts `new_flags` after the flags in `words` and before the tasks' command. Where steprun is
/// given a flag twice, the later value counts.
fn with_new_flags(mut words: Vec<OsString>, new_flags: Vec<OsString>) -> Result<Vec<OsString>> {
    if !new_flags.is_empty() {
        let matches = crate::cli::steprun::parse(&words)?;
        let mut end_of_flags =
            words.len() - matches.get_raw("command").map_or(0, |command| command.len());
        if words[end_of_flags - 1] == "--" {
            end_of_flags -= 1;
        }
        words.splice(end_of_flags..end_of_flags, new_flags);
    }
    Ok(words)
}
