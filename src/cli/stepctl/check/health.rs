//! Finds what is installed or configured on this node and does not work.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use steprun_discover::job::{CpuSource, Job, node_daemon};
use steprun_discover::machine::Machine;
use steprun_plan::node::Gpu;
use steprun_plan::policy::{DeviceScope, Origin};

use crate::config::Config;
use crate::step::confine::{Confiner, Maker};

/// Whether this process is in no job although a resource manager runs the node, as is the case for
/// a node health check. Such a process cannot tell whether the node's steps will get a cpuset or a
/// memory limit, because that depends on the cgroup of the job in which a step starts.
pub fn is_outside_the_jobs(node: &Machine) -> bool {
    let job = Job::find(node, None, CpuSource::Process);
    job.is_ok_and(|job| node_daemon::around(&job, node).is_some())
}

/// Returns a sentence for each fault in the node's config, its `steprun-helper` or its GPUs.
pub fn faults(config: &Config, node: &Machine, confiner: &Confiner) -> Vec<String> {
    let mut faults = Vec::new();
    faults.extend(closed_site_config());
    faults.extend(helper_fault(config, node));
    faults.extend(unenforced_keys(config, node, confiner));
    for index in node.gpu_indices() {
        // A GPU in MIG mode with no instances yet, or a GPU that a container hides, is not broken.
        if let Some(fault) = &node[index].fault
            && fault != Gpu::NO_INSTANCE
            && fault != Gpu::HIDDEN
        {
            faults.push(format!("GPU {index}: {}", fault.replace('\n', "; ")));
        }
    }
    faults
}

/// The permission bit that lets a user who is neither the owner nor in the group read a file.
pub const OTHERS_READ: u32 = 0o004;
/// The permission bit that lets other users execute a file, or search a directory.
pub const OTHERS_RUN: u32 = 0o001;

/// Whether the mode of `file`, or of a directory above it, denies ordinary users the permission bit
/// `access`. The modes are read and not tried, because a health check runs as root.
pub fn is_closed_to_users(file: &Path, access: u32) -> bool {
    lacks(file, access) || file.ancestors().skip(1).any(|directory| lacks(directory, OTHERS_RUN))
}

fn lacks(path: &Path, permission_bits: u32) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.mode() & permission_bits != permission_bits)
}

fn closed_site_config() -> Option<String> {
    let file = Config::site_file()?;
    if !is_closed_to_users(&file, OTHERS_READ) {
        return None;
    }
    Some(format!("users cannot read {}; give it mode 644, and its directory 755", file.display()))
}

/// Returns what is wrong with `steprun-helper`, if anything. The helper is asked even when root runs
/// the check: root's own steps do not need the helper, but every other user's steps do.
fn helper_fault(config: &Config, node: &Machine) -> Option<String> {
    let socket = config.helper.0.as_ref()?;
    if !socket.exists() {
        // A missing socket of `steprun-helper` is a fault only if the config names the socket.
        config.origin("confine.helper")?;
        return Some(format!("confine.helper names {}, and no helper is there", socket.display()));
    }
    let through_helper = Confiner::for_this_process(config, node);
    if !matches!(through_helper.maker, Maker::Helper(_)) {
        return through_helper.warning.map(|warning| format!("steps are {}", warning.text));
    }
    if config.confine.devices == DeviceScope::None || node.gpus.is_empty() {
        return None;
    }
    let obstacle = through_helper.offer.devices.err()?;
    Some(format!("the helper cannot deny GPUs: {}; {}", obstacle.cause, obstacle.remedy))
}

/// Returns a fault for each key that a config file sets and that the kernel cannot enforce here.
/// A key that is left at its default is no fault, because the admin has not asked for it.
fn unenforced_keys(config: &Config, node: &Machine, confiner: &Confiner) -> Vec<String> {
    let policy = &config.confine;
    let offer = &confiner.offer;
    let filters_gpus = policy.devices != DeviceScope::None && !node.gpus.is_empty();
    let can_tell = !is_outside_the_jobs(node);
    let mut faults = Vec::new();
    for (key, is_on, offered) in [
        ("confine.cpus", policy.cpus && can_tell, &offer.cpus),
        ("confine.devices", filters_gpus, &offer.devices),
        ("confine.memory", policy.memory && can_tell, &offer.memory),
        ("memory.per_cpu", policy.memory && can_tell, &offer.memory),
        ("memory.per_gpu", policy.memory && can_tell, &offer.memory),
    ] {
        if let Some(Origin::SiteFile(file) | Origin::UserFile(file)) = config.origin(key)
            && is_on
            && offered.is_err()
        {
            faults.push(format!("{} sets {key}, which cannot be enforced", file.display()));
        }
    }
    faults
}
