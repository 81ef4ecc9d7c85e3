//! The plugin's settings, which are the words after its path in `plugstack.conf`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// What the plugin does with a step when the site's own set-up is at fault, as with a broken config.
#[derive(Clone, Copy, PartialEq)]
pub enum OnError {
    Warn,
    Refuse,
}

pub struct Settings {
    /// The path of the `stepctl` program.
    pub stepctl: PathBuf,
    pub on_error: OnError,
    /// A word on the plugin's line that is not a known setting. It is reported as a fault of the site's.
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
