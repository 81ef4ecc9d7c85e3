//! `stepctl check`: is the config valid, what will the kernel enforce, and does it really.

mod findings;
mod health;
mod hooks;
mod live;
mod plain_srun;
mod plugin;
mod probe_task;
mod survey;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use steprun_discover::job::CpuSource;
use steprun_discover::machine::{Machine, driver};
use steprun_plan::message::Notice;

use self::live::Trial;
use self::probe_task::ProbeResult;
use self::survey::Survey;
use super::{AllocationFlag, Common, print_json};
use crate::step::confine::Confiner;

/// The exit status when the config is valid, but something that it or the site has set up does not work.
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
    probe_task: Option<Vec<PathBuf>>,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        if let Some(files) = &self.probe_task {
            writeln!(out, "{}", serde_json::to_string(&ProbeResult::gather(files)?)?)?;
            return Ok(0);
        }
        let config = self.common.config()?;
        driver::keep();
        let mut node = Machine::survey(config.gpus.as_deref())?;
        node.learn_health();
        driver::release();
        super::LOGGER.say_all(&node.notices);
        let confiner = Confiner::find(&config, &node, None)?;

        let mut survey = Survey::new(&config, &node, &confiner);
        if self.live {
            let (allocation, _) = self.allocation.allocation(&node, CpuSource::Process)?;
            let config_file = self.common.config.as_deref();
            let enforceable = &confiner.enforceable();
            let trial = Trial { config: &config, config_file, node: &node, enforceable };
            survey.live = Some(trial.run(&allocation)?);
        } else if self.allocation.allocation.is_some() {
            super::LOGGER.say(&Notice::note("--allocation is read only with --live"));
        }
        if self.common.json {
            print_json(out, &survey)?;
        } else {
            survey.print(out)?;
        }
        Ok(if survey.passes() { 0 } else { FAILED })
    }
}
