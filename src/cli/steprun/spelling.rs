//! Reading flags in all the ways that `srun` takes them.

use std::ffi::OsString;

use anyhow::{Result, anyhow, ensure};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgMatches, Command, CommandFactory, FromArgMatches};
use steprun_discover::job::ImpliedFlag;
use steprun_plan::message::Refusal;

use super::lacking;
use crate::multinode::outer::variable;
use crate::spec::StepSpec;

pub fn command() -> Command {
    // srun's --threads would otherwise be taken as short for --threads-per-core.
    let threads =
        Arg::new("threads").long("threads").hide(true).value_parser(lacking::refuse_threads);
    StepSpec::command().arg(threads)
}

pub fn parse_spec(words: &[OsString]) -> Result<StepSpec> {
    Ok(StepSpec::from_arg_matches_mut(&mut parse(words)?)?)
}

pub fn parse(words: &[OsString]) -> Result<ArgMatches> {
    parse_with(words, &[])
}

/// `ignored` are flags of `srun` that steprun accepts and does nothing about.
pub fn parse_with(words: &[OsString], ignored: &[Arg]) -> Result<ArgMatches> {
    let mut error = match command().args(ignored).try_get_matches_from(words) {
        Ok(matches) => return Ok(matches),
        Err(error) => error,
    };
    // The first can list every flag, and the second advises running a mistyped flag as the command.
    error.remove(ContextKind::Usage);
    error.remove(ContextKind::Suggested);
    let unknown =
        error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument);
    let Some(unknown) = unknown.map(ToString::to_string) else { return Err(error.into()) };
    if let Some(respelled) = with_equals_sign(words, &unknown) {
        return parse_with(&respelled, ignored);
    }
    let is_new = |flag: &Arg| ignored.iter().all(|known| known.get_id() != flag.get_id());
    if let Some(flag) = lacking::ignored(&unknown, &command()).filter(is_new) {
        return parse_with(words, &[ignored, &[flag]].concat());
    }
    let is_near_one_of_ours = error.get(ContextKind::SuggestedArg).is_some();
    let of_site = || lacking::of_site(&unknown, &words[1..], is_near_one_of_ours);
    Err(lacking::refusal(&unknown, &command()).or_else(of_site).map_or(error.into(), Into::into))
}

/// To `srun`, a lone colon begins another part of the step. This refuses such a step where there is
/// no `srun` to pass it to. Outside a job, `tr : x` must stay possible.
pub fn ensure_one_part(words: &[OsString], command: &[OsString]) -> Result<()> {
    let is_after_dashes = words[..words.len() - command.len()].last().is_some_and(|it| it == "--");
    let is_count = |word: &OsString| {
        let word = word.to_string_lossy();
        ["-n", "-N", "--ntasks", "--nodes", "--het-group"].iter().any(|it| word.starts_with(it))
    };
    let is_in_job = variable("SLURM_JOB_ID").is_some();
    let begins_part = |pair: &[OsString]| pair[0] == ":" && (is_in_job || is_count(&pair[1]));
    ensure!(
        is_after_dashes || !command.windows(2).any(begins_part),
        Refusal::bad_flag("a lone colon begins another part of a step, and steprun runs one part")
            .detail("for several programs in one step, use --multi-prog, or srun")
            .remedy("to pass the colon to the command, put -- before that")
    );
    Ok(())
}

/// `-K1` and `-I60` have an optional value with nothing before it, which clap takes for the flags
/// `-1` and `-6`. The first such word is the one it stopped at, so it is not the command's.
fn with_equals_sign(words: &[OsString], unknown: &str) -> Option<Vec<OsString>> {
    let digit = unknown.strip_prefix('-').filter(|rest| rest.parse::<u8>().is_ok())?;
    words.iter().enumerate().find_map(|(index, word)| {
        let word = word.to_str().filter(|word| word.starts_with('-') && !word.starts_with("--"))?;
        let (flags, value) = word.split_at(word.find(|c: char| c.is_ascii_digit())?);
        (flags.ends_with(['K', 'I']) && value.starts_with(digit)).then(|| {
            let mut respelled = words.to_vec();
            respelled[index] = format!("{flags}={value}").into();
            respelled
        })
    })
}

/// `typed` is what `words` say by themselves.
pub fn with_implied(words: &[OsString], typed: StepSpec) -> Result<StepSpec> {
    let typed = typed.with_sweep_defaults();
    let implied = if typed.parallel.per_rank { Vec::new() } else { ImpliedFlag::all() };
    let mut fitting = Vec::new();
    for flag in implied {
        let alone = parse_spec(&[words[0].clone(), flag.word.clone()]).map_err(|error| {
            let cause = error.to_string();
            let cause = cause.lines().next().unwrap_or_default().trim_start_matches("error: ");
            anyhow!("{}: {cause}\ncorrect or unset that variable", flag.variable)
        })?;
        let task = &alone.task;
        let redirects = task.label
            || task.input.as_ref().or(task.output.as_ref()).or(task.error.as_ref()).is_some();
        let is_outranked =
            alone.placement.says_how_to_share() && typed.placement.says_how_to_share();
        if !(typed.task.pty && redirects || is_outranked) {
            fitting.push(flag);
        }
    }
    if fitting.is_empty() {
        return Ok(typed);
    }
    let mut all = words.to_vec();
    all.splice(1..1, fitting.iter().map(|flag| flag.word.clone()));
    // The sweep's settings come from the typed flags alone, so an implied `-K` does not end a sweep.
    let StepSpec { sweep, command, .. } = typed;
    Ok(StepSpec { implied: fitting.into(), sweep, command, ..parse_spec(&all)? })
}
