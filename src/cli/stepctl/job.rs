//! `stepctl job`.

use std::io::Write;

use anyhow::{Result, bail};

use super::Common;

/// Show the job's allocation, and where each fact came from
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
}

impl Options {
    pub fn run(self, _out: &mut dyn Write) -> Result<u8> {
        bail!("not built yet")
    }
}
