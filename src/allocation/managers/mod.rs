//! The resource managers: one row here and one file for each.

use anyhow::Result;

use super::Context;
use super::grant::Grant;
use super::variables::Variables;

const MANAGERS: [Manager; 0] = [];

pub struct Manager {
    pub name: &'static str,
    /// If the variables are those of one of its jobs, something that tells that job from others.
    mark: fn(&Variables) -> Option<String>,
    read: fn(Context) -> Result<Grant>,
}

/// A job whose variables this process has.
pub struct Job {
    pub manager: &'static Manager,
    pub mark: String,
}

impl Manager {
    pub fn grant(&self, context: Context) -> Result<Grant> {
        Ok(Grant { manager: Some(self.name), ..(self.read)(context)? })
    }
}

pub fn jobs_around(variables: &Variables) -> Vec<Job> {
    let job = |manager: &'static Manager| Some(Job { manager, mark: (manager.mark)(variables)? });
    MANAGERS.iter().filter_map(job).collect()
}

pub fn innermost(jobs: &[Job]) -> Option<&'static Manager> {
    jobs.first().map(|job| job.manager)
}
