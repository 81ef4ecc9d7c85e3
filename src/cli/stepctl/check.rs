//! `stepctl check`.

use std::io::Write;

use anyhow::{Result, bail};

use super::Common;

/// Check the config, and show what can be enforced here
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
