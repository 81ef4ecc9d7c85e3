//! The words after the plugin's name in `plugstack.conf`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// What a fault in the site's own set-up leads to.
#[derive(Clone, Copy, PartialEq)]
pub enum OnError {
    Warn,
    Refuse,
}

pub struct Settings {
    pub stepctl: PathBuf,
    pub on_error: OnError,
    /// A word that is no setting. It is itself a fault in the set-up.
    pub unknown_word: Option<OsString>,
}

impl Settings {
    pub fn parse(words: &[OsString]) -> Self {
        let mut settings = Self {
            stepctl: "/usr/bin/stepctl".into(),
            on_error: OnError::Warn,
            unknown_word: None,
        };
        for word in words {
            if let Some(path) = word.as_bytes().strip_prefix(b"stepctl=") {
                settings.stepctl = OsStr::from_bytes(path).into();
            } else if word == "on_error=warn" {
                settings.on_error = OnError::Warn;
            } else if word == "on_error=refuse" {
                settings.on_error = OnError::Refuse;
            } else {
                settings.unknown_word = Some(word.clone());
            }
        }
        settings
    }
}
