//! Reads environment variables, with errors that name the variable.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::str::FromStr;

use anyhow::Context;
use steprun_plan::message::Refusal;

use crate::fact::Fact;
use crate::input::{FileKind, text_of};

/// The environment that a job is read from.
pub enum Variables {
    /// The environment of this process.
    Ours,
    /// A made-up environment of names and values, for a node that is read from `--topology` or a
    /// test.
    Given(Vec<(String, String)>),
}

impl Variables {
    fn lookup(&self, name: &str) -> Option<OsString> {
        match self {
            Self::Ours => std::env::var_os(name),
            Self::Given(pairs) => pairs.iter().rfind(|it| it.0 == name).map(|it| (&it.1).into()),
        }
    }

    /// Returns the variable's value, even if the value is empty.
    pub fn raw(&self, name: &str) -> Option<String> {
        self.lookup(name).map(|value| value.to_string_lossy().into_owned())
    }

    /// Returns the variable's value. An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<String> {
        self.raw(name).filter(|value| !value.is_empty())
    }

    /// Whether the variable is set and is not empty.
    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Returns the text of the file whose path is in the variable.
    pub fn file(&self, name: &str) -> anyhow::Result<Option<Fact<String>>> {
        let Some(path) = self.lookup(name).filter(|path| !path.is_empty()) else {
            return Ok(None);
        };
        let text = File::open(&path)
            .map_err(Into::into)
            .and_then(|file| text_of(file, FileKind::FROM_MANAGER));
        let text = text.with_context(|| format!("cannot read {name}, {}", path.display()))?;
        Ok(Some(Fact::new(text, name)))
    }

    /// Returns the variable's value, with the variable's name as its source.
    pub fn text(&self, name: &str) -> Option<Fact<String>> {
        self.get(name).map(|value| Fact::new(value, name))
    }

    /// Parses the variable with `parse`. A value that does not parse refuses the step.
    pub fn read<T, E: Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<Fact<T>>, Refusal> {
        let Some(text) = self.get(name) else { return Ok(None) };
        match parse(&text) {
            Ok(value) => Ok(Some(Fact::new(value, name))),
            Err(fault) => Err(Refusal::bad_job(format!("cannot use {name}={text}: {fault}"))
                .remedy("restore the value that the job started with, or pass --allocation")),
        }
    }

    /// Parses the first of the variables `names` that is set.
    pub fn read_first<T, E: Display>(
        &self,
        names: impl IntoIterator<Item = &'static str>,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<Fact<T>>, Refusal> {
        match names.into_iter().find(|name| self.has(name)) {
            Some(name) => self.read(name, parse),
            None => Ok(None),
        }
    }

    pub fn parse<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<Fact<T>>, Refusal> {
        self.read(name, str::parse)
    }
}

/// Parses a whole number, which may be 0.
pub fn number(text: &str) -> Result<usize, String> {
    let number = text.trim().parse::<u32>();
    number.map(|number| number as usize).map_err(|_| format!("\"{text}\" is not a whole number"))
}

/// Parses a whole number that is at least 1.
pub fn positive(text: &str) -> Result<usize, String> {
    match number(text)? {
        0 => Err("it must be at least 1".into()),
        count => Ok(count),
    }
}

/// Parses whole numbers with commas between them, as in `0,2,3`.
pub fn numbers(text: &str) -> Result<Vec<usize>, String> {
    text.split(',').map(number).collect()
}
