//! `stepctl`, the program that looks at steps and controls them. Each subcommand has a file here.

mod cancel;
mod check;
mod detached;
mod flags;
mod gpus;
mod guesses;
mod help;
mod job;
mod metrics;
mod node;
mod rerun;
mod selection;
mod signal;
mod steps;
mod update;
mod usage;

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use steprun_plan::message::Level;

use self::flags::{AllocationFlag, Common, JobFlags, JobSteps, TopologyFlag};
use crate::render::logger::Logger;
use crate::slurm::hooks;

const LOGGER: Logger = Logger { program: "stepctl", level: Level::Note };

/// Look at this machine and the steps that steprun runs, and control those steps
#[derive(Parser)]
#[command(name = "stepctl", version, arg_required_else_help = false)]
pub struct Stepctl {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Node(node::Options),
    Job(job::Options),
    Check(check::Options),
    Steps(steps::Options),
    Gpus(gpus::Options),
    Signal(signal::Options),
    Cancel(cancel::Options),
    Update(update::Options),
    Wait(detached::Wait),
    Logs(detached::Logs),
    Rerun(rerun::Options),
    Usage(usage::Options),
    Metrics(metrics::Options),
    /// Answer a question from steprun's plugin for Slurm
    #[command(hide = true)]
    SlurmHook {
        words: Vec<OsString>,
    },
}

impl Stepctl {
    /// Runs the subcommand, which prints to `out`, and returns the exit status.
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        match self.command {
            Command::Node(options) => options.run(out),
            Command::Job(options) => options.run(out),
            Command::Check(options) => options.run(out),
            Command::Steps(options) => options.run(out),
            Command::Gpus(options) => options.run(out),
            Command::Signal(options) => options.run(out),
            Command::Cancel(options) => options.run(out),
            Command::Update(options) => options.run(out),
            Command::Wait(options) => options.run(out),
            Command::Logs(options) => options.run(out),
            Command::Rerun(options) => options.run(),
            Command::Usage(options) => options.run(out),
            Command::Metrics(options) => options.run(out),
            Command::SlurmHook { words } => {
                let words: Vec<String> =
                    words.iter().map(|word| word.to_string_lossy().into()).collect();
                hooks::run(&words);
                Ok(0)
            }
        }
    }
}

fn print_json(out: &mut dyn Write, value: &impl serde::Serialize) -> Result<()> {
    Ok(writeln!(out, "{}", serde_json::to_string_pretty(value)?)?)
}

/// Runs `stepctl` with this process's arguments, and returns the exit status.
pub fn main() -> u8 {
    super::conclude(LOGGER, || {
        let command = help::with_examples(Stepctl::command());
        let matches = command.try_get_matches().map_err(guesses::explain)?;
        let mut out = BufWriter::new(io::stdout().lock());
        let status = Stepctl::from_arg_matches(&matches)?.run(&mut out)?;
        out.flush()?;
        Ok(status)
    })
}
