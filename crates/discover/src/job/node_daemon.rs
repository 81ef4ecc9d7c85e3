//! Whether a manager's daemon hands out this node's GPUs, so that outside a job any may be taken.
//!
//! A machine with no manager installed pays one failed lookup for each path here. Files alone prove
//! nothing, since a client or a stopped daemon leaves them too.

use std::fs;
use std::path::Path;

use super::Job;
use super::cgroup_limits::Cgroups;
use crate::machine::Machine;
use crate::processes::Process;

struct Daemon {
    program: &'static str,
    /// The daemon that starts it, if init does not.
    parent: Option<&'static str>,
    /// systemd's units that run nothing else. These show even where `/proc` hides other users.
    units: &'static [&'static str],
    pid_files: &'static [&'static str],
    /// Paths and variables that tell that the manager is installed.
    signs: &'static [&'static str],
}

const DAEMONS: [Daemon; 6] = [
    Daemon {
        program: "slurmd",
        parent: None,
        units: &["slurmd"],
        pid_files: &["/run/slurmd.pid", "/run/slurm/slurmd.pid"],
        signs: &["/etc/slurm", "/etc/slurm-llnl", "/run/slurm", "/var/spool/slurmd", "SLURM_CONF"],
    },
    Daemon {
        program: "pbs_mom",
        parent: None,
        units: &["pbs_mom"],
        pid_files: &[],
        signs: &["/etc/pbs.conf", "/var/spool/torque"],
    },
    Daemon {
        program: "sbatchd",
        parent: Some("lim"),
        units: &[],
        pid_files: &[],
        signs: &["/etc/lsf.conf", "LSF_ENVDIR"],
    },
    Daemon {
        program: "sge_execd",
        parent: None,
        units: &["gridengine-exec"],
        pid_files: &[],
        signs: &["/var/lib/gridengine", "/opt/sge", "SGE_ROOT"],
    },
    Daemon {
        program: "condor_startd",
        parent: Some("condor_master"),
        units: &[],
        pid_files: &[],
        signs: &["/etc/condor", "CONDOR_CONFIG"],
    },
    Daemon {
        program: "flux-broker",
        parent: None,
        units: &["flux"],
        pid_files: &[],
        signs: &["/run/flux"],
    },
];

/// The daemon's program, if one runs here and `allocation` is in no job.
pub fn around(allocation: &Job, node: &Machine) -> Option<&'static str> {
    let has_no_job = matches!(allocation.manager, None | Some("container"));
    if !(node.live && has_no_job && allocation.parent_step.is_none()) {
        return None;
    }
    let daemon = DAEMONS.iter().find(|daemon| daemon.is_running())?;
    // pam_slurm_adopt may give a login a job's cgroup and its GPUs alone, and no variable.
    let is_adopted = allocation.openable_gpus.len() < node.gpus.len()
        && Cgroups::ours().paths().any(|path| path.contains("slurm") && path.contains("/step_"));
    (!is_adopted).then_some(daemon.program)
}

impl Daemon {
    fn is_running(&self) -> bool {
        let is_active =
            |unit| Path::new(&format!("/run/systemd/units/invocation:{unit}.service")).is_symlink();
        let named_in = |file| Process::with_id(fs::read_to_string(file).ok()?.trim().parse().ok()?);
        let is_there = |sign: &&str| match sign.starts_with('/') {
            true => Path::new(sign).exists(),
            false => std::env::var_os(sign).is_some(),
        };
        self.units.iter().any(is_active)
            || self.pid_files.iter().filter_map(named_in).any(|process| self.is(&process))
            || self.signs.iter().any(is_there)
                && Process::with_id(1).is_some_and(|init| self.is_at_or_under(&init))
    }

    fn is_at_or_under(&self, process: &Process) -> bool {
        let leads_to_it = |child: &Process| match Some(child.program.as_str()) == self.parent {
            true => self.is_at_or_under(child),
            false => self.is(child),
        };
        self.is(process) || process.listed_children().iter().any(leads_to_it)
    }

    /// A user's private pool hands out nothing of other users', and any user can take the name.
    fn is(&self, process: &Process) -> bool {
        // In a user namespace, root is seen as the overflow id.
        let is_of_the_system = |uid| !(1000..65534).contains(&uid);
        process.runs(self.program) && process.real_uid().is_some_and(is_of_the_system)
    }
}
