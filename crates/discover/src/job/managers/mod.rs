//! The resource managers: one row here and one file for each.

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
use super::grant::{Fact, Grant};
use super::variables::Variables;
use crate::processes::{self, Process};

/// Where the process tree does not say which of two is the inner one, the earlier row is: Flux
/// and HTCondor's pilots run inside other managers, and Slurm can imitate PBS's variables.
static MANAGERS: [Manager; 7] = [
    Manager {
        name: flux::NAME,
        daemons: &["flux-shell", "flux-broker"],
        mark: flux::mark,
        read: flux::read,
    },
    Manager {
        name: "htcondor",
        daemons: &["condor_starter"],
        mark: htcondor::mark,
        read: htcondor::read,
    },
    Manager { name: slurm::NAME, daemons: &["slurmstepd"], mark: slurm::mark, read: slurm::read },
    Manager { name: "lsf", daemons: &["res", "sbatchd"], mark: lsf::mark, read: lsf::read },
    Manager {
        name: "gridengine",
        daemons: &["sge_shepherd"],
        mark: grid_engine::mark,
        read: grid_engine::read,
    },
    Manager { name: "torque", daemons: &["pbs_mom"], mark: torque::mark, read: torque::read },
    Manager { name: "pbs", daemons: &["pbs_mom"], mark: pbs::mark, read: pbs::read },
];

pub struct Manager {
    pub name: &'static str,
    /// The programs that start its jobs' processes.
    daemons: &'static [&'static str],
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

    /// Where the manager binds by affinity alone, the cpuset is more than the job's, and an outer
    /// launcher has replaced our affinity. The first process of the job still has it.
    pub fn bound_cpus(&self, grant: &Grant) -> Option<Fact<CpuSet>> {
        let line: Vec<_> = processes::ancestors().collect();
        let daemon = line.iter().position(|process| self.runs_as(process))?;
        let first = match self.name {
            // Its shell binds itself to the job's cores, and then each task to some of them.
            flux::NAME => &line[daemon],
            _ if grant.within_task => return None,
            _ => &line[daemon.checked_sub(1)?],
        };
        Some(Fact::new(first.affinity()?, format!("the affinity of the job's {}", first.program)))
    }

    fn runs_as(&self, process: &Process) -> bool {
        self.daemons.iter().any(|daemon| process.runs(daemon))
    }
}

pub fn jobs_around(variables: &Variables) -> Vec<Job> {
    let job = |manager: &'static Manager| Some(Job { manager, mark: (manager.mark)(variables)? });
    MANAGERS.iter().filter_map(job).collect()
}

/// Whether a job of another manager is around us. Flux removes Slurm's variables, so the process
/// tree counts too.
fn is_in_job_other_than(name: &str, variables: &Variables) -> bool {
    let others = || MANAGERS.iter().filter(|manager| manager.name != name);
    others().any(|manager| (manager.mark)(variables).is_some())
        || processes::ancestors().any(|process| others().any(|it| it.runs_as(&process)))
}

/// Variables cannot say who is inside whom, since a submit command copies them into the new job.
pub fn innermost(jobs: &[Job]) -> Option<&'static Manager> {
    let managers = || jobs.iter().map(|job| job.manager);
    let nearest_ancestor =
        || processes::ancestors().find_map(|process| managers().find(|it| it.runs_as(&process)));
    (jobs.len() > 1).then(nearest_ancestor).flatten().or(managers().next())
}
