//! The two programs' command lines.
#![forbid(unsafe_code)]

pub mod stepctl;
pub mod steprun;

use std::io::{self, ErrorKind};

use anyhow::{Result, anyhow};

use crate::exit;
use crate::message::Voice;

/// Runs a program's body, and turns an error into its message and exit status.
fn conclude(voice: Voice, body: impl FnOnce() -> Result<u8>) -> u8 {
    let error = match body() {
        Ok(status) => return status,
        Err(error) => error,
    };
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        if !usage.use_stderr() {
            let _ = usage.print();
            return 0;
        }
        let text = usage.to_string().replace("\n\n", "\n").replace("\n  ", "\n");
        voice.error(&anyhow!("{}", text.trim_start_matches("error: ")));
    } else if error.downcast_ref::<io::Error>().is_none_or(|e| e.kind() != ErrorKind::BrokenPipe) {
        voice.error(&error);
    }
    exit::for_error(&error)
}
