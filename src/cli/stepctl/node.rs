//! `stepctl node`.

use std::io::Write;

use anyhow::{Result, bail};

use super::Common;

/// Show the node's CPUs, NUMA nodes and GPUs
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
