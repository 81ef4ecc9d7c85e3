//! The `main` functions of `steprun` and `stepctl`: each parses its command line and reports errors.

pub mod stepctl;
pub mod steprun;

use std::io::{self, ErrorKind};

use anyhow::{Result, anyhow};

use crate::exit;
use crate::render::logger::Logger;

/// Runs a program's body, and turns an error into its message and exit status.
fn conclude(logger: Logger, body: impl FnOnce() -> Result<u8>) -> u8 {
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
        logger.error(&anyhow!("{}", text.trim_start_matches("error: ")));
    } else if error.downcast_ref::<io::Error>().is_none_or(|e| e.kind() != ErrorKind::BrokenPipe) {
        logger.error(&error);
    }
    exit::for_error(&error)
}
