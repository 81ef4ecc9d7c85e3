//! The tasks' environment: the inherited variables, as `--export`, a task prolog and steprun's own
//! variables change them.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, bail};
use steprun_plan::message::Refusal;
use steprun_plan::node::visibility::Variable;
use steprun_sys::process::StringArray;

use super::program::c_string;
use crate::spec::export_list::{assignment, split_outside_quotes};

/// Variables with these prefixes describe the job. As with `srun`, they are passed on whatever
/// `--export` says.
const ALWAYS_KEPT: [&str; 2] = ["SLURM_", "STEPRUN_"];

/// An environment, or a list of changes to one. Each entry is `NAME=value`, or a bare `NAME` for a
/// variable that is to be removed.
#[derive(Clone, Default)]
pub struct Environment {
    entries: Vec<CString>,
}

impl Environment {
    pub fn from_pairs<N: AsRef<OsStr>, V: AsRef<OsStr>>(
        pairs: impl IntoIterator<Item = (N, Option<V>)>,
    ) -> Result<Self> {
        let entries = pairs
            .into_iter()
            .map(|(name, value)| entry(name.as_ref(), value.as_ref().map(V::as_ref)));
        Ok(Self { entries: entries.collect::<Result<_>>()? })
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        let found = self.entries.iter().find(|entry| name_of(entry) == name.as_bytes())?;
        found.as_bytes().get(name.len() + 1..).map(OsStr::from_bytes)
    }

    pub fn pairs(&self) -> Vec<(OsString, OsString)> {
        let pairs = self.entries.iter().filter_map(|entry| assignment(entry.as_bytes()));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// Appends changes of environment variables, where `None` removes the variable. `self` must not
    /// have entries for these variables yet.
    pub fn extend(&mut self, changes: Vec<(String, Option<String>)>) -> Result<()> {
        self.entries.extend(Self::from_pairs(changes)?.entries);
        Ok(())
    }

    /// Sets a variable, or with `None` marks it for removal.
    pub fn set(&mut self, name: &OsStr, value: Option<&OsStr>) -> Result<()> {
        // The name of an inherited variable may start with `=`, but a name that is set here may
        // not.
        if name.as_bytes().starts_with(b"=") {
            bail!(invalid_name(name));
        }
        self.entries.retain(|entry| name_of(entry) != name.as_bytes());
        self.entries.push(entry(name, value)?);
        Ok(())
    }

    /// Keeps and sets the variables that `--export=<list>` names. Setting one of `planned`, which
    /// carry the task's binding, is refused.
    pub fn export(&mut self, list: &OsStr, planned: &[Variable]) -> Result<()> {
        let items = split_outside_quotes(list.as_bytes());
        if has_keyword(&items, "NONE") && items.len() > 1 {
            bail!(
                Refusal::bad_flag("--export=NONE cannot be combined with anything")
                    .remedy("list only the variables to pass on")
            );
        }
        if !has_keyword(&items, "ALL") {
            self.entries.retain(|entry| {
                let name = name_of(entry);
                items.iter().any(|item| item == name)
                    || ALWAYS_KEPT.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
            });
        }
        for (name, value) in items.iter().filter_map(|item| assignment(item)) {
            ensure_not_planned("--export", name, planned)?;
            self.set(name, Some(value))?;
        }
        Ok(())
    }

    /// Returns this environment with `changes` applied, in the form that `execve` takes.
    pub fn with(&self, mut changes: Self) -> StringArray<'_> {
        let changed: Vec<&[u8]> = changes.entries.iter().map(|change| name_of(change)).collect();
        let mut kept = Vec::with_capacity(self.entries.len());
        for entry in &self.entries {
            if has_value(entry) && !changed.contains(&name_of(entry)) {
                kept.push(entry.as_c_str());
            }
        }
        changes.entries.retain(|change| has_value(change));
        StringArray::new(kept, changes.entries)
    }
}

fn has_value(entry: &CStr) -> bool {
    entry.to_bytes().contains(&b'=')
}

fn has_keyword(items: &[Vec<u8>], keyword: &str) -> bool {
    items.iter().any(|item| item.eq_ignore_ascii_case(keyword.as_bytes()))
}

/// Refuses if `who`, such as `--export`, would change one of the `planned` variables. Those carry
/// the task's binding, as `CUDA_VISIBLE_DEVICES` does.
pub fn ensure_not_planned(who: &str, name: &OsStr, planned: &[Variable]) -> Result<()> {
    if planned.iter().any(|(planned_name, _)| name == *planned_name) {
        let cause = format!("{who} changes {}, which steprun sets from the plan", name.display());
        bail!(
            Refusal::bad_flag(cause)
                .remedy("leave it out, and choose GPUs with --gres and --gpu-bind")
        );
    }
    Ok(())
}

fn invalid_name(name: &OsStr) -> Refusal {
    Refusal::cannot_start(format!("{name:?} is not the name of a variable"))
        .remedy("write NAME=value, with a name that is not empty and has no =")
}

/// Returns `NAME=value`, or the bare `NAME` if there is no value.
fn entry(name: &OsStr, value: Option<&OsStr>) -> Result<CString> {
    if name.is_empty() || name.as_bytes()[1..].contains(&b'=') {
        bail!(invalid_name(name));
    }
    let mut text = OsString::with_capacity(name.len() + value.map_or(0, OsStr::len) + 2);
    text.push(name);
    if let Some(value) = value {
        text.push("=");
        text.push(value);
    }
    c_string(&text)
}

fn name_of(entry: &CStr) -> &[u8] {
    let bytes = entry.to_bytes();
    &bytes[..memchr::memchr(b'=', bytes).unwrap_or(bytes.len())]
}

/// The limit on a task prolog's `print` text. The text is written to the task's output before
/// anything reads that, so it must fit in the smallest pipe.
const MAX_PRINTED_BYTES: usize = libc::PIPE_BUF;

/// Reads a task prolog's output as Slurm does. Its `export NAME=value` and `unset NAME` lines are
/// added to `changes`, and the text of its `print` lines is returned.
pub fn apply_prolog_lines(
    output: &[u8],
    changes: &mut Environment,
    planned: &[Variable],
) -> Result<Vec<u8>> {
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
    if printed.len() > MAX_PRINTED_BYTES {
        let cause = format!("the task prolog prints more than {MAX_PRINTED_BYTES} bytes");
        bail!(Refusal::cannot_start(cause).remedy("write the rest to standard error"));
    }
    Ok(printed)
}
