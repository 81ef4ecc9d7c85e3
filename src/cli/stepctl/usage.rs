//! `stepctl usage`.

use std::io::Write;

use anyhow::Result;
use steprun_plan::message::{Notice, counted};

use super::{JobFlags, LOGGER, print_json};
use crate::report::job_usage::JobUsage;

/// Sum up what the job's steps held and used
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    flags: JobFlags,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let job = self.flags.find()?;
        let log = job.ledger.usage()?;
        if log.unreadable > 0 {
            let records = counted(log.unreadable, "unreadable record");
            LOGGER.say(&Notice::warning(format!("left out {records}")));
        }
        if log.is_trimmed {
            LOGGER.say(&Notice::warning("the job's oldest records were dropped to save space"));
        }
        let usage = JobUsage::new(job.id.as_deref(), &log);
        if self.flags.common.json {
            print_json(out, &usage)?;
        } else {
            out.write_all(usage.text().as_bytes())?;
        }
        Ok(0)
    }
}
