//! `stepctl check`: is the config valid, what will the kernel enforce, and does it really.

mod findings;
mod live;
mod survey;
mod witness;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::{AllocationFlag, Common, print_json};
use crate::allocation::Truth;
use crate::confine::Host;
use crate::message::Notice;
use crate::node::Node;
use live::Trial;
use survey::Survey;
use witness::Testimony;

/// The exit status when the config is valid, but steps would be refused or are not as promised.
const FAILED: u8 = 1;

/// Check the config, and show what can be enforced here
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    allocation: AllocationFlag,
    /// Launch small steps, and prove that each GPU's binding and confinement hold
    #[arg(long)]
    live: bool,
    /// Be a task of --live: try to open these files, and say what happened
    #[arg(long, hide = true, num_args = 0.., exclusive = true)]
    witness: Option<Vec<PathBuf>>,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        if let Some(files) = &self.witness {
            writeln!(out, "{}", serde_json::to_string(&Testimony::gather(files)?)?)?;
            return Ok(0);
        }
        let config = self.common.config()?;
        let node = Node::survey(config.gpus.as_deref())?;
        super::VOICE.say_all(&node.notices);
        let host = Host::probe(&config.confine);

        let mut survey = Survey::new(&config, &node, &host);
        if self.live {
            let allocation = self.allocation.allocation(&node, Truth::Process)?;
            let config_file = self.common.config.as_deref();
            let enforceable = &host.enforceable;
            let trial = Trial { config: &config, config_file, node: &node, enforceable };
            survey.live = Some(trial.run(&allocation)?);
        } else if self.allocation.allocation.is_some() {
            super::VOICE.say(&Notice::note("--allocation is read only with --live"));
        }
        if self.common.json {
            print_json(out, &survey)?;
        } else {
            survey.print(out)?;
        }
        Ok(if survey.passes() { 0 } else { FAILED })
    }
}
