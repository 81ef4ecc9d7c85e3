//! What a task prolog tells us on its standard output, in the words that `srun` gives it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};

use super::export::{Environment, assignment, ensure_not_planned};
use crate::node::visibility::Variable;

/// It is written before anything reads the task's pipe, so it must fit in the smallest.
const MAX_PRINTED_BYTES: usize = libc::PIPE_BUF;

/// Makes the `export NAME=value` and `unset NAME` changes, and returns the `print` lines.
pub fn obey(output: &[u8], changes: &mut Environment, planned: &[Variable]) -> Result<Vec<u8>> {
    let mut printed = Vec::new();
    for line in output.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_start) {
        if let Some(text) = line.strip_prefix(b"print ") {
            printed.extend(text.iter().chain(b"\n"));
        } else if let Some(name) = line.strip_prefix(b"unset ") {
            let name = OsStr::from_bytes(name.trim_ascii());
            ensure_not_planned("the task prolog", name, planned)?;
            changes.set(name, None)?;
        } else if let Some((name, value)) = line.strip_prefix(b"export ").and_then(assignment) {
            let name = OsStr::from_bytes(name.as_bytes().trim_ascii());
            ensure_not_planned("the task prolog", name, planned)?;
            changes.set(name, Some(value))?;
        }
    }
    ensure!(
        printed.len() <= MAX_PRINTED_BYTES,
        "the task prolog prints more than {MAX_PRINTED_BYTES} bytes\nwrite the rest to standard error"
    );
    Ok(printed)
}
