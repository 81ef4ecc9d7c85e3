//! Reading flags in all the ways that `srun` takes them.

use std::ffi::OsString;

use anyhow::{Result, anyhow};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgMatches, Command, CommandFactory, FromArgMatches};
use steprun_discover::job::ImpliedFlag;

use super::lacking;
use crate::options::Options;

pub fn command() -> Command {
    // srun's --threads would otherwise be taken as short for --threads-per-core.
    let threads =
        Arg::new("threads").long("threads").hide(true).value_parser(lacking::refuse_threads);
    Options::command().arg(threads)
}

pub fn options(words: &[OsString]) -> Result<Options> {
    Ok(Options::from_arg_matches_mut(&mut parse(words)?)?)
}

pub fn parse(words: &[OsString]) -> Result<ArgMatches> {
    let mut error = match command().try_get_matches_from(words) {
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
        return parse(&respelled);
    }
    Err(lacking::refusal(&unknown, &command()).map_or(error.into(), Into::into))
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
pub fn with_implied(words: &[OsString], typed: Options) -> Result<Options> {
    let implied = if typed.parallel.per_rank { Vec::new() } else { ImpliedFlag::all() };
    let mut fitting = Vec::new();
    for flag in implied {
        let alone = options(&[words[0].clone(), flag.word.clone()]).map_err(|error| {
            let cause = error.to_string();
            let cause = cause.lines().next().unwrap_or_default().trim_start_matches("error: ");
            anyhow!("{}: {cause}\ncorrect or unset that variable", flag.variable)
        })?;
        let task = &alone.task;
        let redirects = task.label
            || task.input.as_ref().or(task.output.as_ref()).or(task.error.as_ref()).is_some();
        if !(typed.task.pty && redirects) {
            fitting.push(flag);
        }
    }
    if fitting.is_empty() {
        return Ok(typed);
    }
    let mut all = words.to_vec();
    all.splice(1..1, fitting.iter().map(|flag| flag.word.clone()));
    Ok(Options { implied: fitting, ..options(&all)? })
}
