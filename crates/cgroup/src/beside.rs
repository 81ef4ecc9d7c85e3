//! Makes a step's v2 cgroup a sibling, instead of a child, of the cgroup of the *caller*, the
//! process that launches the step.
//!
//! A v2 cgroup that holds processes, such as a login session's, cannot give its children a memory
//! limit. A sibling can have one, but must not become a way out of the caller's own limits:
//!
//! - The limits of the common parent, and of every cgroup above it, hold for both siblings.
//! - The cpuset and the device filters of the caller's cgroup are copied to the step's. A process
//!   that has no right to copy device filters makes no sibling.
//! - Any other limit on the caller's cgroup rules a sibling out, since a copy would double it.
//! - A manager may look only in the caller's cgroup for processes to kill, so the step is killed
//!   when the caller's cgroup has become empty.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use nix::errno::Errno;
use steprun_sys::bpf;

use crate::v2::V2Parent;
use crate::{Hierarchy, Membership, Obstacle, cgroup, files, filter, obstacle, slurm};

/// When a step's cgroup is made as a sibling of the launching process's cgroup, its name ends with
/// this text and then the inode number of the launching process's cgroup.
const SUFFIX_START: &str = ".beside-";

/// Some controllers show "no limit" as a number near 2^63, and not as `max`. No real limit is as
/// large as this number.
const NO_LIMIT_FROM: f64 = 4e18;

/// Returns the parent of the cgroup that the process `caller` is in, as the place to make a step's
/// cgroup with a memory limit. The step's cgroup is then a sibling of the cgroup of `caller`.
///
/// Returns `None` if a sibling is not to be considered on this host, and an [`Obstacle`] if a
/// sibling would be considered but cannot be made.
pub fn parent(caller: &Membership) -> Option<Result<V2Parent, Obstacle>> {
    // The step's cgroup can be a sibling of the launching process's cgroup only if their parent
    // already gives its children the memory controller.
    let origin = caller.directory(Hierarchy::V2).ok()?;
    if !origin.join("memory.max").exists() {
        return None;
    }

    // The step's cgroup must stay inside a cgroup that accounts for the launching process's work:
    // the user's slice, a Slurm step or a step of steprun's. A sibling of a system service's cgroup
    // would belong to nobody.
    let parent = origin.parent()?;
    let is_accounted_for = cgroup::is_in_a_step(parent)
        || slurm::trusted_step_of(parent).is_some()
        || parent.ancestors().any(is_user_slice);
    if !is_accounted_for {
        return None;
    }

    // The launching process's cgroup must have no restriction that the step would escape in a
    // sibling cgroup.
    if let Some(limit) = first_uncopied_limit(&origin).ok()? {
        let path = origin.display();
        let cause =
            format!("{path} holds processes, and a cgroup beside it would escape its {limit}");
        return Some(obstacle(cause, "start steprun alone in a cgroup"));
    }

    if !can_copy_filters(&origin) {
        let path = origin.display();
        let cause = format!(
            "{path} holds processes, and root cannot copy its device filters to a cgroup beside it"
        );
        return Some(obstacle(
            cause,
            "allow root's process CAP_SYS_ADMIN, CAP_NET_ADMIN and the bpf call",
        ));
    }
    let mut parent = V2Parent::at(parent.into(), Some(origin.clone()), &[]);
    parent.sibling_suffix = Some(suffix_for(&origin).ok()?);
    Some(parent.offering("memory"))
}

/// Whether this process can list the BPF programs of `cgroup`, and attach its device filters to
/// another cgroup. A process that cannot must assume that the cgroup has a filter or a firewall.
fn can_copy_filters(cgroup: &Path) -> bool {
    match bpf::try_call() {
        Ok(()) => filter::in_force(cgroup).is_ok(),
        // A kernel without BPF has no device filter to copy to the step's cgroup.
        Err(Errno::ENOSYS) => true,
        Err(_) => false,
    }
}

/// Whether `cgroup` is the slice in which systemd keeps all of one user's processes.
fn is_user_slice(cgroup: &Path) -> bool {
    let name = files::name(cgroup);
    name.starts_with("user-") && name.ends_with(".slice") && files::has_trusted_owner(cgroup)
}

/// Returns the name of a restriction on `cgroup` that a new sibling would not have, if any.
fn first_uncopied_limit(cgroup: &Path) -> Result<Option<String>> {
    for entry in fs::read_dir(cgroup)?.flatten() {
        let name = files::name(&entry.path());
        if is_a_limit(cgroup, &name) {
            return Ok(Some(name));
        }
    }
    if bpf::has_other_programs(files::open(cgroup)?.as_fd()) {
        return Ok(Some("BPF program".into()));
    }
    Ok(None)
}

/// Whether the control file `name` restricts `cgroup` in a way that a new cgroup is not restricted.
///
/// Files are told by their endings, such as `.max`, so that the limits of controllers that are
/// added to later kernels count too. A file that cannot be read counts as a limit.
fn is_a_limit(cgroup: &Path, name: &str) -> bool {
    let defaults: &[&str] = match name.rsplit('.').next() {
        // `cpu.max` has a number, the length of its period, even when it sets no limit.
        Some("max") if name == "cpu.max" => &["max 100000"],
        Some("max" | "high") => {
            let Ok(text) = files::read(cgroup, name) else { return true };
            return has_a_limiting_number(&text);
        }
        Some("weight") => &["100", "default 100"],
        Some("idle") => &["0"],
        Some("partition") => &["member"],
        _ => return false,
    };
    let Ok(text) = files::read(cgroup, name) else { return true };
    !defaults.contains(&text.as_str())
}

/// Whether the text of a `.max` or `.high` file, such as `8:0 rbps=1000 wbps=max`, sets any limit.
fn has_a_limiting_number(text: &str) -> bool {
    let mut numbers = text.split([' ', '=', '\n']).filter_map(|word| word.parse::<f64>().ok());
    numbers.any(|number| number < NO_LIMIT_FROM)
}

/// Returns the ending for the name of a step's cgroup that is made as a sibling of `origin`, the
/// cgroup of the process that launches the step. From the name alone, any process can then find
/// `origin`, even if the process that made the step's cgroup has been killed.
fn suffix_for(origin: &Path) -> Result<String> {
    Ok(format!("{SUFFIX_START}{}", fs::metadata(origin)?.ino()))
}

/// Whether the cgroup `step` was made as a sibling of its launching process's cgroup, and that
/// process's cgroup is now empty or gone.
pub fn is_abandoned(step: &Path) -> bool {
    let name = files::name(step);
    let Some(suffix_at) = name.find(SUFFIX_START) else { return false };
    let suffix = &name[suffix_at..];

    // Root kills a step once the cgroup that the step was launched from is no longer among the
    // step's sibling cgroups. So if the siblings cannot all be listed, the step is left alone.
    let Some(siblings) = step.parent().and_then(files::all_children) else { return false };
    for sibling in &siblings {
        if suffix_for(sibling).is_ok_and(|other| other == suffix) {
            return files::field(sibling, "cgroup.events", "populated") == Some(0);
        }
    }
    true
}
