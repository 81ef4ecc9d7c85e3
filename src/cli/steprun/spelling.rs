//! Parses steprun's flags in every spelling that `srun` accepts, some of which clap does not.

use std::ffi::OsString;

use anyhow::{Result, bail, ensure};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgMatches, Command, CommandFactory, FromArgMatches};
use steprun_discover::job::ImpliedFlag;
use steprun_plan::message::Refusal;

use super::lacking;
use crate::multinode::outer::variable;
use crate::spec::StepSpec;

/// Returns clap's description of steprun's command line.
pub fn command() -> Command {
    // srun's `--threads` is declared as a hidden flag that is always refused. Otherwise clap would
    // take it as short for `--threads-per-core`.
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

/// Parses `words`, and skips the `ignored` flags of `srun`. When clap stops at a flag that it does not
/// know, this either respells or ignores that flag and tries again, or explains the flag to the user.
pub fn parse_with(words: &[OsString], ignored: &[Arg]) -> Result<ArgMatches> {
    let mut error = match command().args(ignored).try_get_matches_from(words) {
        Ok(matches) => return Ok(matches),
        Err(error) => error,
    };
    // clap's usage line can list every flag, and its tip is to pass a mistyped flag on as the command.
    error.remove(ContextKind::Usage);
    error.remove(ContextKind::Suggested);
    let unknown = match (error.kind(), error.get(ContextKind::InvalidArg)) {
        (ErrorKind::UnknownArgument, Some(flag)) => flag.to_string(),
        _ => bail!(error),
    };

    if let Some(respelled) = with_equals_sign(words, &unknown) {
        return parse_with(&respelled, ignored);
    }
    if let Some(flag) = lacking::ignored(&unknown, &command())
        && ignored.iter().all(|known| known.get_id() != flag.get_id())
    {
        return parse_with(words, &[ignored, &[flag]].concat());
    }
    if let Some(refusal) = lacking::refusal(&unknown, &command()) {
        bail!(refusal);
    }
    let is_near_one_of_ours = error.get(ContextKind::SuggestedArg).is_some();
    match lacking::of_site(&unknown, &words[1..], is_near_one_of_ours) {
        Some(refusal) => bail!(refusal),
        None => bail!(error),
    }
}

/// Refuses a heterogeneous step, in which `srun` takes a lone colon to begin another part. Outside a
/// Slurm job a colon counts only if a flag such as `-n` follows it, so that `steprun tr : x` still runs.
pub fn ensure_one_part(words: &[OsString], command: &[OsString]) -> Result<()> {
    let flags = &words[..words.len() - command.len()];
    let is_after_dashes = flags.last().is_some_and(|word| word == "--");
    let is_in_job = variable("SLURM_JOB_ID").is_some();
    let has_parts =
        command.windows(2).any(|pair| pair[0] == ":" && (is_in_job || is_size_flag(&pair[1])));
    ensure!(
        is_after_dashes || !has_parts,
        Refusal::bad_flag("a lone colon begins another part of a step, and steprun runs one part")
            .detail("for several programs in one step, use --multi-prog, or srun")
            .remedy("to pass the colon to the command, put -- before that")
    );
    Ok(())
}

/// Whether `word` is one of the flags with which a part of a heterogeneous step usually begins.
fn is_size_flag(word: &OsString) -> bool {
    let word = word.to_string_lossy();
    ["-n", "-N", "--ntasks", "--nodes", "--het-group"].iter().any(|flag| word.starts_with(flag))
}

/// Respells `-K1` as `-K=1`, and `-I60` as `-I=60`. clap needs the equals sign before an optional value,
/// and without it reports the `unknown` flag `-1` or `-6`. Only the first such word is respelled, since
/// a later one may belong to the command.
fn with_equals_sign(words: &[OsString], unknown: &str) -> Option<Vec<OsString>> {
    let digit = unknown.strip_prefix('-').filter(|rest| rest.parse::<u8>().is_ok())?;
    for (index, word) in words.iter().enumerate() {
        let Some(word) = word.to_str() else { continue };
        let Some(first_digit) = word.find(|c: char| c.is_ascii_digit()) else { continue };
        let (flags, value) = word.split_at(first_digit);
        let is_short_flag = word.starts_with('-') && !word.starts_with("--");
        if is_short_flag && flags.ends_with(['K', 'I']) && value.starts_with(digit) {
            let mut respelled = words.to_vec();
            respelled[index] = format!("{flags}={value}").into();
            return Some(respelled);
        }
    }
    None
}

/// Parses one flag that a Slurm variable stands for, as if it were the whole command line of `program`.
fn parse_implied(program: &OsString, flag: &ImpliedFlag) -> Result<StepSpec, Refusal> {
    parse_spec(&[program.clone(), flag.word.clone()]).map_err(|error| {
        // clap gives its message only as text, of which the first line is the cause.
        let message = error.to_string();
        let cause = message.lines().next().unwrap_or_default().trim_start_matches("error: ");
        Refusal::bad_flag(format!("{}: {cause}", flag.variable))
            .remedy("correct or unset that variable")
    })
}

/// Whether the `typed` flags rule out `implied`, a single flag that came from a Slurm variable:
/// `--pty` rules out redirection, and a typed `--exact` or `--overlap` rules out an implied one.
fn is_overruled(implied: &StepSpec, typed: &StepSpec) -> bool {
    let task = &implied.task;
    let redirects =
        task.label || task.input.is_some() || task.output.is_some() || task.error.is_some();
    (typed.task.pty && redirects)
        || (implied.placement.says_how_to_share() && typed.placement.says_how_to_share())
}

/// Adds the flags that Slurm's input variables stand for, such as `-l` for `SLURM_LABELIO`, to the
/// `typed` flags. `words` is the command line that `typed` was parsed from.
pub fn with_implied(words: &[OsString], typed: StepSpec) -> Result<StepSpec> {
    let typed = typed.with_sweep_defaults();
    let implied = if typed.parallel.per_rank { Vec::new() } else { ImpliedFlag::all() };
    let mut fitting = Vec::new();
    for flag in implied {
        if !is_overruled(&parse_implied(&words[0], &flag)?, &typed) {
            fitting.push(flag);
        }
    }
    if fitting.is_empty() {
        return Ok(typed);
    }
    let mut all = words.to_vec();
    all.splice(1..1, fitting.iter().map(|flag| flag.word.clone()));
    // The sweep's settings come from the typed flags alone, so a `-K` that comes from
    // `SLURM_KILL_BAD_EXIT` does not end a sweep.
    let StepSpec { sweep, command, .. } = typed;
    Ok(StepSpec { implied: fitting.into(), sweep, command, ..parse_spec(&all)? })
}
