//! A value that remembers where it was read, so that a message can name its source.

use steprun_plan::InheritedFlag;

/// A value, with the name of the variable, key or file that the value came from.
#[derive(Clone, Debug, PartialEq)]
pub struct Fact<T> {
    pub value: T,
    pub source: String,
}

impl<T> Fact<T> {
    pub fn new(value: T, source: impl Into<String>) -> Self {
        Self { value, source: source.into() }
    }

    /// Makes this value the default for steprun's command-line flag `flag`.
    pub fn as_default(&self, flag: &'static str) -> InheritedFlag
    where
        T: ToString,
    {
        InheritedFlag { flag, value: self.value.to_string(), source: self.source.clone() }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Fact<U> {
        Fact { value: change(self.value), source: self.source }
    }
}
