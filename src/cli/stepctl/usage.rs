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
    /// Only this user's steps, by name or uid
    #[arg(long, value_name = "USER", value_parser = parse_user)]
    user: Option<u32>,
    /// Only the steps with this name
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// Only the steps that failed
    #[arg(long)]
    failed: bool,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let job = self.flags.find()?;
        let mut log = job.ledger.usage()?;
        log.steps.retain(|step| {
            self.user.is_none_or(|uid| uid == step.uid)
                && self.name.as_ref().is_none_or(|name| *name == step.name)
                && (!self.failed || step.has_failed())
        });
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

fn parse_user(text: &str) -> Result<u32, &'static str> {
    let named = nix::unistd::User::from_name(text).ok().flatten().map(|user| user.uid.as_raw());
    named.or(text.parse().ok()).ok_or("there is no such user")
}
