//! The groups of flags that several of `stepctl`'s subcommands take, and the code that looks up the
//! config, the machine or the job that those flags name.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use steprun_discover::job::{CpuSource, Job};
use steprun_discover::machine::Machine;
use steprun_ledger::JobLedger;

use crate::config::Config;
use crate::step::facts::read_allocation;
use crate::step::user::User;

/// The flags that every subcommand of `stepctl` takes.
#[derive(Args)]
pub struct Common {
    /// Print JSON in place of text
    #[arg(long)]
    pub json: bool,
    /// Read this config file after the site's config file [env: STEPRUN_CONFIG]
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    pub config: Option<PathBuf>,
}

impl Common {
    pub fn config(&self) -> Result<Config> {
        Ok(Config::load(self.config.as_deref(), false)?)
    }
}

/// The `--topology` flag, which has a subcommand look at a description in place of this machine.
#[derive(Args)]
pub struct TopologyFlag {
    /// Look at the machine that PATH describes: JSON, hwloc XML, or a copy of /sys and /proc
    #[arg(long, value_name = "PATH")]
    pub topology: Option<PathBuf>,
}

impl TopologyFlag {
    /// Returns the machine that `--topology` describes, or this machine if that flag was not given.
    pub fn node(&self, config: &Config) -> Result<Machine> {
        match &self.topology {
            Some(path) => Ok(Machine::load(path)?),
            None => Ok(Machine::discover(config.gpus.as_deref())?),
        }
    }

    /// Whether this process's CPU affinity limits the allocation. It does not on a machine that
    /// `--topology` describes.
    pub fn cpu_source(&self) -> CpuSource {
        if self.topology.is_some() { CpuSource::Described } else { CpuSource::Process }
    }
}

/// The `--allocation` flag, which gives the job's resources in place of a resource manager.
#[derive(Args)]
pub struct AllocationFlag {
    /// Read the job's CPUs, GPUs and memory from this JSON file (- is standard input)
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    pub allocation: Option<PathBuf>,
}

impl AllocationFlag {
    /// Returns what this process may use on `node`, and the user that the allocation file names.
    pub fn allocation(&self, node: &Machine, cpu_source: CpuSource) -> Result<(Job, Option<User>)> {
        let (file, user) = read_allocation(self.allocation.as_deref(), None)?;
        Ok((Job::find(node, file, cpu_source)?, user))
    }
}

/// The flags of the subcommands that look at steps. They say whose steps: by default those of the
/// job that `stepctl` runs in, or outside a job those of the whole machine.
#[derive(Args)]
pub struct JobFlags {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub allocation: AllocationFlag,
    /// Look at the steps of the job with this id, from outside the job or after it has ended
    #[arg(long, value_name = "ID", conflicts_with = "allocation")]
    pub job: Option<String>,
}

/// The job whose steps a `stepctl` subcommand looks at, with the node and the ledger in which the
/// job's steps are recorded.
pub struct JobSteps {
    /// The job's id. `None` outside a job, where the steps are those of the whole machine.
    pub id: Option<String>,
    pub node: Machine,
    /// The resources that this process may use. `None` if `--job` named the job.
    pub allocation: Option<Job>,
    pub ledger: JobLedger,
}

impl JobFlags {
    /// Finds the job that `--job` names, or else the job that this process is in.
    pub fn find(&self) -> Result<JobSteps> {
        let config = self.common.config()?;
        let state_dir = config.state_dir.as_deref();
        let node = Machine::discover_quickly(config.gpus.as_deref())?;
        if let Some(id) = &self.job {
            let ledger = JobLedger::by_id(state_dir, id)?;
            return Ok(JobSteps { id: Some(id.clone()), node, allocation: None, ledger });
        }
        let (allocation, _) = self.allocation.allocation(&node, CpuSource::Process)?;
        let ledger = JobLedger::of(state_dir, &allocation)?;
        Ok(JobSteps { id: allocation.job.clone(), node, allocation: Some(allocation), ledger })
    }
}
