//! A value that remembers whether a flag or the job gave it, and how it was written.

use std::fmt;

/// A value and where it came from. It prints as the user wrote it: `--ntasks=4`, `SLURM_NTASKS=4`.
#[derive(Clone, Debug, PartialEq)]
pub struct Given<T> {
    pub value: T,
    /// By a flag on the command line. Otherwise it is the job's default.
    pub asked: bool,
    pub(super) spelling: String,
}

impl<T> Given<T> {
    /// Another value from the same source.
    pub fn with<U>(&self, value: U) -> Given<U> {
        Given { value, asked: self.asked, spelling: self.spelling.clone() }
    }
}

impl<'a> Given<&'a str> {
    /// A flag that takes no value.
    pub(super) fn switch(flag: &str) -> Self {
        Self { value: "1", asked: true, spelling: format!("--{flag}") }
    }

    pub(super) fn text(name: &str, value: &'a str, asked: bool) -> Self {
        const QUOTED_CHARS: usize = 256;
        let cut = if value.chars().nth(QUOTED_CHARS).is_some() { "..." } else { "" };
        // A key of a file is named in several words.
        let spelling = match name.contains(' ') {
            true => format!("{value:.QUOTED_CHARS$}{cut} ({name})"),
            false => format!("{name}={value:.QUOTED_CHARS$}{cut}"),
        };
        Self { value, asked, spelling }
    }
}

impl<T> fmt::Display for Given<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spelling)
    }
}

/// The value, if a flag gave it.
pub fn asked<T>(given: &Option<Given<T>>) -> Option<&Given<T>> {
    given.as_ref().filter(|given| given.asked)
}

/// The value, whoever gave it.
pub fn value<T>(given: &Option<Given<T>>) -> Option<&T> {
    given.as_ref().map(|given| &given.value)
}
