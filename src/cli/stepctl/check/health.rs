//! What is installed or configured on this node, and does not work.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use steprun_discover::job::{CpuSource, Job, node_daemon};
use steprun_discover::machine::Machine;
use steprun_plan::node::Gpu;
use steprun_plan::policy::{DeviceScope, Origin};

use crate::config::Config;
use crate::step::confine::{Confiner, Maker};

/// Whether this process is outside all jobs on a node whose steps start in jobs, as a health check
/// is. Whether a cpuset or a memory limit can be made depends on the caller's own cgroup, so such a
/// process cannot tell that for the node's steps.
pub fn is_outside_the_jobs(node: &Machine) -> bool {
    let job = Job::find(node, None, CpuSource::Process);
    job.is_ok_and(|job| node_daemon::around(&job, node).is_some())
}

/// Returns a sentence for each fault.
pub fn faults(config: &Config, node: &Machine, confiner: &Confiner) -> Vec<String> {
    let mut faults = Vec::new();
    faults.extend(closed_site_config());
    faults.extend(helper_fault(config, node));
    faults.extend(unenforced_keys(config, node, confiner));
    for index in node.gpu_indices() {
        // A card that waits for its MIG instances, or that a container hides, is not broken.
        if let Some(fault) = &node[index].fault
            && fault != Gpu::NO_INSTANCE
            && fault != Gpu::HIDDEN
        {
            faults.push(format!("GPU {index}: {}", fault.replace('\n', "; ")));
        }
    }
    faults
}

/// The permission bits that let a user who is neither the owner nor in the group read or run a file.
pub const OTHERS_READ: u32 = 0o004;
pub const OTHERS_RUN: u32 = 0o001;

/// Whether the mode of `file`, or of a directory above it, denies ordinary users `access`. A health
/// check runs as root, whom no mode stops.
pub fn is_closed_to_users(file: &Path, access: u32) -> bool {
    let lacks = |path: &Path, bits| path.metadata().is_ok_and(|it| it.mode() & bits != bits);
    lacks(file, access) || file.ancestors().skip(1).any(|directory| lacks(directory, OTHERS_RUN))
}

fn closed_site_config() -> Option<String> {
    let file = Config::site_file()?;
    is_closed_to_users(&file, OTHERS_READ).then(|| {
        format!("users cannot read {}; give it mode 644, and its directory 755", file.display())
    })
}

/// Root confines its own steps, so the helper is asked even where this user would not need it.
fn helper_fault(config: &Config, node: &Machine) -> Option<String> {
    let socket = config.helper.0.as_ref()?;
    if !socket.exists() {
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

/// A default that cannot be enforced is only advisory. A key that a config file sets is a promise.
fn unenforced_keys(config: &Config, node: &Machine, confiner: &Confiner) -> Vec<String> {
    let (policy, offer) = (&config.confine, &confiner.offer);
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
