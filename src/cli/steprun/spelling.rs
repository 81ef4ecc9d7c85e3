//! Reading flags in all the ways that `srun` takes them.

use std::ffi::OsString;

use anyhow::Result;
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgMatches, Command, CommandFactory};

use super::lacking;
use crate::step::Options;

pub fn command() -> Command {
    let with_old_spelling = |flag: Arg| match flag.get_long() {
        Some("cpu-bind") => flag.alias("cpu_bind"),
        Some("mem-bind") => flag.alias("mem_bind"),
        _ => flag,
    };
    // srun's --threads would otherwise be taken as short for --threads-per-core.
    let threads =
        Arg::new("threads").long("threads").hide(true).value_parser(lacking::refuse_threads);
    Options::command().mut_args(with_old_spelling).arg(threads)
}

pub fn parse(words: &[OsString]) -> Result<ArgMatches> {
    let mut command = command();
    let parsed = command.try_get_matches_from_mut(words);
    #[cfg(not(fuzzing))]
    std::mem::forget(command);
    let error = match parsed {
        Ok(matches) => return Ok(matches),
        Err(error) => error,
    };
    let unknown =
        error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument);
    let Some(unknown) = unknown.map(ToString::to_string) else { return Err(error.into()) };
    if let Some(respelled) = with_equals_sign(words, &unknown) {
        return parse(&respelled);
    }
    Err(lacking::refusal(&unknown, &self::command()).map_or(error.into(), Into::into))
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
