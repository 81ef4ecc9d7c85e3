//! `stepctl signal`.

use std::io::Write;

use anyhow::{Result, bail};

use super::Common;

/// Send a signal to a step's tasks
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
