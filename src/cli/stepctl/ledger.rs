//! The flags that say whose steps to look at.

use anyhow::Result;

use super::{AllocationFlag, Common};
use crate::allocation::Truth;
use crate::hold::JobLedger;
use crate::node::Node;

#[derive(clap::Args)]
pub struct JobFlags {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    allocation: AllocationFlag,
    /// Look at the job with this id, from outside it or after it has ended
    #[arg(long, value_name = "ID", conflicts_with = "allocation")]
    job: Option<String>,
}

pub struct Job {
    /// `None` when the whole node is the job.
    pub id: Option<String>,
    pub node: Node,
    pub ledger: JobLedger,
}

impl JobFlags {
    pub fn find(&self) -> Result<Job> {
        let config = self.common.config()?;
        let state_dir = config.state_dir.as_deref();
        let node = Node::outline(config.gpus.as_deref())?;
        if let Some(id) = &self.job {
            return Ok(Job {
                id: Some(id.clone()),
                node,
                ledger: JobLedger::by_id(state_dir, id)?,
            });
        }
        let allocation = self.allocation.allocation(&node, Truth::Process)?;
        let ledger = JobLedger::of(state_dir, &allocation)?;
        Ok(Job { id: allocation.job, node, ledger })
    }
}
