//! The mark that stands for a sweep's item on the command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::str::FromStr;

use memchr::memmem;

/// `{}`, or the text of `--placeholder`. It is never empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Placeholder(String);

impl Default for Placeholder {
    fn default() -> Self {
        Self("{}".into())
    }
}

impl FromStr for Placeholder {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.is_empty() {
            return Err("it is empty; name a mark, such as @@");
        }
        Ok(Self(text.into()))
    }
}

impl Placeholder {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// How often the mark occurs in `word`.
    pub fn count_in(&self, word: impl AsRef<OsStr>) -> usize {
        memmem::find_iter(word.as_ref().as_bytes(), &self.0).count()
    }

    pub fn is_in(&self, word: impl AsRef<OsStr>) -> bool {
        self.count_in(word) > 0
    }

    /// Returns `word` with `item` in place of each mark. Marks inside `item` stay as they are.
    pub fn fill(&self, word: impl AsRef<OsStr>, item: &OsStr) -> OsString {
        let word = word.as_ref().as_bytes();
        let mut filled = Vec::new();
        let mut copied = 0;
        for start in memmem::find_iter(word, &self.0) {
            filled.extend(&word[copied..start]);
            filled.extend(item.as_bytes());
            copied = start + self.0.len();
        }
        filled.extend(&word[copied..]);
        OsString::from_vec(filled)
    }
}
