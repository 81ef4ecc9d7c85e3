//! Flags that a Slurm job's variables imply. They go first, so that the user's own override them.

use std::ffi::OsString;

use anyhow::{Result, anyhow};

use super::spelling;
use crate::allocation::ImpliedFlag;
use crate::step::Options;

/// `typed` is what `words` say by themselves.
pub fn add(words: &[OsString], typed: Options) -> Result<Options> {
    let implied = if typed.parallel.per_rank { Vec::new() } else { ImpliedFlag::all() };
    let mut fitting = Vec::new();
    for flag in implied {
        let alone = spelling::options(&[words[0].clone(), flag.word.clone()]).map_err(|error| {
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
    Ok(Options { implied: fitting, ..spelling::options(&all)? })
}
