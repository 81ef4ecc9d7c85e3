//! `stepctl`: looks at the node, the job and its steps. One file for each subcommand.

mod cancel;
mod check;
mod detached;
mod gpus;
mod job;
mod node;
mod selection;
mod signal;
mod steps;
mod usage;

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use steprun_discover::job::{CpuSource, Job};
use steprun_discover::machine::Machine;
use steprun_ledger::JobLedger;
use steprun_plan::message::Level;
use steprun_plan::node::NodeIndex;

use crate::config::Config;
use crate::render::logger::Logger;
use crate::slurm::hooks;
use crate::step::facts::read_allocation;
use crate::step::user::User;

const LOGGER: Logger = Logger { program: "stepctl", level: Level::Note };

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
    Gpus(gpus::Options),
    Signal(signal::Options),
    Cancel(cancel::Options),
    Wait(detached::Wait),
    Logs(detached::Logs),
    Usage(usage::Options),
    /// Answer the Slurm plugin
    #[command(hide = true)]
    SlurmHook {
        words: Vec<OsString>,
    },
}

impl Stepctl {
    /// Returns the exit status.
    pub fn run(self, out: &mut dyn Write) -> Result<u8> {
        match self.command {
            Command::Node(options) => options.run(out),
            Command::Job(options) => options.run(out),
            Command::Check(options) => options.run(out),
            Command::Steps(options) => options.run(out),
            Command::Gpus(options) => options.run(out),
            Command::Signal(options) => options.run(out),
            Command::Cancel(options) => options.run(out),
            Command::Wait(options) => options.run(out),
            Command::Logs(options) => options.run(out),

            Command::Usage(options) => options.run(out),
            Command::SlurmHook { words } => {
                hooks::run(&Vec::from_iter(words.iter().map(|it| it.to_string_lossy().into())));
                Ok(0)
            }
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
        Config::load(self.config.as_deref(), false)
    }
}

#[derive(Args)]
struct TopologyFlag {
    /// Look at a described node: JSON, hwloc XML, or a recorded /sys and /proc tree
    #[arg(long, value_name = "PATH")]
    topology: Option<PathBuf>,
}

impl TopologyFlag {
    fn node(&self, config: &Config) -> Result<Machine> {
        match &self.topology {
            Some(path) => Machine::load(path),
            None => Machine::discover(config.gpus.as_deref()),
        }
    }

    fn cpu_source(&self) -> CpuSource {
        if self.topology.is_some() { CpuSource::Described } else { CpuSource::Process }
    }
}

#[derive(Args)]
struct AllocationFlag {
    /// Read the job's allocation from this JSON file (- is standard input)
    #[arg(long, value_name = "FILE")]
    allocation: Option<PathBuf>,
}

impl AllocationFlag {
    fn allocation(&self, node: &Machine, cpu_source: CpuSource) -> Result<(Job, Option<User>)> {
        let (file, user) = read_allocation(self.allocation.as_deref(), None)?;
        Ok((Job::find(node, file, cpu_source)?, user))
    }
}

fn print_json(out: &mut dyn Write, value: &impl serde::Serialize) -> Result<()> {
    Ok(writeln!(out, "{}", serde_json::to_string_pretty(value)?)?)
}

pub fn main() -> u8 {
    super::conclude(LOGGER, || {
        let mut out = BufWriter::new(io::stdout().lock());
        let status = Stepctl::try_parse()?.run(&mut out)?;
        out.flush()?;
        Ok(status)
    })
}

#[derive(clap::Args)]
pub struct JobFlags {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    allocation: AllocationFlag,
    /// Look at the job with this id, from outside it or after it has ended
    #[arg(long, value_name = "ID", conflicts_with = "allocation")]
    job: Option<String>,
}

pub struct JobSteps {
    /// `None` when the whole node is the job.
    pub id: Option<String>,
    pub node: Machine,
    /// The job's, or from outside it the node's.
    pub gpus: Vec<NodeIndex>,
    pub ledger: JobLedger,
}

impl JobFlags {
    pub fn find(&self) -> Result<JobSteps> {
        let config = self.common.config()?;
        let state_dir = config.state_dir.as_deref();
        let node = Machine::discover_quickly(config.gpus.as_deref())?;
        if let Some(id) = &self.job {
            return Ok(JobSteps {
                id: Some(id.clone()),
                gpus: node.gpu_indices().collect(),
                node,
                ledger: JobLedger::by_id(state_dir, id)?,
            });
        }
        let (allocation, _) = self.allocation.allocation(&node, CpuSource::Process)?;
        let ledger = JobLedger::of(state_dir, &allocation)?;
        Ok(JobSteps { id: allocation.job.clone(), gpus: allocation.gpus.clone(), node, ledger })
    }
}
