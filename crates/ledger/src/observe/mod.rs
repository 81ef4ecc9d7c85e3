//! The ledger as `stepctl` sees it: listing a job's steps, signalling them and moving them in the queue.

mod control;
mod location;
mod view;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use anyhow::Result;
use nix::unistd::geteuid;
use steprun_plan::Allocation;
use steprun_plan::node::Node;

pub use self::location::Location;
pub use self::view::StepView;
use crate::gpu_check::GpuHold;
use crate::name::Scope;
use crate::record::gpu_identities;
use crate::state::State;
use crate::survey::Survey;
use crate::usage_log::{self, UsageLog};

/// One job's part of the ledger, nested steps included, opened by a process that is not a step.
pub struct JobLedger {
    state: State,
    scope: Scope,
}

impl JobLedger {
    /// Opens the ledger of the job that has `allocation`.
    pub fn of(state_dir: Option<&Path>, allocation: &Allocation) -> Result<Self> {
        Self::open(state_dir, Scope::of(&Allocation { parent_step: None, ..allocation.clone() })?)
    }

    /// Opens the ledger of the job with the id `job`. The calling process may be outside the job,
    /// and the job may have ended.
    pub fn by_id(state_dir: Option<&Path>, job: &str) -> Result<Self> {
        Self::open(state_dir, Scope::whole_job(job))
    }

    fn open(state_dir: Option<&Path>, scope: Scope) -> Result<Self> {
        Ok(Self { state: State::find(state_dir)?, scope })
    }

    /// Opens the ledger of every other job that has a running or waiting step on this node.
    pub fn of_other_jobs(&self) -> Result<Vec<Self>> {
        let records = self.state.records().map_err(|error| self.state.unusable(&error))?;
        let mut jobs: BTreeSet<String> = records.into_iter().map(|path| path.name.job).collect();
        jobs.remove(&self.scope.job);
        let mut ledgers = Vec::new();
        for job in jobs {
            let scope = Scope { job, parent: None, is_communal: true };
            ledgers.push(Self { state: self.state.find_again()?, scope });
        }
        Ok(ledgers)
    }

    /// Returns the job's running and waiting steps, in order of arrival.
    pub fn steps(&self, node: &Node) -> Result<Vec<StepView>> {
        self.with_survey(node, view::read_steps)
    }

    /// Returns every GPU, and every amount of a GPU's memory, that one of the job's steps holds.
    pub fn gpu_holds(&self, node: &Node) -> Result<Vec<GpuHold>> {
        self.with_survey(node, |survey| Ok(GpuHold::all_of(&survey.list()?.holders)))
    }

    /// Calls `read` with a reader of the job's records, and turns an I/O error into a refusal.
    fn with_survey<T>(
        &self,
        node: &Node,
        read: impl FnOnce(&Survey) -> io::Result<T>,
    ) -> Result<T> {
        let survey = Survey {
            state: &self.state,
            scope: &self.scope,
            node,
            identities: &gpu_identities(node),
            user: geteuid().as_raw(),
            own_record: None,
        };
        Ok(read(&survey).map_err(|error| self.state.unusable(&error))?)
    }

    /// Reads what the job's finished steps used.
    pub fn usage(&self) -> Result<UsageLog> {
        let log = usage_log::read(&self.state, &self.scope, geteuid().as_raw());
        Ok(log.map_err(|error| self.state.unusable(&error))?)
    }
}
