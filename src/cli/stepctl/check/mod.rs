//! `stepctl check`: says whether the config is valid and what the kernel will enforce on this node.
//! With `--live`, it also launches small steps to prove that the enforcement works.

mod health;
mod hook;
mod judge;
mod live;
mod plain_srun;
mod plugin;
mod probe_task;
mod report;
mod starters;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use steprun_discover::job::CpuSource;
use steprun_discover::machine::{Machine, driver};
use steprun_plan::message::Notice;

use self::live::LiveCheck;
use self::probe_task::ProbeResult;
use self::report::CheckReport;
use super::{AllocationFlag, Common, LOGGER, print_json};
use crate::step::confine::Confiner;

/// The exit status of `stepctl check` when the config is valid, but something that the config or
/// the site has set up does not work.
const FAILED: u8 = 1;

/// Check the config, and show what can be enforced here
#[derive(clap::Args)]
pub struct Options {
    /// Also launch small steps, to prove that tasks are bound and confined to their GPUs
    #[arg(long)]
    live: bool,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    allocation: AllocationFlag,
    /// Run as a task of --live: try to open these files, and print what happened as JSON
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
        // One process asks the GPU driver all the questions, since starting the driver is slow.
        driver::keep();
        let mut node = Machine::survey(config.gpus.as_deref())?;
        node.learn_health();
        driver::release();
        LOGGER.say_all(&node.notices);
        let confiner = Confiner::find(&config, &node, None)?;

        let mut report = CheckReport::new(&config, &node, &confiner);
        if self.live {
            let (allocation, _) = self.allocation.allocation(&node, CpuSource::Process)?;
            let live_check = LiveCheck {
                config: &config,
                config_file: self.common.config.as_deref(),
                node: &node,
                enforceable: &confiner.enforceable(),
            };
            report.live = Some(live_check.run(&allocation)?);
        } else if self.allocation.allocation.is_some() {
            LOGGER.say(&Notice::note("--allocation is read only with --live"));
        }
        if self.common.json {
            print_json(out, &report)?;
        } else {
            report.print(out)?;
        }
        Ok(if report.passes() { 0 } else { FAILED })
    }
}
