//! The resource managers whose jobs steprun understands. Each has a row in [`MANAGERS`] and a file
//! in this folder.

pub mod container;
mod flux;
pub mod grid_engine;
mod htcondor;
mod lsf;
mod pbs;
pub mod slurm;
mod torque;

use anyhow::Result;
use steprun_plan::units::CpuSet;

use super::Context;
use super::grant::Grant;
use super::variables::Variables;
use crate::fact::Fact;
use crate::processes::{self, Process};

/// Every supported resource manager. If this process has the variables of two managers, and the
/// process tree does not show which job is the inner one, the earlier row wins. The order matters
/// because Flux and HTCondor's pilot jobs run inside other managers' jobs, and Slurm can imitate
/// PBS's variables.
static MANAGERS: [Manager; 7] = [
    Manager {
        name: flux::NAME,
        daemons: &["flux-shell", "flux-broker"],
        job_key: flux::job_key,
        read: flux::read,
    },
    Manager {
        name: "htcondor",
        daemons: &["condor_starter"],
        job_key: htcondor::job_key,
        read: htcondor::read,
    },
    Manager {
        name: slurm::NAME,
        daemons: &["slurmstepd"],
        job_key: slurm::job_key,
        read: slurm::read,
    },
    Manager { name: "lsf", daemons: &["res", "sbatchd"], job_key: lsf::job_key, read: lsf::read },
    Manager {
        name: "gridengine",
        daemons: &["sge_shepherd"],
        job_key: grid_engine::job_key,
        read: grid_engine::read,
    },
    Manager { name: "torque", daemons: &["pbs_mom"], job_key: torque::job_key, read: torque::read },
    Manager { name: "pbs", daemons: &["pbs_mom"], job_key: pbs::job_key, read: pbs::read },
];

/// How to recognise and read the jobs of one resource manager.
pub struct Manager {
    pub name: &'static str,
    /// The names of the daemons that start the processes of this manager's jobs.
    daemons: &'static [&'static str],
    /// Returns text that identifies the job, or `None` if the variables are not those of one of
    /// this resource manager's jobs.
    job_key: fn(&Variables) -> Option<String>,
    /// Reads what the resource manager gave the job on this node.
    read: fn(Context) -> Result<Grant>,
}

/// A resource manager's job, such as Slurm's or Flux's, whose variables are in this process's
/// environment.
pub struct SurroundingJob {
    pub manager: &'static Manager,
    pub job_key: String,
}

impl Manager {
    pub fn grant(&self, context: Context) -> Result<Grant> {
        Ok(Grant { manager: Some(self.name), ..(self.read)(context)? })
    }

    /// Returns the CPUs that the manager bound the job to, after an outer launcher such as `mpirun`
    /// has replaced this process's affinity.
    ///
    /// Some managers bind by affinity alone, so the cpuset is wider than the job. The job's first
    /// process, an ancestor of this process, still has the manager's affinity.
    pub fn bound_cpus(&self, grant: &Grant) -> Option<Fact<CpuSet>> {
        let ancestors: Vec<_> = processes::ancestors().collect();
        let daemon = ancestors.iter().position(|process| self.runs_as(process))?;
        let first = match self.name {
            // `flux-shell` binds itself to the job's cores, and then each task to some of those
            // cores.
            flux::NAME => &ancestors[daemon],
            _ if grant.within_task => return None,
            _ => &ancestors[daemon.checked_sub(1)?],
        };
        Some(Fact::new(first.affinity()?, format!("the affinity of the job's {}", first.program)))
    }

    fn runs_as(&self, process: &Process) -> bool {
        self.daemons.iter().any(|daemon| process.runs(daemon))
    }
}

/// Returns the job of each resource manager whose job variables are set in the environment.
pub fn jobs_around(variables: &Variables) -> Vec<SurroundingJob> {
    let mut jobs = Vec::new();
    for manager in &MANAGERS {
        if let Some(job_key) = (manager.job_key)(variables) {
            jobs.push(SurroundingJob { manager, job_key });
        }
    }
    jobs
}

/// Whether this process is in a job of any manager but the named one. Flux removes Slurm's
/// variables, so another manager's daemon among the ancestors counts too.
fn is_in_job_other_than(name: &str, variables: &Variables) -> bool {
    let others: Vec<&Manager> = MANAGERS.iter().filter(|manager| manager.name != name).collect();
    others.iter().any(|manager| (manager.job_key)(variables).is_some())
        || processes::ancestors()
            .any(|process| others.iter().any(|manager| manager.runs_as(&process)))
}

/// Returns the manager of the innermost of `jobs`: the one whose daemon is the nearest ancestor of
/// this process. Variables cannot show which job is inside which, since a submit command copies the
/// outer job's variables into the new job.
pub fn innermost(jobs: &[SurroundingJob]) -> Option<&'static Manager> {
    if jobs.len() > 1 {
        for process in processes::ancestors() {
            if let Some(job) = jobs.iter().find(|job| job.manager.runs_as(&process)) {
                return Some(job.manager);
            }
        }
    }
    jobs.first().map(|job| job.manager)
}
