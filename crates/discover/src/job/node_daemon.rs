//! Finds out whether a resource manager's daemon, such as `slurmd`, runs on this node. If one does,
//! any GPU may belong to some job, so a step outside a job must not just take GPUs.
//!
//! A machine with no manager installed pays one failed lookup for each path listed here. A file
//! alone proves nothing, since a client or a stopped daemon leaves files too.

use std::fs;
use std::path::Path;

use super::Job;
use crate::cgroups::Cgroups;
use crate::machine::Machine;
use crate::processes::Process;

/// A manager's node daemon, and the ways to tell that the daemon is running.
struct Daemon {
    program: &'static str,
    /// The program that starts the resource manager's daemon. `None` means that init starts the
    /// daemon.
    parent: Option<&'static str>,
    /// The systemd units that run only this resource manager's daemon. An active unit can be seen
    /// even where `/proc` hides other users' processes.
    units: &'static [&'static str],
    pid_files: &'static [&'static str],
    /// The paths and environment variables whose presence shows that the manager is installed.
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

/// Returns the name of the resource manager's daemon, such as `slurmd`, that runs on this node, if
/// there is one and this process is outside any job.
pub fn around(allocation: &Job, node: &Machine) -> Option<&'static str> {
    let has_no_job = matches!(allocation.manager, None | Some("container"));
    if !(node.live && has_no_job && allocation.parent_step.is_none()) {
        return None;
    }
    let daemon = DAEMONS.iter().find(|daemon| daemon.is_running())?;
    // pam_slurm_adopt can put a login into a job's cgroup, with only the job's GPUs, and set no
    // variable. Such a login is inside a job.
    let is_adopted = allocation.openable_gpus.len() < node.gpus.len()
        && Cgroups::of_this_process()
            .paths()
            .any(|path| path.contains("slurm") && path.contains("/step_"));
    if is_adopted { None } else { Some(daemon.program) }
}

impl Daemon {
    /// Whether the resource manager's node daemon is running. The cheapest checks come first, and a
    /// search of init's children comes last.
    fn is_running(&self) -> bool {
        if self.units.iter().any(|unit| is_unit_active(unit)) {
            return true;
        }
        let mut recorded = self.pid_files.iter().filter_map(|file| process_in_pid_file(file));
        if recorded.any(|process| self.is(&process)) {
            return true;
        }
        self.signs.iter().any(|sign| is_present(sign))
            && Process::with_id(1).is_some_and(|init| self.is_at_or_under(&init))
    }

    /// Whether the manager's daemon is `process` or a child of `process`. The search also goes down
    /// through any child that runs the program which starts the daemon.
    fn is_at_or_under(&self, process: &Process) -> bool {
        if self.is(process) {
            return true;
        }
        process.children_of_first_thread().iter().any(|child| {
            if Some(child.program.as_str()) == self.parent {
                self.is_at_or_under(child)
            } else {
                self.is(child)
            }
        })
    }

    /// Whether `process` is the resource manager's node daemon. Only a system account's process
    /// counts: any user can give a process the daemon's name, and a manager that a user runs
    /// privately has no say over other users' GPUs.
    fn is(&self, process: &Process) -> bool {
        process.runs(self.program) && process.real_uid().is_some_and(is_system_account)
    }
}

/// Whether a uid is outside the range of people's accounts. From inside a user namespace, root is
/// seen as the overflow uid, 65534.
fn is_system_account(uid: u32) -> bool {
    !(1000..65534).contains(&uid)
}

fn is_unit_active(unit: &str) -> bool {
    Path::new(&format!("/run/systemd/units/invocation:{unit}.service")).is_symlink()
}

fn process_in_pid_file(file: &str) -> Option<Process> {
    Process::with_id(fs::read_to_string(file).ok()?.trim().parse().ok()?)
}

/// Whether `sign`, which is an absolute path or the name of an environment variable, exists.
fn is_present(sign: &str) -> bool {
    if sign.starts_with('/') { Path::new(sign).exists() } else { std::env::var_os(sign).is_some() }
}
