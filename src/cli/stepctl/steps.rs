//! `stepctl steps`: lists the steps that are running or waiting.

use std::io::Write;

use anyhow::Result;
use steprun_plan::message::Notice;

use super::selection::parse_user;
use super::{JobFlags, LOGGER, print_json};
use crate::modes::sweep::label;
use crate::render::steps;

/// Show what each step holds or waits for
#[derive(clap::Args)]
pub struct Options {
    /// Show only the steps of this user, given by name or uid
    #[arg(short, long, value_name = "USER", value_parser = parse_user)]
    user: Option<u32>,
    #[command(flatten)]
    flags: JobFlags,
}

impl Options {
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        let job = self.flags.find()?;
        let mut steps = job.ledger.steps(&job.node)?;
        if let Some(user) = self.user {
            steps.retain(|step| step.uid == user);
        }
        label::reveal(&mut steps);
        if self.flags.common.json {
            print_json(out, &steps::json(job.id.as_deref(), &steps))?;
        } else {
            out.write_all(steps::text(&steps).as_bytes())?;
        }
        for trouble in steps.into_iter().filter_map(|step| step.trouble) {
            LOGGER.say(&Notice::note(trouble));
        }
        Ok(0)
    }
}
