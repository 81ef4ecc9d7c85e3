//! `stepctl metrics`: prints the present state of the GPUs and the steps for Prometheus.

use std::io::Write;

use anyhow::{Result, ensure};
use steprun_discover::machine::driver;
use steprun_plan::message::Refusal;

use super::JobFlags;
use super::gpus::{GpuAccess, Snapshot};
use crate::render::metrics;

/// Print the state of the GPUs and the steps for Prometheus
#[derive(clap::Args)]
#[command(mut_arg("json", |flag| flag.hide(true)))]
pub struct Options {
    #[command(flatten)]
    flags: JobFlags,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        ensure!(
            !self.flags.common.json,
            Refusal::bad_flag("stepctl metrics prints only Prometheus's format")
                .remedy("for JSON, run `stepctl gpus --json` or `stepctl steps --json`")
        );
        driver::keep();
        let job = self.flags.find()?;
        let access = GpuAccess::find(&self.flags, &job)?;
        let mut snapshot = Snapshot::take(&job, &access)?;
        // When `stepctl metrics` runs in no job, as from cron, it reports the steps of all the jobs
        // on the node.
        if job.id.is_none() {
            snapshot.add_other_jobs(&job)?;
        }
        let text = metrics::text(&snapshot.view(&job, &access), &snapshot.steps);
        out.write_all(text.as_bytes())?;
        Ok(0)
    }
}
