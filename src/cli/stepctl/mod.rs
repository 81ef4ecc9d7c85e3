//! `stepctl`: looks at the node, the job and its steps. One file for each subcommand.

mod check;
mod job;
mod ledger;
mod node;
mod signal;
mod steps;
mod usage;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use crate::allocation::{Allocation, AllocationFile, Truth};
use crate::config::Config;
use crate::message::{Level, Voice};
use crate::node::Node;

const VOICE: Voice = Voice { program: "stepctl", level: Level::Note };

/// Look at this node, the current job and its steps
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
    Signal(signal::Options),
    Usage(usage::Options),
}

impl Stepctl {
    /// Returns the exit status.
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        match self.command {
            Command::Node(options) => options.run(out),
            Command::Job(options) => options.run(out),
            Command::Check(options) => options.run(out),
            Command::Steps(options) => options.run(out),
            Command::Signal(options) => options.run(out),
            Command::Usage(options) => options.run(out),
        }
    }
}

/// The flags that every subcommand takes.
#[derive(Args)]
struct Common {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Read this config file after the site's [env: STEPRUN_CONFIG]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Common {
    fn config(&self) -> Result<Config> {
        Config::load(self.config.as_deref())
    }
}

#[derive(Args)]
struct TopologyFlag {
    /// Look at a described node: JSON, hwloc XML, or a recorded /sys and /proc tree
    #[arg(long, value_name = "PATH")]
    topology: Option<PathBuf>,
}

impl TopologyFlag {
    fn node(&self, config: &Config) -> Result<Node> {
        match &self.topology {
            Some(path) => Node::load(path),
            None => Node::discover(config.gpus.as_deref()),
        }
    }

    fn truth(&self) -> Truth {
        if self.topology.is_some() { Truth::Described } else { Truth::Process }
    }
}

#[derive(Args)]
struct AllocationFlag {
    /// Read the job's allocation from this JSON file (- is standard input)
    #[arg(long, value_name = "FILE")]
    allocation: Option<PathBuf>,
}

impl AllocationFlag {
    fn allocation(&self, node: &Node, truth: Truth) -> Result<Allocation> {
        let file = self.allocation.as_deref().map(AllocationFile::read).transpose()?;
        Allocation::find(node, file, truth)
    }
}

fn print_json(out: &mut dyn Write, value: &impl serde::Serialize) -> Result<()> {
    Ok(writeln!(out, "{}", serde_json::to_string_pretty(value)?)?)
}

pub fn main() -> u8 {
    super::conclude(VOICE, || {
        let mut out = BufWriter::new(io::stdout().lock());
        let status = Stepctl::try_parse()?.run(&mut out)?;
        out.flush()?;
        Ok(status)
    })
}
