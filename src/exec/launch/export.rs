//! The environment that tasks start from, as `--export` trims it and the plan amends it.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, bail, ensure};
use steprun_plan::message::Refusal;
use steprun_plan::node::visibility::Variable;

use super::program::c_string;
use crate::spec::export_list::{assignment, split_outside_quotes};

/// What describes the job is passed on whatever `--export` says, as by `srun`.
const ALWAYS_KEPT: [&str; 2] = ["SLURM_", "STEPRUN_"];

/// `NAME=value` strings, or a bare `NAME` where a change removes one.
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

    /// Adds changes to variables that it does not name yet.
    pub fn extend(&mut self, changes: Vec<(String, Option<String>)>) -> Result<()> {
        self.entries.extend(Self::from_pairs(changes)?.entries);
        Ok(())
    }

    pub fn set(&mut self, name: &OsStr, value: Option<&OsStr>) -> Result<()> {
        // Only an inherited name may start with it.
        ensure!(!name.as_bytes().starts_with(b"="), "{name:?} is not the name of a variable");
        self.entries.retain(|entry| name_of(entry) != name.as_bytes());
        self.entries.push(entry(name, value)?);
        Ok(())
    }

    /// Keeps and sets what `--export=list` says. `planned` are not the user's to set.
    pub fn export(&mut self, list: &OsStr, planned: &[Variable]) -> Result<()> {
        let items = split_outside_quotes(list.as_bytes());
        let has = |word: &str| items.iter().any(|item| item.eq_ignore_ascii_case(word.as_bytes()));
        if has("NONE") && items.len() > 1 {
            bail!(
                Refusal::bad_flag("--export=NONE cannot be combined with anything")
                    .remedy("list only the variables to pass on")
            );
        }
        if !has("ALL") {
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

    /// These entries with `changes` made.
    pub fn with<'a>(&'a self, changes: &'a Self) -> impl Iterator<Item = &'a CStr> {
        let names: Vec<&[u8]> = changes.entries.iter().map(|change| name_of(change)).collect();
        let kept = self.entries.iter().filter(move |entry| !names.contains(&name_of(entry)));
        let all = kept.chain(&changes.entries).map(CString::as_c_str);
        all.filter(|entry| name_of(entry).len() < entry.count_bytes())
    }
}

/// A variable that carries the binding may not be overruled behind the plan's back.
pub fn ensure_not_planned(who: &str, name: &OsStr, planned: &[Variable]) -> Result<()> {
    if planned.iter().any(|(ours, _)| name == *ours) {
        let cause = format!("{who} changes {}, which steprun sets from the plan", name.display());
        bail!(
            Refusal::bad_flag(cause)
                .remedy("leave it out, and choose GPUs with --gres and --gpu-bind")
        );
    }
    Ok(())
}

fn entry(name: &OsStr, value: Option<&OsStr>) -> Result<CString> {
    if name.is_empty() || name.as_bytes()[1..].contains(&b'=') {
        bail!("{name:?} is not the name of a variable");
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

/// It is written before anything reads the task's pipe, so it must fit in the smallest.
const MAX_PRINTED_BYTES: usize = libc::PIPE_BUF;

/// Makes the `export NAME=value` and `unset NAME` changes, and returns the `print` lines.
pub fn obey_prolog(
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
    ensure!(
        printed.len() <= MAX_PRINTED_BYTES,
        "the task prolog prints more than {MAX_PRINTED_BYTES} bytes\nwrite the rest to standard error"
    );
    Ok(printed)
}
