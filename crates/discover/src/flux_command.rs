//! Asks Flux, through its `flux` command, for what it does not put in a job's environment.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use crate::timed_command;

/// Runs `flux` with these arguments against the instance in `FLUX_URI`, and returns its output.
pub fn ask(arguments: &[&str], patience: Duration) -> Result<String> {
    let name = format!("`flux {}`", arguments.join(" "));
    let output = timed_command::output(Command::new("flux").args(arguments), &name, patience)?;
    Ok(output.trim().to_owned())
}
