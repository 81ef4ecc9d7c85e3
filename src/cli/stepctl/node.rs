//! `stepctl node`.

use std::io::Write;

use anyhow::Result;

use super::{Common, TopologyFlag, VOICE, print_json};

/// Show the node's CPUs, NUMA nodes and GPUs
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    topology: TopologyFlag,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let node = self.topology.node(&self.common.config()?)?;
        VOICE.say_all(&node.notices);
        print_json(out, &node)?;
        Ok(0)
    }
}
