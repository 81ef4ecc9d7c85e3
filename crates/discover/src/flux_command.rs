//! Asks Flux, through its `flux` command, for what it does not put in a job's environment.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Runs `flux` with these arguments against the instance in `FLUX_URI`, and returns its output.
pub fn ask(arguments: &[&str]) -> Result<String> {
    let shown = format!("`flux {}`", arguments.join(" "));
    let output = Command::new("flux").args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {shown}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{shown} failed: {}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
